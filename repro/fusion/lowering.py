"""Turns pending values into pieces: boxes in each of which they are one expression of strided loads."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from repro.fusion.graph import Form, Kind, Node, Pending, Stored, reduced_count
from repro.fusion.spaces import Affine, Space, Split, combined, coordinates, cut_within
from repro.records import ITEMSIZE, TensorSpec

LONGEST_ROW = 8192  # a row that is summed stays in one block's registers
MOST_AXES = 9
LONGEST_STRIDE = 16  # elements; in an inner loop, the cache makes up for no longer one
_MOST_PIECES, _MOST_TERMS, _MOST_LOADS = 64, 96, 16
_MOST_REPEATS = 8  # of one row's sum
_SMALL = 2**16  # elements; the order in which so few are read does not matter


class Access(NamedTuple):
    slot: int  # see ``Plan``
    dtype: str
    address: Affine  # in elements from the slot's start

    def is_large(self, sizes: Sequence[int]) -> bool:
        """Whether it matters to the order of the loops. A broadcast one stays in the caches."""
        return self.address.count(sizes) * _MOST_REPEATS >= math.prod(sizes)


class Load(NamedTuple):
    access: Access

    @property
    def dtype(self) -> str:
        return self.access.dtype


class Apply(NamedTuple):
    formula: str
    dtype: str
    terms: tuple[int, ...] = ()
    numbers: tuple[tuple[int, int, Form], ...] = ()  # a value, and which of its numbers


class RowSum(NamedTuple):
    term: int
    dtype: str


Term = Load | Apply | RowSum


class Needs(Exception):
    """This value must be in memory first. If it is already, then in torch's layout."""

    def __init__(self, value: int) -> None:
        self.value = value


class _NeedsRow(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


@dataclass
class Piece:
    space: Space
    terms: list[Term] = field(default_factory=list)  # each after those that it reads
    results: list[int] = field(default_factory=list)  # the term for each address of the space
    row: int | None = None  # the axis along which its ``RowSum`` terms add
    computed: dict[tuple[int, Affine], int] = field(default_factory=dict)  # the term of a pending value

    @property
    def numel(self) -> int:
        return math.prod(self.space.sizes)

    def is_large(self, access: Access) -> bool:
        return access.is_large(self.space.sizes)

    def loads(self) -> list[Access]:
        return [term.access for term in self.terms if isinstance(term, Load)]

    def covers(self, address: Affine, spec: TensorSpec) -> bool:
        """Whether it computes each element of a value once."""
        axes = [
            (step, size)
            for axis, (step, size) in enumerate(zip(address.steps, self.space.sizes, strict=True))
            if step or axis != self.row
        ]
        length = 1
        for step, size in sorted(axes):
            length *= size if step == length else 0
        return length == spec.numel


class Source(NamedTuple):
    """What a piece computes for one address of its space."""

    value: int
    dtype: str


def pieces_of(
    values: Sequence[Pending | Stored], sources: Sequence[Source], space: Space, root: int | None = None
) -> list[Piece]:
    """Raises ``Needs``. With ``root``, they are the operands of that reduction: one piece, with no row."""
    pieces, todo, culprit = list[Piece](), [space], None
    while todo:
        lowering = _Lowering(values, Piece(todo.pop()), root is None)
        try:
            pieces.append(lowering.run(sources))
        except _NeedsRow as needs:
            todo.append(lowering.piece.space.with_axis(needs.size))
        except Split as split:
            todo += (parts := split.of(lowering.piece.space))[::-1]
            is_source = root is None and any(lowering.inside == each.value for each in sources)
            culprit = culprit if is_source else lowering.inside
            most = _MOST_PIECES if root is None else 1
            if culprit is not None and (len(pieces) + len(todo) > most or len(parts[0].sizes) >= MOST_AXES):
                # A sum's pending operand is better stored than something behind it reordered.
                pending = [
                    x.value for x in sources if root is not None and isinstance(values[x.value], Pending)
                ]
                is_stored = isinstance(values[culprit], Stored)
                raise Needs(pending[0] if pending and is_stored else culprit) from None
    return pieces


class _Lowering:
    """One attempt at one piece."""

    def __init__(self, values: Sequence[Pending | Stored], piece: Piece, has_rows: bool) -> None:
        self.values, self.piece, self.sizes, self.has_rows = values, piece, piece.space.sizes, has_rows
        self.inside = -1  # the value that has raised a ``Split``
        self.known: dict[Term, int] = {}
        self.sums: dict[int, int] = {}  # the value of each ``RowSum``
        self.sources: set[int] = set()

    def run(self, sources: Sequence[Source]) -> Piece:
        piece, self.sources = self.piece, {each.value for each in sources}
        pairs = zip(sources, piece.space.addresses, strict=False)
        piece.results = [self.value(index, dtype, address) for (index, dtype), address in pairs]
        for term, value in self.sums.items() if piece.numel > _SMALL else ():
            loads = filter(piece.is_large, self.loads_under(term, set()))
            steps = [abs(each.address.steps[piece.row or 0]) for each in loads]
            if min(filter(None, steps), default=0) > LONGEST_STRIDE:
                raise Needs(value)  # the row is contiguous in no operand
        return piece

    def loads_under(self, index: int, seen: set[int]) -> list[Access]:
        if index in seen:
            return []
        seen.add(index)
        if isinstance(term := self.piece.terms[index], Load):
            return [term.access]
        return [
            x
            for each in (term.terms if isinstance(term, Apply) else [term.term])
            for x in self.loads_under(each, seen)
        ]

    def add(self, term: Term) -> int:
        if term not in self.known:
            self.known[term] = len(self.piece.terms)
            self.piece.terms.append(term)
        return self.known[term]

    def value(self, index: int, dtype: str, address: Affine) -> int:
        value, piece = self.values[index], self.piece
        if isinstance(value, Stored):
            if value.layout:
                shape, strides, stored = zip(*value.layout, strict=True)
                address = combined(
                    self.coordinates(index, address, shape, strides), stored, 0, len(self.sizes)
                )
            return self.add(
                Load(
                    Access(
                        value.slot,
                        dtype,
                        address._replace(offset=address.offset + value.start // ITEMSIZE[dtype]),
                    )
                )
            )
        if (index, address) not in piece.computed:
            at = self.coordinates(index, address, value.node.spec.shape, value.node.spec.strides)
            piece.computed[index, address] = self.pending(index, value, at)
            too_long = len(piece.terms) > _MOST_TERMS or sum(map(piece.is_large, piece.loads())) > _MOST_LOADS
            if too_long and index not in self.sources:
                raise Needs(index)
        return piece.computed[index, address]

    def coordinates(
        self, index: int, address: Affine, shape: Sequence[int], strides: Sequence[int]
    ) -> list[Affine]:
        self.inside = index
        return coordinates(address, self.sizes, shape, strides)

    def operand(self, value: Pending, which: int, at: Sequence[Affine]) -> int:
        view, (index, offset) = value.node.operands[which], value.reads[which]
        return self.value(
            index, view.dtype, combined(at, view.strides, view.offset + offset, len(self.sizes))
        )

    def pending(self, index: int, value: Pending, at: list[Affine]) -> int:
        node = value.node
        if node.kind is Kind.CAT:
            return self.part(value, at)
        if node.kind in (Kind.SUMS, Kind.MOMENTS):
            return self.row_sum(index, value, at)
        if node.kind is Kind.EMPTY:
            return self.add(Apply("0.0", node.spec.dtype))
        terms = tuple(self.operand(value, which, at) for which in range(len(node.operands)))
        if node.formula == "{0}" and terms and node.operands[0].dtype == node.spec.dtype:
            return terms[0]
        numbers = tuple((index, which, form) for which, form in enumerate(node.numbers))
        return self.add(Apply(node.formula, node.spec.dtype, terms, numbers))

    def part(self, value: Pending, at: list[Affine]) -> int:
        (dim,), parts = value.node.dims, value.node.operands
        ends = [0, *itertools.accumulate(part.shape[dim] for part in parts)]
        first, last = (bisect.bisect(ends, each) - 1 for each in at[dim].bounds(self.sizes))
        if first != last:
            first = first if at[dim].steps[at[dim].longest_step] > 0 else last
            raise cut_within(at[dim], self.sizes, ends[first], ends[first + 1])
        at[dim] = at[dim]._replace(offset=at[dim].offset - ends[first])
        return self.operand(value, first, at)

    def row_sum(self, index: int, value: Pending, at: list[Affine]) -> int:
        """The sum is taken along an axis over which the piece broadcasts it, or else along a new one."""
        node, piece, length = value.node, self.piece, reduced_count(value.node)
        if not (self.has_rows and _is_row(node)) or any(at[0].steps):
            raise Needs(index)
        free = [axis for axis in range(len(self.sizes)) if not any(each.steps[axis] for each in at)]
        if not free and piece.row is None and len(self.sizes) < MOST_AXES:
            raise _NeedsRow(length)
        rows = [axis for axis in free if self.sizes[axis] == length and piece.row in (None, axis)]
        if not rows or math.prod(self.sizes[axis] for axis in free) > _MOST_REPEATS * length:
            raise Needs(index)
        piece.row = row = rows[-1]
        which, *inner = at
        inner.insert(node.dims[0], Affine(0, tuple(int(axis == row) for axis in range(len(self.sizes)))))
        try:
            term = self.add(RowSum(self.operand(value, which.offset, inner), node.spec.dtype))
        except Split as split:
            if split.axis == row:
                raise Needs(index) from None
            raise
        self.sums[term] = index
        return term


def _is_row(node: Node) -> bool:
    return node.kind is Kind.SUMS and len(node.dims) == 1 and 1 < reduced_count(node) <= LONGEST_ROW
