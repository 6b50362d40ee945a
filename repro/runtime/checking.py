"""From an operator's call to what the oracle judges: a definition, or else the operator's own reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle import boxes
from repro.oracle.definitions import definition_of
from repro.oracle.interpreter import Interpreter, ThreadMode, family
from repro.oracle.judging import Formula, Subject
from repro.oracle.lazy import Evaluation
from repro.oracle.slabwise import MAX_SLAB, Slabwise
from repro.records import Args, TensorSpec
from repro.runtime import native, signature
from repro.runtime.labels import Cut
from repro.runtime.operation import Task, by_overload

if TYPE_CHECKING:
    from repro.runtime.operator import Operator

# Elements of the largest tensor, up to which a reference gets the whole call, so that a wrong cut shows.
UNCUT = 2**21
_TRIAL = 3  # places along an axis that may be a batch


def subject_of(operation: Operator, task: Task, outputs: Sequence[Any]) -> Subject:
    tensors = [x for x in tree_leaves([*task.args.values(), *outputs]) if isinstance(x, Tensor)]
    roundings = operation.roundings(task)
    if not roundings and len({x.dtype for x in tensors if x.is_floating_point()}) > 1:
        roundings = 1  # it casts what it moves
    formula = _defined(task) or _by_reference(operation, task, outputs, tensors)
    return Subject(formula, task.args, outputs, operation.judged(task), roundings)


def _defined(task: Task) -> Formula | None:
    if not task.name.startswith("aten."):
        return None
    name = family(signature.of(task.name).operator)
    definition = definition_of(name, task.args)
    return definition and functools.partial(definition, name)


def _by_reference(
    operation: Operator, task: Task, outputs: Sequence[Any], tensors: Sequence[Tensor]
) -> Formula:
    def widened(dtype: torch.dtype) -> torch.dtype:
        return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype

    def reference(slabs: Args) -> Any:
        device = next(
            (x.device for x in tree_leaves(dict(slabs)) if isinstance(x, Tensor)), tensors[0].device
        )
        blanks = tree_map_only(Tensor, lambda x: torch.empty(0, dtype=widened(x.dtype), device=device), outs)
        args = Args(tree_map_only(torch.dtype, widened, {**slabs, **blanks}))
        return operation.reference(Task(task.name, args))

    def formula(args: Args, evaluation: Evaluation) -> Any:
        return slabwise(Args({name: x for name, x in args.items() if name not in outs}), evaluation)

    outs, reading = {name: task.args[name] for name in operation.outs(task)}, operation.without_outs(task)
    on_cpu, cut = operation.reference_needs_cpu(task), None
    promotes = _promotes_integers(reading, outputs)
    temporaries = operation.temporaries(task)
    if max((x.numel() for x in tensors), default=0) * temporaries > UNCUT:
        cut = operation.cut(reading) or _batch_cut(reference, reading.args, outputs, operation.judged(task))
    cut = cut or Cut(*[()] * len(outputs))
    slabwise = Slabwise(
        reference, cut.operands, cut.results, cut.combine, cut.averaged, on_cpu, temporaries, promotes
    )
    return formula


def _promotes_integers(task: Task, outputs: Sequence[Any]) -> bool:
    """As ``sin`` does. Given integers, its reference would compute in float32."""
    given = [x for x in task.args.values() if isinstance(x, Tensor)]
    return (
        task.name.startswith("aten.")
        and torch.Tag.pointwise in signature.of(task.name).operator.tags
        and not any(x.is_floating_point() or x.is_complex() or x.dtype is torch.bool for x in given)
        and outputs[0].is_floating_point()
    )


def _batch_cut(reference: Any, args: Args, outputs: Sequence[Any], judged: set[str]) -> Cut | None:
    """For an operator that names no axes: its leading dimensions, if a trial shows them to be a batch."""
    later = tree_leaves(list(args.values())[1:])
    if any(isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64) for x in later):
        return None  # they may be offsets into a tensor, which not every kernel compares with a slab's size
    results = [x for x in outputs if x is not None]
    tensors = [x for x in tree_leaves([*results, *args.values()]) if isinstance(x, Tensor)]
    shape = max(tensors, key=Tensor.numel).shape
    fewest = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= boxes.slab(torch.device("cpu")))
    for count in range(fewest, 0, -1):

        def labels(x: Any, count: int = count) -> Any:
            batched = isinstance(x, Tensor) and x.shape[:count] == shape[:count]
            return [*range(count), *[None] * (x.dim() - count)] if batched else None

        operands = {name: labels(x) for name, x in args.items() if labels(x)}
        if operands and all(map(labels, results)):
            with Interpreter(judged) as interpreter:
                on_cpu = Evaluation(torch.device("cpu"), 0, interpreter, ())
                if _are_independent(reference, args, list(operands), shape[:count], on_cpu):
                    return Cut(*map(labels, outputs), **operands)
    return None


def _are_independent(
    reference: Any, args: Args, cut: list[str], batch: Sequence[int], ev: Evaluation
) -> bool:
    """Whether places at the end of the batch give the same values alone as with their neighbours."""

    def on(box: boxes.Box) -> list[Tensor]:
        slabs = {name: x[box] if name in cut else x for name, x in args.items()}
        if max(x.numel() for x in tree_leaves(slabs) if isinstance(x, Tensor)) > MAX_SLAB:
            raise ValueError
        return tree_leaves(reference(Args(tree_map_only(Tensor, ev.widen, slabs))))

    corner = tuple(slice(max(size - _TRIAL, 0), size) for size in batch)
    try:
        together = on(corner)
        for starts in ([piece.start for piece in corner], [piece.stop - 1 for piece in corner]):
            box = tuple(slice(at, at + 1) for at in starts)
            for whole, alone in zip(together, on(box), strict=True):
                part = None if whole is None else whole[boxes.relative(box, corner)]
                if part is not None and not (
                    part.shape == alone.shape and part.any() and torch.allclose(part, alone, equal_nan=True)
                ):
                    return False
    except (RuntimeError, ValueError, IndexError, AssertionError):  # its other arguments do not fit a slab
        return False
    return True


class ByDefinition(ThreadMode):
    """For a function's reference: runs each operator of the table by its definition, if it has one."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operation = kwargs or {}, by_overload.get(func.name())
        if signature.has_kernel(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        own = signature.of(func.name())
        task = Task(signature.name_of(func.name()), own.bind(args, kwargs))
        if not (
            operation and operation.rules and not func._schema.is_mutable and (formula := _defined(task))
        ):
            return func(*args, **kwargs)
        try:
            blanks = own(
                Args(tree_map_only(Tensor, lambda x: native.meta_tensor(TensorSpec.of(x)), dict(task.args)))
            )
        except NotImplementedError:  # its result's size depends on values
            return func(*args, **kwargs)
        device = next(x.device for x in tree_leaves(args) if isinstance(x, Tensor))
        results = tree_map_only(Tensor, lambda x: torch.zeros_like(x, device=device), blanks)
        outputs = operation.comparable(task, operation.outputs(task, results))  # type: ignore[attr-defined]
        evaluation = Evaluation(device, boxes.slab(device), Interpreter(), outputs)
        pairs = zip(outputs, formula(task.args, evaluation), strict=False)
        for result, values in [
            (x, array.whole()) for x, array in pairs if array and x is not None and x.numel()
        ]:
            result.copy_(values.reshape(result.shape))
        return results
