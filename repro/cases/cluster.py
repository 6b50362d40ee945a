"""The checkups of many nodes, side by side: which nodes differ from the others, and in what."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from repro import records
from repro.cases.checkup import Checkup, Report
from repro.records import RecordError, Verdict
from repro.records.files import OtherFormat

_STACK_LABELS = ("GPU", "driver", "torch", "CUDA", "cuDNN", "Python")  # in lower case, fields of a Stack


@dataclass(frozen=True)
class Node:
    name: str  # its host name, or its file's where that is missing or not unique
    file: str
    verdict: Verdict
    faults: tuple[str, ...]  # each with its evidence and its fix
    not_run: tuple[str, ...]  # each with its reason


@dataclass(frozen=True)
class Group:
    value: str
    nodes: tuple[str, ...]  # with the device, where the devices of one node disagree


@dataclass(frozen=True)
class Difference:
    subject: str  # a part of the stack, or a case
    groups: tuple[Group, ...]  # the largest first


@dataclass(frozen=True)
class Cluster:
    FORMAT = "repro.cluster"

    nodes: tuple[Node, ...]
    differences: tuple[Difference, ...]
    shared: dict[str, str]  # what all nodes agree on
    problems: tuple[str, ...]  # files that do not open, such as the empty one of a node that died

    @property
    def headline(self) -> str:
        counts = Counter(node.verdict for node in self.nodes)
        verdicts = ", ".join(f"{counts[each]} {each.value}" for each in Verdict if counts[each])
        return f"{len(self.nodes)} node{'s' * (len(self.nodes) != 1)}: {verdicts}"


def gather(folders: Sequence[Path]) -> Cluster | None:
    """Compare the JSON files of ``repro check`` under these folders. None if there are none."""
    checkups, problems = {}, []
    for path in sorted({path.resolve() for folder in folders for path in folder.rglob("*.[jJ][sS][oO][nN]")}):
        try:
            checkups[path] = records.load(Checkup, path)
        except OtherFormat:
            continue
        except RecordError as error:
            problems.append(str(error))
    if not checkups:
        return None
    nodes, facts = [], {}
    for name, (path, checkup) in sorted(zip(_names(checkups), checkups.items(), strict=True)):
        nodes.append(_node(name, path, checkup))
        facts[name] = {checkup.place(report): _facts(report, checkup) for report in checkup.reports}
    subjects = dict.fromkeys(key for places in facts.values() for each in places.values() for key in each)
    groups = {subject: _groups(subject, facts) for subject in subjects}
    differences = (Difference(subject, each) for subject, each in groups.items() if len(each) > 1)
    shared = {subject: each[0].value for subject, each in groups.items() if len(each) == 1}
    return Cluster(tuple(nodes), tuple(differences), shared, tuple(problems))


def render(cluster: Cluster) -> str:
    page = Path(__file__).with_name("cluster.html.jinja").read_text("utf-8")
    template = jinja2.Template(page, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.render(cluster=cluster)


def _names(checkups: dict[Path, Checkup]) -> list[str]:
    """Each node's host name. Where that is not unique, as in containers, its file's name or else its path."""
    names = [checkup.host or path.stem for path, checkup in checkups.items()]
    for longer in (lambda path: path.stem, str):
        counts = Counter(names)
        names = [longer(p) if counts[name] > 1 else name for name, p in zip(names, checkups, strict=True)]
    return names


def _node(name: str, path: Path, checkup: Checkup) -> Node:
    faults, not_run = [], []
    for report in checkup.reports:
        where = f" on {checkup.place(report)}" if len(checkup.reports) > 1 else ""
        found = [(f.code, f.message, f.fix) for f in report.findings if f.severity == "fault"]
        for result in report.results:
            if result.verdict is Verdict.AFFECTED:
                found.append((result.case.name, result.reason, result.case.advice))
            elif result.verdict is Verdict.NOT_RUN:
                not_run.append(f"{result.case.name}{where}: {result.reason}")
        faults += [f"{what}{where}: {why}" + (f" Fix: {fix}" if fix else "") for what, why, fix in found]
    return Node(name, str(path), checkup.verdict or Verdict.NOT_RUN, tuple(faults), tuple(not_run))


def _facts(report: Report, checkup: Checkup) -> dict[str, str]:
    stack = report.stack
    return {
        **{label: getattr(stack, label.lower()) or "none" for label in _STACK_LABELS},
        "GPU memory": f"{stack.gpu_memory / 2**30:.0f} GiB" if stack.gpu_memory else "none",
        "GPUs checked": str(len({each.device for each in checkup.reports if each.stack.has_gpu})),
        "diagnosis": ", ".join(sorted(finding.code for finding in report.findings)) or "no findings",
        **{f"case {result.case.name}": result.verdict.value for result in report.results},
    }


def _groups(subject: str, facts: dict[str, dict[str, dict[str, str]]]) -> tuple[Group, ...]:
    """``facts`` are by node, then by device, then by subject."""
    by_value = defaultdict(list)
    for node, places in facts.items():
        values = {place: each.get(subject, "not checked") for place, each in places.items()}
        for value in dict.fromkeys(values.values()):
            having = [place for place in values if values[place] == value]
            by_value[value].append(node if len(having) == len(values) else f"{node} ({', '.join(having)})")
    groups = (Group(value, tuple(nodes)) for value, nodes in by_value.items())
    return tuple(sorted(groups, key=lambda group: -len(group.nodes)))
