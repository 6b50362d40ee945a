"""What happened when a case ran on one machine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from enum import Enum

from repro import display
from repro.records.case import Backend, Case
from repro.records.codec import OMIT_DEFAULT
from repro.system.loaded import Stack


class Verdict(str, Enum):
    AFFECTED = "affected"
    NOT_AFFECTED = "not affected"
    NOT_RUN = "not run"


TONES: Mapping[Verdict, display.Tone] = {
    Verdict.AFFECTED: "bad",
    Verdict.NOT_AFFECTED: "good",
    Verdict.NOT_RUN: "muted",
}


class Status(str, Enum):
    """How one run of one call ended."""

    RIGHT = "right"
    WRONG = "wrong"
    REFUSED = "refused"  # the call itself raised an error
    CRASHED = "crashed"  # the process died, or its CUDA context did
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"
    NOT_RUN = "not run"  # the call was never reached, or its result could not be checked


@dataclass(frozen=True)
class Trial:
    """One run of a trigger or a control."""

    status: Status
    detail: str = ""  # the evidence, or the error
    wrong_fraction: float | None = None
    first_wrong: tuple[int, ...] | None = None  # an index into the result
    milliseconds: float | None = None
    extra_bytes: int | None = None  # peak memory beyond the operands and the result
    free_bytes: int | None = None  # before the call; it steers cuDNN's choice of engine
    kernels: tuple[str, ...] = ()  # the longest-running first
    last_wrong: tuple[int, ...] | None = None
    spread: float | None = None  # of the timings: (slowest - fastest) / median
    stage: str = ""  # where a run with no result ended: "inputs", "compile", "call" or "check"

    def __str__(self) -> str:
        return f"{self.status.value}: {self.detail}" if self.detail else self.status.value


@dataclass(frozen=True)
class Measurement:
    """A figure that a report plots beside others of the same group."""

    group: str  # what was measured, such as "forward pass"
    label: str  # the variant, such as "channels-last"
    value: float
    unit: str


def model_note(case: Case) -> str:
    """To follow a case's title or its verdict."""
    return " (a model, not a fault of this machine)" if case.model else ""


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Result(display.Displayed):
    FORMAT = "repro.result"

    case: Case
    verdict: Verdict
    reason: str  # the evidence for the verdict, or why the case did not run
    stack: Stack | None = None  # of the process that ran the case
    device: str = "cpu"
    backend: Backend = "torch"
    trigger: Trial | None = None
    control: Trial | None = None
    measurements: tuple[Measurement, ...] = ()
    created: str = field(default_factory=_now)
    function: str = field(
        default="", metadata=OMIT_DEFAULT
    )  # that of `--op`, which ran in the backend's place

    @property
    def computed_by(self) -> str:
        """The backend, or somebody's "module:function". The verdict is about that alone."""
        return self.function or self.backend

    @property
    def tone(self) -> display.Tone:
        """A model of a fault says nothing about the machine, so it is neither green nor an alarm."""
        return "muted" if self.case.model else TONES[self.verdict]

    def __str__(self) -> str:
        return f"{self.case.name}: {self.verdict.value}{model_note(self.case)}; {self.reason}"

    def _display(self) -> Iterator[display.Html]:
        case = self.case
        yield display.verdict(f"{self.verdict.value.capitalize()}{model_note(case)}.", self.tone, self.reason)
        rows = [("fault", case.title), ("call", case.trigger), ("computed by", self.computed_by)]
        advice = [("fix", case.advice), ("report", case.source)] * (self.verdict is not Verdict.NOT_AFFECTED)
        yield display.pairs([*rows, *advice, *(self.stack.rows() if self.stack else ())])
