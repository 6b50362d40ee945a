"""The state that torch keeps for each thread: dispatch keys, modes, and objects of ours.

``bypass`` gets our own calls of torch past the guard and the audit. ``interrupt_safe`` puts the state back
after a Ctrl-C.
"""

from __future__ import annotations

import atexit
import contextvars
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import _C
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import _python_dispatch

P = ParamSpec("P")
T = TypeVar("T")

# A thread that excludes this key is left alone, by csrc/binding/hooks.cpp too. No tensor of ours has the key.
# It must rank below the Python key, since a TorchDispatchMode excludes all that rank above.
_KEY: Any = torch._C._parse_dispatch_key("Metal")
_HOOKS = DispatchKeySet(_KEY)
_HOOKS_AND_AUTOCAST = _HOOKS.add(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)


def bypass(autocast: bool = False) -> AbstractContextManager[None]:
    """In this context no hook sees this thread's calls, and nor does autocast unless it is asked for."""
    return torch._C._ExcludeDispatchKeyGuard(_HOOKS if autocast else _HOOKS_AND_AUTOCAST)


def without_bypass() -> AbstractContextManager[None]:
    """In this context the hooks see this thread's calls again."""
    return torch._C._SetExcludeDispatchKeyGuard(_KEY, False)


def is_bypassed() -> bool:
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(_KEY))


def no_torch_function() -> AbstractContextManager[None]:
    """In this context neither tensor subclasses nor modes get ``__torch_function__`` calls."""
    return torch._C.DisableTorchFunction()


_cannot_let_go: set[int] = set()  # the threads in whose state an object stays until they end


def get_local(key: str) -> object | None:
    return _C._get_obj_in_tls(key) if _C._is_key_in_tls(key) else None


def set_local(key: str, value: object | None) -> None:
    """Like a ``threading.local``, but a backward pass takes it along to autograd's own threads."""
    remove = getattr(_C, "_remove_obj_from_tls", None)
    if remove is None:
        _cannot_let_go.add(threading.get_native_id())
    elif value is None:
        return remove(key)  # type: ignore[no-any-return]
    # torch 2.8 to 2.11 take over a reference here without adding one. Elsewhere a small object leaks.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return _C._stash_obj_in_tls(key, value)


@atexit.register
def _wait_for_ended_threads() -> None:
    """An older torch frees a thread's object only after ``join``, and aborts if Python is finalizing then."""
    ended = _cannot_let_go - {thread.native_id for thread in threading.enumerate()}
    deadline = time.monotonic() + 1
    while any(os.path.exists(f"/proc/self/task/{each}") for each in ended) and time.monotonic() < deadline:
        time.sleep(0.001)


locks: set[Any] = set()  # the RLocks that `interrupt_safe` releases

_MODE_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]


def mode_flags() -> list[bool]:
    """A TorchDispatchMode sets these for the whole process, and they keep torch.compile from compiling."""
    return [getattr(_python_dispatch, name) for name in _MODE_FLAGS]


def set_mode_flags(flags: list[bool]) -> None:
    vars(_python_dispatch).update(zip(_MODE_FLAGS, flags, strict=True))
    if tell_dynamo := getattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
        tell_dynamo(vars(_python_dispatch)["is_in_any_mode_without_ignore_compile_internals"]())


def interrupt_safe(function: Callable[P, T]) -> Callable[P, T]:
    """If the function raises, put back this thread's state in torch, and release the ``locks`` that it took.

    A ``with`` is not enough for that, since Ctrl-C can come in the middle of ``__enter__`` or ``__exit__``.
    """

    @functools.wraps(function)
    def safely(*args: P.args, **kwargs: P.kwargs) -> T:
        before = _ThreadState()
        with _C._PreserveDispatchKeyGuard():  # its destructor does the work, and nothing can interrupt that
            try:
                # numpy keeps its error state in a context variable.
                return contextvars.copy_context().run(function, *args, **kwargs)
            except BaseException as error:
                before.restore(interrupted=not isinstance(error, Exception))
                raise

    return safely


def _dispatch_modes() -> list[Any]:
    return list(map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack())))


def _function_modes() -> list[Any]:
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


class _ThreadState:
    def __init__(self) -> None:
        self._grad, self._forward_grad = _C.is_grad_enabled(), _C._is_fwd_grad_enabled()
        self._torch_function = _C._get_torch_function_state()  # type: ignore[attr-defined]
        self._dispatch_modes, self._function_modes = _dispatch_modes(), _function_modes()
        self._mode_flags = mode_flags()
        self._device = _C._cuda_getDevice() if torch.cuda._initialized else None
        self._held = [lock for lock in tuple(locks) if lock._is_owned()]

    def restore(self, interrupted: bool) -> None:
        """After an ordinary error all is as it was, and this changes nothing."""
        _C._set_grad_enabled(self._grad)
        _C._set_fwd_grad_enabled(self._forward_grad)
        _C._set_torch_function_state(self._torch_function)  # type: ignore[attr-defined]
        if (modes := _dispatch_modes()) != self._dispatch_modes or interrupted:
            set_mode_flags(self._mode_flags)  # not after each error, since other threads share them
            for _ in modes:
                _C._pop_torch_dispatch_stack(None)
            for mode in self._dispatch_modes:
                _C._push_on_torch_dispatch_stack(mode)
        if (modes := _function_modes()) != self._function_modes:
            for _ in modes:
                _C._pop_torch_function_stack()
            for mode in self._function_modes:
                _C._push_on_torch_function_stack(mode)
        if self._device is not None and self._device != _C._cuda_getDevice():
            _C._cuda_setDevice(self._device)
        for lock in tuple(locks):
            while lock not in self._held and lock._is_owned():
                lock.release()


def is_stream_capturing() -> bool:
    return torch.cuda._initialized and _C._cuda_isCurrentStreamCapturing()
