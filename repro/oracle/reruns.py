"""Tests that need no reference: a kernel runs again on copies, and must agree with itself.

They can show that a result is wrong, but never that it is right. ``opaque.py`` and ``launches.py`` use them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from repro.internals.dispatcher import storage_address, tree_leaves, tree_map_only
from repro.oracle import boxes
from repro.oracle.outcome import Check
from repro.oracle.tally import Tally
from repro.records.signature import tensors_of

TWICE, WRITTEN, SLICES = "the same result twice", "every output written", "the same result on a slice"
_SEED = re.compile(r"(^|_)(seeds?|rng|philox|generator)\d*(_|$)", re.IGNORECASE)
_ADDRESSES = 2**40, 2**57  # where a process's memory lies, and no size or index does


class Outcome(NamedTuple):
    text: str  # the test that failed and how, or else what was tested
    is_wrong: bool = False
    on_slices: Check | None = None  # where the whole differs from its slices
    unwritten: str = ""  # the argument of a Triton kernel that it leaves partly as it was


def passed(*tests: str) -> Outcome:
    return Outcome(f"it has no reference, and passed only these tests: {', '.join(tests)}")


def failed(test: str, check: Check) -> Outcome:
    if test != WRITTEN:
        return Outcome(
            f'it fails the test "{test}": {check.summary()}', True, check if test == SLICES else None
        )
    where = f"{check.wrong:,} of {check.total:,} values, the first at {check.first}"
    return Outcome(f'it fails the test "{test}": {where}, depend on what fresh memory held', True)


def refusal(arguments: Mapping[str, Any]) -> str | None:
    """Why a kernel with these arguments must not run again."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "in a process group it may be a collective"
    if any(_SEED.search(name) and x is not None for name, x in arguments.items()):
        return "it may be random"
    for x in tree_leaves(dict(arguments)):
        if isinstance(x, Tensor):
            if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_quantized:
                return "it takes a tensor that cannot be copied"
            x = int(x.max()) if x.dtype is torch.int64 and x.numel() else x
        if type(x) is int and _ADDRESSES[0] <= x < _ADDRESSES[1]:
            return "it may take the address of other memory"
    return None


def copied(values: Any) -> Any:
    """With a copy of each tensor's whole storage, since a kernel may reach outside its view."""
    storages: dict[int, Any] = {}

    def copy(x: Tensor) -> Tensor:
        if (address := storage_address(x)) not in storages:
            storages[address] = x.untyped_storage().clone()
        return x.new_empty(0).set_(storages[address], x.storage_offset(), x.shape, x.stride())

    return tree_map_only(Tensor, copy, values)


def fill(x: Tensor, poisoned: bool) -> Tensor:
    """One of two contents for fresh memory. An integer may be used as an index, so it is only 0 or 1."""
    return x.fill_(0 if not poisoned else math.nan if x.is_floating_point() or x.is_complex() else 1)


def difference(
    got: Sequence[Tensor], expected: Sequence[Tensor], inputs: Iterable[Any] = (), share: float | None = None
) -> Check | None:
    """The first result that differs by more than another order of summing these ``inputs`` explains.

    Each value may be off by a ``share`` of its size and of a typical one's; by default in half of its digits.
    """
    floats = [x for x in tensors_of(list(inputs)) if x.is_floating_point() and x.numel()]
    for index, (mine, theirs) in enumerate(zip(got, expected, strict=True)):
        if mine.shape != theirs.shape:
            return Check((), 1, True, (), (), mine.numel(), theirs.numel(), note="that is its size")
        eps = torch.finfo(mine.dtype).eps if mine.is_floating_point() or mine.is_complex() else 0
        relative = eps**0.5 if share is None or not eps else share
        # Where many terms cancel, the error follows the terms and not their sum.
        sums = (x for x in floats if x.numel() >= 2 * mine.numel() > 0)
        slack = eps * max((_typical(x) * x.numel() / mine.numel() for x in sums), default=0)
        tally = Tally(tuple(mine.shape), exact=False)
        for box in boxes.runs(mine.shape, boxes.slab(mine.device)):
            a, b = _wide(mine[box]), _wide(theirs[box])
            if not torch.equal(a, b):
                tally.add(box, ~torch.isclose(a, b, relative, relative * _typical(b) + slack, True), a, b)
        if tally.found:
            return replace(tally.check(), output=index)
    return None


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _typical(x: Tensor) -> float:
    first = x[next(boxes.runs(x.shape, boxes.slab(x.device)))]
    return float(_wide(first).abs().nan_to_num(0, 0).mean())
