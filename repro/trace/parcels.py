"""Small results on their way from a GPU to the host, many in one copy, with no wait."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.internals.threads import stream_of

Ticket = tuple[Hashable, int]


class Parcel:
    """Add tensors, send it, and read them once it has arrived. Each is copied on the stream that made it."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, tuple[Any, list[Tensor]]] = {}  # with their stream
        self._copies: dict[Hashable, Tensor] = {}
        self._events: list[Any] = []
        self._arrays: dict[Hashable, np.ndarray] = {}
        self.is_from_gpu = False

    def add(self, x: Tensor) -> Ticket:
        key = stream_of(x), x.dtype, x.shape
        if (group := self._groups.get(key)) is None:
            group = self._groups[key] = torch.cuda.current_stream(x.device) if x.is_cuda else None, []
            self.is_from_gpu |= x.is_cuda
        group[1].append(x)
        return key, len(group[1]) - 1

    def send(self) -> None:
        for key, (stream, tensors) in self._groups.items():
            if stream is None:
                self._copies[key] = torch.stack(tensors)
                continue
            with torch.cuda.stream(stream):
                self._copies[key] = torch.stack(tensors).to("cpu", non_blocking=True)
                self._events.append(stream.record_event())
        self._groups.clear()

    @property
    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def open(self) -> None:
        """It waits for the copies, but not for the work that was queued after them."""
        for event in self._events:
            event.synchronize()
        self._arrays = {key: x.double().numpy(force=True) for key, x in self._copies.items()}

    def __getitem__(self, ticket: Ticket) -> Any:
        return self._arrays[ticket[0]][ticket[1]]
