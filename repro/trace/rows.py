"""Makes the rows of a record without the native build, as csrc/binding/trace/recorder.cpp does with it."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from repro.oracle.roles import Role
from repro.records import runs
from repro.records.runs import SOURCES
from repro.trace import fingerprints
from repro.trace.following import FEW, Seen, fills_storage, numbers_in
from repro.trace.places import Place

_RECEIVED = -1  # in the place of a row's number: another rank has written the tensor


class Rows:
    def __init__(self, add_site: Callable[[Seen, Place, Any, Tensor, int], int], samples: int) -> None:
        self._add_site, self._samples = add_site, samples
        self.calls = self._count = 0
        self.waiting: list[tuple[Any, ...]] = []
        self._sites: dict[Hashable, int] = {}
        # For each storage, the row of the call that last wrote it, and whether that stands for a whole list.
        self._makers: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()

    def take(self) -> bytes:
        with np.errstate(over="ignore"):
            rows, self.waiting = np.array(self.waiting, runs.row_type(self._samples)), []
        return rows.tobytes()

    def of_inputs(self, seen: Seen, place: Place) -> list[int]:
        self.calls += 1
        if seen.operator.role is Role.COMMUNICATES:  # some of its tensors are only room for the answer
            return []
        rows, reads_list = [], len(seen.inputs) > 2 * FEW or seen.operator.takes_lists
        for at, x in enumerate(seen.inputs):
            row, is_listed = self._makers.get(x.untyped_storage(), (None, False))
            if row is None and seen.operator.is_opaque and any(x is each for each in seen.written):
                continue  # it may be room for a result
            if row is None or row == _RECEIVED or (is_listed and not reads_list):
                row = self._add_input(seen, place, at, x, row)
            rows.append(row)
        return rows

    def _add_input(self, seen: Seen, place: Place, at: int, x: Tensor, maker: int | None) -> int:
        kind = "input" if maker is None else "received" if maker == _RECEIVED else "item"
        if maker is None or maker == _RECEIVED:  # on a GPU, a kernel that we do not see has made it
            maker = self._count - 1 if x.is_cuda and self._count else None
        row = self._add(seen, place, kind, at, [x], 0, [] if maker is None else [maker])
        if fills_storage(x):  # else the next call may read another part
            self._makers[x.untyped_storage()] = row, False
        return row

    def add_results(self, seen: Seen, place: Place, sources: list[int]) -> None:
        operator, outputs, makers = seen.operator, seen.outputs, self._makers
        if seen.arrives_later:
            makers.update({x.untyped_storage(): (_RECEIVED, False) for x in (*outputs, *seen.written)})
            return
        for x in seen.written[:1]:
            if not fills_storage(x) and (row := makers.get(x.untyped_storage(), (_RECEIVED,))[0]) >= 0:
                sources = [*sources, row]
        if len(sources) > SOURCES:
            sources = sorted(set(sources))[-SOURCES:]
        is_list = len(outputs) > FEW or operator.takes_lists
        draws = operator.is_random and (operator.dropout is None or seen.args[operator.dropout])
        kind = (
            "list" if is_list else "random" if draws else "cast" if operator.role is Role.CASTS else "result"
        )
        for at, x in enumerate(outputs):
            if at == 0 or not (is_list or operator.has_scratch):
                row = self._add(
                    seen, place, kind, at, outputs if is_list else [x], _hash_of_numbers(seen), sources
                )
            makers[x.untyped_storage()] = row, is_list

    def _add(
        self,
        seen: Seen,
        place: Place,
        kind: str,
        at: int,
        tensors: Sequence[Tensor],
        numbers: int,
        sources: list[int],
    ) -> int:
        shapes = [(x.dtype, x.shape) for x in (tensors[0], *seen.inputs[:FEW])]
        if (key := (seen.operator, place, kind, at, len(tensors), *shapes)) not in self._sites:
            self._sites[key] = self._add_site(seen, place, kind, tensors[0], len(tensors))
        back = [*[self._count - each for each in sources], *[0] * SOURCES][:SOURCES]
        if kind == "list":
            values = fingerprints.of_list(tensors, self._samples)
        else:
            values = fingerprints.take(tensors[0], self._samples)
        self.waiting.append((self._sites[key], self.calls, numbers, back, values))
        self._count += 1
        return self._count - 1


def _hash_of_numbers(seen: Seen) -> int:
    """Defaults are left out, since a newer torch may have more arguments."""
    mixed = 0
    for at, by_default in seen.operator.numbers:
        numbers = numbers_in(seen.args[at])
        for number in numbers if numbers != by_default else ():
            [bits] = struct.unpack("<Q", struct.pack("<d", number))
            mixed = ((mixed ^ mixed >> 29 ^ bits) * 0x9E3779B97F4A7C15 + 1) % 2**64
    return mixed >> 32
