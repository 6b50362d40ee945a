"""``repro.forecast``: what the guard would do with a model, learned from a run on meta tensors."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro import display
from repro.intercept import failures, layers
from repro.intercept.hooks import is_factory
from repro.intercept.state import CoverageWarning
from repro.internals import autograd, settings
from repro.internals.dispatcher import (
    TorchDispatchMode,
    has_kernel,
    is_any_autocast_on,
    kernel_of,
    tree_leaves,
)
from repro.ops import on_gpu, on_meta
from repro.records import Args, Call, TensorSpec, signature
from repro.runtime.operation import by_overload, hooked_by, vouches_for
from repro.runtime.planner import decide, describe, stack_of
from repro.runtime.settings import overrides
from repro.system import machines
from repro.system.loaded import Stack
from repro.system.misuse import require_flags, takes_no_model
from repro.watch import meta_gpu
from repro.watch.forecast_report import OUTSIDE_TORCH, Prediction, Report
from repro.watch.peak_memory import PeakMemory

NOT_COVERED = "not-covered"  # in a rule's place, for a large call that the guard splits or checks if it can

_META = torch.device("meta")


class Forecast(display.Displayed):
    """It watches the thread that enters it."""

    def __init__(self, stack: Stack | None = None, fast: bool = False) -> None:
        if stack is not None and not isinstance(stack, Stack):
            raise TypeError(f"stack is {type(stack).__name__}; expected one such as repro.stack(gpu='A100')")
        require_flags(fast=fast)
        stack = stack or stack_of(_META)
        self.assumed = not stack.has_gpu  # nobody named the GPU
        self.stack = machines.describe(stack) if self.assumed else stack
        self.fast = fast
        self.calls = 0
        self._counts: Counter[Prediction] = Counter()
        self._memory = PeakMemory()
        self._models: weakref.WeakSet[torch.nn.Module] | None = None  # those that are not counted yet
        self._named_nodes: dict[
            int, int
        ] = {}  # by thread: the number up to which autograd's nodes have a layer
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Forecast:
        nested = torch.autocast_increment_nesting() > 1
        torch.autocast_decrement_nesting()
        if nested and not is_any_autocast_on() and not torch.cuda.is_available():
            problem = (
                "with no GPU, torch turns off an autocast that begins before the forecast; begin it inside"
            )
            warnings.warn(f"repro: {problem}", CoverageWarning, stacklevel=2)
        self._exits.enter_context(self._watching_thread())
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def findings(self) -> list[Prediction]:
        """In the order of their first calls."""
        return [replace(each, times=times) for each, times in self._counts.items()]

    @property
    def layers(self) -> list[str]:
        """Those that are at risk."""
        return self.report().layers

    @property
    def peak_bytes(self) -> int:
        """What ``torch.cuda.max_memory_allocated()`` would give, with the weights."""
        return self._memory.peak

    @property
    def fits(self) -> bool | None:
        """None if the GPU's memory is not known, or if no tensor stood for one on the GPU."""
        memory = self.stack.gpu_memory
        return None if memory is None or not self.peak_bytes else self.peak_bytes + OUTSIDE_TORCH <= memory

    def report(self) -> Report:
        machine = machines.in_words(self.stack) + " (assumed: there is no GPU here)" * self.assumed
        memory = self.peak_bytes, self._memory.peak_at, self.stack.gpu_memory, self.fits
        return Report(machine, self.calls, tuple(self.findings), *memory)

    def __str__(self) -> str:
        return str(self.report())

    def _display(self) -> Iterator[display.Html]:
        return self.report()._display()

    @contextlib.contextmanager
    def _watching_thread(self) -> Iterator[None]:
        first = self._named_nodes[threading.get_ident()] = autograd.next_number()
        try:
            with meta_gpu.like_gpu(self.stack), _Tracer(self):
                yield
        finally:
            for node in range(first, self._named_nodes[threading.get_ident()]):
                layers.of_nodes.pop(node, None)

    def _is_on_gpu(self, x: Tensor) -> bool:
        return x.is_meta

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Hook for subclasses: runs one operator that is not made of others."""
        given = signature.tensors_of((args, kwargs))
        if _is_kernel(func.name()):
            _refuse_mixed(func.name(), given)
        if earlier := [x for x in given if x.is_meta and not self._memory.holds(x)]:
            self._memory.hold(self._with_their_models(earlier), from_the_start=True)
        return meta_gpu.run(func, args, kwargs)

    def _with_their_models(self, tensors: list[Tensor]) -> Iterator[Tensor]:
        """All of a model takes memory, also an autoencoder's encoder while it only decodes."""
        for x in tensors:
            if isinstance(x, torch.nn.Parameter):
                self._models = _outermost_modules() if self._models is None else self._models
                for model in [each for each in self._models if any(x is p for p in each.parameters())]:
                    self._models.discard(model)
                    yield from (each for each in (*model.parameters(), *model.buffers()) if each.is_meta)
            yield x

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        overload, result = func.name(), self._run(func, args, kwargs)
        is_seen = overload in by_overload or (func.namespace != "repro" and _is_kernel(overload))
        bound = signature.of(overload).bind(args, kwargs) if is_seen else None
        if made := [x for x in signature.tensors_of(result) if self._is_on_gpu(x)]:
            self._memory.hold(made)
            if size := on_gpu.cublas_bytes(overload, self.stack):  # a backward pass has a thread of its own
                self._memory.keep(autograd.current_node() is None, size)
            self._memory.measure(on_gpu.borrowed_bytes(overload, bound, result, self.stack) if bound else 0)
        if bound is not None:
            self._see(overload, bound, result)
        return result

    def _see(self, overload: str, args: Args, result: Any) -> None:
        self.calls += 1
        operation, whole = hooked_by(overload), Call(signature.name_of(overload), args)
        self._name_nodes()
        try:
            if overload in by_overload and (parts := operation.parts(whole)):
                for call in filter(None, parts.calls):
                    self._plan(call)
        except Exception as error:  # then it does as the guard would
            if failures.is_at_risk(whole, result, self.stack):
                raise failures.refusal(overload, error) from error
            failures.warn(overload, error)
        if not operation.rules and not vouches_for(overload) and _is_large([*args.values(), result]):
            reason = "a tensor spans 2^31 elements or more, and the kernel is not known to be safe"
            self._add(describe(whole), NOT_COVERED, "torch", reason)

    def _name_nodes(self) -> None:
        """A backward pass has no module on its stack, so each node keeps the layer that made it."""
        thread, end = threading.get_ident(), autograd.next_number()
        first, self._named_nodes[thread] = self._named_nodes.get(thread, end), end
        if first < end:
            layers.of_nodes.update(dict.fromkeys(range(first, end), layers.current()))

    def _plan(self, call: Call) -> None:
        plan = decide(describe(call), _META, self.fast, stack=self.stack)
        if plan.backend != "torch":
            self._add(plan.call, plan.rule, plan.backend, plan.reason)

    def _add(self, call: object, rule: str | None, backend: str, reason: str) -> None:
        gradient = autograd.current_node() is not None
        self._counts[Prediction(layers.current(), str(call), rule, backend, reason, gradient)] += 1


def _outermost_modules() -> weakref.WeakSet[torch.nn.Module]:
    """torch keeps no list of them, and a parameter does not know its module."""
    found = (x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module))
    modules = [x for x in found if autograd.is_built(x) and type(x).__hash__ is not None]
    children = {id(child) for each in modules for child in each.children()}
    return weakref.WeakSet(each for each in modules if id(each) not in children)


def _is_large(values: Any) -> bool:
    dense = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided)
    return any(max(x.numel(), TensorSpec.of(x).span) >= overrides().limit - 1 for x in dense)


class _Tracer(TorchDispatchMode):
    """Reports the calls that the guard's hooks would see, also those that other operators are made of."""

    def __init__(self, forecast: Forecast) -> None:
        super().__init__()
        self._forecast = forecast

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        overload, kwargs = func.name(), kwargs or {}
        if func.namespace == "prim" or settings.has_fake_mode():
            return func(*args, **kwargs)
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # a wrapper such as DTensor goes first, and its own calls come back here
        with settings.without_function_modes():  # a backward pass arrives with them on
            if overload not in by_overload and (key := _made_of_others(overload)):
                with self:
                    return kernel_of(func, key)(*args, **kwargs)
            return self._forecast._dispatch(func, args, kwargs)


@functools.cache
def _made_of_others(overload: str) -> str | None:
    """The key of the kernel that only calls other operators, if a GPU runs such a one."""
    if has_kernel(overload, "CPU", "CUDA") or overload in on_meta.CUDA_KERNELS:
        return None
    if has_kernel(overload, "CompositeImplicitAutograd"):
        return "CompositeImplicitAutograd"
    explicit = overload.startswith("aten::") and has_kernel(overload, "CompositeExplicitAutograd")
    return "CompositeExplicitAutograd" if explicit and _is_kernel(overload) else None


@functools.cache
def _is_kernel(overload: str) -> bool:
    """Views, allocations and factories are none."""
    return signature.computes(overload) and not is_factory(overload)


def _refuse_mixed(overload: str, tensors: list[Tensor]) -> None:
    """Autograd would give a real parameter a gradient that has no values."""
    real = next((x for x in tensors if isinstance(x, torch.nn.Parameter) and not x.is_meta), None)
    if real is not None and not signature.of(overload).updated and any(x.is_meta for x in tensors):
        raise ValueError(
            f"in {layers.current()}, a meta tensor meets a parameter on {real.device}; "
            "expected a model that was built under `with torch.device('meta'):`"
        )


@takes_no_model("Run yours inside it, on meta tensors: `with repro.forecast() as forecast: model(x)`")
def forecast(stack: Stack | None = None, fast: bool = False) -> Forecast:
    """List the layers that the guard would reroute or warn of. Run the model inside, on meta tensors.

    ``stack`` is the machine, by default this one. ``fast`` adds the calls where ours would only be faster.
    """
    return Forecast(stack, fast)
