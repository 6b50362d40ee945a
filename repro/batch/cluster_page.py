"""The comparison of a cluster's nodes as one HTML page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from repro.batch import templates
from repro.cases.cluster import CaseOnNodes, Cluster, Group
from repro.display import counted
from repro.records import Verdict

_MOST_NAMES = 6  # of nodes in one line; the page shows the others on a click


def some(nodes: Sequence[str]) -> str:
    """How many nodes these are, and the first few names."""
    more = f" and {len(nodes) - _MOST_NAMES} more" if len(nodes) > _MOST_NAMES else ""
    return f"{counted(len(nodes), 'node')}: {', '.join(nodes[:_MOST_NAMES])}{more}"


def affected(cluster: Cluster) -> list[CaseOnNodes]:
    """The affected cases, the most widespread first, and models last."""
    cases = (each for each in cluster.cases if each.verdict is Verdict.AFFECTED)
    return sorted(cases, key=lambda each: (each.case.model, -len(each.nodes)))


def not_run(cluster: Cluster) -> dict[Group, list[CaseOnNodes]]:
    """The cases that did not run, by their reason and its nodes. A missing GPU stops many at once."""
    cases = defaultdict(list)
    for each in cluster.cases:
        for group in each.reasons if each.verdict is Verdict.NOT_RUN else ():
            cases[group].append(each)
    return cases


def differences(cluster: Cluster) -> dict[tuple[Group, ...], list[str]]:
    """The subjects that divide the nodes in each way. A node with no GPU differs alike in every case."""
    subjects = defaultdict(list)
    for difference in cluster.differences:
        subjects[difference.groups].append(difference.subject)
    return subjects


def render(cluster: Cluster, unsearched: Sequence[str] = ()) -> str:
    """``unsearched`` are sentences about folders that could not be read."""
    return templates.render(
        "cluster.html.jinja",
        title="repro health check",
        headline=cluster.headline,
        cluster=cluster,
        affected=affected(cluster),
        not_run=not_run(cluster),
        differences=differences(cluster),
        unsearched=unsearched,
        some=some,
        most_names=_MOST_NAMES,
    )
