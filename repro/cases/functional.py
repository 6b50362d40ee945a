"""One of torch's functions as an operation, for hunts of users' kernels and for hand-written cases.

These are not in the table, since the guard never sees them: it sees the operators that they are made of.
"""

from __future__ import annotations

import contextlib
import pkgutil
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from repro.cases import draws
from repro.internals.dispatcher import tree_map_only
from repro.ops import verify
from repro.oracle import Check, inputs
from repro.records import Args, Call, TensorSpec
from repro.records.functions import ANY_FUNCTION, FUNCTIONS, MODULES, POINTWISE, function_call, op_named
from repro.records.sketch import CPU_DTYPES, GPU_DTYPES, Sketch
from repro.runtime import native, signature
from repro.runtime.checking import ByDefinition
from repro.runtime.labels import Cut
from repro.runtime.operation import Declined, Draw, Task, by_overload
from repro.runtime.operator import Operator, small_sizes
from repro.runtime.plan import execute

_INVALID = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError)
_MAGNITUDES = {1: 3.0, 64: 1.0}  # factors for the values; the exponential of 128 overflows float32
_LOSSES = ("cross_entropy", "nll_loss")


class Function(Operator):
    """Its reference is torch's own function in float64, with the oracle's definitions for its operators."""

    def __init__(self, name: str) -> None:
        self.name, self.names, self.signatures = name, (op_named(name),), (name,)

    def function_of(self, call: Call) -> tuple[str, str]:
        return MODULES.get(self.name, "torch.nn.functional"), self.name

    @property
    def _function(self) -> Any:
        return pkgutil.resolve_name(f"{MODULES.get(self.name, 'torch.nn.functional')}:{self.name}")

    def arguments_like(self, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
        values = [task.args.get(name, default) for name, default in FUNCTIONS[self.name].items()]
        return [values[:2], values[2]] if self.name == "cat" else values, {}

    def gradient_of(self, task: Task) -> str | None:
        return task.args.gradient  # type: ignore[no-any-return]

    def outs(self, task: Task) -> Sequence[str]:
        return ()

    def updated(self, task: Task) -> Sequence[str]:
        return ()

    def by_torch(self, task: Task) -> Any:
        args, leaf = task.args, task.args.gradient
        args = args.but(**{leaf: args[leaf].detach().requires_grad_()}) if leaf else args
        with torch.enable_grad():
            result = self._function(*self.arguments_like(Task(task.name, args), self.name)[0])
            return torch.autograd.grad(result, args[leaf], args.grad_output)[0] if leaf else result

    def reference(self, task: Task) -> Any:
        with ByDefinition():
            return self.by_torch(task)

    def reference_needs_cpu(self, task: Task) -> bool:
        return False

    def temporaries(self, task: Task) -> float:
        """Attention's scores."""
        args = task.args
        return (
            1
            if args.query is None
            else max(min(args.query.shape[-2], args.key.shape[-2]) / args.key.shape[-1], 1)
        )

    def why_unchecked(self, task: Task) -> str | None:
        return "its result is random" if task.args.dropout_p else None

    def by_backend(self, task: Task, backend: str) -> Any:
        with _OnBackend(backend) as mode:
            result = self.by_torch(task)
        if not mode.used and backend != "auto":
            raise Declined(f"the {backend} backend has no part in {self.name}")
        return result

    def on_meta(self, task: Task) -> list[Any]:
        if leaf := task.args.gradient:
            return [task.args[leaf].new_empty(task.args[leaf].shape, device="meta")]
        return [self._forward_on_meta(task.args)]

    def _forward_on_meta(self, args: Args) -> Tensor:
        specs = tree_map_only(Tensor, TensorSpec.of, dict(args))
        blanks = Args(tree_map_only(TensorSpec, native.meta_tensor, specs))
        return self.by_torch(Task(self.names[0], blanks.but(gradient=None)))  # type: ignore[no-any-return]

    def inputs(self, call: Call, device: torch.device, seed: int, near: Mapping[str, Any]) -> Args:
        args = call.args
        if args.gradient:
            args["grad_output"] = TensorSpec.of(self._forward_on_meta(args))
        for index, (name, spec) in enumerate(args.items()):
            if isinstance(spec, TensorSpec):
                x = args[name] = inputs.allocate(spec, device)
                if x.is_floating_point():
                    inputs.fill_reals(x, 64 * seed + 2 * index, near.get(name, {"running_var": 1}.get(name)))
                else:
                    inputs.fill_integers(
                        x, 64 * seed + 2 * index, 0, _classes(call) if name == "target" else 2
                    )
        if isinstance(mask := args.attn_mask, Tensor) and mask.dtype == torch.bool:
            mask[..., 0] = True  # a row that sees nothing has no defined result
        return args

    # Checking.

    def judged(self, task: Task) -> set[str]:
        return set()

    def roundings(self, task: Task) -> float:
        return 8

    def free_dimensions(self, args: Args) -> list[int]:
        """Those of the first tensor along which the function treats each slice by itself."""
        rank, name = len(_first(args).shape), self.name
        if name in POINTWISE:
            return list(range(rank))
        if "softmax" in name or name in ("cat", "vector_norm"):
            return [dim for dim in range(rank) if dim != args.dim % rank]
        if name in ("layer_norm", "rms_norm"):
            return list(
                range(rank - (1 if isinstance(args.normalized_shape, int) else len(args.normalized_shape)))
            )
        if name in _LOSSES:
            return [0, *range(2, rank)] if rank > 1 else []
        if "pool" in name or name == "pad":
            return list(range(rank - (len(args.pad) // 2 if name == "pad" else int(name[-2]))))
        if args.query is not None:
            return list(range(rank - 2))
        return {"group_norm": [0], "grid_sample": [0], "batch_norm": [1]}.get(name, [0, 1])

    def cut(self, task: Task) -> Cut:
        args, free = task.args, self.free_dimensions(task.args)
        own: list[Hashable] = [dim if dim in free else None for dim in range(len(_first(args).shape))]
        labels: dict[str, Sequence[Hashable]] = {}
        for name, x in args.items():
            if hasattr(x, "shape"):
                by_channel = self.name in ("batch_norm", "instance_norm") and len(x.shape) == 1
                shared = name in ("weight", "bias") or not x.shape
                labels[name] = (
                    [1] if by_channel else [None] * len(x.shape) if shared else own[-len(x.shape) :]
                )
        if self.name in _LOSSES:
            labels["target"] = (
                own if len(args.target.shape) == len(own) else [*own[:1], *own[2:]][: len(args.target.shape)]
            )
        result = labels[args.gradient] if args.gradient else [] if self.name in _LOSSES else own
        return Cut(result, averaged=self.name in _LOSSES, **labels)

    def check(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        if not task.args.gradient:
            with contextlib.suppress(ValueError):
                return verify(self._function, outputs[0], *self.arguments_like(task, self.name)[0])
        return super().check(task, outputs, quick)

    # Hunting.

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        dtype = draw.pick("dtype", GPU_DTYPES if gpu else CPU_DTYPES)
        layout = draw.pick("layout", {"contiguous": 6, "channels-last": 2, "gaps": 1, "odd offset": 1})
        rank, options = self._draw_options(draw)
        sizes = small_sizes(draw, rank)
        if draw.pick("long rows", {False: 3, True: 1}):
            sizes = draws.with_long_rows(self.name, sizes, options, draw)
        if (magnitude := draw.pick("magnitude", _MAGNITUDES)) != 1:
            options["magnitude"] = magnitude
        return Sketch(self.names[0], dtype, sizes, layout).with_options(**options)

    def _draw_options(self, draw: Draw) -> tuple[int, dict[str, Any]]:
        return draws.options(self.name, draw)

    def build(self, sketch: Sketch) -> Call:
        return function_call(self.name, draws.arguments(self.name, sketch))

    def accepts(self, call: Call) -> bool:
        return self._result_size(call) is not None

    def _result_size(self, call: Call) -> int | None:
        if call.args.query:  # on meta tensors, attention is slow
            return int(call.args.query.numel)
        try:
            return self._forward_on_meta(call.args).numel()
        except _INVALID:
            return None

    def measures(self, call: Call) -> dict[str, int]:
        first, result = _first(call.args).span, self._result_size(call)
        return {"input": first, "result": max(first, result or 0)}

    def growing(self, sketch: Sketch, measure: str) -> Sequence[int]:
        return self.free_dimensions(self.build(sketch).args) or [0]

    def cost(self, call: Call, gpu: bool) -> float:
        """The gradient of a weight is a sum over the whole input, which the check must repeat."""
        args = call.args
        work = args.query.numel * max(args.key.shape[-2], 4) if args.query else call.work
        return float(work * (1e4 if args.gradient in ("weight", "bias") and gpu else 1))


class AnyFunction(Function):
    """Takes ``count`` tensors of one shape. Only the user's own reference can judge it."""

    def __init__(self, count: int = 1) -> None:
        self.name, self.names, self.signatures, self._count = "any", (ANY_FUNCTION,), ("any",), count

    def arguments_like(self, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
        return [x for name, x in task.args.items() if name.startswith("input")], {}

    def by_torch(self, task: Task) -> Any:
        raise NotImplementedError("torch has no such function; expected --op and --reference")

    def on_meta(self, task: Task) -> list[Any]:
        return []

    def free_dimensions(self, args: Args) -> list[int]:
        return list(range(len(args.input.shape)))

    def _draw_options(self, draw: Draw) -> tuple[int, dict[str, Any]]:
        return draw.pick("rank", {1: 1, 2: 4, 3: 2, 4: 1}), {"tensors": self._count}

    def build(self, sketch: Sketch) -> Call:
        x = sketch.tensor(*sketch.sizes)
        others = {f"input{index + 1}": x for index in range(1, sketch.options.tensors)}
        return replace(Call.of(ANY_FUNCTION, **others), input=sketch.laid_out(x))

    def _result_size(self, call: Call) -> int:
        return call.input.numel


def _first(args: Args) -> Any:
    return args.query if args.input is None else args.input


def _classes(call: Call) -> int:
    return call.input.shape[:2][-1]


class _OnBackend(TorchDispatchMode):
    """Runs each operator that is in the table on one of our backends."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self._backend, self.used = backend, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        overload, kwargs = func.name(), kwargs or {}
        operation = by_overload.get(overload)
        described = operation and operation.describe(overload, signature.of(overload).bind(args, kwargs))
        if not described or described.finish or not operation:
            return func(*args, **kwargs)
        try:
            parts = tuple(task and execute(task, self._backend) for task in described.tasks)
        except Declined:
            if operation.rules:
                raise
            return func(*args, **kwargs)  # a step on the way, such as the sum of two gradients
        self.used = True
        return parts if len(parts) > 1 else parts[0]


BY_OP: dict[str, Function] = {op_named(name): Function(name) for name in FUNCTIONS}
BY_OP[ANY_FUNCTION] = AnyFunction()
