"""The part of ``repro report`` that compares nodes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from repro import records
from repro.batch.jobs import RECORD
from repro.cli.common import console, errors
from repro.cli.printing import STYLES, print_entry

_MOST_NAMES = 8  # on the terminal; the page has all


def report_nodes(folders: Sequence[Path], page: Path) -> bool:
    """Report on any JSON of ``repro check`` in these folders. True if they hold no notebook jobs too."""
    from repro.cases import cluster

    if not all(folder.is_dir() for folder in folders) or (found := cluster.gather(folders)) is None:
        return False
    has_jobs = any(next(folder.rglob(RECORD), None) for folder in folders)
    if str(page.with_suffix(".json").resolve()) in (node.file for node in found.nodes):
        raise ValueError(f"{page.with_suffix('.json')} is a node's checkup; expected another --out")
    if has_jobs:
        page = page.with_stem(f"{page.stem}-nodes")
    records.write_atomically(page, cluster.render(found))
    records.save(found, page.with_suffix(".json"))

    console.print(found.headline, style="bold")
    for node in found.nodes:
        if node.faults:
            print_entry(node.verdict.value, STYLES[node.verdict], node.name, *node.faults)
    for difference in found.differences:
        lines = (f"{group.value}: {_some(group.nodes)}" for group in difference.groups)
        print_entry("differs", "yellow", difference.subject, *lines)
    if not found.differences:
        console.print("The nodes do not differ.")
    for problem in found.problems:
        errors.print(f"not read: {problem}", style="yellow", soft_wrap=True)
    console.print(f"{page}\n{page.with_suffix('.json')}", soft_wrap=True)
    return not has_jobs


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
