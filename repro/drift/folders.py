"""Compares the records in two folders, rank by rank."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from repro.drift import causes, scanning, sides
from repro.drift.sides import Side
from repro.records import runs
from repro.records.comparison import Comparison, Difference, Process


def compare(
    a: Path, b: Path, judged_in: tuple[Path, Path] | None = None
) -> tuple[Comparison, list[causes.Reader]]:
    """With the reader of each of its processes. A ``RecordError`` says why a folder cannot be read.

    ``judged_in`` has the records of a second run of each side, which has judged more of its calls.
    """
    replays = [sides.files_in(each) for each in judged_in or ()]
    files, readers, gaps = (sides.files_in(a), sides.files_in(b)), [], []
    if len(files[0]) == len(files[1]) == 1:  # only one side may have started it as a rank
        files = files[0], dict(zip(files[0], files[1].values(), strict=True))
        replays = [dict(zip(files[0], each.values(), strict=False)) for each in replays]
    differences: list[Difference] = []
    for key in sorted({*files[0], *files[1]}, key=lambda each: (each[0] is None, each[0] or 0, each[1])):
        name = ("a process" if key[0] is None else f"rank {key[0]}") + f" (number {key[1] + 1})" * bool(
            key[1]
        )
        if key not in files[0] or key not in files[1]:
            gaps.append(f"only {'ab'[key in files[1]]} has {name}")
            continue
        both = [Side(runs.read(each[key])) for each in files]
        for side, own, again in zip(both, files, replays, strict=False):
            side.judgements = sides.judgements_of(again[key], own[key]) if key in again else {}
        scan, of = scanning.scan(*both), f" of {name}" * (len(files[0]) > 1)
        for label, side, extra in zip("ab", both, scan.extra_steps, strict=True):
            gaps += [f"the record{of} in {label} was cut off"] * (not side.is_whole)
            gaps += [f"{label} has more steps{of}: {extra}"] * bool(extra)
        differences += causes.differences(*both)
        readers.append(causes.Reader(scan, both[0], both[1], key[0]))
    processes = [_located(each.process(), [a, b, *(judged_in or ())]) for each in readers]
    parted = [(_order(x, reader), x.first) for x, reader in zip(processes, readers, strict=True) if x.first]
    first = min(parted, key=lambda each: each[0])[1] if parted else None
    found = Comparison(not first, first, tuple(processes), tuple(dict.fromkeys(differences)), tuple(gaps))
    return found, readers


def _located(process: Process, folders: list[Path]) -> Process:
    """A finding's script lies beside its record, which may have come from another machine."""
    if not (first := process.first) or not first.script_file:
        return process
    files = (folder / Path(first.script_file).name for folder in folders)
    return replace(
        process, first=replace(first, script_file=next((str(x) for x in files if x.is_file()), None))
    )


def _order(process: Process, reader: causes.Reader) -> tuple[int, bool, int]:
    """Within a step, the rank that only received a difference comes after the one that made it."""
    spot = reader.first()
    assert process.first and spot
    return process.first.step, spot.sites[0].kind == "received", spot.order
