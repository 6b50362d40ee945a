"""Hands every call that computes something to the followers that are on. A compiled graph is one call.

With the native build, csrc/binding/trace does that, and calls Python only for what is new. Without it, the
tap is the Python here, and each call waits for the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from repro.intercept import retests
from repro.intercept.hooks import add_all
from repro.intercept.state import binding, cannot_cover
from repro.internals import compiler, hooks, patches
from repro.internals.autograd import below_autograd
from repro.internals.dispatcher import has_kernel
from repro.internals.threads import bypass, is_bypassed, is_stream_capturing, no_torch_function
from repro.oracle import effects, roles
from repro.records import Call, signature
from repro.records.calls import family
from repro.reproducers.signs import has_scratch
from repro.runtime.planner import describe
from repro.system import native
from repro.trace.places import Place, Places

COMPILED = "a compiled graph"
FEW = 4  # tensors; more are a list, such as an optimizer takes
QUEUES_ON_CPU = False  # the tests set it, so that a CPU's tensors are measured as late as those of a GPU
_ENUMS = ("ScalarType", "Layout", "MemoryFormat")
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
        self.tensor_places = [at for at, each in arguments if str(each.type) == "Tensor"]
        self.is_random = bool(own and torch.Tag.nondeterministic_seeded in own.operator.tags)
        self.is_opaque = not (own and own.op.startswith("aten."))  # it may change more than its schema says
        self.takes_lists = self.family.startswith(("_foreach", "_fused"))
        self.has_scratch = bool(own and has_scratch(own.op))
        # The positions of the arguments that it writes, may change, and does not read.
        self.writes = [at for at, each in arguments if each.is_write]
        tracks = self.family in effects.BATCH_NORMS
        self.updates = [at for at, x in arguments if x.is_write or (tracks and x.name.startswith("running_"))]
        self.ignores = roles.unread(own) if own else []
        # Attention has the tag of a random operator, also with no dropout.
        self.dropout = next((at for at, each in arguments if each.name == "dropout_p"), None)
        # The positions of those that may be numbers, each with the numbers of its default.
        self.numbers = [
            (at, numbers_in(each.default_value))
            for at, each in arguments
            if not any(name in str(each.real_type) for name in _ENUMS)
        ]


class Seen:
    """One call. Its tensors are those that hold plain values on the CPU or a GPU."""

    def __init__(self, operator: Operator, args: Sequence[Any]) -> None:
        """``args`` has every argument, in the schema's order."""
        self.operator, self.args = operator, args
        self.written = plain_tensors(args[at] for at in operator.writes)
        self.inputs = plain_tensors(x for at, x in enumerate(args) if at not in operator.ignores)
        self.result: Any = None
        self.outputs: list[Tensor] = []

    def set_result(self, result: Any) -> None:
        self.result, self.outputs = result, self.written if result is None else plain_tensors([result])

    @property
    def arrives_later(self) -> bool:
        """Its results come from other ranks, or from a GPU with ``non_blocking=True``."""
        if self.operator.role is roles.Role.CASTS and any(x is True for x in self.args):
            return any(x.is_cuda for x in self.inputs) and any(x.is_cpu for x in self.outputs)
        return self.operator.role is roles.Role.COMMUNICATES

    @property
    def call(self) -> Call | None:
        """None for a compiled graph."""
        own = self.operator.signature
        return Call(own.op, own.bind(self.args, {})) if own else None

    def __str__(self) -> str:
        try:
            return str(describe(call)) if (call := self.call) else COMPILED
        except RuntimeError:  # a sparse tensor has no strides
            return self.operator.family


def numbers_in(value: Any) -> list[float]:
    """Of one argument. NaN is left out, since it equals nothing."""
    items = value if isinstance(value, list | tuple) else [value]
    return [float(x) for x in items if type(x) in (int, float) and x == x]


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
        self.native: Any = None  # from its start on, the C++ that takes the place of `before` and `after`
        self.give_up: Callable[[str], object] = cannot_cover  # is told why no later call is followed

    def make_native(self, cpp: Any) -> Any:
        raise NotImplementedError

    def before(self, seen: Seen, place: Place) -> Any:
        """What it returns is given to ``after``."""

    def after(self, seen: Seen, place: Place, note: Any) -> None:
        """The call has run, and has its ``outputs``."""

    def finish(self) -> None:
        """No more calls will come, and those that C++ had kept have been handed over."""

    def start(self) -> None:
        _tap_new_operators()
        if self not in _followers:
            self.native = self.make_native(_cpp()) if _cpp() else None
            _set_followers(lambda: (*_followers, self))
        hooks.switch_tap(on=True)

    def stop(self) -> None:
        try:
            if self.leave():
                with no_torch_function(), hooks.untapped(), bypass(), below_autograd():
                    if self.native:
                        self.native.finish()
                    self.finish()
        finally:
            self.release()
            if not _followers:
                hooks.switch_tap(on=False)

    def release(self) -> None:
        """Frees the tensors that C++ still holds."""
        self.native = None

    def leave(self) -> bool:
        """See no more calls. Returns whether it was on."""
        if was_on := self in _followers:
            _set_followers(lambda: tuple(each for each in _followers if each is not self))
        return was_on


_followers: tuple[Follower, ...] = ()
_lock = threading.RLock()  # autograd has a thread for each GPU
_tapped: set[str] = set()  # the overloads, and those that need no tap
_stamp = 0  # of the libraries, when they were last tapped
_GRAPH = Operator()
_follows_graphs = False


@functools.cache
def _cpp() -> Any:
    """The native build, if it has kernels for every device that this torch may use."""
    hooks.claim_tap_key()
    if not (cpp := binding()) or (torch.version.cuda and not native.architectures()):
        return None
    cpp.start_tap(
        _call,
        _operator,
        _is_compiling,
        _tap_new_operators,
        _note_capture,
        _fail,
        add_all,
        *compiler.context_slot(),
    )
    retests.before_launch.append(cpp.flush_followers)  # it may overwrite what is still to be measured
    retests.watch_launches()
    return cpp


def _set_followers(new: Callable[[], tuple[Follower, ...]]) -> None:
    """With the native build it takes no lock of ours, since C++ calls it with a lock of its own held."""
    global _followers
    with contextlib.nullcontext() if _cpp() else _lock:
        _followers = new()
    if _cpp():
        _cpp().set_followers([each.native for each in _followers])


def _after_fork() -> None:
    global _followers, _lock
    _followers, _lock = (), threading.RLock()
    hooks.switch_tap(on=False)


os.register_at_fork(after_in_child=_after_fork)


def _tap_new_operators() -> None:
    """An operator that is made of others needs no tap, since each of those has one."""
    global _stamp
    cpp = _cpp()
    with _lock:
        _stamp = hooks.libraries_stamp()
        for overload in set(hooks.all_overloads()) - _tapped:
            try:
                has_own, computes = has_kernel(overload, *_KERNELS), signature.computes(overload)
            except RuntimeError:  # it has no schema yet, or no longer
                continue
            if has_own and computes and not overload.startswith(_INSIDE_TORCH):
                cpp.add_tap(overload) if cpp else hooks.tap(overload, functools.partial(_kernel, overload))
            if has_own or overload.startswith("aten::"):
                _tapped.add(overload)
    _follow_compiled_graphs()


def _follow_compiled_graphs() -> None:
    """It does nothing until Inductor is loaded."""
    global _follows_graphs
    _follows_graphs = _follows_graphs or patches.FOLLOW_COMPILED.wrap(_run_graph)


def _call(method: Callable[..., Any], *args: Any) -> Any:
    """C++ calls a follower's methods through this."""
    return method(*args)


def _is_compiling() -> bool:
    if compiler.current_context() is None:
        return False
    _follow_compiled_graphs()
    return True


def _note_capture() -> None:
    cannot_cover("the calls in a CUDA graph are not followed")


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
        if _is_compiling() or hooks.goes_to_python(keys):
            return from_the_top()
        if not _followers or is_bypassed():
            return run()
        if _stamp != hooks.libraries_stamp():
            _tap_new_operators()
        assert operator.signature
        return _follow(operator, list(operator.signature.bind(args, kwargs).values()), run)


def _run_graph(original: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    if not (_followers and hooks.is_tapped()) or is_bypassed():
        return original(graph, inputs)
    with hooks.untapped():
        if not _cpp():
            return _follow(_GRAPH, list(inputs), lambda: original(graph, inputs))
        results = []

        def run() -> list[Tensor]:
            results.append(original(graph, inputs))
            return plain_tensors(results)

        _cpp().follow_graph(_GRAPH, plain_tensors(inputs), run)
        return results.pop()


def _follow(operator: Operator, args: Sequence[Any], run: Callable[[], Any]) -> Any:
    if is_stream_capturing():
        _note_capture()
        return run()
    notes = []
    with _lock, no_torch_function(), bypass(), below_autograd():
        seen = Seen(operator, args)
        for follower in _followers:
            try:
                place = follower.places.of_this_call()
                notes.append((follower, place, follower.before(seen, place)))
            except Exception as error:
                _fail(follower, error, operator)
    result = run()
    with _lock, no_torch_function(), bypass(), below_autograd():
        seen.set_result(result)
        for follower, place, note in notes:
            try:
                if follower in _followers:
                    follower.after(seen, place, note)
            except Exception as error:
                _fail(follower, error, operator)
    return result


def _fail(follower: Follower, error: Exception, operator: Operator) -> None:
    """Any operator can come here, and the model's run must go on."""
    if isinstance(error, Warning):  # the user's filter has made an error of it
        raise error
    follower.leave()
    follower.release()
    follower.give_up(f"no call after {operator.family} is followed, since that failed with {error!r}")


_ENTRIES = (
    _kernel,
    _run_graph,
    _call,
    Operator.__init__,
    _is_compiling,
    _tap_new_operators,
    _note_capture,
    _fail,
)
for _entry in (*_ENTRIES, add_all):
    compiler.never_compile(_entry)
