"""Solves with a matrix that is triangular or already factored. A slab is some of the right-hand sides."""

from __future__ import annotations

from typing import Any

import torch

from repro.oracle import table
from repro.records import Args, Call, Cut, Flags
from repro.runtime.labels import labelled
from repro.runtime.operation import Operation, add
from repro.runtime.rules import GRID, Rule, size_rule
from repro.runtime.splitter import Splitter, shrunk

_OPERATORS = ("linalg_solve_triangular", "triangular_solve", "linalg_lu_solve")
MOST_SIDES = 8 * GRID  # that one launch of cuBLAS's batched solve takes


def _names(args: Args) -> tuple[str, str]:
    """Of the matrix, and of the right-hand sides."""
    return ("LU" if "LU" in args else "input", "B") if "B" in args else ("A", "input")


def _has_too_many_sides(call: Call, _: Flags, limit: int) -> bool:
    sides = call.args[_names(call.args)[1]].shape
    axis = -2 if call.args.get("left") is False else -1
    return len(sides) > 1 and sides[axis] > min(MOST_SIDES, limit // 64)


def _cut(call: Call) -> Cut:
    args, (matrix, sides) = call.args, _names(call.args)
    rank = max(len(args[name].shape) for name in (matrix, sides))
    batch, own = list(range(rank - 2)), ["sides", None] if args.get("left") is False else [None, "sides"]
    labels: dict[str, Any] = {matrix: [*batch, None, None], sides: [*batch, *own], "pivots": [*batch, None]}
    fitted = {name: x[len(x) - len(args[name].shape) :] for name, x in labels.items() if name in args}
    # triangular_solve also returns a copy of the matrix.
    return Cut(labels[sides], *[labels[matrix]] * (matrix == "A"), combine=lambda a, _: a, **fitted)


def _miniature(call: Call) -> Args:
    args, name = shrunk(call.args), _names(call.args)[0]
    if not call.args[name].mT.is_contiguous():  # only then does a conjugate leave the layout as it is
        args = args.but(**{name: args[name].resolve_conj()})
    return args if "pivots" not in args else args.but(pivots=args.pivots + 1)


def _prepare(call: Call, seed: int) -> None:
    """A diagonal that outweighs the rest of its row keeps the errors small."""
    matrix = call.args[_names(call.args)[0]]
    matrix.div_(2 * matrix.shape[-1]).diagonal(0, -2, -1).add_(2)
    if (pivots := call.args.get("pivots")) is not None:
        pivots.copy_(torch.arange(1, pivots.shape[-1] + 1, device=pivots.device))


_MANY_SIDES = Rule(
    "solve-many-sides",
    "past 524,280 right-hand sides, torch's batched triangular solve is very slow, and can be wrong",
    _has_too_many_sides,
    url="https://github.com/pytorch/pytorch/pull/187717",
)
_RULES = _MANY_SIDES, size_rule("solve", lambda call: _cut(call).result_elements(call.args))
_SPLITTER = Splitter(labelled(_cut, most={"sides": MOST_SIDES}), miniature=_miniature)
add(Operation(_OPERATORS, _RULES, _SPLITTER, prepare=_prepare))
table.describe(*_OPERATORS, suggested_cut=_cut)
