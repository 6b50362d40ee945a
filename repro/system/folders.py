"""Where repro keeps what it downloads and builds."""

from __future__ import annotations

import os
from pathlib import Path


def cache_dir() -> Path:
    """``$REPRO_CACHE``, or else ``cuda-repro`` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("REPRO_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "cuda-repro"
