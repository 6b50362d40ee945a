"""The base classes: a ``World`` of ranks, and a ``Transport`` that packs blocks and sends them in rounds."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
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
Pieces = Mapping[int, tuple[Tensor, Tensor]]  # by rank, one round's piece and the tensor that travels for it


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
        outgoing, incoming = self._rounds(sends, rooms), self._rounds(receives, rooms)
        nothing: Pieces = {}
        rounds = list(itertools.zip_longest(outgoing, incoming, fillvalue=nothing)) or [(nothing, nothing)]

        def run() -> None:
            self.connect()
            for block, copy in zip(early, copies, strict=True):
                move(block, copy)
            for number, (sent, received) in enumerate(rounds, 1):
                self._round(sent, received, own if number == len(rounds) else None)

        return run

    def can_send(self, block: Tensor) -> bool:
        """Whether ``post`` takes a block with these strides."""
        return block.is_contiguous()

    def _pieces(self, block: Tensor) -> Sequence[Tensor]:
        if self.device != CPU or block.nbytes <= PIECE_BYTES:
            return [block]
        if (each := block.nbytes // len(block)) <= PIECE_BYTES:
            return block.split(PIECE_BYTES // each)
        return [piece for part in block for piece in self._pieces(part)]

    def _packing_bytes(self, block: Tensor) -> int:
        is_plain = block.device == self.device and not (block.is_conj() or block.is_neg())
        return 0 if is_plain and self.can_send(block) else self._pieces(block)[0].nbytes

    def _rounds(self, blocks: Blocks, rooms: list[Tensor]) -> list[Pieces]:
        """Each round's pieces. Each block takes the next room to pack in, which is empty if it needs none."""
        rounds: dict[int, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
        for peer, block in blocks.items():
            room = rooms.pop(0)
            for index, piece in enumerate(self._pieces(block)):
                rounds[index][peer] = piece, shaped(room, piece) if room.numel() else piece
        return list(rounds.values())

    def _round(self, sends: Pieces, receives: Pieces, own: tuple[Tensor, Tensor] | None) -> None:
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
