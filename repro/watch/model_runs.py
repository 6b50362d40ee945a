"""One run of a model for ``repro.compare``: its outputs, its gradients and the record of its calls."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import random
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from repro.drift.alignment import path_of
from repro.intercept.state import WrongResultWarning
from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.internals.threads import bypass
from repro.records.runs import Part
from repro.trace.following import COMPILED, plain_tensors
from repro.watch.audits import Audit
from repro.watch.recordings import JudgedRecorder
from repro.watch.widening import InFloat64

_MOST_PASSES = 4  # backward, one for each output
_SAMPLES = 1023  # of each tensor; nothing is stored, so there is room for more than a record has


class Value(NamedTuple):
    tensor: Tensor
    layer: str = ""  # of a parameter's gradient
    source: str = ""  # the output that it is the gradient of
    weights: tuple[float, ...] = ()  # a few of that parameter's values


class Run(NamedTuple):
    outputs: dict[str, Value]
    gradients: dict[str, Value]  # of the inputs, and then of the parameters in the model's order
    parts: list[Part]
    draws: bool  # it has used torch's random numbers
    problems: tuple[str, ...]  # why its later calls were not followed

    @property
    def eps(self) -> float:
        """Of its least precise arithmetic."""
        dtypes = [x.tensor.dtype for x in self.outputs.values() if x.tensor.is_floating_point()]
        return max(
            [
                0.0,
                *(x.eps for part in self.parts for x in part.notes.sites),
                *(torch.finfo(x).eps for x in dtypes),
            ]
        )

    @property
    def is_compiled(self) -> bool:
        return any(site.operator == COMPILED for part in self.parts for site in part.notes.sites)


class Model:
    """A module or a function, with its inputs. A run changes neither them nor the random state."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], by_inputs: bool
    ) -> None:
        """``by_inputs`` takes every input's gradient, and not only of those that require one."""
        self._function, self._inputs, self._by_inputs = function, (args, kwargs), by_inputs

    def run(
        self, *, audited: bool = False, replay: Collection[int] = (), eager: bool = False, wide: bool = False
    ) -> Run:
        parts: list[Part] = []
        problems: list[str] = []
        with contextlib.ExitStack() as exits:
            folder = exits.enter_context(tempfile.TemporaryDirectory(prefix="repro-"))
            exits.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", WrongResultWarning)
            exits.enter_context(_random_state_kept())
            if eager or wide:
                exits.enter_context(torch.compiler.set_stance("force_eager"))
            recorder = JudgedRecorder(
                parts.append, (lambda: Audit(folder)) if audited else None, replay, _SAMPLES
            )
            recorder.give_up = problems.append
            recorder.places.counts_steps = False
            recorder.places.on_module = lambda module: exits.enter_context(_buffers_kept(module))
            leaves, (args, kwargs) = self._fresh_inputs(wide)
            random_state = _random_state()
            recorder.start()
            try:
                with InFloat64() if wide else contextlib.nullcontext():
                    outputs = dict(_tensors_in(self._function(*args, **kwargs), "output"))
                leaves |= _parameters(recorder.places.modules())
                gradients = _gradients(outputs, leaves)
            finally:
                recorder.stop()
            draws = not all(map(torch.equal, random_state, _random_state()))
        values = {name: Value(x.detach()) for name, x in outputs.items()}
        return Run(values, gradients, parts, draws, tuple(problems))

    def _fresh_inputs(self, wide: bool) -> tuple[dict[str, Value], Any]:
        """Copies, on a module's device and in its dtype."""
        weights = list(self._function.parameters()) if isinstance(self._function, nn.Module) else []
        devices, dtypes = {x.device for x in weights}, {x.dtype for x in weights if x.is_floating_point()}
        leaves: dict[str, Value] = {}

        def fresh(given: Tensor) -> Tensor:
            x = given.detach().to(*devices if len(devices) == 1 else [given.device])
            if not x.is_floating_point():
                return x.clone()
            x = x.to(next(iter(dtypes))) if len(dtypes) == 1 else x
            x = (x.double() if wide else x).detach()
            if torch.is_grad_enabled() and (given.requires_grad or self._by_inputs):
                leaves[f"gradient of input {len(leaves)}"] = Value(x.requires_grad_())
            return x.clone()

        return leaves, tree_map_only(object, lambda x: _copied(x, fresh), self._inputs)


class _TensorCopier(TorchFunctionMode):
    """Under it, ``copy.deepcopy`` copies each tensor with a function of ours."""

    def __init__(self, fresh: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._fresh, self.has_copied = fresh, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **kwargs or {})
        self.has_copied = True
        return self._fresh(args[0])


def _copied(value: Any, fresh: Callable[[Tensor], Tensor]) -> Any:
    """Any object that holds tensors is copied too, since a model may change it, as it does its cache."""
    if isinstance(value, Tensor):
        return fresh(value)
    if callable(value):  # such as a module
        return value
    with contextlib.suppress(Exception), _TensorCopier(fresh) as copier:  # not every object can be copied
        twin = copy.deepcopy(value)
        return twin if copier.has_copied else value
    return value


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """Python's and numpy's too, from which some models draw their masks."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _random_state() -> list[Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else ())]


@contextlib.contextmanager
def _buffers_kept(module: nn.Module) -> Iterator[None]:
    """Such as the running statistics of a batch norm."""
    saved = [(x, x.detach().clone()) for x in module.buffers()]
    try:
        yield
    finally:
        for buffer, values in saved:
            if buffer.shape == values.shape and not torch.equal(buffer, values):
                buffer.data.copy_(values)


def _tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Numbered in order, so that a port may return a tuple where its original returns a dict."""

    def flat(x: Any) -> Iterator[Tensor]:
        if dataclasses.is_dataclass(x) and not isinstance(x, type | Mapping):
            x = [getattr(x, each.name) for each in dataclasses.fields(x)]
        for leaf in tree_leaves(dict(x) if isinstance(x, Mapping) else x):
            if isinstance(leaf, Tensor | float | int):
                yield torch.as_tensor(leaf)
            elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
                yield from flat(leaf)

    return ((f"{name} {number}", x) for number, x in enumerate(flat(value)))


def _parameters(modules: list[nn.Module]) -> dict[str, Value]:
    """Of the outermost modules that ran, by their paths."""
    found: dict[int, tuple[str, Value]] = {}
    for number, outer in enumerate(modules):
        for path, module in outer.named_modules(prefix=type(outer).__name__):
            layer = path if module is outer else f"{path} ({type(module).__name__})"
            for name, x in module.named_parameters(recurse=False):
                own = f"{number or ''}{path_of(path).rstrip('.')}.{name}".lstrip(".")
                found.setdefault(id(x), (f"gradient of {own}", Value(x, layer)))
    return {name: value for name, value in found.values() if value.tensor.requires_grad}


def _gradients(outputs: dict[str, Tensor], leaves: dict[str, Value]) -> dict[str, Value]:
    """Of each of a few outputs by itself, since one output's gradient could drown another's."""
    ends = {name: x for name, x in outputs.items() if x.requires_grad}
    is_few = 1 < len(ends) <= _MOST_PASSES
    groups = {f" from {name}": [x] for name, x in ends.items()} if is_few else {"": list(ends.values())}
    generator, found = torch.Generator().manual_seed(0), {}
    for suffix, group in groups.items() if ends and leaves else ():
        with bypass():
            mixes = [_mix(x, generator) for x in group]
        tensors = [x.tensor for x in leaves.values()]
        gradients = _differentiate(group, tensors, mixes, is_few)
        for (name, x), gradient in zip(leaves.items(), gradients, strict=True):
            with bypass():
                own = torch.zeros_like(x.tensor) if gradient is None else gradient
                weights = _few_values(x.tensor) if x.layer else ()
            found[name + suffix] = Value(own, x.layer, suffix, weights)
    return found


def _few_values(x: Tensor) -> tuple[float, ...]:
    if x.is_complex() or not plain_tensors([x]):
        return ()
    return tuple(x.detach().flatten()[:: max(x.numel() // 7, 1)].tolist())


def _differentiate(
    outputs: list[Tensor], leaves: list[Tensor], mixes: list[Tensor], keeps_graph: bool
) -> Sequence[Tensor | None]:
    """A reentrant checkpoint refuses ``autograd.grad``. It can only add to each ``.grad``."""
    nodes, waiting = set(), [x.grad_fn for x in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [each for each, _ in node.next_functions]
    if not any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        return torch.autograd.grad(outputs, leaves, mixes, retain_graph=keeps_graph, allow_unused=True)
    saved = {x: x.grad for x in (*leaves, *(node.variable for node in nodes if hasattr(node, "variable")))}
    try:
        for x in saved:
            x.grad = None
        torch.autograd.backward(outputs, mixes, retain_graph=keeps_graph)
        return [x.grad for x in leaves]
    finally:
        for x, gradient in saved.items():
            x.grad = gradient


def _mix(x: Tensor, generator: torch.Generator) -> Tensor:
    """Random weights for its elements, which are the same in every dtype and on every device."""
    if x.numel() == 1:
        return torch.ones_like(x)
    weights = torch.randint(-64, 192, x.shape, generator=generator, dtype=torch.int16, device="cpu")
    return weights.to(x.device).to(x.dtype) / 128
