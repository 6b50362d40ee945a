"""Decides which kernels compute a graph, and in which layout each value is stored."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from repro.fusion.graph import Axis, Kind, Layout, Pending, Request, Stored
from repro.fusion.launches import Copy, Kernel, Loops, Sum, dense_in, loop_order, shuffled_axis
from repro.fusion.lowering import (
    LONGEST_STRIDE,
    MOST_AXES,
    Access,
    Load,
    Needs,
    Piece,
    RowSum,
    Source,
    Term,
    pieces_of,
)
from repro.fusion.source import Walk
from repro.fusion.spaces import Affine, Space, Split, combined, coordinates
from repro.records import ITEMSIZE, TensorSpec

_BY_ITEMSIZE = {1: "uint8", 2: "bfloat16", 4: "float32", 8: "float64"}  # for copies, which keep any bits
_LONG_RUN = 16  # elements; with shorter runs, a transposing copy is no quicker than strided accesses

Stores = list[tuple[int, Access]]  # each with its term


@dataclass
class Plan:
    """A slot is a piece of memory: first one for each value of the graph, and then the allocations."""

    calls: str = ""  # the operators that it fuses
    allocations: list[int] = field(default_factory=list)  # in bytes
    steps: list[Kernel | Copy] = field(default_factory=list)
    # For each value that it stores: its index, its slot, its start there in bytes, and its layout.
    results: list[tuple[int, int, int, Layout]] = field(default_factory=list)


def plan_for(request: Request) -> Plan:
    planner, by_shape = _Planner(request), defaultdict(list)
    for root in request.roots:
        value = request.values[root]
        is_map = isinstance(value, Pending) and value.node.kind is Kind.MAP
        by_shape[value.node.spec.shape if is_map else root].append(root)  # type: ignore[union-attr]
    for roots in by_shape.values():
        planner.compute(roots, request.any_order)
    plan, changed = planner.plan, [n for n, x in enumerate(planner.values) if x is not request.values[n]]
    for index in changed:
        value = planner.values[index]
        assert isinstance(value, Stored)
        plan.results.append((index, value.slot, value.start, value.layout))
    return plan


class _Planner:
    def __init__(self, request: Request) -> None:
        self.request, self.values, self.plan = request, list(request.values), Plan(request.calls)

    def allocate(self, elements: int, dtype: str) -> int:
        self.plan.allocations.append(elements * ITEMSIZE[dtype])
        return len(self.values) + len(self.plan.allocations) - 1

    def pending(self, index: int) -> Pending:
        value = self.values[index]
        assert isinstance(value, Pending)
        return value

    def compute(self, roots: Sequence[int], any_order: bool) -> None:
        """Several roots are pointwise and of one shape, and take one kernel."""
        while roots := [x for x in roots if not self.is_done(x, any_order)]:
            value = self.values[roots[0]]
            try:
                if isinstance(value, Stored):
                    self.reorder(roots[0], value)
                elif value.node.kind is Kind.EMPTY:
                    spec = value.node.spec
                    self.values[roots[0]] = Stored(self.allocate(spec.numel, spec.dtype), spec.itemsize)
                elif value.node.kind is Kind.ALIAS:
                    self.alias(roots[0], value)
                elif value.node.kind in (Kind.SUMS, Kind.MOMENTS):
                    self.reduce(roots[0], value)
                else:
                    self.map([x for x in roots if isinstance(self.values[x], Pending)], any_order)
            except Needs as needs:
                self.compute([needs.value], isinstance(self.values[needs.value], Pending))

    def is_done(self, index: int, any_order: bool) -> bool:
        return isinstance(value := self.values[index], Stored) and (any_order or not value.layout)

    def reorder(self, index: int, value: Stored) -> None:
        """Into torch's layout."""
        slot = self.allocate(math.prod(axis.size for axis in value.layout), _BY_ITEMSIZE[value.itemsize])
        axes = [(axis.size, axis.stored_stride, axis.stride) for axis in value.layout]
        self.plan.steps.append(Copy((value.slot, value.start), (slot, 0), value.itemsize, axes))
        self.values[index] = Stored(slot, value.itemsize)

    def alias(self, index: int, value: Pending) -> None:
        """A view that covers its source gives the source its own layout, so that it is not computed twice."""
        spec, (view,), ((source, offset),) = value.node.spec, value.node.operands, value.reads
        space = Space.over(spec.shape, view.strides, spec.strides)
        before, (read, wanted) = self.values[source], space.addresses
        if isinstance(before, Stored):
            piece, *others = pieces_of(
                self.values, [Source(index, spec.dtype)], Space(space.sizes, (wanted,))
            )
            found = piece.loads()[0].address
            start = found.offset * spec.itemsize
            if not others and found.steps == piece.space.addresses[0].steps and start % 16 == 0:
                self.values[index] = Stored(before.slot, spec.itemsize, (), start)
                return
            numel = math.prod(axis.size for axis in before.layout)  # 0 in torch's layout, which it keeps
        else:
            numel = before.node.spec.numel
        covers = view.offset + offset == 0 and view.is_dense and view.numel == numel
        self.map([index], any_order=False, also=source if covers else None)
        if covers:
            stored = self.values[index]
            assert isinstance(stored, Stored)
            self.values[source] = stored._replace(layout=_layout(space.sizes, read, wanted))

    def map(self, roots: Sequence[int], any_order: bool, also: int | None = None) -> None:
        """``also`` is stored with the roots by the caller."""
        specs = [self.pending(root).node.spec for root in roots]
        space = Space.over(specs[0].shape, *(spec.strides for spec in specs))
        sources = [Source(root, spec.dtype) for root, spec in zip(roots, specs, strict=True)]
        pieces = pieces_of(self.values, sources, space)
        self.store_shuffled(pieces, {*roots, also})
        kept = self.kept_in(pieces, {*roots, also})
        slots = [self.allocate(spec.numel, spec.dtype) for spec in specs]
        main = max(pieces, key=lambda piece: piece.numel)
        layouts = [_layout_like(main, spec) if any_order and len(roots) == 1 else () for spec in specs]
        if not kept:
            pieces = [each for piece in pieces for each in self.with_short_runs_inside(piece, sources)]
        try:
            places = [
                [_placed(x, piece, layout) for x, layout in zip(piece.space.addresses, layouts, strict=True)]
                for piece in pieces
            ]
        except Split:  # a piece runs across the dimensions that the layout would reorder
            places, layouts = [list(piece.space.addresses) for piece in pieces], [()] * len(roots)
        launches = []
        for piece, addresses in zip(pieces, places, strict=True):
            accesses = map(Access, slots, (spec.dtype for spec in specs), addresses)
            launches.append(self.launch(piece, list(zip(piece.results, accesses, strict=True)), kept))
        rank = max((len(x.axes) for steps in launches for x in steps if isinstance(x, Loops)), default=0)
        for step in (step for steps in launches for step in steps):
            self.plan.steps.append(step.kernel(self.request.gpu, rank) if isinstance(step, Loops) else step)
        for root, slot, spec, layout in zip(roots, slots, specs, layouts, strict=True):
            self.values[root] = Stored(slot, spec.itemsize, layout)

    def store_shuffled(self, pieces: Sequence[Piece], roots: set[int | None]) -> None:
        """A pixel shuffle is slow to read through, so one that may be read again is done by itself."""
        met = {index for piece in pieces if shuffled_axis(piece) is not None for index, _ in piece.computed}
        for index in sorted(index for index in met if index not in roots and self.pending(index).is_held):
            spec = self.pending(index).node.spec
            alone = pieces_of(self.values, [Source(index, spec.dtype)], Space.over(spec.shape, spec.strides))
            if any(shuffled_axis(piece) is not None for piece in alone):
                raise Needs(index)

    def with_short_runs_inside(self, piece: Piece, sources: Sequence[Source]) -> list[Piece]:
        """In a pixel shuffle, neighbouring threads then read neighbouring elements."""
        axis, sizes = shuffled_axis(piece), piece.space.sizes
        if axis is None or piece.row is not None or sizes[axis] % _LONG_RUN or sizes[axis] == _LONG_RUN:
            return [piece]
        (space,) = Split(axis, _LONG_RUN, factors=True).of(piece.space)
        return pieces_of(self.values, sources, space) if len(sizes) < MOST_AXES else [piece]

    def kept_in(self, pieces: Sequence[Piece], roots: set[int | None]) -> dict[int, tuple[Piece, Affine]]:
        """Where each value that must be stored is computed whole. If that is nowhere, it comes first."""
        met, found = set[int](), {}
        for piece in pieces:
            for index, address in piece.computed:
                if index not in roots and (value := self.pending(index)).is_kept:
                    met.add(index)
                    if piece.covers(address, value.node.spec):
                        found[index] = piece, address
        if missing := met - found.keys():
            raise Needs(max(missing))
        return found

    def launch(
        self,
        piece: Piece,
        stores: Stores,
        kept: dict[int, tuple[Piece, Affine]],
        arrange: Callable[[list[int]], list[int]] = list,
        sum: Sum | None = None,
    ) -> list[Loops | Copy]:
        """The piece's kernel, and copies around it for the accesses that run across its loops."""
        sizes, terms = piece.space.sizes, list(piece.terms)
        order = arrange(loop_order(piece, [*piece.loads(), *(access for _, access in stores)]))
        for index, address in [(index, address) for index, (at, address) in kept.items() if at is piece]:
            spec, stored = self.pending(index).node.spec, dense_in(order, sizes, address)
            slot = self.allocate(spec.numel, spec.dtype)
            stores = [*stores, (piece.computed[index, address], Access(slot, spec.dtype, stored))]
            self.values[index] = Stored(slot, spec.itemsize, _layout(sizes, address, stored))
        if not sum and len(terms) == len(stores) == 1 and isinstance(terms[0], Load):
            if min(terms[0].access.address.steps, default=1) > 0:
                return [Copy.between(terms[0].access, stores[0][1], sizes)]
            bits = _BY_ITEMSIZE[2] if terms[0].dtype == "float16" else terms[0].dtype  # keeps a NaN's payload
            terms, stores = (
                [Load(terms[0].access._replace(dtype=bits))],
                [(0, stores[0][1]._replace(dtype=bits))],
            )
        before, after = list[Loops | Copy](), list[Loops | Copy]()
        for n, term in enumerate(terms):
            if isinstance(term, Load) and (turned := self.turned(piece, order, term.access)):
                before.append(Copy.between(term.access, turned, sizes))
                terms[n] = Load(turned)
        for n, (result, access) in enumerate(stores):
            if turned := self.turned(piece, order, access):
                after.append(Copy.between(turned, access, sizes))
                stores[n] = result, turned
        loops = Loops(sizes, order, terms, stores, self.request.misalignments, piece.row is not None, sum)
        return [*before, loops, *after]

    def turned(self, piece: Piece, order: Sequence[int], access: Access) -> Access | None:
        """New memory in the order of the loops, if the access is contiguous along another axis."""
        sizes, steps = piece.space.sizes, access.address.steps
        if not piece.is_large(access) or 1 not in steps or min(steps) < 0 or piece.numel < _LONG_RUN**3:
            return None
        if sizes[order[0]] < _LONG_RUN or steps[order[0]] <= LONGEST_STRIDE:
            return None
        # The other axes stay in its own order, in which the copy can merge them.
        order = [order[0], *sorted(order[1:], key=steps.__getitem__)]
        slot = self.allocate(access.address.count(sizes), access.dtype)
        return Access(slot, access.dtype, dense_in(order, sizes, access.address))

    def reduce(self, index: int, value: Pending) -> None:
        """One kernel sums parts, and a small one adds those."""
        node, shape = value.node, value.node.operands[0].shape
        kept_strides = iter(node.spec.strides[1:])
        result = [0 if dim in node.dims else next(kept_strides) for dim in range(len(shape))]
        space = Space.over(shape, *(view.strides for view in node.operands), result)
        offsets = [view.offset + offset for view, (_, offset) in zip(node.operands, value.reads, strict=True)]
        space = space._replace(
            addresses=tuple(map(Affine, [*offsets, 0], (x.steps for x in space.addresses)))
        )
        sources = [
            Source(source, view.dtype) for view, (source, _) in zip(node.operands, value.reads, strict=True)
        ]
        (piece,) = pieces_of(self.values, sources, space, index)
        self.store_shuffled([piece], set())
        kept, sizes, target = self.kept_in([piece], set()), piece.space.sizes, piece.space.addresses[-1]
        summed = {axis for axis, step in enumerate(target.steps) if not step}

        def arrange(order: list[int]) -> list[int]:
            return [order[0], *sorted(order[1:], key=lambda axis: axis not in summed)]

        walk = Walk.MOMENTS if node.kind is Kind.MOMENTS else Walk.SUMS
        sum = Sum(walk, piece.results, summed, self.allocate(0, "float64"))
        *copies, loops = self.launch(piece, [], kept, arrange, sum)
        assert isinstance(loops, Loops)
        self.plan.allocations[sum.slot - len(self.values)] = node.spec.shape[0] * loops.outputs * 8
        self.plan.steps += [*(x for x in copies if isinstance(x, Copy)), loops.kernel(self.request.gpu)]

        axes = [axis for axis in loops.order if axis not in summed]
        sizes = (loops.parts, *(sizes[axis] for axis in axes), node.spec.shape[0])
        order, slot = range(len(sizes)), self.allocate(node.spec.numel, node.spec.dtype)
        partial = Load(Access(sum.slot, "float64", dense_in(order, sizes, Affine(0, (1,) * len(sizes)))))
        total = Access(
            slot, node.spec.dtype, Affine(0, (0, *(target.steps[x] for x in axes), node.spec.strides[0]))
        )
        terms: list[Term] = [partial, RowSum(0, "float64")]
        self.plan.steps.append(Loops(sizes, order, terms, [(1, total)], {}, True).kernel(self.request.gpu))
        self.values[index] = Stored(slot, node.itemsize)


def _layout(sizes: Sequence[int], address: Affine, stored: Affine) -> Layout:
    axes = map(Axis, sizes, address.steps, stored.steps)
    return () if address.steps == stored.steps else tuple(axis for axis in axes if axis.stride)


def _layout_like(piece: Piece, spec: TensorSpec) -> Layout:
    """A value's dimensions, in the order in which the piece's operands lie."""
    if not any(map(piece.is_large, piece.loads())):
        return ()
    order, (address, *_) = loop_order(piece, piece.loads(), piece.space.addresses), piece.space.addresses
    if piece.covers(address, spec):
        return _layout(piece.space.sizes, address, dense_in(order, piece.space.sizes, address))
    space, strides = Space.over(spec.shape, spec.strides), [abs(address.steps[axis]) for axis in order]

    def place(dim: int) -> int:
        first, size = space.addresses[0].steps[dim], space.sizes[dim]
        return next((n for n, stride in enumerate(strides) if first <= stride < first * size), len(strides))

    dims = sorted(range(len(space.sizes)), key=place)
    return _layout(space.sizes, space.addresses[0], dense_in(dims, space.sizes, space.addresses[0]))


def _placed(address: Affine, piece: Piece, layout: Layout) -> Affine:
    if not layout:
        return address
    shape, strides, stored = zip(*layout, strict=True)
    return combined(
        coordinates(address, piece.space.sizes, shape, strides), stored, 0, len(piece.space.sizes)
    )
