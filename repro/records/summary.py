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
class Summary:
    FORMAT = "repro.summary"

    reroutes: tuple[Reroute, ...] = ()
    checked: int | None = None  # kinds of call; None for a guard
    findings: tuple[Finding, ...] = ()

    @classmethod
    def merged(cls, summaries: Iterable[Summary]) -> Summary:
        """Of several processes."""
        times: Counter[Reroute] = Counter()
        checked, findings = None, list[Finding]()
        for summary in summaries:
            times.update({replace(each, times=0): each.times for each in summary.reroutes})
            checked = checked if summary.checked is None else (checked or 0) + summary.checked
            findings += summary.findings
        return cls(
            tuple(replace(each, times=n) for each, n in times.items()),
            checked,
            tuple(dict.fromkeys(findings)),
        )

    def __str__(self) -> str:
        if self.checked is None:
            head = f"calls rerouted: {sum(each.times for each in self.reroutes)}"
        else:
            head = f"kinds of call checked: {self.checked}, wrong: {len(self.findings)}"
        return "\n  ".join([head, *map(str, (*self.reroutes, *self.findings))])
