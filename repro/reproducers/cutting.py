"""Cuts a call's tensors down for as long as its fault still shows."""

from __future__ import annotations

import time
from collections.abc import Iterator

from torch import Tensor

from repro.internals.dispatcher import tree_leaves
from repro.records import Call, signature
from repro.reproducers import values
from repro.reproducers.signs import Probe, Sign

_SECONDS = 10.0

Axis = frozenset[tuple[str, int]]  # the dimensions, by tensor and number, that are cut together


def cut_down(call: Call, sign: Sign, probe: Probe) -> tuple[Call, Sign]:
    """Each try keeps a part of one axis. A call with indices stays whole."""
    end = time.monotonic() + _SECONDS
    while not values.has_integers(call):
        for smaller in _smaller(call):
            if time.monotonic() > end:
                return call, sign
            if _is_valid(smaller) and (found := probe(smaller)):
                call, sign = smaller, found
                break
        else:
            break
    return call, sign


def _smaller(call: Call) -> Iterator[Call]:
    """Either half of each axis, and then all but a quarter of it. The longest axis comes first."""
    axes = _axes(call)
    for share in (2, 4):
        for size, axis in axes:
            kept = size - max(size // share, 1)
            for start in (0, size - kept):
                yield _narrowed(call, axis, start, kept)


def _axes(call: Call) -> list[tuple[int, Axis]]:
    """All dimensions of one size, those of them that have one number, and each alone."""
    dims = [(n, name, d) for name, x in values.named(call.args) for d, n in enumerate(x.shape) if n > 1]
    stated = {x for x in tree_leaves(dict(call.args)) if type(x) is int}
    found: dict[tuple[int, Axis], None] = {}
    for size, name, dim in sorted(dims, reverse=True):
        alike = [(other, d) for n, other, d in dims if n == size]
        groups = [alike, [each for each in alike if each[1] == dim], [(name, dim)]]
        if "backward" in call.family:  # such a kernel may trust that its tensors and sizes fit each other
            groups = [] if size in stated and size > 2 else groups[:1]
        found |= dict.fromkeys((size, frozenset(group)) for group in groups)
    return list(found)


def _narrowed(call: Call, axis: Axis, start: int, length: int) -> Call:
    def part(name: str, x: Tensor) -> Tensor:
        dims = [dim for other, dim in axis if other == name]
        for dim in dims:
            x = x.narrow(dim, start, length)
        return x.clone() if dims else x

    return values.replaced(call, part)


def _is_valid(call: Call) -> bool:
    try:
        signature.of(call.op)(signature.on_meta(call.args))
    except Exception:  # each operator refuses in its own way
        return False
    return True
