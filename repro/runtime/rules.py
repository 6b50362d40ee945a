"""A rule keeps a kind of call from torch's own kernel. Each operation lists its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from repro.records import Call, Flags, TensorSpec
from repro.runtime.settings import LIMIT
from repro.system.loaded import Stack, release

DEFAULT_FLAGS = Flags()
GRID = 65535  # blocks along the second or third dimension of a launch
# From so many terms on, a sum that is kept in half precision is off by several percent.
HALF_TERMS = {"bfloat16": 32, "float16": 256}
_OPERANDS = ("input", "weight")  # if one is empty, no kernel runs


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
    """A kind of call that torch gets wrong or refuses on these ``devices``."""

    name: str
    reason: str
    matches: Callable[[Call, Flags, int], bool]  # the number stands for 2^31
    window: Window | None = None
    url: str | None = None
    devices: tuple[str, ...] = ("cuda",)

    def applies(self, call: Call, stack: Stack, flags: Flags = DEFAULT_FLAGS, limit: int = LIMIT) -> bool:
        return (
            ("cuda" if stack.has_gpu else "cpu") in self.devices
            and (self.window is None or self.window.holds(stack))
            and not any(isinstance(x, TensorSpec) and not x.numel for x in map(call.args.get, _OPERANDS))
            and self.matches(call, flags, limit)
        )


class SizeRule(Rule):
    """The rule of every operation whose kernel is not known to be right at any size."""


def size_rule(
    name: str,
    results: Callable[[Call], int] = lambda _: 0,
    *,
    matches: Callable[[Call, Flags, int], bool] | None = None,
) -> SizeRule:
    """``results`` gives the elements of the largest result, where that can exceed every argument."""

    def is_large(call: Call, _: Flags, limit: int) -> bool:
        return max(results(call), call.extent) >= limit - 1

    reason = "a tensor of this call spans 2^31 elements or more, where its kernel is not known to be safe"
    return SizeRule(f"{name}-size", reason, matches or is_large)
