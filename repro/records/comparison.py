"""Where two runs or two models part, and why."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from repro import display

Cause = Literal["inputs", "random", "arguments", "calls", "nondeterminism", "rounding", "kernel"]
CAUSES: dict[Cause, str] = {
    "inputs": "other inputs",
    "random": "other random numbers",
    "arguments": "other arguments or weights",
    "calls": "other calls",
    "nondeterminism": "a kernel that is not deterministic",
    "rounding": "rounding that grows",
    "kernel": "a wrong kernel",
}


@dataclass(frozen=True)
class Parting(display.Displayed):
    """One call at which the two sides differ."""

    step: int  # from 0
    layer: str
    call: str
    line: str
    backward: bool
    cause: Cause
    drift: float  # the difference of its results, relative to their size
    evidence: str
    wrong: Literal["a", "b", "both"] | None = None
    rank: int | None = None
    script: str | None = field(default=None, repr=False)  # plain PyTorch that repeats it
    script_file: str | None = None

    @property
    def where(self) -> str:
        layer = f"the backward pass of {self.layer}" if self.backward else self.layer
        parts = [f"step {self.step}", *[f"rank {self.rank}"] * (self.rank is not None), f"in {layer}"]
        return ", ".join([*parts, *[f"at {self.line}"] * (self.line not in ("", self.layer))])

    @property
    def verdict(self) -> str:
        wrong = {None: "", "both": "; both are wrong"}.get(self.wrong, f"; {self.wrong} is wrong")
        return CAUSES[self.cause] + wrong

    def __str__(self) -> str:
        lines = [f"{self.where}: {self.call}", f"cause: {self.verdict}", *self.evidence.splitlines()]
        lines += [f"in plain PyTorch: python {shlex.quote(self.script_file)}"] if self.script_file else []
        return "\n    ".join(lines)

    def _display(self) -> Iterator[display.Html]:
        yield display.verdict(
            f"They differ in {self.where}: {self.verdict}.", "bad" if self.wrong else "plain"
        )
        yield from self._details()

    def _details(self) -> Iterator[display.Html]:
        yield display.pairs([("call", self.call), ("evidence", self.evidence), ("script", self.script_file)])
        yield display.folded("the script that repeats it", display.code(self.script))


@dataclass(frozen=True)
class LayerDrift:
    layer: str
    phase: str
    drift: float  # the largest among its calls
    rounding: float  # what one of those calls may add


@dataclass(frozen=True)
class StepDrift:
    step: int
    median: float
    largest: float


@dataclass(frozen=True)
class Process:
    """The comparison of one rank."""

    rank: int | None
    first: Parting | None  # where they part by more than rounding
    origin: Parting | None  # where the first bit differs
    compared: int  # tensors
    unmatched: int  # those that only one side has
    steps: tuple[StepDrift, ...] = field(repr=False)
    layers_step: int = 0
    layers: tuple[LayerDrift, ...] = field(default=(), repr=False)  # of that step


@dataclass(frozen=True)
class Difference:
    subject: str
    a: str
    b: str


@dataclass(frozen=True)
class Comparison(display.Displayed):
    FORMAT = "repro.comparison"

    same: bool  # within rounding
    first: Parting | None
    processes: tuple[Process, ...]
    differences: tuple[Difference, ...] = ()  # between the stacks
    gaps: tuple[str, ...] = ()  # what could not be compared

    @property
    def _is_empty(self) -> bool:
        return not any(each.compared for each in self.processes)

    @property
    def headline(self) -> str:
        if self.first:
            return f"They part in {self.first.where}: {self.first.verdict}."
        if self._is_empty:
            return "Nothing could be compared." if self.gaps else "There was no call to compare."
        exact = not any(each.origin or each.unmatched for each in self.processes)
        head = "Every fingerprint is the same" if exact else "They are the same within rounding"
        return head + (", as far as they could be compared." if self.gaps else ".")

    def __str__(self) -> str:
        lines = [self.headline, *(f"{x.subject}: {x.a} in a, {x.b} in b" for x in self.differences)]
        for each in self.processes:
            rank = "" if each.rank is None else f"rank {each.rank}: "
            unmatched = f", and {each.unmatched:,} that only one side has" * bool(each.unmatched)
            lines.append(f"{rank}steps: {len(each.steps)}, tensors: {each.compared:,}{unmatched}")
            if each.origin and not (each.first and each.first.where == each.origin.where):
                lines.append(f"the first bit differs in {each.origin.where}: {each.origin.call}")
                lines[-1] += f"\n    {each.origin.evidence}"
            lines += [f"they part in {each.first}"] if each.first else []
        return "\n  ".join([*lines, *(f"not compared: {gap}" for gap in self.gaps)])

    def _display(self) -> Iterator[display.Html]:
        is_whole = self.same and not (self.gaps or self._is_empty)
        tone: display.Tone = "bad" if self.first else "good" if is_whole else "muted"
        yield display.verdict(self.headline, tone, *(f"Not compared: {gap}" for gap in self.gaps))
        yield from self.first._details() if self.first else ()
        yield display.listing(("what differs", "a", "b"), [(x.subject, x.a, x.b) for x in self.differences])
        for each in self.processes:
            rank = "" if each.rank is None else f"rank {each.rank}, "
            rows = [(x.layer, x.phase, f"{x.drift:.2g}", f"{x.rounding:.2g}") for x in each.layers]
            drift = display.table(("layer", "pass", "difference", "rounding"), rows)
            yield display.folded(f"each layer in {rank}step {each.layers_step}", drift)
