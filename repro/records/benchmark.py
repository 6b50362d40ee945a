"""What ``repro bench`` measured."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean

from repro.records.codec import OMIT_DEFAULT
from repro.records.summary import Summary
from repro.system.loaded import Stack
from repro.system.timing import Timing


@dataclass(frozen=True)
class Outcome:
    """One of our backends on one row."""

    timing: Timing
    exact: bool
    extra_bytes: int | None = None  # peak GPU memory beyond the operands and the results
    detail: str = ""  # what was wrong


@dataclass(frozen=True)
class Row:
    name: str
    group: str  # the rows of one mean, such as "forward, NCDHW"
    call: str
    floor: float | None = None  # milliseconds that memory and arithmetic allow
    peers: dict[str, Timing] = field(default_factory=dict)  # such as torch's "eager" and "compiled"
    ours: dict[str, Outcome] = field(default_factory=dict)  # by backend
    kernel: str = ""  # the native one
    auto: str = ""  # the backend that "auto" takes
    problem: str = ""  # why the row, or part of it, did not run
    # The host's milliseconds in the first call, by peer and backend. That call plans, and may tune.
    first_calls: dict[str, float] = field(default_factory=dict, metadata=OMIT_DEFAULT)

    @property
    def peer_best(self) -> float | None:
        return min((timing.median for timing in self.peers.values()), default=None)

    def speedup(self, backend: str) -> float | None:
        ours = self.ours.get(backend)
        return self.peer_best / ours.timing.median if ours and ours.exact and self.peer_best else None

    def of_floor(self, backend: str) -> float | None:
        """The share of the hardware's limit that a backend reaches."""
        ours = self.ours.get(backend)
        return self.floor / ours.timing.median if ours and ours.exact and self.floor else None


@dataclass(frozen=True)
class Mean:
    """Geometric, over the rows of a group that ran and were exact."""

    group: str
    backend: str
    rows: int
    speedup: float
    worst_speedup: float
    of_floor: float | None = None
    worst_of_floor: float | None = None

    @classmethod
    def of(cls, group: str, backend: str, rows: Iterable[Row]) -> Mean | None:
        rows = list(rows)
        if not (speedups := [speedup for row in rows if (speedup := row.speedup(backend))]):
            return None
        shares = [share for row in rows if row.speedup(backend) and (share := row.of_floor(backend))]
        of_floor = (geometric_mean(shares), min(shares)) if shares else (None, None)
        return cls(group, backend, len(speedups), geometric_mean(speedups), min(speedups), *of_floor)


@dataclass(frozen=True)
class Benchmark:
    FORMAT = "repro.benchmark"

    stack: Stack
    rows: tuple[Row, ...]
    means: tuple[Mean, ...] = ()
    tier: str | None = None  # the family of kernels that was forced
    shared_kb: int | None = field(default=None, metadata=OMIT_DEFAULT)  # the shared memory that was imposed
    tf32: bool = field(default=True, metadata=OMIT_DEFAULT)  # whether float32 ran as TF32


@dataclass(frozen=True)
class ModelRun:
    """One way to run a model: "eager", "fast", "compiled" or "both"."""

    timing: Timing
    first_call: float  # milliseconds, with turning the guard on and compiling
    peak_bytes: int | None  # GPU memory beyond the model and its inputs
    difference: float  # from eager torch: the norm of the difference, over that of the result
    error: float | None = None  # the same, from the model in float32
    kernels: dict[str, float] = field(default_factory=dict)  # milliseconds in each, the longest first
    summary: Summary | None = None  # the guard's, after the first call


@dataclass(frozen=True)
class ModelRow:
    name: str
    step: str = ""  # what is timed, in words
    runs: dict[str, ModelRun] = field(default_factory=dict)  # by way
    problem: str = ""  # why the model, or one way, did not run

    def speedup(self, way: str, over: str = "eager") -> float | None:
        known = way in self.runs and over in self.runs
        return self.runs[over].timing.median / self.runs[way].timing.median if known else None


@dataclass(frozen=True)
class ModelBenchmark:
    FORMAT = "repro.model-benchmark"

    stack: Stack
    rows: tuple[ModelRow, ...]
