"""One process's record, read a step at a time."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from repro.records import RecordError, runs
from repro.records.runs import Header, Judgement, Part, Setting, Site

Key = tuple[int | None, int]  # a rank, and which of that rank's processes


class Step(NamedTuple):
    number: int
    first_row: int
    rows: np.ndarray


class Side:
    def __init__(self, parts: Iterable[Header | Part]) -> None:
        self._parts = parts
        self.host = ""
        self.sites: list[Site] = []
        self.judgements: dict[int, Judgement] = {}
        self.setting: Setting | None = None
        self.is_whole = False

    def steps(self) -> Iterator[Step]:
        count = 0
        for number, parts in itertools.groupby(self._read(), lambda part: part.notes.step):
            if len(rows := np.concatenate([part.rows for part in parts])):
                yield Step(number, count, rows)
                count += len(rows)

    def _read(self) -> Iterator[Part]:
        for part in self._parts:
            if isinstance(part, Header):
                self.host = part.host
                continue
            self.sites += part.notes.sites
            for each in part.notes.judgements:
                if each.finding or each.call not in self.judgements:
                    self.judgements[each.call] = each
            self.setting, self.is_whole = part.notes.setting or self.setting, part.notes.is_last
            yield part


def judgements_of(again: Path, first: Path) -> dict[int, Judgement]:
    """Those of a second run, for as long as it has made the same calls as the first."""
    second, original, last_call = Side(runs.read(again)), Side(runs.read(first)), 0
    for mine, theirs in zip(second.steps(), original.steps(), strict=False):
        calls = (
            [side.sites[n].operator for n in x.rows["site"]]
            for side, x in ((second, mine), (original, theirs))
        )
        if next(calls) != next(calls):
            break
        last_call = int(mine.rows["call"][-1])
    return {call: each for call, each in second.judgements.items() if call <= last_call}


def files_in(folder: Path) -> dict[Key, Path]:
    """A folder's records. The processes of one rank are in the order of their start."""
    if not folder.is_dir():
        raise RecordError(f"{folder} is no folder; expected one that `repro record --out` has written")
    if not (files := sorted(folder.glob(f"[!.]*{runs.SUFFIX}"))):  # macOS puts a hidden file beside a copy
        raise RecordError(f"{folder} holds no record; `repro record --out` writes one")
    found, counts = {}, Counter[int | None]()
    for _, rank, file in sorted((*_start_and_rank(file), file) for file in files):
        found[None if rank < 0 else rank, counts[rank]] = file
        counts[rank] += 1
    return found


def _start_and_rank(file: Path) -> tuple[float, int]:
    started = 0.0
    for part in runs.read(file):
        if isinstance(part, Header):
            started = part.started
        elif part.notes.setting and part.notes.setting.rank is not None:
            return started, part.notes.setting.rank
    return started, -1
