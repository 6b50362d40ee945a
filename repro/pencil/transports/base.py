"""The base classes: a ``World`` of ranks, and a ``Transport`` that packs blocks and sends them in rounds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from repro.pencil.workspace import Workspace, move, shaped

CPU = torch.device("cpu")
# On the CPU a block travels in pieces, so that what was packed is still in cache when it is sent.
PIECE_BYTES = 2**22

Blocks = Mapping[int, Tensor]  # by rank
Pieces = Mapping[int, tuple[Tensor, Tensor]]  # by rank, one round's piece and the buffer to pack it in


class LostRank(RuntimeError):
    """Another rank has died, or gave no answer in time."""


class World:
    """The ranks that were started together. This base class is a single process."""

    rank, size, timeout = 0, 1, math.inf
    shares_memory = False

    def maxima(self, values: Sequence[int]) -> list[int]:
        """The elementwise maximum of ``values`` over all ranks."""
        return list(values)

    def gather(self, value: Any) -> list[Any]:
        return [value]


@dataclass(frozen=True)
class Exchange:
    """Strided blocks to move. Sender and receiver see a block with the same shape."""

    sends: Blocks
    receives: Blocks
    own: tuple[Tensor, Tensor] | None = None  # a block that stays on this rank, and where it goes
    aliased: bool = False  # what is written may overlap what is read
    partners: Sequence[int] = ()  # set for an all-to-all exchange among these ranks
    largest_bytes: int = 0  # of those blocks


class Transport:
    """Moves blocks as messages. Subclasses post them; this class serves a single rank."""

    def __init__(self, world: World, device: torch.device, workspace: Workspace) -> None:
        self.world, self.workspace = world, workspace
        self.device = device  # where its messages must lie

    @property
    def shared_bytes(self) -> int:
        """Scratch memory of its own, which all decompositions of this process share."""
        return 0

    def connect(self) -> None:
        """All ranks call this before each exchange, once they have agreed on it."""

    def post(self, sends: Blocks, receives: Blocks) -> Callable[[], None]:
        """Start these messages, and return the function that waits for them."""
        return lambda: None

    def prepare(self, exchange: Exchange) -> Callable[[], None]:
        """Allocate the buffers, and return the function that moves the data."""
        sends, receives = (
            {p: b for p, b in blocks.items() if b.numel()} for blocks in (exchange.sends, exchange.receives)
        )
        own = exchange.own
        # Aliased blocks are all packed before anything is written. They still travel in the same pieces.
        early = [*sends.values(), *(own[:1] if own else ())] if exchange.aliased else []
        sizes = [block.nbytes for block in early]
        sizes += [0 if exchange.aliased else self._packing_bytes(block) for block in sends.values()]
        sizes += [self._packing_bytes(block) for block in receives.values()]
        rooms = self.workspace.take(sizes, self.device)
        copies = [shaped(rooms.pop(0), block) for block in early]
        if exchange.aliased:
            sends = dict(zip(sends, copies, strict=False))
            own = own and (copies[-1], own[1])
        outgoing = {peer: (self._pieces(block), rooms.pop(0)) for peer, block in sends.items()}
        incoming = {peer: (self._pieces(block), rooms.pop(0)) for peer, block in receives.items()}

        def run() -> None:
            self.connect()
            for block, copy in zip(early, copies, strict=True):
                move(block, copy)
            rounds = max((len(pieces) for pieces, _ in (*outgoing.values(), *incoming.values())), default=1)
            for index in range(rounds):
                self._round(
                    _pieces_of_round(outgoing, index),
                    _pieces_of_round(incoming, index),
                    own if index == rounds - 1 else None,
                )

        return run

    def can_send(self, block: Tensor) -> bool:
        """Whether ``post`` takes a block with these strides."""
        return block.is_contiguous()

    def _needs_no_packing(self, block: Tensor) -> bool:
        return (
            block.device == self.device and not (block.is_conj() or block.is_neg()) and self.can_send(block)
        )

    def _pieces(self, block: Tensor) -> Sequence[Tensor]:
        if self.device != CPU or block.nbytes <= PIECE_BYTES:
            return [block]
        if (each := block.nbytes // len(block)) <= PIECE_BYTES:
            return block.split(PIECE_BYTES // each)
        return [piece for part in block for piece in self._pieces(part)]

    def _packing_bytes(self, block: Tensor) -> int:
        return 0 if self._needs_no_packing(block) else self._pieces(block)[0].nbytes

    def _round(self, outgoing: Pieces, incoming: Pieces, own: tuple[Tensor, Tensor] | None) -> None:
        def with_buffers(due: Pieces) -> Pieces:
            return {
                peer: (piece, shaped(room, piece) if room.numel() else piece)
                for peer, (piece, room) in due.items()
            }

        sends, receives = with_buffers(outgoing), with_buffers(incoming)
        for piece, wire in sends.values():
            if wire is not piece:
                move(piece, wire)
        wait = self.post(*({peer: wire for peer, (_, wire) in side.items()} for side in (sends, receives)))
        if own:
            move(*own)
        wait()
        for piece, wire in receives.values():
            if wire is not piece:
                move(wire, piece)


def _pieces_of_round(plan: Mapping[int, tuple[Sequence[Tensor], Tensor]], index: int) -> Pieces:
    return {peer: (pieces[index], room) for peer, (pieces, room) in plan.items() if index < len(pieces)}


def reporting_lost_ranks(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            raise LostRank(f"another rank has died or gives no answer: {error}") from error

    return wrapper
