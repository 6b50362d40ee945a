"""A model of cuDecomp's fault: an X to Y transpose of bytes on a real MPI, with counts narrowed to int32.

Only one byte in a mebibyte is set and checked, so that most pages of the buffers are never real.
"""

from __future__ import annotations

import ctypes
import itertools
import math

import numpy as np
import psutil

from repro.pencil import counts, launcher, transports
from repro.pencil.agreement import agreement
from repro.pencil.geometry import Geometry, shape_of
from repro.records import PencilSetup, Status, Trial

MAX_ROWS = 4096
_MARKS = slice(None, None, 2**20)

Rows = list[tuple[int, int]]  # (x, y); a row runs along z


def _rows(geometry: Geometry, sender: int, receiver: int) -> Rows:
    xs, ys = geometry.box("y", receiver)[0], geometry.box("x", sender)[1]
    return list(itertools.product(range(xs.start, xs.stop), range(ys.start, ys.stop)))


def _messages(shape: list[int]) -> tuple[list[Rows], list[Rows]]:
    """What this rank sends to each other, and what it receives."""
    world = transports.world(60)
    geometry, ranks = Geometry(tuple(shape), (world.size, 1)), range(world.size)
    sent = [_rows(geometry, world.rank, peer) for peer in ranks]
    return sent, [_rows(geometry, peer, world.rank) for peer in ranks]


def _counts_and_offsets(blocks: list[Rows], length: int) -> tuple[list[int], list[int]]:
    sizes = [len(rows) * length for rows in blocks]
    return sizes, list(itertools.accumulate(sizes[:-1], initial=0))


def wrapped_transpose(shape: list[int]) -> Rows:
    """One rank's part. It gives the rows that arrived wrong."""
    from mpi4py import MPI

    sides, length = _messages(shape), shape[2]
    sent, expected = ([row for rows in side for row in rows] for side in sides)
    workspace = np.zeros((len(sent) + len(expected), length), np.uint8)  # one for both, as in cuDecomp
    for index, (x, y) in enumerate(sent):
        workspace[index, _MARKS] = 1 + (x * shape[1] + y) % 255
    arguments = []
    for buffer, side in zip(np.split(workspace, [len(sent)]), sides, strict=True):
        narrowed = [[ctypes.c_int32(n).value for n in values] for values in _counts_and_offsets(side, length)]
        arguments.append([buffer, tuple(narrowed), MPI.BYTE])
    MPI.COMM_WORLD.Alltoallv(*arguments)
    received = zip(expected, workspace[len(sent) :], strict=True)
    return [(x, y) for (x, y), row in received if (row[_MARKS] != 1 + (x * shape[1] + y) % 255).any()]


def refusals(shape: list[int], halo: int) -> dict[str, str]:
    """One rank's part of upstream's workaround, which checks each count. Every rank hears of a refusal."""
    world = transports.world(60)
    face = shape_of(Geometry(tuple(shape), (world.size, 1)).box("x", world.rank))[0] * shape[2]
    sides = [_counts_and_offsets(side, shape[2]) for side in _messages(shape)]
    needs = {"transpose": max(max(sizes + offsets) for sizes, offsets in sides)}
    needs[f"halos of width {halo}"] = halo * face
    outcomes = {}
    for name, largest in needs.items():
        try:
            with agreement(world):
                counts.narrow(largest, "a count or an offset")
            outcomes[name] = "accepted"
        except (OverflowError, RuntimeError) as error:
            outcomes[name] = f"refused {error}"
    return outcomes


def run(setup: PencilSetup, timeout: float) -> tuple[Trial, Rows]:
    rows, needed = setup.shape[0] * setup.shape[1], math.prod(setup.shape)
    if reason := launcher.missing_mpi():
        return Trial(Status.NOT_RUN, reason), []
    if rows > MAX_ROWS:
        reason = f"the first two extents make {rows:,} rows; the model takes {MAX_ROWS:,}"
        return Trial(Status.NOT_RUN, reason), []
    if needed + setup.ranks * 2**29 > (free := psutil.virtual_memory().available):
        reason = f"the array takes {needed / 2**30:.3g} GiB, and {free / 2**30:.3g} GiB are free"
        return Trial(Status.OUT_OF_MEMORY, reason), []
    try:
        job = f"{__name__}:wrapped_transpose"
        by_rank = launcher.launch(job, setup.ranks, setup.shape, mpi=True, timeout=timeout)
    except ChildProcessError as error:
        return Trial(Status.REFUSED, str(error).partition("\n")[0], stage="call"), []
    wrong = [(x, y) for each in by_rank for x, y in each]
    if not wrong:
        return Trial(Status.RIGHT, f"all {rows} rows arrived", 0.0), []
    hit = ", ".join(str(rank) for rank, each in enumerate(by_rank) if each)
    detail = f"MPI reported success, and {len(wrong)} of {rows} rows are wrong, on rank {hit}"
    return Trial(Status.WRONG, detail, len(wrong) / rows), wrong
