"""Makes meta tensors take a GPU's way through torch: its autocast, its fused operators and its layouts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.checkpoint

from repro.intercept.state import state
from repro.internals import hooks, patches, settings
from repro.internals.dispatcher import tree_flatten, tree_leaves, tree_unflatten
from repro.internals.threads import mode_flags, set_mode_flags
from repro.ops import on_gpu, on_meta
from repro.records import signature
from repro.system.loaded import Stack

_FUSED = on_meta.FUSED | on_gpu.FUSED
_stack: ContextVar[Stack] = ContextVar("stack")
_casts: ContextVar[dict[Any, Any]] = ContextVar("casts")  # autocast's cache of weights


@contextlib.contextmanager
def like_gpu(stack: Stack) -> Iterator[None]:
    """For this thread."""
    _library()
    token, casts = _stack.set(stack), _casts.set({})
    try:
        _count_users(+1)
        with hooks.with_stand_ins():
            yield
    finally:
        _count_users(-1)
        _stack.reset(token)
        _casts.reset(casts)


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an operator, and lay its results out as a GPU would."""
    overload, result = func.name(), func(*args, **kwargs)
    if func.namespace != "aten" or not signature.computes(overload):
        return result
    own = signature.of(overload)
    bound = own.bind(args, kwargs)
    operands = [bound[name] for name, kind in own.types.items() if kind == "Tensor"]
    return on_meta.laid_out(overload, bound, on_gpu.with_real_strides(func, operands, result))


def _count_users(change: int) -> None:
    global _users, _flags_before
    with state.lock:
        if not _users:
            _flags_before = mode_flags()
        _users += change
        if not _users:  # dispatch modes that overlap in two threads leave them set
            set_mode_flags(_flags_before)
        for patch, around in _WRAPPERS.items():
            if _users:
                patch.wrap(around)
            else:
                patch.unwrap()


def _checkpointed_on(original: Callable[..., str], *args: Any) -> str:
    """A checkpoint runs again under the autocast of its tensors' device."""
    found = original(*args)
    return "cuda" if found == "meta" and _stack.get(None) is not None else found


def _autocast_init(
    original: Callable[..., None],
    self: Any,
    device_type: str,
    dtype: Any = None,
    enabled: bool = True,
    cache_enabled: Any = None,
) -> None:
    """torch refuses an autocast for "meta", and turns off one for "cuda" where there is no GPU."""
    if device_type not in ("cuda", "meta") or _stack.get(None) is None:
        return original(self, device_type, dtype, enabled, cache_enabled)
    return hooks.init_cuda_autocast(original, self, dtype, enabled, cache_enabled)


def _clear_casts(original: Callable[[], None]) -> None:
    _casts.get({}).clear()
    original()


def _cached(x: Any, cast: Any) -> Any:
    """Autocast keeps each weight's half-precision copy until its outermost block ends."""
    if (
        cast is x
        or not isinstance(x, torch.Tensor)
        or not (x.requires_grad and x.is_leaf and cast.itemsize == 2)
    ):
        return cast
    if torch.is_inference_mode_enabled() or not torch.is_autocast_cache_enabled():
        return cast
    return _casts.get({}).setdefault((id(x), cast.dtype, torch.is_grad_enabled()), (x, cast))[1]


_WRAPPERS: dict[patches.Patch, Callable[..., Any]] = {
    patches.NEW_AUTOCAST: _autocast_init,
    patches.CHECKPOINT_DEVICE: _checkpointed_on,
    patches.CLEAR_AUTOCAST: _clear_casts,
}
_users = 0  # forecasts that are on, in any thread
_flags_before: list[bool] = []


@functools.cache
def _library() -> list[torch.library.Library]:
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, hooks.STAND_IN_KEY)
    cast = set(hooks.overloads_with_kernel("AutocastCUDA"))
    for overload in cast | _FUSED.keys():
        if overload.startswith("aten::"):
            own.impl(overload, functools.partial(_call, overload, overload in cast), hooks.STAND_IN_KEY)
    return [others, own]


def _call(overload: str, cast: bool, /, *args: Any, **kwargs: Any) -> Any:
    with settings.without_function_modes():  # TorchScript and C++ arrive with them on
        return _stand_in(overload, cast, args, kwargs)


def _stand_in(overload: str, cast: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    own = signature.of(overload)
    is_meta = any(x.is_meta for x in signature.tensors_of((args, kwargs)))
    if is_meta and cast:
        casts, structure = tree_flatten(on_meta.autocast(overload, (args, kwargs)))
        args, kwargs = tree_unflatten(list(map(_cached, tree_leaves((args, kwargs)), casts)), structure)
    with hooks.without_stand_ins():
        fused = is_meta and _FUSED.get(overload)
        if fused and (result := fused(own.bind(args, kwargs), _stack.get())) is not None:
            return result
        return own.operator(*args, **kwargs)
