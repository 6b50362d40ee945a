"""Keeps the backward pass of a guarded forward pass guarded after ``remove()``.

A guarded call whose gradient may be at risk marks its autograd node. A backward pass that has a marked node
in its graph runs under that mark's guards, as a whole: any of its nodes may recompute a checkpoint.

The hooks sit below autograd and cannot reach a call's own node. So a mark names the node by its thread and
number, and is stored in the metadata of an input's node, which lives at least as long.
"""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from repro.intercept.state import Guard, binding, state
from repro.internals import autograd
from repro.internals.threads import interrupt_safe, no_torch_function

MAX_MARKS_ON_A_NODE = 1024  # a parameter's node can outlive any number of graphs

NodeName = tuple[int, int]  # the thread that made it, and its number there. Only C++ can tell threads apart.


class Mark(set[Guard]):
    """The guards that a node was made under."""


marks: WeakValueDictionary[NodeName, Mark] = WeakValueDictionary()


@interrupt_safe
def cover(overload: str = "", values: Sequence[Any] = ()) -> None:
    """Mark the node that records this call, or the ``autograd.Function`` that makes it, if there is one."""
    with no_torch_function():
        mark_node(overload, values)


def mark_node(overload: str, values: Sequence[Any]) -> None:
    """The same for the C++ hook, which turns off ``__torch_function__`` by itself, and more quickly."""
    numbers = [autograd.next_number() - 1]
    holder: Any = None
    if torch.is_grad_enabled():
        holder = _node_of_an_input(values)
        if overload.partition(".")[0].endswith("_") and autograd.is_view(values[0]):
            # autograd will wrap the call's node in one for the view's base, which is one of its next two.
            numbers += [numbers[0] + 1, numbers[0] + 2]
    elif autograd.is_in_function_forward():  # such as that of a compiled graph or a checkpoint
        arguments = list(autograd.forward_arguments())
        if (holder := next(filter(autograd.is_function_node, arguments), None)) is not None:
            numbers = [autograd.number_of(holder)]
        else:  # a function with `setup_context` gets no ctx
            holder = _node_of_an_input([*arguments, *values])
    for number in numbers if holder is not None else ():
        mark = marks.setdefault((cpp.this_thread() if (cpp := binding()) else 0, number), Mark())
        mark.update(guards_here())
        holder.metadata.setdefault("repro", deque(maxlen=MAX_MARKS_ON_A_NODE)).append(mark)


def _node_of_an_input(values: Iterable[Any]) -> Any:
    """Of a tensor that is no leaf, if there is one, so that the mark goes when the graph does."""
    flat = itertools.chain.from_iterable(each if type(each) in (list, tuple) else [each] for each in values)
    inputs = [x for x in flat if isinstance(x, Tensor) and x.requires_grad]
    if (node := next((x.grad_fn for x in inputs if not x.is_leaf), None)) is not None:
        return node
    leaf = next((x for x in inputs if x.layout == torch.strided and not x.is_nested), None)
    return None if leaf is None else interrupt_safe(autograd.node_of_leaf)(leaf)


def guards_here() -> tuple[Guard, ...]:
    """The guards that are on, and the removed ones that cover the backward pass which this thread runs."""
    if not marks or (number := autograd.current_pass()) < 0:
        return state.guards
    this = _backward_pass(number)
    if not (cpp := binding()):
        this.add(this.walk_from(autograd.current_node()))
    elif not this.is_complete:
        this.add(cpp.nodes_of_backward_pass())
        this.is_complete = True
    return tuple(dict.fromkeys([*state.guards, *this.guards]))


@dataclass
class _BackwardPass:
    guards: dict[Guard, None] = field(default_factory=dict)  # an ordered set
    is_complete: bool = False
    walked: set[int] = field(default_factory=set)

    def add(self, nodes: Iterable[NodeName]) -> None:
        for mark in filter(None, map(marks.get, nodes)):
            self.guards |= dict.fromkeys(mark)

    def walk_from(self, first: Any) -> Iterator[NodeName]:
        """Without the native build, only the part of the graph behind the running node can be seen."""
        waiting = [first]
        while waiting:
            if (node := waiting.pop()) is not None and (
                number := autograd.number_of(node)
            ) not in self.walked:
                self.walked.add(number)
                waiting += [each for each, _ in node.next_functions]
                yield 0, number


@functools.lru_cache(maxsize=8)  # passes nest, and run in several threads
def _backward_pass(number: int) -> _BackwardPass:
    return _BackwardPass()
