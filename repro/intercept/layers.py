"""Where in the user's model a call was made, read off Python's stack or off the autograd node."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from repro.internals import autograd
from repro.internals.dispatcher import tree_leaves
from repro.records import Call

MAX_NODES = 100_000
LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))

_paths: weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()
of_nodes: dict[int, str] = {}  # by sequence number: a backward pass has no module on its stack


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _may_name_a_module(frame: FrameType) -> bool:
    """Before Python 3.13, reading a frame's variables keeps their tensors alive until it returns.

    So ours are left alone, and so is a ``forward``, whose module the frame that called it names too.
    """
    file, caller = frame.f_code.co_filename, frame.f_back and frame.f_back.f_code.co_filename
    is_forward = caller == autograd.MODULE_FILE and file != autograd.MODULE_FILE
    return "self" in frame.f_code.co_varnames[:1] and not is_forward and not file.startswith(LIBRARIES[1])


def current() -> str:
    """Such as "UNet.down.0 (Conv3d)".

    Outside a module, the innermost line that is neither torch's nor ours.
    """
    selves = (frame.f_locals.get("self") for frame in frames() if _may_name_a_module(frame))
    modules: list[Any] = [each for each in selves if autograd.is_built(each)]
    node = autograd.current_node()
    if node is not None and not modules and autograd.number_of(node) in of_nodes:
        return of_nodes[autograd.number_of(node)]
    for outer in reversed(modules):
        if id(modules[0]) not in _paths.get(outer, ()):
            _paths[outer] = {
                id(module): path for path, module in outer.named_modules(prefix=type(outer).__name__)
            }
        if path := _paths[outer].get(id(modules[0])):
            return path if modules[0] is outer else f"{path} ({type(modules[0]).__name__})"
    if node is not None:
        return f"{node.name()} of a backward pass"
    frame = next((frame for frame in frames() if not frame.f_code.co_filename.startswith(LIBRARIES)), None)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "compiled code"


def newest_node(call: Call) -> int | None:
    """The sequence number of the autograd node that records this call, if one does."""
    if torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in tree_leaves(dict(call.args))
    ):
        return autograd.next_number() - 1
    return None


class Recorder:
    """Notes the layer of every autograd node, from its kind's first call until a backward pass begins."""

    def __init__(self) -> None:
        self._backward_pass = -1
        self._first_seen: dict[object, int] = {}

    def record(self, call: Call, kind: object) -> bool:
        """Whether later calls of this kind must be seen too."""
        self._backward_pass = max(self._backward_pass, autograd.current_pass())
        if (node := newest_node(call)) is None:
            return False
        if full := len(of_nodes) >= MAX_NODES:
            of_nodes.clear()
            self._backward_pass += 1  # perhaps none will ever come
        of_nodes[node] = current()
        return self._first_seen.setdefault(kind, self._backward_pass) == self._backward_pass and not full
