"""``repro bisect``: run one case under several versions, and find where its verdict changes.

Faults come and go, so equal verdicts at two versions say nothing of those between. Every version
runs, in the order of a bisection, so that the first few already outline the answer.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from repro.cases.runner import run_case, stack_of, torch_child
from repro.cases.target import Target
from repro.process.child import Environment
from repro.records import Case, RecordError, Result, Verdict, dumps, load, save
from repro.system.folders import cache_dir
from repro.system.loaded import Stack, release
from repro.versions import cache, packages
from repro.versions.environments import loading, torch_cuda, with_cudnn
from repro.versions.library import VersionError, agree, is_version


@dataclass(frozen=True)
class Candidate:
    label: str  # such as "cuDNN 9.14.0"
    prepare: Callable[[], Environment]  # it may download
    cudnn: str | None = None  # the version that must then really run


@dataclass(frozen=True)
class Step:
    label: str
    result: Result
    resumed: bool = False  # the result is that of an earlier, interrupted run


@dataclass(frozen=True)
class Window:
    """Consecutive versions that have the fault."""

    last_good: str | None  # None: the fault began at or before the oldest tested
    first_bad: str
    last_bad: str
    first_fixed: str | None  # None: the newest tested still has it

    def __str__(self) -> str:
        start = f"after {self.last_good}" if self.last_good else "at or before the oldest tested"
        end = f"First fixed: {self.first_fixed}, after {self.last_bad}."
        if self.first_fixed is None:
            end = f"Not fixed in {self.last_bad}, the newest tested."
        return f"First bad: {self.first_bad}, {start}. {end}"


@dataclass(frozen=True)
class Bisection:
    FORMAT = "repro.bisection"

    steps: tuple[Step, ...]  # oldest first
    windows: tuple[Window, ...]


def cudnn_candidates(base: Environment, versions: Sequence[str], download: bool) -> list[Candidate]:
    """The given versions or folders. By default all available, and with ``download`` each minor."""
    cuda = torch_cuda(base.python)
    available = cache.available("cudnn", cuda)
    named = [v for v in versions if not (download and is_version(v))]
    libraries = [cache.resolve("cudnn", version, cuda=cuda) for version in named] if versions else available
    found = {x.version: Candidate(str(x), partial(loading, base, x), x.version) for x in libraries}
    wanted = [version for version in versions if version not in named]
    if download and not versions and cuda is not None:
        wanted = list({release(v)[:2]: v for v in packages.published("cudnn", cuda)}.values())
    for version in wanted:
        if not any(agree(version, known) for known in found):
            found[version] = Candidate(f"cuDNN {version}", partial(with_cudnn, base, version, True), version)
    if not found:
        raise VersionError("no cuDNN is at hand: add --download, or see `repro versions --help`")
    return [found[version] for version in sorted(found, key=release)]


def python_candidates(pythons: Sequence[str]) -> list[Candidate]:
    """Whole environments, oldest first as they are given."""
    environments = [Environment(python) for python in pythons]
    return [Candidate(str(each.python), lambda each=each: each) for each in environments]  # type: ignore[misc]


def bisection_order(count: int) -> Iterator[int]:
    """Both ends, then the middles of ever smaller gaps."""
    yield from dict.fromkeys((0, count - 1)[:count])
    gaps = [(0, count - 1)]
    for low, high in gaps:
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]


def windows(steps: Sequence[Step]) -> Iterator[Window]:
    ran = [step for step in steps if step.result.verdict is not Verdict.NOT_RUN]
    labels, first = [step.label for step in ran], 0
    for bad, group in itertools.groupby(step.result.verdict is Verdict.AFFECTED for step in ran):
        end = first + len(list(group))
        if bad:
            before, after = labels[first - 1] if first else None, labels[end] if end < len(labels) else None
            yield Window(before, labels[first], labels[end - 1], after)
        first = end


def bisect(
    case: Case,
    candidates: Sequence[Candidate],
    device: str | None,
    timeout: float,
    show: Callable[[Step], None] = lambda _: None,
    restart: bool = False,
    target: Target | None = None,
) -> Bisection:
    """Run the case under each candidate. Verdicts stay on disk until all have run, so it can resume."""
    steps: dict[int, Step] = {}
    kept = []
    for index in bisection_order(len(candidates)):
        candidate, earlier = candidates[index], None
        try:
            with torch_child(candidate.prepare()) as child:
                stack = stack_of(child, device or case.device)
                kept.append(path := _verdict_file(case, stack, candidate.label, device, target))
                with contextlib.suppress(RecordError):  # there is no such file, or a damaged one
                    earlier = None if restart else load(Result, path)
                result = _confirmed(earlier or run_case(child, case, device, target, timeout), candidate)
        except VersionError as error:
            result = Result(case, Verdict.NOT_RUN, str(error))
        if result.verdict is not Verdict.NOT_RUN:
            save(result, path)
        steps[index] = Step(candidate.label, result, resumed=earlier is not None)
        show(steps[index])
    ordered = tuple(steps[index] for index in sorted(steps))
    if all(step.result.verdict is not Verdict.NOT_RUN for step in ordered):
        for path in kept:
            path.unlink(missing_ok=True)
    return Bisection(ordered, tuple(windows(ordered)))


def _confirmed(result: Result, candidate: Candidate) -> Result:
    """Turn the verdict into "not run" if the child ran another cuDNN than the one asked for."""
    ran = result.stack and result.stack.cudnn
    if not candidate.cudnn or result.verdict is Verdict.NOT_RUN or (ran and agree(candidate.cudnn, ran)):
        return result
    reason = f"{candidate.label} was asked for, but torch ran {f'cuDNN {ran}' if ran else 'no cuDNN'}"
    return replace(result, verdict=Verdict.NOT_RUN, reason=reason)


def _verdict_file(case: Case, stack: Stack, *options: object) -> Path:
    """Where a verdict is kept. The name depends on the case, the options, the stack, GPU and driver."""
    digest = hashlib.sha256(f"{dumps(case)}{dumps(stack)}{options}".encode()).hexdigest()
    return cache_dir() / "bisect" / f"{case.name}-{digest[:16]}.json"
