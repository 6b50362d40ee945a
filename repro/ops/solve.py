"""Solves with a matrix that is triangular or already factored. A slab is some of the right-hand sides."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from repro.records import Args, Call, Flags
from repro.runtime.labels import Cut
from repro.runtime.operation import Task, register
from repro.runtime.operator import Operator, shrunk
from repro.runtime.rules import GRID, Rule
from repro.runtime.split import Axes

MOST_SIDES = 8 * GRID  # that one launch of cuBLAS's batched solve takes


def _names(args: Args) -> tuple[str, str]:
    """Of the matrix, and of the right-hand sides."""
    return ("LU" if "LU" in args else "input", "B") if "B" in args else ("A", "input")


def _sides_axis(args: Args) -> int:
    return -2 if args.left is False else -1


def _has_too_many_sides(call: Call, _: Flags, limit: int) -> bool:
    sides = call.args[_names(call.args)[1]].shape
    return len(sides) > 1 and sides[_sides_axis(call.args)] > min(MOST_SIDES, limit // 64)


class Solve(Operator):
    operators = ("aten::linalg_solve_triangular", "aten::triangular_solve", "aten::linalg_lu_solve")
    small_rules = (
        Rule(
            "solve-many-sides",
            "past 524,280 right-hand sides, torch's batched triangular solve is very slow, and can be wrong",
            _has_too_many_sides,
            url="https://github.com/pytorch/pytorch/pull/187717",
        ),
    )

    def cut(self, task: Task) -> Cut:
        args, (matrix, sides) = task.args, _names(task.args)
        rank = max(len(args[name].shape) for name in (matrix, sides))
        batch, own = list(range(rank - 2)), ["sides", None] if args.left is False else [None, "sides"]
        labels: dict[str, Any] = {
            matrix: [*batch, None, None],
            sides: [*batch, *own],
            "pivots": [*batch, None],
        }
        trailing = {
            name: each[len(each) - len(args[name].shape) :] for name, each in labels.items() if name in args
        }
        # triangular_solve also returns a copy of the matrix.
        return Cut(labels[sides], *[labels[matrix]] * (matrix == "A"), combine=lambda a, _: a, **trailing)

    def axes(self, task: Task) -> Axes:
        return replace(self.cut(task).axes(task.args), most={"sides": MOST_SIDES})

    def miniature(self, task: Task) -> Args:
        args, name = shrunk(task.args), _names(task.args)[0]
        if not task.args[name].mT.is_contiguous():  # only then does a conjugate leave the layout as it is
            args = args.but(**{name: args[name].resolve_conj()})
        return args if args.pivots is None else args.but(pivots=args.pivots + 1)

    def roundings(self, task: Task) -> float:
        return 8

    def prepare(self, task: Task, seed: int) -> None:
        """A diagonal that outweighs the rest of its row keeps the errors small."""
        matrix = task.args[_names(task.args)[0]]
        matrix.div_(2 * matrix.shape[-1]).diagonal(0, -2, -1).add_(2)
        if (pivots := task.args.pivots) is not None:
            pivots.copy_(torch.arange(1, pivots.shape[-1] + 1, device=pivots.device))


register(Solve())
