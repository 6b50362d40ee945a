"""For an operator with no definition: along which axes its reference can run on slabs, and the formula.

Axes that the oracle does not know are found by trying the function on a corner of its arguments. A split's
own cut is only a suggestion here. If the reference trusted it, a wrong cut would agree with itself.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle import boxes, effects
from repro.oracle.definitions.others import by_itself
from repro.oracle.interpreter import Interpreter
from repro.oracle.lazy import Evaluation, wide_dtype
from repro.oracle.slabwise import MAX_SLAB, Slabwise, slabs_of
from repro.oracle.table import Formula, Reference, Results
from repro.records import Args, Call, Cut, signature

UNCUT = 2**21  # elements of the largest tensor, up to which a reference's function gets the whole call
_CORNER = 3  # places along each axis

Region = dict[Hashable, slice]
Function = Callable[[Args], Any]
Run = Callable[[Region], list[Any]]


def on_slabs(call: Call, outputs: Sequence[Any], reference: Reference, trials: Interpreter) -> Formula:
    """The reference's function as a formula. ``trials`` runs it while its cut is being tested."""
    tensors, reading = signature.tensors_of([*call.args.values(), *outputs]), effects.without_outs(call)
    outs = {name: call.args[name] for name in effects.outs(call)}

    def function(slabs: Args) -> Any:
        at = [*signature.tensors_of(slabs), *tensors][0].device
        blanks = tree_map_only(Tensor, lambda x: torch.empty(0, dtype=wide_dtype(x.dtype), device=at), outs)
        args = Args(tree_map_only(torch.dtype, wide_dtype, {**slabs, **blanks}))
        return (reference.function or by_itself)(Call(call.op, args))

    def formula(args: Args, ev: Evaluation) -> Results:
        def load(slab: Tensor) -> Tensor:
            wide = ev.widen(slab.double() if promotes else slab)
            return wide.cpu() if reference.on_cpu else wide

        args, labels = effects.without_outs(Call(call.op, args)).args, cut or Cut(*[()] * len(outputs))
        return Slabwise(function, labels, args, ev, ev.results, load, reference.temporaries).arrays()

    cut, promotes = None, _promotes_integers(reading, outputs)
    is_large = max((x.numel() for x in tensors), default=0) * reference.temporaries > UNCUT
    if is_large and not (cut := reference.cut(reading)):
        with trials:
            cut = _by_trial(function, reading.args, outputs, reference.suggested_cut(reading))
    return formula


def _promotes_integers(call: Call, outputs: Sequence[Any]) -> bool:
    """As ``sin`` does. Given integers, its reference would compute in float32."""
    given = [x for x in call.args.values() if isinstance(x, Tensor)]
    return (
        call.op.startswith("aten.")
        and torch.Tag.pointwise in signature.of(call.op).operator.tags
        and not any(x.is_floating_point() or x.is_complex() or x.dtype is torch.bool for x in given)
        and outputs[0].is_floating_point()
    )


def _by_trial(function: Function, args: Args, outputs: Sequence[Any], given: Cut | None) -> Cut | None:
    """The axes of the ``given`` cut that pass the trial, or else the leading dimensions that do."""
    for candidate in [given] if given else _leading(args, outputs):
        for far in (True, False):
            with contextlib.suppress(Exception):  # whatever goes wrong, these axes stay whole
                if cut := _tested(function, args, candidate, far):
                    return cut
    return None


def _leading(args: Args, outputs: Sequence[Any]) -> Iterator[Cut]:
    """Cuts along the leading dimensions, of all tensors that share them or of the input. Finest first."""
    if any(x.dtype in (torch.int32, torch.int64) for x in signature.tensors_of(list(args.values())[1:])):
        return  # they may be offsets into a tensor, which not every kernel compares with a slab's size
    shape = max(signature.tensors_of([*outputs, *args.values()]), key=Tensor.numel).shape
    most = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= boxes.slab(torch.device("cpu")))
    for count in range(most, 0, -1):
        alike = {key: x for key, x in args.items() if torch.is_tensor(x) and x.shape[:count] == shape[:count]}
        for names in dict.fromkeys([tuple(alike), tuple(alike.keys() & {"input", "grad_output"})]):
            yield Cut(**{name: [*range(count), *[None] * (alike[name].dim() - count)] for name in names})


def _tested(function: Function, args: Args, candidate: Cut, far: bool) -> Cut | None:
    def widened(x: Tensor) -> Tensor:
        if x.numel() > MAX_SLAB:
            raise MemoryError
        return x.detach().to("cpu", wide_dtype(x.dtype), copy=True)

    def run(box: Region) -> list[Any]:
        return tree_leaves(function(slabs_of(args, candidate, box, widened)))

    sizes = {axis: size for axis, size in candidate.extents(args).items() if size > 1}
    starts = {axis: max(size - _CORNER, 0) if far else 0 for axis, size in sizes.items()}
    corner = {axis: slice(start, min(start + _CORNER, sizes[axis])) for axis, start in starts.items()}
    whole = run(corner)
    if not any(x.any() for x in whole if x is not None):  # zeros would pass any trial
        return None
    dims = {}
    for axis in corner:
        with contextlib.suppress(Exception):
            dims[axis] = _dimensions(run, corner, axis, whole, candidate)
    axis_at = {(i, dim): axis for axis in reversed(dims) for i, dim in enumerate(dims[axis])}
    ranks = [None if x is None else x.dim() for x in whole]
    results = [None if n is None else [axis_at.get((i, d)) for d in range(n)] for i, n in enumerate(ranks)]
    kept = {name: _only(dims, args.get(name), labels) for name, labels in candidate.operands.items()}
    return Cut(*results, combine=candidate.combine, averaged=candidate.averaged, **kept) if dims else None


def _only(axes: Any, value: Any, labels: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_only(axes, None, each) for each in labels]
    return [axis if axis in axes else None for axis in labels]


def _dimensions(run: Run, corner: Region, axis: Hashable, whole: list[Any], cut: Cut) -> list[Any]:
    """For each result, its dimension along this axis, or None if its parts combine. Else it raises."""
    start, stop = corner[axis].start, corner[axis].stop
    parts = (run(corner | {axis: piece}) for piece in (slice(start, start + 1), slice(start + 1, stop)))
    found = []
    for both, one, rest in zip(whole, *parts, strict=True):
        dim = None if both is None else next((d for d, n in enumerate(both.shape) if one.shape[d] != n), None)
        if dim is not None:
            joined = torch.cat([one, rest], dim)
            torch.testing.assert_close((joined, both.shape[dim]), (both, stop - start), equal_nan=True)
        elif both is not None:
            shares = (1 / (stop - start), 1 - 1 / (stop - start)) if cut.averaged else (1, 1)
            torch.testing.assert_close(cut.combine(one * shares[0], rest * shares[1]), both, equal_nan=True)
        found.append(dim)
    return found
