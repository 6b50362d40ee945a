"""Which backend takes a call, and why."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from repro import display
from repro.records import Call, Flags
from repro.runtime.rules import DEFAULT_FLAGS


@dataclass(frozen=True)
class Plan(display.Displayed):
    backend: str  # "torch", "split" or "native"; under verify=True also "general" or "reference"
    rule: str | None  # the name of the rule that forbids torch's own kernel, if one does
    reason: str
    refusal: str | None = field(default=None, compare=False)  # why no tuned native kernel takes the call
    # Whether timing the call has decided, and not the prior. None for a kind that is never timed.
    measured: bool | None = field(default=None, compare=False)
    choice: int = field(default=0, compare=False, repr=False)  # the kernel's tiling; 0 is its usual one
    provisional: bool = field(default=False, compare=False, repr=False)  # the call is to be timed later
    call: Call = field(default=None, compare=False, repr=False)  # type: ignore[assignment]
    device: torch.device = field(default=None, compare=False, repr=False)  # type: ignore[assignment]
    flags: Flags = field(default=DEFAULT_FLAGS, compare=False, repr=False)
    kind: Hashable = field(default=None, compare=False, repr=False)  # equal for calls that one kernel runs
    # What has been worked out for this kind of call, such as the arguments of its kernel.
    launch_cache: dict[Hashable, Any] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        rule = f" (rule {self.rule})" if self.rule else ""
        refusal = f"; no tuned native kernel takes it: {self.refusal}" if self.refusal else ""
        how = {None: "", True: "; measured on this GPU", False: "; by the prior, and not measured"}
        return f"{self.backend}: {self.reason}{rule}{refusal}{how[self.measured]}"

    def _display(self) -> Iterator[display.Html]:
        way = {"torch": "torch", "split": "torch in slabs", "native": "our kernel"}.get(self.backend)
        risk = ", since torch's own kernel is at risk" * bool(self.rule and self.backend != "torch")
        yield display.verdict(f"This call goes to {way or self.backend}{risk}.", "plain")
        speed = {None: None, True: "measured on this GPU", False: "by the prior, and not measured"}
        rows = [("call", self.call), ("backend", self.backend), ("reason", self.reason), ("rule", self.rule)]
        yield display.pairs([*rows, ("speed", speed[self.measured]), ("no tuned kernel", self.refusal)])


def all_to_torch(plans: Sequence[Plan | None]) -> bool:
    return all(plan is None or (plan.backend == "torch" and not plan.provisional) for plan in plans)
