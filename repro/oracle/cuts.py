"""Along which axes a function can run on slabs, found by trying it on a corner of its arguments.

A split's own cut is only a suggestion here. If the reference trusted it, a wrong cut would agree with itself.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves
from repro.oracle import boxes
from repro.oracle.slabwise import MAX_SLAB, slab_of
from repro.records import Args, Cut, signature

_CORNER = 3  # places along each axis

Run = Callable[[dict[Hashable, slice]], list[Any]]


def by_trial(
    function: Callable[[Args], Any], args: Args, outputs: Sequence[Any], given: Cut | None
) -> Cut | None:
    """The axes of the ``given`` cut that pass the trial, or else the leading dimensions that do."""
    for candidate in [given] if given else _leading(args, outputs):
        for far in (True, False):
            with contextlib.suppress(Exception):  # whatever goes wrong, these axes stay whole
                if cut := _tested(function, args, candidate, far):
                    return cut
    return None


def _leading(args: Args, outputs: Sequence[Any]) -> Iterator[Cut]:
    """As many dimensions as a slab needs, of all tensors that have them or of the input alone. Then fewer."""
    if any(x.dtype in (torch.int32, torch.int64) for x in signature.tensors_of(list(args.values())[1:])):
        return  # they may be offsets into a tensor, which not every kernel compares with a slab's size
    shape = max(signature.tensors_of([*outputs, *args.values()]), key=Tensor.numel).shape
    most = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= boxes.slab(torch.device("cpu")))
    for count in range(most, 0, -1):
        alike = {
            name: x for name, x in args.items() if isinstance(x, Tensor) and x.shape[:count] == shape[:count]
        }
        for names in dict.fromkeys([tuple(alike), tuple(alike.keys() & {"input", "grad_output"})]):
            yield Cut(**{name: [*range(count), *[None] * (alike[name].dim() - count)] for name in names})


def _tested(function: Callable[[Args], Any], args: Args, candidate: Cut, far: bool) -> Cut | None:
    def widened(x: Tensor) -> Tensor:
        if x.numel() > MAX_SLAB:
            raise MemoryError
        wide = torch.complex128 if x.is_complex() else torch.float64 if x.is_floating_point() else x.dtype
        return x.detach().to("cpu", wide, copy=True)

    def run(box: dict[Hashable, slice]) -> list[Any]:
        slabs = {name: slab_of(x, candidate.operands.get(name), box, widened) for name, x in args.items()}
        return tree_leaves(function(Args(slabs)))

    sizes = {axis: size for axis, size in candidate.extents(args).items() if size > 1}
    corner = {
        axis: slice(max(n - _CORNER, 0), n) if far else slice(0, min(n, _CORNER)) for axis, n in sizes.items()
    }
    whole = run(corner)
    if not any(x.any() for x in whole if x is not None):  # zeros would pass any trial
        return None
    dims = {}
    for axis in corner:
        with contextlib.suppress(Exception):
            dims[axis] = _dimensions(run, corner, axis, whole, candidate)
    results = [
        None
        if x is None
        else [next((axis for axis in dims if dims[axis][i] == dim), None) for dim in range(x.dim())]
        for i, x in enumerate(whole)
    ]
    kept = {name: _only(dims, args.get(name), labels) for name, labels in candidate.operands.items()}
    return Cut(*results, combine=candidate.combine, averaged=candidate.averaged, **kept) if dims else None


def _only(axes: Any, value: Any, labels: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_only(axes, None, each) for each in labels]
    return [axis if axis in axes else None for axis in labels]


def _dimensions(
    run: Run, corner: dict[Hashable, slice], axis: Hashable, whole: list[Any], cut: Cut
) -> list[Any]:
    """For each result, its dimension along this axis, or None if its parts combine. Else it raises."""
    start, stop = corner[axis].start, corner[axis].stop
    parts = (run(corner | {axis: piece}) for piece in (slice(start, start + 1), slice(start + 1, stop)))
    found = []
    for both, one, rest in zip(whole, *parts, strict=True):
        dim = None if both is None else next((d for d, n in enumerate(both.shape) if one.shape[d] != n), None)
        if dim is not None:
            torch.testing.assert_close(
                (torch.cat([one, rest], dim), both.shape[dim]), (both, stop - start), equal_nan=True
            )
        elif both is not None:
            shares = (1 / (stop - start), 1 - 1 / (stop - start)) if cut.averaged else (1, 1)
            torch.testing.assert_close(cut.combine(one * shares[0], rest * shares[1]), both, equal_nan=True)
        found.append(dim)
    return found
