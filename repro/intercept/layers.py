"""Where in the user's model a call was made, read off Python's stack."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch
from torch._inductor import config

from repro.intercept.watching import cannot_cover

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def current() -> str | None:
    """Such as "UNet.down.0 (Conv3d)". None outside a module's call."""
    selves = (frame.f_locals.get("self") for frame in _frames() if "self" in frame.f_code.co_varnames[:1])
    modules = [each for each in selves if isinstance(each, torch.nn.Module)]
    for outer in reversed(modules):
        for path, module in outer.named_modules(prefix=type(outer).__name__):
            if module is modules[0]:
                return path if module is outer else f"{path} ({type(module).__name__})"
    return None


def caller() -> str:
    """The innermost line that is neither torch's nor ours."""
    for frame in _frames():
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return "a backward pass"


def notice_compiled_code() -> None:
    if config.max_autotune or any("torch/_inductor" in frame.f_code.co_filename for frame in _frames()):
        cannot_cover(
            "the audit sees the library calls of compiled code, but not the kernels that Inductor generates"
        )
