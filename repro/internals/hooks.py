"""Putting Python kernels into torch's dispatcher: the guard's hooks, the forecast's stand-ins, a tap."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

HOOK_KEY = "BackendSelect"  # below autograd and autocast, and just above the CPU and CUDA kernels
# The forecast's stand-ins sit on a key above autograd that no tensor has. A thread turns it on for itself.
STAND_IN_KEY = "AutocastIPU"
_STAND_IN: Any = torch._C._parse_dispatch_key(STAND_IN_KEY)
# The tap sees every call below autograd and autocast, and above the hooks: so it sees what the model gets.
_TAP_KEY = "Fake"  # torch reserves it for torchdistx, and registers nothing on it
_TAP: Any = torch._C._parse_dispatch_key(_TAP_KEY)
_TAP_KEYS = DispatchKeySet(_TAP)
_BELOW_TAP = torch._C._dispatch_keyset_full_after(_TAP)
_tap_libraries: dict[str, Any] = {}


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


def claim_tap_key() -> None:
    """Operators with no tap then pass the key by.

    A ``TorchDispatchMode`` would not do as a tap: under one, torch takes other paths and rounds differently.
    """
    if not _tap_libraries:
        if torch._C._dispatch_has_backend_fallback(_TAP):
            raise RuntimeError(f"repro cannot follow calls: another library uses the dispatch key {_TAP_KEY}")
        _tap_libraries["_"] = torch.library.Library("_", "IMPL")
        _tap_libraries["_"].fallback(torch.library.fallthrough_kernel, _TAP_KEY)


def tap(overload: str, kernel: Callable[..., Any]) -> None:
    """While the tap is on, ``kernel`` gets the keys and the arguments of this operator's calls."""
    if (namespace := overload.partition("::")[0]) not in _tap_libraries:
        _tap_libraries[namespace] = torch.library.Library(namespace, "IMPL")
    _tap_libraries[namespace].m.impl(overload, _TAP_KEY, kernel, True)


def libraries_stamp() -> int:
    """A number that is cheap to get, and changes when operators may have been defined."""
    return len(torch.ops._dir) + len(torch.library._defs) + len(sys.modules)


def switch_tap(on: bool) -> None:
    """For this thread, and its backward passes."""
    torch._C._dispatch_tls_set_dispatch_key_included(_TAP, on)


def is_tapped() -> bool:
    included = torch._C._dispatch_tls_is_dispatch_key_included(_TAP)
    return bool(included and not torch._C._dispatch_tls_is_dispatch_key_excluded(_TAP))


def untapped() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_TAP_KEYS)


def below_tap(operator: Any, keys: Any, args: Any, kwargs: Any) -> Any:
    return operator._handle.redispatch_boxed(keys & _BELOW_TAP, *args, **kwargs)


def goes_to_python(keys: Any) -> bool:
    """Whether a mode or a tensor subclass takes the call."""
    return bool(keys.has(DispatchKey.Python) or keys.has(DispatchKey.PythonDispatcher))
