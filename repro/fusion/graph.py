"""The graph of a pending value. csrc/binding/fusion builds it, and asks for a plan once for each new one."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Iterator, Sequence
from enum import Enum, IntEnum
from itertools import islice
from typing import NamedTuple

from repro.records import ITEMSIZE, TensorSpec


class Kind(Enum):
    MAP = "map"  # a formula of its operands, which all have its shape
    CAT = "cat"  # its operands, joined along ``dims[0]``
    SUMS = "sums"  # row i is the sum of operand i over ``dims``
    MOMENTS = "moments"  # the sum of its one operand over ``dims``, and the sum of the squares
    ALIAS = "alias"  # its operand with other strides, for a kernel that only reads. It may share memory
    EMPTY = "empty"


class Form(IntEnum):
    """How a kernel gets a number."""

    FLOAT, RECIPROCAL, DOUBLE = range(3)


class Repeats(IntEnum):
    """What is known of a value's elements that saves a convolution work. The rest of a pattern says where."""

    DOUBLED = 1  # they are equal in pairs along two strides, as after an upsampling by 2
    ZERO_FRAMES = 2  # so many frames at the start are zero; then come the frames' number and stride
    COPIED_FRAMES = 3  # the same, but they equal the frame after them


Pattern = tuple[int, ...]  # empty, or one of ``Repeats`` and its numbers


class Node(NamedTuple):
    """How a value is computed. An element's address is its place in memory as torch would lay it out."""

    kind: Kind
    call: str  # the operator whose result it is, for the summary; empty for a step on the way to one
    spec: TensorSpec  # dense
    operands: tuple[TensorSpec, ...] = ()  # each a view of another value's addresses
    formula: str = ""  # {0}, {1} and so on are the operands, and then the numbers
    numbers: tuple[Form, ...] = ()
    dims: tuple[int, ...] = ()
    reduces: bool = False  # it is much smaller than what it reads, so it is stored if a tensor holds it
    pattern: Pattern = ()

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.spec.dtype]

    @property
    def bytes(self) -> int:
        return self.spec.numel * self.itemsize


class Axis(NamedTuple):
    """Of a value that lies in memory in another order than torch's."""

    size: int
    stride: int  # between addresses
    stored_stride: int


Layout = tuple[Axis, ...]  # empty for torch's own


class Pending(NamedTuple):
    node: Node
    is_held: bool  # by a tensor, so it may be read again
    is_kept: bool  # a kernel that computes it on the way must also store it
    reads: tuple[tuple[int, int], ...]  # for each operand, the index of its value and an offset into that


class Stored(NamedTuple):
    slot: int  # see ``Plan``
    itemsize: int
    layout: Layout = ()
    start: int = 0  # in bytes


class Request(NamedTuple):
    gpu: int | None  # None for the CPU
    any_order: bool  # the roots need not be in torch's layout
    roots: tuple[int, ...]
    values: tuple[Pending | Stored, ...]  # each after its operands
    misalignments: dict[int, int]  # of the stored values' slots, in bytes past a multiple of 16

    @property
    def calls(self) -> str:
        return ", ".join(x.node.call for x in self.values if isinstance(x, Pending) and x.node.call)


def layout_from(words: Sequence[int]) -> Layout:
    return tuple(Axis(*words[at : at + 3]) for at in range(0, len(words), 3))


def read_request(key: Sequence[int], nodes: Sequence[bytes]) -> Request:
    """From the words that ``key_of`` in values.cpp writes."""
    words: Iterator[int] = iter(key)
    device, any_order, count = islice(words, 3)
    roots, values, misalignments = tuple(islice(words, count)), list[Pending | Stored](), {}
    for index, pickled in enumerate(nodes):
        if next(words):
            node, need = _node(pickled), next(words)
            values.append(
                Pending(node, need > 0, need > 1, tuple((next(words), next(words)) for _ in node.operands))
            )
        else:
            itemsize, misalignments[index], rank = islice(words, 3)
            values.append(Stored(index, itemsize, layout_from(list(islice(words, 3 * rank)))))
    return Request(None if device < 0 else device, bool(any_order), roots, tuple(values), misalignments)


@functools.lru_cache(maxsize=1024)
def _node(pickled: bytes) -> Node:
    """The bytes are this process's own: a recipe's step made them."""
    return pickle.loads(pickled)  # type: ignore[no-any-return]


def reduced_count(node: Node) -> int:
    return math.prod(node.operands[0].shape[dim] for dim in node.dims)
