"""The checkups of many nodes, side by side: which nodes differ from the others, and in what."""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import TypeVar

from repro import records
from repro.cases import subjects
from repro.cases.checkup import Checkup, Report
from repro.cases.subjects import Subject
from repro.records import Case, RecordError, Verdict
from repro.records.codec import OMIT_DEFAULT
from repro.records.files import OtherFormat
from repro.system.diagnosis import Finding

T = TypeVar("T", bound=Hashable)

_STACK_LABELS = ("GPU", "driver", "torch", "CUDA", "cuDNN", "Python")  # in lower case, fields of a Stack
CASE = "case "  # before a case's label, where it is a subject beside the parts of the stack
_LEFT_OUT = "this node's check left out cases that most nodes have"


@dataclass(frozen=True)
class Node:
    name: str  # its host name, or its file's where that is missing or not unique
    file: str
    verdict: Verdict
    faults: tuple[str, ...]  # each with its evidence and its fix
    not_run: tuple[str, ...]  # each with its reason
    day: str = field(default="", metadata=OMIT_DEFAULT)  # of its last result, in UTC


@dataclass(frozen=True)
class Group:
    value: str
    nodes: tuple[str, ...]  # with the device, where the devices of one node disagree


@dataclass(frozen=True)
class Difference:
    subject: str  # a part of the stack, or a case
    groups: tuple[Group, ...]  # the largest first


@dataclass(frozen=True)
class CaseOnNodes:
    """A case that is affected, or that did not run, with all the nodes on which that is so."""

    label: str
    case: Case
    backend: str
    verdict: Verdict
    nodes: tuple[str, ...]
    reasons: tuple[Group, ...]


@dataclass(frozen=True)
class FindingOnNodes:
    finding: Finding
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class LikeNodes:
    """Nodes that agree in every subject."""

    verdict: Verdict
    nodes: tuple[str, ...]
    traits: dict[str, str]  # the subjects in which they differ from most nodes


@dataclass(frozen=True)
class Doubt:
    """Why the verdicts of some nodes may not describe torch on all of each node, as it is now."""

    label: str  # to follow "nodes with"
    text: str
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Cluster:
    FORMAT = "repro.cluster"

    nodes: tuple[Node, ...]
    differences: tuple[Difference, ...]
    shared: dict[str, str]  # what all nodes agree on
    problems: tuple[str, ...]  # why each file of `dead` does not open
    dead: dict[str, str] = field(default_factory=dict)  # the file of each node that left no readable result
    cases: tuple[CaseOnNodes, ...] = ()
    findings: tuple[FindingOnNodes, ...] = ()
    alike: tuple[LikeNodes, ...] = ()
    doubts: tuple[Doubt, ...] = field(default=(), metadata=OMIT_DEFAULT)

    @property
    def headline(self) -> str:
        verdicts, total = Counter(node.verdict for node in self.nodes), len(self.nodes) + len(self.dead)
        counts = {"dead or unreadable": len(self.dead), **{each.value: verdicts[each] for each in Verdict}}
        listed = ", ".join(f"{n} {k}" for k, n in counts.items() if n)
        doubts = "".join(f"; {len(each.nodes)} with {each.label}" for each in self.doubts)
        return f"{total} node{'s' * (total != 1)}: {listed}{doubts}"


@dataclass(frozen=True)
class _Device:
    """One GPU of a node, under one interpreter."""

    place: str
    report: Report
    facts: dict[str, str]  # by subject

    def fact(self, subject: str) -> str:
        return self.facts.get(subject, "not checked")


_Devices = Mapping[str, Sequence[_Device]]  # by node


def load(files: Sequence[Path]) -> tuple[dict[Path, Checkup], dict[Path, str]]:
    """The checkups among these JSON files, and the error of each file that may be one and does not open."""
    checkups, errors = {}, {}
    for path in files:
        try:
            checkups[path] = records.load(Checkup, path)
        except OtherFormat:
            continue
        except RecordError as error:
            start = None
            with contextlib.suppress(OSError), path.open("rb") as file:
                start = file.read(100)
            if not re.match(rb'\s*{\s*"format": "repro\.(?!checkup")[\w-]+"', start or b""):
                errors[path] = f"{path}: is empty" if start == b"" else str(error)
    return checkups, errors


def compare(checkups: Mapping[Path, Checkup], errors: Mapping[Path, str]) -> Cluster:
    """The arguments are what ``load`` gives."""
    paths = [*checkups, *errors]
    # Host names repeat in containers.
    hosts = [checkups[path].host or path.stem if path in checkups else path.stem for path in paths]
    names = subjects.distinct(hosts, [path.stem for path in paths], [str(path) for path in paths])
    files = dict(sorted(zip(names, paths, strict=True), key=lambda pair: _in_natural_order(pair[0])))
    alive = _with_usual_cases({name: checkups[path] for name, path in files.items() if path in checkups})
    dead = {name: path for name, path in files.items() if path in errors}
    labels = subjects.labels(r for each in alive.values() for report in each.reports for r in report.results)
    nodes = tuple(_node(name, files[name], checkup, labels) for name, checkup in alive.items())
    devices = {
        name: [_Device(checkup.place(each), each, _facts(each, checkup, labels)) for each in checkup.reports]
        for name, checkup in alive.items()
    }
    compared = dict.fromkeys(subject for each in devices.values() for one in each for subject in one.facts)
    groups = {subject: _values(devices, subject) for subject in compared}
    differences = tuple(Difference(subject, each) for subject, each in groups.items() if len(each) > 1)
    findings = (FindingOnNodes(*pair) for pair in _where(devices, lambda one: one.report.findings).items())
    return Cluster(
        nodes,
        differences,
        {subject: each[0].value for subject, each in groups.items() if len(each) == 1},
        tuple(errors[path] for path in dead.values()),
        {name: str(path) for name, path in dead.items()},
        tuple(_cases(devices, labels)),
        tuple(sorted(findings, key=lambda each: each.finding.severity != "fault")),
        _alike(nodes, devices, differences),
        tuple(each for each in (_old_results(nodes), _fewer_gpus(alive), _not_torch(alive)) if each.nodes),
    )


def _with_usual_cases(checkups: Mapping[str, Checkup]) -> dict[str, Checkup]:
    """A case that most nodes have counts as not run on the others, which must not pass for healthy."""
    own = {
        name: {Subject.of(r): r for report in each.reports for r in report.results if not r.case.model}
        for name, each in checkups.items()
    }
    counts = Counter(subject for results in own.values() for subject in results)
    usual = {s: r for results in own.values() for s, r in results.items() if 2 * counts[s] > len(own)}
    completed = {}
    for name, checkup in checkups.items():
        added = tuple(
            replace(result, verdict=Verdict.NOT_RUN, reason=_LEFT_OUT, created="")
            for subject, result in usual.items()
            if subject not in own[name]
        )
        reports = tuple(replace(each, results=each.results + added) for each in checkup.reports)
        completed[name] = replace(checkup, reports=reports)
    return completed


def _last_day(checkup: Checkup) -> str:
    days = []
    for result in (each for report in checkup.reports for each in report.results):
        with contextlib.suppress(ValueError):  # the file may hold any text
            days.append(date.fromisoformat(result.created[:10]))
    return max(days).isoformat() if days else ""


def _old_results(nodes: Sequence[Node]) -> Doubt:
    """Checks that ran together may fall on both sides of midnight, so one day does not count."""
    days = {node.name: date.fromisoformat(node.day) for node in nodes if node.day}
    newest = max(days.values(), default=date.min)
    text = (
        f"These were last checked two or more days before the newest result, of {newest}. "
        "A node that is down keeps its old file, so check them again."
    )
    return Doubt("an old result", text, tuple(name for name, day in days.items() if (newest - day).days > 1))


def _not_torch(checkups: Mapping[str, Checkup]) -> Doubt:
    def is_doubtful(checkup: Checkup) -> bool:
        results = (each for report in checkup.reports for each in report.results)
        backends = {each.computed_by for each in results if each.verdict is not Verdict.NOT_RUN}
        return bool(backends) and "torch" not in backends

    text = "These ran their cases only under the guard, with another backend or with a function of yours."
    return Doubt("no verdict on plain torch", text, tuple(x for x in checkups if is_doubtful(checkups[x])))


def _gpus(checkup: Checkup) -> dict[str, str | None]:
    """The model of each GPU that was checked, by its device."""
    return {each.device: each.stack.gpu for each in checkup.reports if each.stack.has_gpu}


def _fewer_gpus(checkups: Mapping[str, Checkup]) -> Doubt:
    gpus = {name: list(_gpus(each).values()) for name, each in checkups.items()}
    counts = defaultdict[str | None, Counter[int]](Counter)
    for models in filter(None, gpus.values()):
        counts[models[0]][len(models)] += 1
    usual = {model: max((nodes, n) for n, nodes in each.items())[1] for model, each in counts.items()}
    text = (
        "These checked fewer GPUs than is usual for nodes with that GPU. "
        "One may have vanished, or the check ran without `--device all`."
    )
    return Doubt("fewer GPUs", text, tuple(name for name, x in gpus.items() if x and len(x) < usual[x[0]]))


def _in_natural_order(name: str) -> str:
    """A key that sorts node2 before node10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)


def _node(name: str, path: Path, checkup: Checkup, labels: Mapping[Subject, str]) -> Node:
    faults, not_run, ran = [], [], False
    for report in checkup.reports:
        where = f" on {checkup.place(report)}" if len(checkup.reports) > 1 else ""
        found = [(f.code, f.message, f.fix) for f in report.findings if f.severity == "fault"]
        for result in report.results:
            label = labels[Subject.of(result)]
            if result.verdict is Verdict.NOT_RUN:
                not_run.append(f"{label}{where}: {result.reason}")
            elif not result.case.model:  # which says nothing about the node
                ran = True
                if result.verdict is Verdict.AFFECTED:
                    found.append((label, result.reason, result.case.advice))
        faults += [f"{what}{where}: {why}" + (f" Fix: {fix}" if fix else "") for what, why, fix in found]
    clear = Verdict.NOT_AFFECTED if ran and not not_run else Verdict.NOT_RUN
    verdict = Verdict.AFFECTED if faults else clear
    return Node(name, str(path), verdict, tuple(faults), tuple(not_run), _last_day(checkup))


def _facts(report: Report, checkup: Checkup, labels: Mapping[Subject, str]) -> dict[str, str]:
    stack, verdicts = report.stack, defaultdict(set)
    for result in report.results:
        verdicts[labels[Subject.of(result)]].add(result.verdict.value)
    return {
        **{label: getattr(stack, label.lower()) or "none" for label in _STACK_LABELS},
        "GPU memory": f"{stack.gpu_memory / 2**30:.0f} GiB" if stack.gpu_memory else "none",
        "GPUs checked": str(len(_gpus(checkup))),
        "diagnosis": ", ".join(sorted(finding.code for finding in report.findings)) or "no findings",
        **{CASE + label: " / ".join(sorted(each)) for label, each in verdicts.items()},
    }


def _where(devices: _Devices, values_of: Callable[[_Device], Iterable[T]]) -> dict[T, tuple[str, ...]]:
    """The nodes that have each value. A node's devices are named if only some of them have it."""
    nodes = defaultdict(list)
    for name, own in devices.items():
        places = defaultdict(list)
        for device in own:
            for value in dict.fromkeys(values_of(device)):
                places[value].append(device.place)
        for value, some in places.items():
            nodes[value].append(name if len(some) == len(own) else f"{name} ({', '.join(some)})")
    return {value: tuple(names) for value, names in nodes.items()}


def _values(devices: _Devices, subject: str) -> tuple[Group, ...]:
    return _groups(_where(devices, lambda device: [device.fact(subject)]))


def _groups(nodes: Mapping[str, tuple[str, ...]]) -> tuple[Group, ...]:
    return tuple(sorted((Group(*pair) for pair in nodes.items()), key=lambda group: -len(group.nodes)))


def _cases(devices: _Devices, labels: Mapping[Subject, str]) -> Iterator[CaseOnNodes]:
    def outcomes(device: _Device) -> list[tuple[tuple[Subject, Verdict], str]]:
        notable = (each for each in device.report.results if each.verdict is not Verdict.NOT_AFFECTED)
        return [((Subject.of(each), each.verdict), each.reason) for each in notable]

    reasons = defaultdict[tuple[Subject, Verdict], dict[str, tuple[str, ...]]](dict)
    for (outcome, reason), nodes in _where(devices, outcomes).items():
        reasons[outcome][reason] = nodes
    for (subject, verdict), nodes in _where(devices, lambda device: dict(outcomes(device))).items():
        why = _groups(reasons[subject, verdict])
        yield CaseOnNodes(labels[subject], subject.case, subject.backend, verdict, nodes, why)


def _alike(
    nodes: Sequence[Node], devices: _Devices, differences: Sequence[Difference]
) -> tuple[LikeNodes, ...]:
    """Affected nodes come first, and healthy ones last."""
    kinds = defaultdict(list)
    for node in nodes:
        traits = []
        for each in differences:
            values = " / ".join(sorted({device.fact(each.subject) for device in devices[node.name]}))
            if values != each.groups[0].value:
                traits.append((each.subject, values or "not checked"))
        kinds[node.verdict, tuple(traits)].append(node.name)
    order = (Verdict.AFFECTED, Verdict.NOT_RUN, Verdict.NOT_AFFECTED)
    alike = (LikeNodes(verdict, tuple(names), dict(traits)) for (verdict, traits), names in kinds.items())
    return tuple(sorted(alike, key=lambda each: (order.index(each.verdict), -len(each.nodes))))
