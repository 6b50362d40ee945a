"""Hands every call that computes something to the followers that are on. A compiled graph is one call."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from repro.intercept.state import cannot_cover
from repro.internals import compiler, hooks, patches
from repro.internals.autograd import below_autograd
from repro.internals.dispatcher import has_kernel
from repro.internals.threads import bypass, is_bypassed, is_stream_capturing, no_torch_function
from repro.oracle import roles
from repro.records import Call, signature
from repro.records.calls import family
from repro.runtime.planner import describe
from repro.trace.places import Place, Places

COMPILED = "a compiled graph"
_INSIDE_TORCH = ("prims::", "rngprims::", "profiler::", "inductor::")
_NUMBERS = (int, float, bool, complex)
_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


class Operator:
    """What the followers need to know of one overload. With none, it stands for a compiled graph."""

    def __init__(self, name: str = "") -> None:
        self.signature = own = signature.of(name) if name else None
        self.overload: Any = own.operator if own else None
        self.family = family(own.op) if own else COMPILED
        self.role = roles.role_of(own.op) if own else roles.Role.ARITHMETIC
        arguments = list(enumerate(own.arguments)) if own else []
        self.writes = [(at, each.name) for at, each in arguments if each.is_write]
        self.tensor_places = [at for at, each in arguments if str(each.type) == "Tensor"]
        self.is_aten = bool(own and own.op.startswith("aten."))
        self.is_random = bool(own and torch.Tag.nondeterministic_seeded in own.operator.tags)
        self.ignores = roles.unread(own) if own else ()  # the arguments whose values it does not read


class Seen:
    """One call. Its tensors are those that hold plain values on the CPU or a GPU."""

    __slots__ = ("args", "inputs", "kwargs", "operator", "outputs", "result", "written")

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.written = self._tensors(operator.writes) if operator.writes else []
        self.result: Any = None
        self.outputs: list[Tensor] = []
        values: Iterable[Any] = [*args, *kwargs.values()] if kwargs else args
        if operator.ignores:
            values = [x for at, x in [*enumerate(args), *kwargs.items()] if at not in operator.ignores]
        self.inputs = plain_tensors(values)

    def _tensors(self, places: Sequence[tuple[int, str]]) -> list[Tensor]:
        args = self.args
        return plain_tensors([args[at] if at < len(args) else self.kwargs.get(name) for at, name in places])

    @property
    def call(self) -> Call | None:
        """None for a compiled graph."""
        own = self.operator.signature
        return Call(own.op, own.bind(self.args, self.kwargs)) if own else None

    def __str__(self) -> str:
        try:
            return str(describe(call)) if (call := self.call) else COMPILED
        except RuntimeError:  # a sparse tensor has no strides
            return self.operator.family


def plain_tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for x in values:
        kind = type(x)
        if kind is Tensor or kind is nn.Parameter or (isinstance(x, Tensor) and _holds_own_values(kind)):
            dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized)
            if dense and (x.is_cuda or x.is_cpu) and x.numel():
                found.append(x)
        elif (kind is list or kind is tuple) and x and type(x[0]) is not int:
            found += plain_tensors(x)
    return found


def fills_storage(x: Tensor) -> bool:
    return x.nbytes >= x.untyped_storage().nbytes()


def _holds_own_values(kind: Any) -> bool:
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


class Follower:
    """Sees the calls of the thread that starts it, and of that thread's backward passes.

    Its methods run one at a time, and no guard, audit or follower sees their own calls.
    """

    def __init__(self) -> None:
        self.places = Places()

    def before(self, seen: Seen, place: Place) -> Any:
        """What it returns is given to ``after``."""

    def after(self, seen: Seen, place: Place, note: Any) -> None:
        """The call has run, and has its ``outputs``."""

    def finish(self) -> None:
        """No more calls will come."""

    def give_up(self, reason: str) -> None:
        cannot_cover(reason)

    def start(self) -> None:
        global _followers
        _tap_new_operators()
        with _lock:
            _followers = (*_followers, self) if self not in _followers else _followers
        hooks.switch_tap(on=True)

    def stop(self) -> None:
        if self.leave():
            with _lock, no_torch_function(), hooks.untapped(), bypass(), below_autograd():
                self.finish()
        if not _followers:
            hooks.switch_tap(on=False)

    def leave(self) -> bool:
        """See no more calls. Returns whether it was on."""
        global _followers
        with _lock:
            before, _followers = _followers, tuple(each for each in _followers if each is not self)
        return self in before


_followers: tuple[Follower, ...] = ()
_lock = threading.RLock()  # autograd has a thread for each GPU
_tapped: set[str] = set()  # the overloads, and those that need no tap
_stamp = 0  # of the libraries, when they were last tapped
_GRAPH = Operator()
_follows_graphs = False


def _after_fork() -> None:
    global _followers, _lock
    _followers, _lock = (), threading.RLock()
    hooks.switch_tap(on=False)


os.register_at_fork(after_in_child=_after_fork)


def _tap_new_operators() -> None:
    """An operator that is made of others needs no tap, since each of those has one."""
    global _stamp
    with _lock:
        _stamp = hooks.libraries_stamp()
        for overload in set(hooks.all_overloads()) - _tapped:
            try:
                has_own, computes = has_kernel(overload, *_KERNELS), signature.computes(overload)
            except RuntimeError:  # it has no schema yet, or no longer
                continue
            if has_own and computes and not overload.startswith(_INSIDE_TORCH):
                hooks.tap(overload, functools.partial(_kernel, overload))
            if has_own or overload.startswith("aten::"):
                _tapped.add(overload)
    _follow_compiled_graphs()


def _follow_compiled_graphs() -> None:
    """It does nothing until Inductor is loaded."""
    global _follows_graphs
    _follows_graphs = _follows_graphs or patches.FOLLOW_COMPILED.wrap(_run_graph)


_operator = functools.cache(Operator)


def _kernel(name: str, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator = _operator(name)
    overload = operator.overload

    def from_the_top() -> Any:
        with no_torch_function():
            return overload(*args, **kwargs)

    def run() -> Any:
        for at in operator.tensor_places:
            if at < len(args) and type(args[at]) in _NUMBERS:
                return from_the_top()  # only this way turns a number back into the tensor that it came as
        return hooks.below_tap(overload, keys, args, kwargs)

    with hooks.untapped():
        if compiler.current_context() is not None or hooks.goes_to_python(keys):
            _follow_compiled_graphs()
            return from_the_top()
        if not _followers or is_bypassed():
            return run()
        if _stamp != hooks.libraries_stamp():
            _tap_new_operators()
        return _follow(operator, args, kwargs, run)


def _run_graph(original: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    if not (_followers and hooks.is_tapped()) or is_bypassed():
        return original(graph, inputs)
    with hooks.untapped():
        return _follow(_GRAPH, list(inputs), {}, lambda: original(graph, inputs))


def _follow(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
    if is_stream_capturing():
        cannot_cover("the calls in a CUDA graph are not followed")
        return run()
    notes = []
    with _lock, no_torch_function(), bypass(), below_autograd():
        seen = Seen(operator, args, kwargs)
        for follower in _followers:
            try:
                place = follower.places.of_this_call()
                notes.append((follower, place, follower.before(seen, place)))
            except Exception as error:
                _fail(follower, error, seen)
    result = run()
    with _lock, no_torch_function(), bypass(), below_autograd():
        seen.result = result
        seen.outputs = plain_tensors([result]) if result is not None else seen.written
        for follower, place, note in notes:
            try:
                if follower in _followers:
                    follower.after(seen, place, note)
            except Exception as error:
                _fail(follower, error, seen)
    return result


def _fail(follower: Follower, error: Exception, seen: Seen) -> None:
    """Any operator can come here, and the model's run must go on."""
    if isinstance(error, Warning):  # the user's filter has made an error of it
        raise error
    follower.leave()
    follower.give_up(f"no call after {seen.operator.family} is followed, since that failed with {error!r}")


for _entry in (_kernel, _run_graph):
    compiler.never_compile(_entry)
