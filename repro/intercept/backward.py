"""Keeps the backward pass of a guarded forward pass guarded after ``remove()``, while its graph lives.

Each thread numbers its autograd nodes in order, so a guard remembers a span of numbers for each thread. The
hooks sit below autograd and cannot reach a call's own node. But that node holds those of its inputs, so one
of them serves as its anchor: the anchor holds the span, and all others refer to the span weakly.
"""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from repro.intercept.state import MAX_BACKWARD_RANGES, GuardedNodes, Span, binding, expire, state
from repro.runtime.bypass import bypass, interrupt_safe

if TYPE_CHECKING:
    from repro.intercept.guards import Guard

_NO_PASS = -1  # in place of the number of a backward pass
_from_cpp: list[tuple[int, int, int, Any]] = []


def position() -> tuple[int, int]:
    """This thread, and the number that its next node will get."""
    native = binding()
    return native.this_thread() if native else threading.get_ident(), torch.autograd._get_sequence_nr()


@interrupt_safe
def cover(values: Iterable[Any]) -> None:
    """If autograd records the call that has these arguments, its guards will cover its backward pass."""
    thread, following = position()
    number, anchor = following - 1, None
    if torch.is_grad_enabled():
        anchor = _node_of_an_input(values)
    elif not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        # That is so inside an autograd.Function, such as a compiled graph or a checkpoint.
        variables = [each for frame in _forward_frames() for each in frame]
        contexts = (each for each in variables if isinstance(each, torch._C._FunctionBase))
        if (anchor := next((each for each in contexts if each.next_functions), None)) is not None:  # type: ignore[attr-defined]
            number = anchor._sequence_nr()
        else:
            anchor = _node_of_an_input([*variables, *values])
    if anchor is not None:
        with state.lock:
            for guard in state.guards_here():
                _extend(guard, thread, number, number, anchor)


def _forward_frames() -> Iterator[list[Any]]:
    """The arguments of each running function that may be the forward pass of an autograd.Function."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        code, first = frame.f_code, frame.f_code.co_varnames[:1]
        if code.co_argcount and (first == ("ctx",) or (code.co_name == "forward" and first != ("self",))):
            variables = frame.f_locals
            arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
            # Before Python 3.13 it is a copy, which would keep tensors alive. A debugger writes it back.
            if sys.version_info < (3, 13) and frame.f_trace is None:
                variables.clear()
            yield arguments


def _node_of_an_input(values: Iterable[Any]) -> Any:
    """Of a tensor that is no leaf, if there is one: a parameter's node can outlive every graph."""
    flat = itertools.chain.from_iterable(each if type(each) in (list, tuple) else [each] for each in values)
    with torch._C.DisableTorchFunction():
        inputs = [x for x in flat if isinstance(x, Tensor) and x.requires_grad]
        if (node := next((x.grad_fn for x in inputs if not x.is_leaf), None)) is not None:
            return node
        leaf = next((x for x in inputs if x.layout == torch.strided and not x.is_nested), None)
        if leaf is None:
            return None
        autograd = torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False)
        with bypass(), autograd, torch.enable_grad():  # only a new node shows a leaf's own
            return leaf.view_as(leaf).grad_fn.next_functions[0][0]  # type: ignore[union-attr]


def _extend(guard: Guard, thread: int, first: int, last: int, anchor: Any) -> None:
    """A removed guard gets here from a backward pass that makes nodes, as for a double backward."""
    key = thread, _NO_PASS if guard.active else torch._C._current_graph_task_id()
    span = guard.spans.setdefault(key, Span(thread, first, last + 1))
    span.start, span.stop = min(span.start, first), max(span.stop, last + 1)
    held = anchor.metadata.get("repro", ())
    if span not in held:
        anchor.metadata["repro"] = [span, *filter(weakref.getweakrefcount, held)]
    if not guard.active:
        _keep(guard, span)
        state.apply()


def _keep(guard: Guard, span: Span) -> None:
    if not any(each.span() is span for each in state.guarded_backward):
        nodes = GuardedNodes(weakref.ref(span, expire), guard)
        state.guarded_backward = (*state.guarded_backward, nodes)[-MAX_BACKWARD_RANGES:]


def collect() -> None:
    """Give the guards that are on the calls which the C++ hook has noted, before one comes or goes."""
    if state.guards and (native := binding()):
        native.take_recorded(_from_cpp)
    for guard, call in itertools.product(state.guards, _from_cpp):
        _extend(guard, *call)
    _from_cpp.clear()


def outlast(guard: Guard, began: tuple[int, int]) -> None:
    """The guard is about to go. Where it is known, a span takes in all nodes that were made under it."""
    thread, following = position()
    for (_, backward_pass), span in list(guard.spans.items()):
        if backward_pass == _NO_PASS:
            span.start = min(span.start, began[1]) if span.thread == began[0] else span.start
            span.stop = following if span.thread == thread else span.stop
            _keep(guard, span)
    guard.spans.clear()
