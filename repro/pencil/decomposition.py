"""``repro.pencil.Decomposition``."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.pencil import halos, transports
from repro.pencil.agreement import agreement
from repro.pencil.geometry import PENCILS, Box, Geometry, check_pencil, grids, shape_of
from repro.pencil.layout import PerPencil, integers, layouts
from repro.pencil.transports.base import Exchange
from repro.pencil.workspace import Workspace, move
from repro.runtime import overlap

Device = torch.device | str
LinearMap = Callable[[Tensor], Tensor]


class _Linear(torch.autograd.Function):
    """A linear map, given with its adjoint, so that it has gradients of any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: LinearMap, adjoint: LinearMap) -> Tensor:
        ctx.maps = adjoint, apply
        return apply(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(grad, *ctx.maps), None, None


def _records_gradient(*values: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype} on {tensor.device.type}"


def _each_axis(value: Any) -> Any:
    return (value,) * 3 if isinstance(value, int) else value


class Decomposition:
    """A 3-D array over a grid of ranks. All ranks create it, and call its transposes and halos, together.

    ``order`` lists a pencil's axes from the outermost in memory, and ``padding`` the unused elements at the
    end of each axis. Either is one value, or a mapping such as ``{"x": (2, 1, 0)}``. A rank that gives no
    answer for ``timeout`` seconds is an error on the others.
    """

    def __init__(
        self,
        global_shape: Sequence[int],
        process_grid: Sequence[int] | None = None,
        backend: str = "auto",
        *,
        order: PerPencil = None,
        padding: PerPencil = None,
        timeout: float = 120.0,
    ) -> None:
        if not 0 < timeout < 1e7:
            raise ValueError(f"timeout is {timeout!r}; expected seconds above 0 and below 1e7")
        self._world = transports.world(timeout, backend)
        self.rank, self.ranks = self._world.rank, self._world.size

        with agreement(self._world) as description:
            self.global_shape = shape = integers("global_shape", global_shape, 3, 1)
            grid = grids(self.ranks)[0] if process_grid is None else process_grid
            self.process_grid = grid = integers("process_grid", grid, 2, 1)
            if (needed := math.prod(grid)) != self.ranks:
                raise ValueError(f"process_grid {grid} needs {needed} ranks, but there are {self.ranks}")
            self._layouts = layouts(order, padding)
            transports.check(backend, self._world)
            orders = [layout.order for layout in self._layouts.values()]
            description.append(f"shape {shape}, grid {grid}, backend {backend!r}, orders {orders}")
        self.backend = backend
        self._geometry = Geometry(self.global_shape, self.process_grid)
        self._workspace = Workspace()
        self._last_transport: transports.Transport | None = None
        self.timings: dict[tuple[str, tuple[int, int]], float | str] = {}  # filled by autotune()

    def __repr__(self) -> str:
        return f"Decomposition({self.global_shape}, {self.process_grid}, {self.backend!r})"

    @property
    def workspace_bytes(self) -> int:
        """This rank's scratch memory, with what its latest transport keeps for the whole process."""
        return self._workspace.nbytes + (self._last_transport.shared_bytes if self._last_transport else 0)

    def slices(self, pencil: str, rank: int | None = None) -> Box:
        """This rank's part of the global array, or another's. The x pencil is whole along axis 0."""
        check_pencil(pencil)
        if rank is not None and not 0 <= rank < self.ranks:
            raise ValueError(f"rank is {rank}; expected 0 to {self.ranks - 1}")
        return self._geometry.box(pencil, self.rank if rank is None else rank)

    def shape(self, pencil: str) -> tuple[int, ...]:
        return shape_of(self.slices(pencil))

    def empty(self, pencil: str, dtype: torch.dtype | None = None, device: Device | None = None) -> Tensor:
        """A pencil in its order and padding, whose storage has room for the others, as ``inplace`` needs."""
        room = max(self._layouts[each].strides(self.shape(each))[1] for each in PENCILS)
        return self._view(torch.empty(room, dtype=dtype, device=device), pencil, self.shape(pencil))

    def transpose(
        self, local: Tensor, source: str, target: str, *, out: Tensor | None = None, inplace: bool = False
    ) -> Tensor:
        """This rank's ``target`` pencil, from its ``source`` pencil. Both tensors may have any strides.

        ``inplace`` returns a view of the storage of ``local``, whose values are then gone.
        """
        if _records_gradient(local) and out is None and not inplace:
            there = functools.partial(self._transpose, source=source, target=target)
            back = functools.partial(self._transpose, source=target, target=source)
            return _Linear.apply(local, there, back)
        return self._transpose(local, source, target, out, inplace)

    def exchange_halos(
        self, local: Tensor, pencil: str, widths: int | Sequence[int], periodic: bool | Sequence[bool] = False
    ) -> Tensor:
        """The pencil with ``widths`` more elements at both ends of each axis, from its neighbours.

        A ``local`` of that larger shape is filled in place, and keeps its halos beyond an edge that is not
        periodic. Otherwise the result is new, and they are zero.
        """
        settings = pencil, _each_axis(widths), _each_axis(periodic)
        if not _records_gradient(local):
            return self._halos(local, *settings)
        return _Linear.apply(
            local,
            lambda x: self._halos(x, *settings, recorded=True),
            lambda grad: self._add_halos_back(grad, *settings),
        )

    def _view(self, start: Tensor, pencil: str, shape: Sequence[int]) -> Tensor:
        return start.as_strided(shape, self._layouts[pencil].strides(shape)[0])

    def _new(self, like: Tensor, pencil: str, shape: Sequence[int]) -> Tensor:
        return self._view(like.new_empty(self._layouts[pencil].strides(shape)[1]), pencil, shape)

    def _transport(self, local: object) -> transports.Transport:
        if not isinstance(local, Tensor):
            raise TypeError(f"local is {type(local).__name__}; expected a tensor")
        self._last_transport = transports.choose(self.backend, self._world, local.device, self._workspace)
        return self._last_transport

    def _check_shape(self, name: str, tensor: Tensor, pencil: str) -> None:
        if (shape := tuple(tensor.shape)) != (expected := self.shape(pencil)):
            raise ValueError(f"{name} has shape {shape}; expected {expected}, the {pencil} pencil's")

    def _result(self, local: Tensor, target: str, out: Tensor | None, inplace: bool) -> Tensor:
        if (inplace or out is not None) and _records_gradient(local, out):
            raise ValueError("a gradient is required, which out= and inplace= cannot give")
        if inplace:
            if out is not None:
                raise ValueError("both out and inplace are given; expected one")
            room = local.untyped_storage().nbytes() // local.element_size() - local.storage_offset()
            if room < (needed := self._layouts[target].strides(self.shape(target))[1]):
                raise ValueError(
                    f"local has room for {room} elements, and the {target} pencil needs {needed}; "
                    "make it with empty()"
                )
            return self._view(local, target, self.shape(target))
        if out is None:
            return self._new(local, target, self.shape(target))
        if not isinstance(out, Tensor) or (out.dtype, out.device) != (local.dtype, local.device):
            raise TypeError(f"out must be a tensor of {local.dtype} on {local.device}, as local is")
        self._check_shape("out", out, target)
        if overlap.overlaps_itself(out):
            raise ValueError(f"out has strides {out.stride()}; expected no shared elements")
        return out

    def _transpose(
        self, local: Tensor, source: str, target: str, out: Tensor | None = None, inplace: bool = False
    ) -> Tensor:
        refused = _records_gradient(local) and (inplace or out is not None)  # raises below, before data moves
        if (source, target) in (("x", "z"), ("z", "x")) and not refused:
            middle = self._transpose(local, source, "y", None, inplace and out is None)
            return self._transpose(middle, "y", target, out, inplace)
        with agreement(self._world) as description:
            transport = self._transport(local)
            self._check_shape("local", local, source)
            check_pencil(target)
            result = self._result(local, target, out, inplace)
            run = transport.prepare(self._exchange(local.detach(), result.detach(), source, target))
            description.append(f"a transpose of {_kind(local)} from {source} to {target} of {self}")
        run()
        if not result.is_inference():
            torch.autograd.graph.increment_version(result)
        return result

    def _exchange(self, local: Tensor, out: Tensor, source: str, target: str) -> Exchange:
        """The blocks that this rank sends and receives. They travel in the target pencil's memory order."""
        geometry, rank, order = self._geometry, self.rank, self._layouts[target].order
        partners = geometry.partners(source, target, rank)
        sends = {peer: local[geometry.block(source, rank, target, peer)].permute(order) for peer in partners}
        receives = {peer: out[geometry.block(target, rank, source, peer)].permute(order) for peer in partners}
        largest = geometry.largest_block(source, target, rank) * local.element_size()
        own = sends.pop(rank), receives.pop(rank)
        return Exchange(sends, receives, own, overlap.overlaps(local, out), partners, largest)

    def _halos(
        self, local: Tensor, pencil: str, widths: Any, periodic: Any, recorded: bool = False
    ) -> Tensor:
        with agreement(self._world) as description:
            transport, inner = self._transport(local), self.shape(pencil)
            sides = integers("widths", widths, 3, 0)
            wraps = [bool(n) for n in integers("periodic", periodic, 3, 0)]
            self._geometry.check_halos(pencil, sides, wraps)
            outer = tuple(size + 2 * width for size, width in zip(inner, sides, strict=True))
            if (shape := tuple(local.shape)) == inner:
                padded = self._new(local, pencil, outer).zero_()
                move(local, halos.interior(padded, sides))
            elif shape != outer:
                raise ValueError(f"local has shape {shape}; expected {inner}, or with its halos {outer}")
            elif recorded:
                raise ValueError(
                    f"a gradient is required, so halos cannot be filled in place; expected the shape {inner}"
                )
            else:
                padded = local
            neighbours = self._geometry.neighbours(pencil, self.rank, wraps)
            run = halos.prepare(transport, list(halos.shifts(padded.detach(), sides, neighbours)))
            description.append(
                f"halos of {sides}, periodic {wraps}, in {_kind(local)} round {pencil} of {self}"
            )
        run()
        return padded

    def _add_halos_back(self, grad: Tensor, pencil: str, widths: Any, periodic: Any) -> Tensor:
        padded = grad.clone(memory_format=torch.contiguous_format)
        neighbours = self._geometry.neighbours(pencil, self.rank, periodic)
        halos.add_back(self._transport(grad), list(halos.shifts(padded, widths, neighbours)))
        return halos.interior(padded, widths)
