"""Halo exchange. The axes take turns, each with the halos of those before it, which fills the corners."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from repro.pencil.geometry import Neighbours
from repro.pencil.transports.base import Exchange, Transport
from repro.pencil.workspace import move


class Shift(NamedTuple):
    """Every rank sends its edge one way, and gets its halo from the other."""

    edge: Tensor
    to: int | None
    halo: Tensor
    origin: int | None


def interior(padded: Tensor, widths: Sequence[int]) -> Tensor:
    return padded[tuple(slice(width, size - width) for size, width in zip(padded.shape, widths, strict=True))]


def shifts(padded: Tensor, widths: Sequence[int], neighbours: Iterable[Neighbours]) -> Iterator[Shift]:
    for axis, (width, (below, above)) in enumerate(zip(widths, neighbours, strict=True)):
        if width == 0 or (below is None and above is None):
            continue
        size = padded.shape[axis] - 2 * width
        yield Shift(padded.narrow(axis, size, width), above, padded.narrow(axis, 0, width), below)
        yield Shift(padded.narrow(axis, width, width), below, padded.narrow(axis, size + width, width), above)


def _prepare(transport: Transport, shift: Shift) -> Callable[[], None]:
    if shift.to == transport.world.rank:
        return lambda: move(shift.edge, shift.halo)
    sends = {} if shift.to is None else {shift.to: shift.edge}
    return transport.prepare(Exchange(sends, {} if shift.origin is None else {shift.origin: shift.halo}))


def prepare(transport: Transport, steps: list[Shift]) -> Callable[[], None]:
    for shift in steps:  # allocate the largest workspace now, so that a failure reaches all ranks
        _prepare(transport, shift)

    def run() -> None:
        for shift in steps:
            _prepare(transport, shift)()

    return run


def add_back(transport: Transport, steps: list[Shift]) -> None:
    """The adjoint: each halo is added to the edge that it was copied from, and cleared."""
    for shift in reversed(steps):
        arrived = torch.zeros_like(shift.edge)
        _prepare(transport, Shift(shift.halo, shift.origin, arrived, shift.to))()
        if shift.origin is not None:
            shift.halo.zero_()
        shift.edge.add_(arrived)
