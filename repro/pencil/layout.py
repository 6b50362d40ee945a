"""How a pencil lies in memory. Its tensor always has the array's own order of axes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

from repro.pencil.geometry import PENCILS, check_pencil
from repro.records import TensorSpec

PerPencil = Sequence[int] | Mapping[str, Sequence[int]] | None


def integers(name: str, value: Any, count: int, least: int) -> tuple[int, ...]:
    try:
        values = tuple(map(index, value))
    except TypeError:
        values = ()
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} is {value!r}; expected {count} integers of {least} or more")
    return values


@dataclass(frozen=True)
class Layout:
    order: tuple[int, ...]  # the axes, from the outermost in memory
    padding: tuple[int, ...]  # unused elements at the end of each axis

    def strides(self, shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
        """The strides of a pencil of this shape, and the number of elements of storage that it needs."""
        padded = [size + extra for size, extra in zip(shape, self.padding, strict=True)]
        return TensorSpec.dense(padded, "", self.order).strides, math.prod(padded)


def layouts(order: PerPencil, padding: PerPencil) -> dict[str, Layout]:
    """Each argument is one value for all pencils, or a mapping for some of them."""

    def read(name: str, given: PerPencil, pencil: str, default: tuple[int, ...]) -> tuple[int, ...]:
        if isinstance(given, Mapping):
            for key in given:
                check_pencil(key)
            given = given.get(pencil)
        return default if given is None else integers(name, given, 3, 0)

    found = {
        p: Layout(read("order", order, p, (0, 1, 2)), read("padding", padding, p, (0, 0, 0))) for p in PENCILS
    }
    for layout in found.values():
        if sorted(layout.order) != [0, 1, 2]:
            raise ValueError(f"order is {layout.order}; expected the axes 0, 1 and 2, each once")
    return found
