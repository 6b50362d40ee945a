"""Putting Python kernels into torch's dispatcher: the guard's hooks, and the forecast's stand-ins."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

HOOK_KEY = "BackendSelect"  # below autograd and autocast, and just above the CPU and CUDA kernels
# The forecast's stand-ins sit on a key above autograd that no tensor has. A thread turns it on for itself.
STAND_IN_KEY = "AutocastIPU"
_STAND_IN: Any = torch._C._parse_dispatch_key(STAND_IN_KEY)


def all_overloads() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def overloads_with_kernel(key: str) -> list[str]:
    return torch._C._dispatch_get_registrations_for_dispatch_key(key)


def overload_of(target: Any) -> str:
    """Such as "aten::mm.out", or "" if the target of a graph's node is no operator."""
    return target.name() if isinstance(target, torch._ops.OpOverload) else ""


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def below_hooks(keys: Any) -> tuple[Any, bool]:
    """The keys that come after a hook, and whether the next one is that of the CPU's or CUDA's kernel."""
    keys = keys.remove(DispatchKey.BackendSelect)
    return keys, keys.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA)


@contextlib.contextmanager
def with_stand_ins() -> Iterator[None]:
    with torch._C._IncludeDispatchKeyGuard(_STAND_IN), torch._C._SetExcludeDispatchKeyGuard(_STAND_IN, False):
        yield


def without_stand_ins() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_STAND_IN))


def init_cuda_autocast(
    init: Callable[..., None], autocast: Any, dtype: Any, enabled: bool, cache_enabled: bool | None
) -> None:
    """Build a ``torch.autocast("cuda")`` with torch's ``init``, but past its test for a GPU."""
    init(autocast, "cpu", None, False, cache_enabled)
    autocast.device, autocast._enabled = "cuda", enabled
    autocast.fast_dtype = dtype or torch.get_autocast_dtype("cuda")
