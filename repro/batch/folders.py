"""Finding the jobs and the nodes' checkups under some folders, behind symbolic links too."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from repro.batch.jobs import NOTEBOOK, RECORD, UNFINISHED

_JOB_FILES = (RECORD, UNFINISHED + RECORD, UNFINISHED + NOTEBOOK)


@dataclass(frozen=True)
class Contents:
    jobs: list[Path] = field(default_factory=list)  # the folder of each
    documents: list[Path] = field(default_factory=list)  # all other JSON files
    problems: list[str] = field(default_factory=list)  # places that could not be searched


def search(folders: Sequence[Path]) -> Contents:
    """What several paths lead to is found once."""
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder")
    found, seen = Contents(), set[str]()

    def is_new(path: Path) -> bool:
        count = len(seen)
        seen.add(os.path.realpath(path))
        return len(seen) > count

    def unreadable(error: OSError) -> None:
        found.problems.append(f"The folder {error.filename} could not be read: {error.strerror}.")

    for root in filter(is_new, (folder.resolve() for folder in folders)):
        for name, inner, files in os.walk(root, onerror=unreadable, followlinks=True):
            here = Path(name)
            # A link to a folder above is a loop, and would also take in all that lies beside this one.
            below = (here / each for each in sorted(inner) if (here / each).resolve() not in here.parents)
            inner[:] = [path.name for path in below if is_new(path)]
            if any(each in files for each in _JOB_FILES):
                found.jobs.append(here)
            for path in (here / each for each in sorted(files) if each not in _JOB_FILES):
                if path.suffix.lower() == ".json" and is_new(path):
                    found.documents.append(path)
                elif path.is_symlink() and not os.path.exists(path):
                    found.problems.append(f"The link {path} leads to {path.readlink()}, which is missing.")
    return found
