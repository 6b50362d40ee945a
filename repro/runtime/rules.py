"""A rule keeps a kind of call from torch's own kernel. Each operation lists its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from repro.records import Call, Flags
from repro.runtime.settings import LIMIT
from repro.system.loaded import Stack, release

DEFAULT_FLAGS = Flags()
GRID = 65535  # blocks along the second or third dimension of a launch
# From so many terms on, a sum that is kept in half precision is off by several percent.
HALF_TERMS = {"bfloat16": 32, "float16": 256}


@dataclass(frozen=True)
class Window:
    """The versions of one library, as loaded at run time, that have a fault."""

    library: str  # a field of Stack
    first: tuple[int, ...]
    first_without: tuple[int, ...]

    def holds(self, stack: Stack) -> bool:
        version = getattr(stack, self.library)
        return version is not None and self.first <= release(version) < self.first_without


@dataclass(frozen=True)
class Rule:
    """A kind of call that torch gets wrong or refuses on a GPU."""

    name: str
    reason: str
    matches: Callable[[Call, Flags, int], bool]  # the number stands for 2^31
    window: Window | None = None
    url: str | None = None

    def applies(self, call: Call, stack: Stack, flags: Flags = DEFAULT_FLAGS, limit: int = LIMIT) -> bool:
        return (
            stack.has_gpu
            and (self.window is None or self.window.holds(stack))
            and all(spec.numel for spec in (call.input, call.weight) if spec)
            and self.matches(call, flags, limit)
        )
