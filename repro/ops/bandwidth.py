"""What the operations that only move memory share. One version of their kernels serves every GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from repro.internals.threads import bypass
from repro.ops.conv.shapes import suggests_channels_last
from repro.records import Args, Call, Flags, TensorSpec
from repro.records.calls import FLOATS
from repro.runtime import signature
from repro.runtime.operation import Declined, Fit, Shortcut, Target, Task
from repro.runtime.operator import Operator
from repro.runtime.plan import Plan
from repro.system.loaded import Stack

MB = 2**20
NOT_FLOATS = "it is empty, or not in float16, bfloat16, float32 or float64"


class MemoryBound(Operator):
    """An operator with a native kernel that runs at about the speed of a copy."""

    kernel = ""
    least_bytes = 16 * MB  # on less, the host's time for taking a call exceeds what the GPU saves

    def refusal(self, call: Call) -> str | None:
        """Why the kernel cannot take this call. It must refuse all that torch refuses."""
        raise NotImplementedError

    def slow_kind(self, call: Call) -> str | None:
        """The kind of this call, in words, if torch is far from a copy's speed on it."""
        raise NotImplementedError

    def launch(self, task: Task, plan: Plan) -> Any:
        raise NotImplementedError

    def size_in_bytes(self, call: Call) -> int:
        return max((spec.numel * spec.itemsize for _, spec in call.tensors()), default=0)

    def fit(self, call: Call, flags: Flags, target: Target | None) -> Fit:
        refusal = self._refusal(call)
        return Fit(None if refusal else self.kernel, refusal)

    def faster_on(self, call: Call, stack: Stack, flags: Flags) -> str | None:
        return (
            self.slow_kind(call) if stack.has_gpu and self.size_in_bytes(call) >= self.least_bytes else None
        )

    def native(self, task: Task, plan: Plan) -> Any:
        if "refusal" not in plan.prepared:
            plan.prepared["refusal"] = self._refusal(plan.call)
        if plan.prepared["refusal"]:
            raise Declined(plan.prepared["refusal"])
        return self.launch(task, plan)

    def shortcut(
        self, overload: str, tasks: Sequence[Task | None], plans: Sequence[Plan | None]
    ) -> Shortcut | None:
        (plan,), names = plans, signature.of(overload).names
        assert plan is not None
        return lambda values: self.launch(Task(plan.call.op, Args(zip(names, values, strict=True))), plan)

    def _refusal(self, call: Call) -> str | None:
        return "it writes to out=" if signature.of(call.op).outs else self.refusal(call)


def holds_floats(*specs: Any) -> bool:
    return all(isinstance(spec, TensorSpec) and spec.dtype in FLOATS and spec.numel for spec in specs)


def is_channels_last(x: Tensor | TensorSpec) -> bool:
    """As torch reads the strides when it chooses a result's layout."""
    if isinstance(x, Tensor):
        x = TensorSpec(tuple(x.shape), x.stride(), "")
    return suggests_channels_last(x)


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    layout = memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def laid_out(x: Tensor, channels_last: bool) -> Tensor:
    """With the strides that ``empty`` gives, on which a compiled graph relies."""
    x = x.contiguous(memory_format=memory_format(x.dim(), channels_last))
    strides = (TensorSpec.channels_last if channels_last else TensorSpec.dense)(x.shape, "").strides
    return x if x.stride() == strides else x.as_strided(x.shape, strides)


# For the public functions.


def wants_torch(backend: str) -> bool:
    """Also under ``explain`` and ``verify``, which trace a function down to torch's own operators."""
    if backend == "torch" or torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
        return backend == "torch"
    return type(_get_current_dispatch_mode()).__module__.startswith("repro.ops.")


def call_torch(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Past the guard."""
    if torch.compiler.is_compiling():
        return function(*args)
    with bypass(autocast=True):
        return function(*args)


def autocast_devices(*operators: str) -> dict[str, tuple[str, ...]]:
    """For each of these aten operators, the devices on which this torch's autocast runs it in float32."""
    return {
        name: tuple(
            key.lower() for key in ("CPU", "CUDA") if signature.has_kernel(f"aten::{name}", f"Autocast{key}")
        )
        for name in operators
    }


def autocast_to_float32(devices: Sequence[str], *tensors: Any) -> tuple[Any, ...]:
    kind = tensors[0].device.type
    if kind not in devices or not torch.is_autocast_enabled(kind):
        return tensors
    return tuple(
        [x.float() if x is not None and x.dtype in (torch.float16, torch.bfloat16) else x for x in tensors]
    )
