"""Puts the hooks in the place of torch's CPU and CUDA kernels, below autograd and autocast."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey

from repro import oracle, vendor
from repro.intercept import convolutions, products
from repro.intercept.watching import cannot_cover

_KEYS = ("CPU", "CUDA")
_HOOKS = {**convolutions.HOOKS, **products.HOOKS}
_library: torch.library.Library | None = None


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def _original(name: str, key: str) -> Callable[..., Any] | None:
    """torch's kernel, or None if it cannot be had."""
    operator = _operator(name)
    if operator is None:
        return None
    if hasattr(torch.library, "get_kernel"):
        try:
            # No other key is left by the time a backend's kernel runs.
            keys = torch._C.DispatchKeySet(getattr(DispatchKey, key))
            return functools.partial(torch.library.get_kernel(operator, key).call_boxed, keys)
        except RuntimeError:  # such as a cuDNN operator on the CPU
            return None
    if name not in ("_convolution", "convolution_backward"):
        return None
    return functools.partial(operator._op_dk, DispatchKey.CompositeExplicitAutograd)


def _kernel(hook: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    thread = vendor.thread

    def kernel(*args: Any, **options: Any) -> Any:
        if thread.depth or oracle.is_working():
            return original(*args, **options)
        thread.depth = 1  # the calls that torch's kernels and ours make are not the model's
        try:
            return hook(original, *args, **options)
        finally:
            thread.depth = 0

    return kernel


def install() -> None:
    global _library
    if not hasattr(torch.library, "get_kernel"):
        cannot_cover(
            f"on torch {torch.__version__} eager matmuls are not covered, only convolutions; 2.9 covers both"
        )
    if _library is not None:
        return
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, hook in _HOOKS.items():
            for key in _KEYS:
                if original := _original(name, key):
                    _library.impl(name, _kernel(hook, original), key, allow_override=True)


def uninstall() -> None:
    """Another thread may be entering a hook, which must then stay. Idle hooks only pass calls on."""
    global _library
    if _library is not None and threading.active_count() == 1:
        _library._destroy()
        _library = None
