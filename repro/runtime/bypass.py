"""How our own calls of torch get past the guard and the audit."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

# A thread that excludes this key is left alone, by csrc/binding/hooks.cpp too. No tensor of ours has the key.
# It must rank below the Python key, since a TorchDispatchMode excludes all that rank above.
_KEY: Any = torch._C._parse_dispatch_key("Metal")
_HOOKS = DispatchKeySet(_KEY)
_HOOKS_AND_AUTOCAST = _HOOKS.add(DispatchKey.AutocastCPU).add(DispatchKey.AutocastCUDA)


def bypass(autocast: bool = False) -> AbstractContextManager[None]:
    """In this context no hook sees this thread's calls, and nor does autocast unless it is asked for."""
    return torch._C._ExcludeDispatchKeyGuard(_HOOKS if autocast else _HOOKS_AND_AUTOCAST)


def is_bypassed() -> bool:
    return bool(torch._C._dispatch_tls_is_dispatch_key_excluded(_KEY))
