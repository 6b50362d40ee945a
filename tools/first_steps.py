"""Times a model's first step with empty caches, in torch and under fast=True.

``python -m tools.first_steps NAME ...`` takes the names of time_models.py. Each step has a new process.
"""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import time
from typing import Any

import torch

import repro
from tools import audit_models, unseen_models
from tools.time_models import in_turns, wait_for


def _time(name: str, fast: bool, ready: Any, turn: Any) -> None:
    try:
        with torch.device("cuda"):
            step = (audit_models.STEPS | unseen_models.STEPS)[name]()
        torch.cuda.synchronize()
    finally:
        ready.wait()
    with turn, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as os.environ["REPRO_CACHE"]:
        start = time.perf_counter()
        with repro.guard(fast=True) if fast else contextlib.nullcontext():
            wait_for(step())
        print(f"{name}, {'fast=True' if fast else 'torch'}: {time.perf_counter() - start:.2f} s", flush=True)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    in_turns(_time, [(name, fast) for name in sys.argv[1:] for fast in (False, True)])
