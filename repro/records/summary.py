"""What a guard or an audit has to report."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from typing import Literal, TypeVar

from repro import display
from repro.records.codec import OMIT_DEFAULT

# For a NaN or an infinity: the mathematics, the dtype's range, the kernel, or an input that had it already.
Blame = Literal["mathematics", "range", "kernel", "input", "unknown"]


@dataclass(frozen=True)
class Reroute:
    call: str
    backend: str
    rule: str | None  # None if ours was only faster
    reason: str
    times: int

    @property
    def why(self) -> str:
        return f"rule {self.rule}: {self.reason}" if self.rule else f"fast=True: {self.reason}"

    def __str__(self) -> str:
        return f"{self.times} × {self.call}\n    to {self.backend}, by {self.why}"


@dataclass(frozen=True)
class LeftToTorch:
    """Calls of one function that ``fast=True`` did not take, for one reason."""

    function: str
    reason: str
    largest: str = field(compare=False)  # of those calls

    def __str__(self) -> str:
        return f"left to torch: {self.function}, since {self.reason}\n    the largest: {self.largest}"


@dataclass(frozen=True)
class Fused:
    """A chain of calls that ``fast=True`` computed together."""

    calls: str
    ended_by: str  # the call that needed its result, or another cause
    times: int

    def __str__(self) -> str:
        return f"{self.times} × fused: {self.calls}\n    ended by {self.ended_by}"


@dataclass(frozen=True)
class Finding(display.Displayed):
    """A wrong result, or the first NaN."""

    layer: str
    call: str
    evidence: str
    case: str | None  # the file
    script: str | None = field(default=None, repr=False)  # plain PyTorch that repeats it
    script_file: str | None = None
    # Only the first NaN has the rest.
    blame: Blame | None = None
    step: int | None = None  # from 0
    line: str | None = None
    backward: bool | None = None

    @property
    def headline(self) -> str:
        head = f"wrong result in {self.layer}"
        if self.blame:
            where = f"the backward pass of {self.layer}" if self.backward else self.layer
            head = f"first NaN or infinity in step {self.step}, in {where}"
            head += f", at {self.line}" if self.line and self.line != self.layer else ""
        return head

    def _details(self) -> list[str]:
        lines = self.evidence.splitlines()
        lines += [f"replay it with: repro check {shlex.quote(self.case)}"] if self.case else []
        lines += [f"in plain PyTorch: python {shlex.quote(self.script_file)}"] if self.script_file else []
        return lines

    def __str__(self) -> str:
        return "\n    ".join([f"{self.headline}: {self.call}", *self._details()])

    def _display(self) -> Iterator[display.Html]:
        yield display.verdict(f"{self.headline[0].upper()}{self.headline[1:]}.", "bad")
        yield display.pairs([("call", self.call), ("evidence", "\n".join(self._details()))])
        yield display.folded("the script that repeats it", display.code(self.script))


@dataclass(frozen=True)
class Unchecked:
    """A kind of call that was met and could not be judged."""

    layer: str
    call: str
    reason: str
    large: bool  # it has a tensor that spans 2^31 elements

    def __str__(self) -> str:
        head = "not checked" + ", although it is large" * self.large
        return f"{head}, in {self.layer}: {self.call}\n    {self.reason}"


Counted = TypeVar("Counted", Reroute, Fused)


def _added(entries: Iterable[Counted]) -> tuple[Counted, ...]:
    times = Counter[Counted]()
    for each in entries:
        times[replace(each, times=0)] += each.times
    return tuple(replace(each, times=n) for each, n in times.items())


@dataclass(frozen=True)
class Summary(display.Displayed):
    FORMAT = "repro.summary"

    reroutes: tuple[Reroute, ...] = ()
    checked: int | None = None  # kinds of call; None for a guard
    findings: tuple[Finding, ...] = ()
    unchecked: tuple[Unchecked, ...] = ()
    left: tuple[LeftToTorch, ...] = field(default=(), metadata=OMIT_DEFAULT)
    fused: tuple[Fused, ...] = field(default=(), metadata=OMIT_DEFAULT)

    @classmethod
    def merged(cls, summaries: Iterable[Summary]) -> Summary:
        """Of several processes."""
        parts = list(summaries)
        findings = dict.fromkeys(each for part in parts for each in part.findings)
        counts = [part.checked for part in parts if part.checked is not None]
        return cls(
            _added(each for part in parts for each in part.reroutes),
            sum(counts) if counts else None,
            # The rank that has made a NaN comes before those that only got it.
            tuple(sorted(findings, key=lambda each: (each.step or 0, each.blame == "input"))),
            tuple(dict.fromkeys(each for part in parts for each in part.unchecked)),
            tuple(dict.fromkeys(each for part in parts for each in part.left)),
            _added(each for part in parts for each in part.fused),
        )

    def __str__(self) -> str:
        if self.checked is None:
            head = f"calls rerouted: {sum(each.times for each in self.reroutes)}"
        else:
            head = f"kinds of call checked: {self.checked}, wrong: {len(self.findings)}"
        head += f", not checked: {len(self.unchecked)}" if self.unchecked else ""
        large = [each for each in self.unchecked if each.large]
        small = Counter((x.call.partition(" ")[0], x.reason) for x in self.unchecked if not x.large)
        rest = [f"not checked: {name} ({n} of the kinds); {reason}" for (name, reason), n in small.items()]
        return "\n  ".join(
            [head, *map(str, (*self.reroutes, *self.fused, *self.left, *self.findings, *large)), *rest]
        )

    def _display(self) -> Iterator[display.Html]:
        return self.shown()

    def shown(self, status: str | None = None) -> Iterator[display.Html]:
        """Its display in a notebook. ``status`` is a line about the guard or the audit that made it."""
        yield display.verdict(*self._verdict(), status)
        found = [(each.headline, each.call, "\n".join(each._details())) for each in self.findings]
        yield display.listing(("finding", "call", "evidence"), found)
        gaps = {
            size: [(x.layer, x.call, x.reason) for x in self.unchecked if x.large is size]
            for size in (True, False)
        }
        yield display.listing(("large, and not checked", "call", "why"), gaps[True])
        taken = [(each.call, each.times, each.backend, each.why) for each in self.reroutes]
        yield display.listing(("rerouted call", "times", "to", "why"), taken)
        further = {
            "chains fused": (
                ("calls", "times", "ended by"),
                [(x.calls, x.times, x.ended_by) for x in self.fused],
            ),
            "left to torch": (("function", "why", "largest call"), [astuple(each) for each in self.left]),
            "not checked": (("layer", "call", "why"), gaps[False]),
        }
        for label, (columns, rows) in further.items():
            yield display.folded(f"{label}: {len(rows)}", display.table(columns, rows))

    def _verdict(self) -> tuple[str, display.Tone]:
        """Green only for an audit that has checked something, and has left nothing out."""
        if self.checked is None:
            done = f"{display.counted(sum(each.times for each in self.reroutes), 'call')} rerouted"
        else:
            done = f"{display.counted(self.checked, 'kind of call', 'kinds of call')} checked"
        done += f", {len(self.unchecked):,} not checked." if self.unchecked else "."
        if self.findings:
            return f"{display.counted(len(self.findings), 'finding')}. {done}", "bad"
        if self.checked is None:
            return done, "muted" if self.unchecked else "plain"
        if not self.checked:
            return "Nothing was checked.", "muted"
        if self.unchecked:
            return f"No fault in what was checked. {done}", "muted"
        return f"No fault. {done}", "good"
