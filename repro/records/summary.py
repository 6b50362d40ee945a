"""What a guard or an audit has to report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Reroute:
    call: str
    backend: str
    rule: str | None  # None if ours was only faster
    reason: str
    times: int

    def __str__(self) -> str:
        cause = f"rule {self.rule}" if self.rule else "fast=True"
        return f"{self.times} × {self.call}\n    to {self.backend}, by {cause}: {self.reason}"


@dataclass(frozen=True)
class Finding:
    """A wrong result."""

    layer: str
    call: str
    evidence: str
    case: str | None  # the file

    def __str__(self) -> str:
        replay = f"\n    replay it with: repro check {self.case}" if self.case else ""
        return f"wrong result in {self.layer}: {self.call}\n    {self.evidence}{replay}"


@dataclass(frozen=True)
class Unchecked:
    """A kind of call that was met and could not be judged."""

    layer: str
    call: str
    reason: str
    large: bool  # it has a tensor that spans 2^31 elements

    def __str__(self) -> str:
        return f"not checked{', although it is large' * self.large}, in {self.layer}: {self.call}\n    {self.reason}"


@dataclass(frozen=True)
class Summary:
    FORMAT = "repro.summary"

    reroutes: tuple[Reroute, ...] = ()
    checked: int | None = None  # kinds of call; None for a guard
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()

    @classmethod
    def merged(cls, summaries: Iterable[Summary]) -> Summary:
        """Of several processes."""
        times: Counter[Reroute] = Counter()
        checked, findings, unchecked = None, list[Finding](), list[Unchecked]()
        for summary in summaries:
            times.update({replace(each, times=0): each.times for each in summary.reroutes})
            checked = checked if summary.checked is None else (checked or 0) + summary.checked
            findings += summary.findings
            unchecked += summary.unchecked
        return cls(
            tuple(replace(each, times=n) for each, n in times.items()),
            checked,
            tuple(dict.fromkeys(findings)),
            tuple(dict.fromkeys(unchecked)),
        )

    def __str__(self) -> str:
        if self.checked is None:
            head = f"calls rerouted: {sum(each.times for each in self.reroutes)}"
        else:
            head = f"kinds of call checked: {self.checked}, wrong: {len(self.findings)}"
        head += f", not checked: {len(self.unchecked)}" if self.unchecked else ""
        large = [each for each in self.unchecked if each.large]
        small = Counter(
            (each.call.partition(" ")[0], each.reason) for each in self.unchecked if not each.large
        )
        rest = [
            f"not checked: {name} ({kinds} of the kinds); {reason}" for (name, reason), kinds in small.items()
        ]
        return "\n  ".join([head, *map(str, (*self.reroutes, *self.findings, *large)), *rest])
