"""The choice that ``backend="auto"`` and the guard make."""

from __future__ import annotations

from dataclasses import dataclass

from repro.records import Call, Flags
from repro.rules import speed
from repro.rules.faults import DEFAULT_FLAGS, LIMIT, forbidding
from repro.system.loaded import Stack


@dataclass(frozen=True)
class Decision:
    backend: str  # "torch", "split" or "native"
    rule: str | None  # the name of the rule that forbids torch's own kernel, if one does
    reason: str

    def __str__(self) -> str:
        return f"{self.backend}: {self.reason}" + (f" (rule {self.rule})" if self.rule else "")


def fallback(call: Call, kernel: str | None) -> str:
    """The faster backend for a call that must not go to torch whole."""
    return "native" if speed.is_tuned(kernel) and not speed.split_is_faster(call) else "split"


def select(
    call: Call,
    stack: Stack,
    flags: Flags = DEFAULT_FLAGS,
    kernel: str | None = None,
    fast: bool = True,
    limit: int = LIMIT,
) -> Decision:
    """The fastest backend that no rule forbids. Without ``fast``, torch keeps every call that it may.

    ``kernel`` names the native kernel that would run the call, and is None if there is none.
    """
    if rule := forbidding(call, stack, flags, limit):
        return Decision(fallback(call, kernel), rule.name, rule.reason)
    if fast and (kind := speed.faster_kind(call, stack, flags)):
        if speed.is_tuned(kernel):
            return Decision("native", None, f"the native kernel is faster on {kind.description}")
        return Decision("torch", None, "no rule applies, and no tuned native kernel is built for this call")
    return Decision("torch", None, "no rule applies")
