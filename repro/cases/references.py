"""Checking a call against a function of the user's, which is run in float64 on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle import CannotCheck
from repro.oracle.slabwise import MAX_SLAB
from repro.records import Args
from repro.runtime.checking import UNCUT
from repro.runtime.labels import Cut
from repro.runtime.operation import Operation, Task
from repro.runtime.operator import Operator, tensors_of

_PROBE = 3  # places along each dimension


def _widened(args: Args) -> Args:
    def wide(x: Tensor) -> Tensor:
        return x.detach().to("cpu", torch.float64 if x.is_floating_point() else x.dtype, copy=True)

    return Args(tree_map_only(Tensor, wide, dict(args)))


class Referenced(Operator):
    """``base`` describes the calls, and ``compute`` gives their right results."""

    def __init__(self, base: Operation, compute: Callable[[Args], Any]) -> None:
        self._base, self._compute = base, compute

    def outs(self, task: Task) -> Sequence[str]:
        return ()

    def judged(self, task: Task) -> set[str]:
        return set()

    def roundings(self, task: Task) -> float:
        return 8

    def reference(self, task: Task) -> Any:
        with torch.enable_grad():
            return self._compute(task.args)

    def reference_needs_cpu(self, task: Task) -> bool:
        return True

    def temporaries(self, task: Task) -> float:
        return self._base.temporaries(task) if isinstance(self._base, Operator) else 1

    def why_unchecked(self, task: Task) -> None:
        return None

    def gradient_of(self, task: Task) -> str | None:
        return self._base.gradient_of(task)

    def on_meta(self, task: Task) -> list[Any]:
        """The reference need not take meta tensors, so only a small call's shapes are known."""
        if max(x.numel() for x in tensors_of(task.args)) > UNCUT:
            return []
        try:
            return tree_leaves(self.reference(Task(task.name, _widened(task.args))))
        except Exception as error:
            raise CannotCheck(f"the reference raised {type(error).__name__}: {error}") from error

    def cut(self, task: Task) -> Cut | None:
        """Nothing is known of the function, so a corner of the call shows along which axes it can be cut."""
        args = task.args
        known = self._base.cut(task) if isinstance(self._base, Operator) else None
        leading = {
            name: [0, *[None] * (args[name].dim() - 1)]
            for name in ("input", "grad_output")
            if isinstance(args.get(name), Tensor)
        }
        candidate = known or Cut(**leading)
        extents = candidate.extents(args)
        corner = {axis: slice(0, min(size, _PROBE)) for axis, size in extents.items()}
        whole = self._on(candidate, task, corner)
        places = {
            axis: self._place(candidate, task, corner, axis, whole)
            for axis, size in extents.items()
            if size > 1
        }
        free = {dim: axis for axis, dim in places.items() if dim is not None}
        operands = {
            name: [label if label in free.values() else None for label in labels]
            for name, labels in candidate.operands.items()
        }
        return Cut(*([free.get(dim) for dim in range(x.dim())] for x in whole), **operands)

    def _on(self, cut: Cut, task: Task, box: dict[Hashable, slice]) -> list[Tensor]:
        def slab(name: str, x: Any) -> Any:
            if not isinstance(x, Tensor) or name not in cut.operands:
                return x
            dims = zip(cut.operands[name], x.shape, strict=True)
            return x[tuple(box.get(axis, slice(None)) if size > 1 else slice(None) for axis, size in dims)]

        args = Args({name: slab(name, x) for name, x in task.args.items()})
        if max(x.numel() for x in tensors_of(args)) > MAX_SLAB:
            raise CannotCheck("it cannot be cut into slabs that the reference could take")
        return tree_leaves(self.reference(Task(task.name, _widened(args))))

    def _place(
        self, cut: Cut, task: Task, corner: dict[Hashable, slice], axis: Hashable, whole: list[Tensor]
    ) -> int | None:
        """The dimension of the results that follows this axis slice by slice, if one does."""
        try:
            parts = [
                self._on(cut, task, corner | {axis: each})
                for each in (slice(0, 1), slice(1, corner[axis].stop))
            ]
            dim = next(dim for dim, size in enumerate(whole[0].shape) if parts[0][0].shape[dim] != size)
            joined = [torch.cat(pair, dim) for pair in zip(*parts, strict=True)]
            torch.testing.assert_close(joined, whole, equal_nan=True)
        except Exception:  # whatever goes wrong, the axis stays whole
            return None
        return dim if whole[0].shape[dim] == corner[axis].stop else None
