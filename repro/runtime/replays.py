"""Keeps Python out of the calls of our public functions, since a small call is over in about 10 µs.

The second call of a kind is recorded: the operators that it calls, on which tensors. C++ repeats those for
later calls (binding/repeated.h). A kind holds the arguments, the tensors' shapes, strides and dtypes, torch's
flags and the thread's modes. So a repeated function must do all its work through operators, and may depend on
nothing else. Where it does, as on a tensor's address, it calls ``not_again``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from repro.internals.compiler import never_compile
from repro.runtime import settings
from repro.system import native

Function = TypeVar("Function", bound=Callable[..., Tensor])


class _Process:
    cpp: Any = None
    exceptions = 0  # how often `not_again` was called, by any thread


def not_again() -> None:
    """What this call does must not be replayed, since the next one of its kind may have to do otherwise."""
    _Process.exceptions += 1


def _run_once(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Its result, and whether it may be replayed."""
    before = _Process.exceptions
    return function(*args, **kwargs), _Process.exceptions == before


never_compile(_run_once)  # a recording would miss the compiler's own kernels


def renew() -> None:
    """Forget all replays, since plans may have changed."""
    if _Process.cpp:
        _Process.cpp.renew_replays(_run_once, settings.open_overrides)


settings.on_change.append(renew)


def binding() -> Any:
    """None if there is none, or if it would first have to be compiled."""
    if not _Process.cpp and native.is_ready():
        _Process.cpp = native.load()
        renew()
    return _Process.cpp


def repeated(function: Function) -> Function:
    """For a public function that gives one tensor."""

    def run(args: Any, kwargs: Any) -> Any:
        if cpp := binding():
            quickest[0] = cpp.repeated(function)
            return quickest[0](args, kwargs)
        return function(*args, **kwargs)

    def public(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if is_dynamo_compiling() else quickest[0](args, kwargs)

    quickest = [run]
    # torch.compile counts its recompilations by the code object, so each function gets its own.
    public.__code__ = public.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.update_wrapper(public, function))
