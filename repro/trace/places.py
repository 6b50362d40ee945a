"""The step, layer and line of each call. It reads Python's stack, since hooks would change compiled code."""

from __future__ import annotations

import enum
import functools
import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.utils.parametrize import ParametrizationList

from repro.intercept import layers
from repro.internals import autograd

_SCALER_FILE = torch.amp.GradScaler.update.__code__.co_filename
_MARK = "_repro_entered"  # among the variables of a frame: an outermost module's, or an optimizer's step
_MOST_VIEWS = 16  # in a row, whose autograd nodes take the place of the next call


class Phase(str, enum.Enum):
    FORWARD = "forward"
    BACKWARD = "backward"
    RECOMPUTE = "recompute"  # a checkpoint's forward pass, inside a backward pass
    SCALE = "scale"  # a gradient scaler, before the optimizer
    UPDATE = "update"


class Place(NamedTuple):
    layer: str  # such as "UNet.down.0 (Conv3d)" or "Adam.step". It is empty outside of both.
    line: str  # the innermost that is neither torch's nor ours
    phase: Phase
    node: str = ""  # of a backward pass, such as "SqrtBackward0"

    def naming(self, call: object) -> str:
        return f"{call}, in {self.node}" if self.node else str(call)


NOWHERE = Place("", "", Phase.FORWARD)
_is_users: dict[CodeType, bool] = {}


class Places:
    """A step ends with an optimizer's step. With no optimizer, a new one begins when the model runs again."""

    def __init__(self) -> None:
        self.step = 0  # of the latest call
        self.counts_steps = True
        self.on_module: Callable[[Any], object] | None = None  # gets each outermost one, as it first runs
        self.on_step: Callable[[int], object] | None = None  # gets each new step, before its first call
        self.numbered: list[Place] = []  # those that C++ has asked for, by the numbers that it knows them by
        self.inner: set[Place] = set()  # those after which their model has gone on to a new one
        self._met: set[Place] = set()
        self._numbers: dict[Place, int] = {}
        self._outermost: dict[int, Any] = {}  # those, by their ids
        self._last = NOWHERE
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}  # by the module's id
        self._of_nodes: dict[int, Place] = {}
        self._of_recomputed: dict[int, Place] = {}  # another thread may have numbered these
        self._recomputed_in = -1  # that backward pass
        self._first_module: int | None = None  # the id of the first one that ran in this step
        self._has_weights = False  # the model of that module
        self._has_updated = self._has_differentiated = False
        self._had_optimizer = autograd.has_optimizer()
        self._is_trained: bool | None = None
        self._counts_entries = False  # the latest call's module may begin a step

    def of_this_call(self) -> Place:
        node, records, self._counts_entries = autograd.current_node(), torch.is_grad_enabled(), False
        place = self._on_stack(node, records) if node is None or records else self._of_node(node)
        if records or autograd.is_in_function_forward():
            self._note_node(autograd.next_number() - 1, place, node)
        if place.phase is Phase.UPDATE:
            self._has_updated = True
        elif self._last.phase is Phase.UPDATE and not _is_between_updates():
            self._begin_step()
        self._has_differentiated |= node is not None
        if place.phase is Phase.FORWARD and place not in self._met:
            self._met.add(place)
            if _model_of(place) and _model_of(place) == _model_of(self._last):
                self.inner.add(self._last)
        self._last = place
        return place

    def answer(self, nodes: Sequence[tuple[int, int]], last: int) -> tuple[int, int, str, bool]:
        """For C++, which has placed the calls since the last time, and passes their autograd nodes.

        Returns this call's place, step and phase, and whether a later call from the same module and line,
        after another forward call, has that place too.
        """
        for node, number in nodes:
            self._note_node(node, self.numbered[number], None)
        self._last = self.numbered[last] if last >= 0 else self._last
        place = self.of_this_call()
        if (number := self._numbers.setdefault(place, len(self.numbered))) == len(self.numbered):
            self.numbered.append(place)
        return number, self.step, place.phase.value, place.phase is Phase.FORWARD and not self._counts_entries

    @staticmethod
    def kind_of_code(code: CodeType) -> tuple[bool, bool, bool]:
        """For C++: whether it calls a module, is the user's, and belongs to an optimizer or a scaler."""
        is_special = code is autograd.OPTIMIZER_STEP or code.co_filename == _SCALER_FILE
        return code is autograd.MODULE_CALL, _learn(code), is_special

    def modules(self) -> list[Any]:
        """Those that ``on_module`` got."""
        return list(self._outermost.values())

    def _begin_step(self) -> None:
        self.step, self._has_differentiated = self.step + self.counts_steps, False
        if self.on_step:
            self.on_step(self.step)

    def _note_node(self, number: int, place: Place, running: Any) -> None:
        if running is None:
            nodes = self._of_nodes
        elif place.phase is Phase.RECOMPUTE:
            nodes = self._of_recomputed
            if self._recomputed_in != autograd.current_pass():
                nodes.clear()
            self._recomputed_in = autograd.current_pass()
        else:
            return
        if len(nodes) >= layers.MAX_NODES:
            for old in list(nodes)[: layers.MAX_NODES // 2]:
                del nodes[old]
        nodes.setdefault(number, place)

    def _of_node(self, node: Any) -> Place:
        first = autograd.number_of(node)
        tables = [self._of_nodes]
        if self._of_recomputed and self._recomputed_in != autograd.current_pass():
            tables.insert(0, self._of_recomputed)
        for number in range(first, first + _MOST_VIEWS):
            for nodes in tables:
                if place := nodes.get(number):
                    return Place(place.layer, place.line, Phase.BACKWARD, node.name())
        last = self._last  # the node that stores a parameter's gradient has no number
        return Place(last.layer, last.line, Phase.BACKWARD, node.name())

    def _on_stack(self, node: Any, records: bool) -> Place:
        frame: FrameType | None = sys._getframe(1)
        layer, line, phase = "", "", Phase.FORWARD if node is None else Phase.RECOMPUTE
        while frame and not (layer and line):
            code = frame.f_code
            if code is autograd.MODULE_CALL:
                layer = layer or self._enter(frame, records, node)
            elif layer and phase is not Phase.SCALE:
                pass
            elif code is autograd.OPTIMIZER_STEP and not (records or _runs_closure(frame)):
                frame.f_locals[_MARK] = True
                layer, phase = f"{type(frame.f_locals['self']).__name__}.step", Phase.UPDATE
            elif code.co_filename == _SCALER_FILE:
                ends = code.co_name in ("step", "update") and self._has_differentiated
                layer, phase = "GradScaler", Phase.UPDATE if ends else Phase.SCALE
            if not line and (_is_users.get(code) or (code not in _is_users and _learn(code))):
                line = f"{code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return self._of_node(node) if node is not None and not layer else Place(layer, line, phase)

    def _enter(self, frame: FrameType, records: bool, node: Any) -> str:
        module = frame.f_locals["self"]
        known = self._names.get(id(module))
        if known is None or known[0]() is not module:
            known = self._names[id(module)] = weakref.ref(module), layers.current()
            if self.on_module and id(outer := _outermost(frame).f_locals["self"]) not in self._outermost:
                self.on_module(self._outermost.setdefault(id(outer), outer))
        if not self._has_updated and node is None and self._begins_model(module, frame):
            self._count_entry(frame, records)
            self._first_module, self._counts_entries = id(module), True
        return known[1]

    def _begins_model(self, module: Any, frame: FrameType) -> bool:
        """The model is the first module with weights that runs, and until then the first of any kind.

        Others run before it: the transforms of its data, and its parametrizations while it is built.
        """
        if self._first_module == id(module) or self._has_weights:
            return self._first_module == id(module)
        if isinstance(outer := _outermost(frame).f_locals["self"], ParametrizationList):
            return False
        if next(outer.parameters(), None) is not None:
            self._first_module, self._has_weights = None, True
        return self._first_module is None

    def _count_entry(self, frame: Any, records: bool) -> None:
        if _MARK in (variables := _outermost(frame).f_locals):
            return
        variables[_MARK] = True
        is_inference = not (records or autograd.is_in_function_forward())
        if self._first_module is None or not (is_inference or self._has_differentiated):
            return
        if not autograd.has_optimizer() or (is_inference and not self._awaits_update(frame)):
            self._begin_step()

    def _awaits_update(self, frame: FrameType) -> bool:
        """Then an evaluation is part of step 0. An earlier optimizer may be another model's."""
        if self._is_trained is None:
            model = _outermost(frame).f_locals["self"]
            self._is_trained = not self._had_optimizer or (self.counts_steps and _has_optimizer(model))
        return self._is_trained


def _runs_closure(step: FrameType) -> bool:
    """Whether that optimizer's step is in its closure, where Lightning has both passes."""
    args, kwargs = step.f_locals["args"], step.f_locals["kwargs"]
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    while isinstance(closure, functools.partial):
        closure = closure.func
    if not callable(closure):
        return False
    code = getattr(
        inspect.unwrap(closure if inspect.isroutine(closure) else closure.__call__), "__code__", None
    )
    inner = itertools.takewhile(lambda x: x is not step, layers.frames())
    return any(each.f_code is code for each in inner)


def _is_between_updates() -> bool:
    """In a step that has updated already, and runs its closure again, as L-BFGS does."""
    return any(each.f_code is autograd.OPTIMIZER_STEP and _MARK in each.f_locals for each in layers.frames())


def _has_optimizer(model: torch.nn.Module) -> bool:
    """It looks through all of Python's objects."""
    own = set(map(id, model.parameters()))
    optimizers = (x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer))
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    return bool(own) and any(id(x) in own for group in groups for x in group["params"])


def _model_of(place: Place) -> str:
    """The class of the outermost module."""
    return place.layer.partition(".")[0]


def _outermost(frame: Any) -> Any:
    """The frame that has called the outermost module on this stack."""
    found = frame
    while frame := frame.f_back:
        found = frame if frame.f_code is autograd.MODULE_CALL else found
    return found


def _learn(code: CodeType) -> bool:
    _is_users[code] = not code.co_filename.startswith((*layers.LIBRARIES, "<eval_with_key>", "<frozen"))
    return _is_users[code]
