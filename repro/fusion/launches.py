"""Fits a piece to the GPU: the order of its loops, the width of its accesses, and its grid."""

from __future__ import annotations

import itertools
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from repro.fusion import bytecode, compiler
from repro.fusion.graph import Form
from repro.fusion.lowering import LONGEST_STRIDE, Access, Apply, Load, Piece, RowSum, Term
from repro.fusion.source import RESIDENT, THREADS, Formula, Program, Transfer, Walk
from repro.fusion.spaces import Affine
from repro.records import ITEMSIZE

_RANKS = (3, 5, 9, 16)  # a kernel serves every rank up to one of these
_SUM_BLOCKS = (
    132 * RESIDENT
)  # a sum is cut into at most so many, whatever the GPU, so that its bits are the same on each
_SHORTEST_LOOP = 8
_FEW = 2**14  # elements, which cannot fill a GPU

Address = tuple[int, int]  # a slot, and bytes from its start


class Kernel(NamedTuple):
    function: compiler.Function
    params: bytes  # ``Params`` of kernel.h, with zeros for the addresses and the numbers
    stand_in: tuple[int, bytes]  # the interpreter and its ``Params``, until the function is compiled
    blocks: int
    threads: int
    addresses: list[Address]
    numbers: list[tuple[int, int, int]]  # a value, which of its numbers, and a ``Form``


class Copy(NamedTuple):
    """For the native copy, which can transpose."""

    source: Address
    destination: Address
    itemsize: int
    axes: list[tuple[int, int, int]]  # a size, and its strides in the source and the destination

    @classmethod
    def between(cls, source: Access, destination: Access, sizes: Sequence[int]) -> Copy:
        axes = zip(sizes, source.address.steps, destination.address.steps, strict=True)
        return cls(
            address_of(source), address_of(destination), ITEMSIZE[source.dtype], [x for x in axes if x[2]]
        )


def address_of(access: Access) -> Address:
    return access.slot, access.address.offset * ITEMSIZE[access.dtype]


def loop_order(piece: Piece, accesses: Sequence[Access], apart: Sequence[Affine] = ()) -> list[int]:
    """The axes from the innermost, which is the one that is nearly contiguous for the most bytes.

    Short axes count as one long one only if they are that in ``apart`` too.
    """
    sizes, votes = piece.space.sizes, Counter[int]()
    large = [each for each in accesses if piece.is_large(each)]
    for each in large:
        if axes := _inner_axes(each.address, sizes, [*apart, *(x.address for x in accesses)]):
            moved = each.address.count(sizes) * ITEMSIZE[each.dtype]
            votes[axes[-1]] += moved // abs(each.address.steps[axes[-1]])

    def shortest_step(axis: int) -> float:
        steps = (abs(each.steps[axis]) for each in [x.address for x in large] or piece.space.addresses)
        return min(filter(None, steps), default=math.inf)

    order = sorted(range(len(sizes)), key=shortest_step)
    inner = piece.row if piece.row is not None else max(votes, key=votes.__getitem__, default=None)
    return sorted(order, key=lambda axis: axis != inner)


def _inner_axes(address: Affine, sizes: Sequence[int], others: Sequence[Affine]) -> list[int]:
    """The last one is its best inner loop. Those before it are closer in memory, but too short for that."""
    steps = [abs(step) for step in address.steps]
    axes = sorted((axis for axis, step in enumerate(steps) if step), key=steps.__getitem__)
    for count, axis in enumerate(axes, 1):
        if sizes[axis] >= _SHORTEST_LOOP and steps[axis] <= LONGEST_STRIDE:
            pairs = list(itertools.pairwise(axes[:count]))
            merge = all(
                x.steps[outer] == x.steps[inner] * sizes[inner] for x in others for inner, outer in pairs
            )
            return axes[: 1 if merge else count]
    return axes[:1] if axes and steps[axes[0]] == 1 else []


def shuffled_axis(piece: Piece) -> int | None:
    """The inner loop's axis, if a large operand has short axes inside it, as after a pixel shuffle."""
    loads = piece.loads()
    addresses = [*piece.space.addresses, *(each.address for each in loads)]
    runs = (_inner_axes(each.address, piece.space.sizes, addresses) for each in filter(piece.is_large, loads))
    return next((axes[-1] for axes in runs if len(axes) > 1), None)


def dense_in(order: Sequence[int], sizes: Sequence[int], like: Affine) -> Affine:
    """The addresses of new memory that loops in this order go through, with the axes that ``like`` has."""
    steps, length = [0] * len(sizes), 1
    for axis in (axis for axis in order if like.steps[axis]):
        steps[axis], length = length, length * sizes[axis]
    return Affine(0, tuple(steps))


class Sum(NamedTuple):
    """The first step of a reduction, which leaves float64 sums of parts."""

    walk: Walk
    terms: Sequence[int]
    axes: set[int]  # that are summed. Only the innermost loop may be inside them without being one
    slot: int  # of the partial sums


@dataclass
class Loops:
    """One launch."""

    sizes: Sequence[int]
    order: Sequence[int]
    terms: Sequence[Term]
    stores: Sequence[tuple[int, Access]]
    misalignments: Mapping[int, int]
    has_row: bool = False
    sum: Sum | None = None

    def __post_init__(self) -> None:
        loads = [term.access for term in self.terms if isinstance(term, Load)]
        self.accesses = [*loads, *(access for _, access in self.stores)]
        self.large = [n for n, x in enumerate(self.accesses) if x.is_large(self.sizes)]
        self.axes = self._merged_axes()
        self.width = self._width()
        self.folds = bool(self.sum and self.order[0] in self.sum.axes)
        self.lanes = self.parts = self.tiles = self.columns = 1
        self.chunk = self.outputs = 0
        self.items = 1 if math.prod(self.sizes) <= _FEW else {8: 2, 1: 8}.get(self.width, 4)
        self.count = math.prod(size for size, _ in self.axes) // self.width
        self.blocks = -(-self.count // (THREADS * self.items))
        if self.sum:
            self._cut_sum(self.sum.axes)
        elif self.has_row:
            self._cut_rows()

    def _merged_axes(self) -> list[tuple[int, list[int]]]:
        """Each a size, and its step in each access."""
        axes: list[tuple[int, list[int]]] = []
        for place, axis in enumerate(self.order):
            steps = [each.address.steps[axis] for each in self.accesses]
            is_apart = not axes or (self.has_row and place == 1)
            is_apart |= bool(self.sum and (axis in self.sum.axes) != (self.order[place - 1] in self.sum.axes))
            if not is_apart and steps == [axes[-1][0] * step for step in axes[-1][1]]:
                axes[-1] = axes[-1][0] * self.sizes[axis], axes[-1][1]
            else:
                axes.append((self.sizes[axis], steps))
        return axes or [(1, [0] * len(self.accesses))]

    def _is_aligned(self, number: int, width: int) -> bool:
        access, itemsize = self.accesses[number], ITEMSIZE[self.accesses[number].dtype]
        start = address_of(access)[1] + self.misalignments.get(access.slot, 0)
        strides = [steps[number] * itemsize for _, steps in self.axes[1:]]
        return math.gcd(start, *strides) % min(16, width * itemsize) == 0

    def _width(self) -> int:
        """As wide as the large accesses allow. Statistics, which are few, always take one kernel."""
        (length, steps), large = self.axes[0], self.large
        itemsizes = [ITEMSIZE[self.accesses[n].dtype] for n in large]
        width = 1 if 8 in itemsizes else 4 if min(itemsizes, default=4) == 4 else 8
        while width > 1 and (
            length % width or not all(self._is_aligned(n, width) for n in large if steps[n] == 1)
        ):
            width //= 2
        return width

    def _cut_rows(self) -> None:
        """Up to four items a thread, with as few idle threads as can be."""
        length, most = self.axes[0][0] // self.width, 4
        self.count //= length
        ways = [(lanes, -(-length // lanes)) for lanes in (2**bits for bits in range(THREADS.bit_length()))]
        ways = [way for way in ways if way[1] <= most] or ways[-1:]
        self.lanes, self.items = min(ways, key=lambda way: (math.prod(way), abs(way[1] - 2)))
        if self.width == 1:
            self.lanes, self.items = ways[0][0], max(ways[0][1], most)
        self.blocks = -(-self.count * self.lanes // THREADS)

    def _cut_sum(self, summed: set[int]) -> None:
        self.items = max(self.items, 4) if len(self.large) == 1 else self.items
        depth = math.prod(self.sizes[axis] for axis in summed) // (self.width if self.folds else 1)
        self.columns = self.count // depth if self.folds else self.axes[0][0] // self.width
        slices, self.count = self.count // (depth * self.columns), depth
        if self.folds:  # short sums share a block
            self.lanes = THREADS >> min(
                max(depth // (2 * self.items), 2).bit_length() - 1, THREADS.bit_length() - 1
            )
            self.tiles = -(-self.columns // self.lanes)
        else:
            is_wide = slices * self.columns >= THREADS * _SUM_BLOCKS
            self.tiles = -(-self.columns // (THREADS if is_wide else max(16, 32 // self.width)))
            self.lanes = -(-self.columns // self.tiles)
        turn = THREADS // self.lanes * self.items
        # Where the slices alone are many, enough blocks make up for an uneven last wave.
        whole = slices * self.tiles
        parts = _SUM_BLOCKS // whole if 8 * whole <= _SUM_BLOCKS else -(-4 * _SUM_BLOCKS // whole)
        self.chunk = min(max(-(-depth // (turn * parts)), 2) * turn, depth)
        self.parts = -(-depth // self.chunk)
        self.blocks = slices * self.parts * self.tiles
        self.outputs = math.prod(self.sizes) // math.prod(self.sizes[axis] for axis in summed) * self.parts

    def _transfer(self, number: int) -> Transfer:
        step, dtype = self.axes[0][1][number], self.accesses[number].dtype
        if self.width == 1 and (step or number < len(self.accesses) - len(self.stores)):
            return Transfer(dtype, "strided")
        is_vector = step == 1 and self._is_aligned(number, self.width)
        return Transfer(dtype, "vector" if is_vector else "strided" if step else "single")

    def _program(self, rank: int) -> Program:
        numbers, terms = iter(range(len(self.accesses))), list[Transfer | Formula | RowSum]()
        for term in self.terms:
            if isinstance(term, Apply):
                terms.append(Formula(term.formula, term.dtype, term.terms, tuple(x[2] for x in term.numbers)))
            else:
                terms.append(self._transfer(next(numbers)) if isinstance(term, Load) else term)
        stores = tuple((term, self._transfer(next(numbers))) for term, _ in self.stores)
        walk = self.sum.walk if self.sum else Walk.ROWS if self.has_row else Walk.MAP
        summed = tuple(self.sum.terms) if self.sum else ()
        return Program(walk, self.width, self.items, rank, tuple(terms), stores, summed, self.folds)

    def kernel(self, gpu: int | None, least_rank: int = 0) -> Kernel:
        least_rank = max(least_rank, _RANKS[1] * self.has_row)  # the items of a row share that work
        rank = next(each for each in _RANKS if each >= max(len(self.axes), least_rank))
        addresses = [*map(address_of, self.accesses), *([(self.sum.slot, 0)] if self.sum else [])]
        numbers = [(a, b, Form(c).value) for x in self.terms if isinstance(x, Apply) for a, b, c in x.numbers]
        function, stand_in = compiler.function_for(program := self._program(rank), gpu), (0, b"")
        if not function.address():
            if code := bytecode.code_of(program):
                stand_in = (
                    compiler.interpreter(gpu).wait(),
                    self._params(bytecode.WORDS, 1, bytecode.RANK) + code,
                )
            else:
                function.wait()
        params = self._params(len(addresses), max(len(numbers), 1), rank) + bytes(4)
        return Kernel(function, params, stand_in, self.blocks, THREADS, addresses, numbers)

    def _params(self, accesses: int, numbers: int, rank: int) -> bytes:
        """Up to their code, for arrays of these lengths."""
        axes = [*self.axes, *[(1, [0] * len(self.accesses))] * (rank - len(self.axes))]
        strides = [steps[n] for n in range(len(self.accesses)) for _, steps in axes]
        sizes = axes[0][0] // self.width, *(size for size, _ in axes[1:]), self.lanes, self.parts, self.tiles
        words = [x for size in sizes for x in _divisor(size)] + [
            self.count,
            self.chunk,
            self.columns,
            self.outputs,
        ]
        layout = (
            f"{8 * (accesses + numbers)}x{len(strides)}i{4 * (accesses * rank - len(strides))}x{len(words)}I"
        )
        return struct.pack(layout, *strides, *words)


def _divisor(value: int) -> tuple[int, int, int]:
    shift = (value - 1).bit_length()
    return value, 2**32 * (2**shift - value) // value + 1, shift
