"""The comparison of a cluster's nodes as one HTML page."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from repro.batch import templates
from repro.cases.cluster import CASE, CaseOnNodes, Cluster, Group
from repro.display import counted
from repro.records import Verdict

_MOST_NAMES = 6  # of nodes in one line; the page shows the others on a click
_MOST_CASES = 3  # with one verdict that are each given a line; more are counted


@dataclass
class NotRun:
    """The cases that did not run for one reason. Its figures, such as the free memory, may vary."""

    reasons: dict[str, dict[str, None]] = field(default_factory=dict)  # each wording, and its nodes in order
    cases: dict[str, CaseOnNodes] = field(default_factory=dict)  # by label

    @property
    def reason(self) -> str:
        return next(iter(self.reasons))

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(node for nodes in self.reasons.values() for node in nodes))


def first_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def some(nodes: Sequence[str]) -> str:
    """How many nodes these are, and the first few names."""
    return f"{counted(len(nodes), 'node')}: {first_names(nodes)}"


def affected(cluster: Cluster) -> list[CaseOnNodes]:
    """The affected cases, the most widespread first, and models last."""
    cases = (each for each in cluster.cases if each.verdict is Verdict.AFFECTED)
    return sorted(cases, key=lambda each: (each.case.model, -len(each.nodes)))


def not_run(cluster: Cluster) -> list[NotRun]:
    """One for each reason, the most widespread first. A missing or a busy GPU stops many cases at once."""
    by_reason = defaultdict[str, NotRun](NotRun)
    for each in cluster.cases:
        for group in each.reasons if each.verdict is Verdict.NOT_RUN else ():
            alike = by_reason[re.sub(r"\d[\d.,]*( ?([kMGT]i?B|bytes))?", "0", group.value)]
            alike.reasons.setdefault(group.value, {}).update(dict.fromkeys(group.nodes))
            alike.cases[each.label] = each
    return sorted(by_reason.values(), key=lambda each: -len(each.nodes))


def merged(facts: Mapping[str, str]) -> list[tuple[list[str], str]]:
    """Subjects and their value, in order. Many cases with one verdict share an entry."""
    rows = defaultdict(list)
    for subject, value in facts.items():
        rows[CASE if subject.startswith(CASE) else subject, value].append(subject)
    return [
        (part, value)
        for (_, value), subjects in rows.items()
        for part in ([subjects] if len(subjects) > _MOST_CASES else [[each] for each in subjects])
    ]


def differences(cluster: Cluster) -> dict[tuple[Group, ...], list[str]]:
    """The subjects that divide the nodes in each way. A node with no GPU differs alike in every case."""
    subjects = defaultdict(list)
    for difference in cluster.differences:
        subjects[difference.groups].append(difference.subject)
    return subjects


def _has_verdict(cluster: Cluster) -> bool:
    """Whether any case was right on any node."""
    values = [*cluster.shared.values(), *(x.value for each in cluster.differences for x in each.groups)]
    return any(Verdict.NOT_AFFECTED.value in value for value in values)


def render(cluster: Cluster, unsearched: Sequence[str] = ()) -> str:
    """``unsearched`` are sentences about folders that could not be read."""
    days = sorted({node.day for node in cluster.nodes if node.day})
    return templates.render(
        "cluster.html.jinja",
        title="repro health check",
        headline=cluster.headline,
        cluster=cluster,
        affected=affected(cluster),
        not_run=not_run(cluster),
        differences=differences(cluster),
        unsearched=unsearched,
        days=" to ".join(dict.fromkeys(days[:1] + days[-1:])),
        has_verdict=_has_verdict(cluster),
        merged=merged,
        some=some,
        most_names=_MOST_NAMES,
    )
