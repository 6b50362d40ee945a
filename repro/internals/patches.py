"""Every function of torch that repro wraps. torch has no hook of its own for any of them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Patch:
    module: str
    path: str  # such as "CUDAGraph.replay"
    parameters: tuple[str, ...] = ()  # the function's first parameters, where our wrapper relies on them

    def wrap(self, around: Callable[..., Any]) -> bool:
        """From now on ``around`` gets torch's function and then the arguments. Wrapping twice does nothing.

        It imports nothing, and returns False if the function is not loaded yet.
        """
        owner, name = self._place()
        function = getattr(owner, name, None)
        if function is None or self._is_ours(function):
            return function is not None

        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(function, *args, **kwargs)

        vars(wrapper).update(repro_patch=(self, id(wrapper)), replaced=inspect.getattr_static(owner, name))
        setattr(owner, name, wrapper)
        return True

    def unwrap(self) -> None:
        owner, name = self._place()
        if self._is_ours(function := getattr(owner, name, None)):
            setattr(owner, name, vars(function)["replaced"])

    def _place(self) -> tuple[Any, str]:
        *holders, name = self.path.split(".")
        owner: Any = sys.modules.get(self.module)
        for holder in holders:
            owner = getattr(owner, holder, None)
        return owner, name

    def _is_ours(self, function: Any) -> bool:
        """Somebody else's wrapper around ours copies its attributes, so the mark holds our wrapper's id."""
        return bool(getattr(function, "repro_patch", None) == (self, id(function)))


# From the first guard or audit on. While none is on, the wrappers only call torch's function.
NEW_COMPILATION = Patch("torch._guards", "TracingContext.__init__")
CALL_INDUCTOR = Patch("torch", "_TorchCompileInductorWrapper.__call__", ("self",))
SAVE_COMPILED = Patch("torch._functorch._aot_autograd.autograd_cache", "AOTAutogradCache.save")
RUN_COMPILED = Patch("torch._inductor.output_code", "CompiledFxGraph.__call__", ("self", "inputs"))
NEW_COMPILED = Patch(
    "torch._inductor.output_code", "CompiledFxGraph.__init__", ("self", "current_callable", "graph")
)
RUN_PASSES = Patch("torch._inductor.compile_fx", "_recursive_post_grad_passes", ("gm",))
LOWER_NODE = Patch("torch._inductor.graph", "GraphLowering.run_node", ("self", "n"))
BEGIN_KERNELS = Patch("torch._inductor.scheduler", "Scheduler._codegen", ("self", "nodes"))
AFTER_KERNEL = Patch("torch._inductor.scheduler", "Scheduler.free_buffers")
RENDER_TEMPLATE = Patch(
    "torch._inductor.select_algorithm", "TritonTemplateKernel.render", ("self", "template")
)
RUN_PACKAGE = Patch("torch._C", "_aoti.AOTIModelPackageLoader.boxed_run")
CAPTURE_CUDA_GRAPH = Patch("torch.cuda.graphs", "CUDAGraph.capture_begin")
REPLAY_CUDA_GRAPH = Patch("torch.cuda.graphs", "CUDAGraph.replay")

# The same, for the helpers of torch's decompositions that an operation mends, by their names.
DECOMPOSITIONS = {
    name: Patch("torch._decomp.decompositions", name, parameters)
    for name, parameters in {
        "_compute_source_index": ("scale", "dst_index", "align_corners"),
        "_compute_upsample_nearest_indices": ("input", "output_size", "scales", "exact"),
    }.items()
}

# From the first guard that fuses on: the functions after which a user counts on work to be launched.
AFTER_PENDING_WORK = (
    Patch("torch.cuda", "synchronize"),
    Patch("torch.cuda", "empty_cache"),
    Patch("torch.cuda", "Stream.synchronize"),
    Patch("torch.cuda", "Stream.query"),
    Patch("torch.cuda", "Event.record"),
    Patch("torch.accelerator", "synchronize"),
)

# From the first audit on: a launch of a Triton kernel on a GPU, and in Triton's interpreter.
TRITON_LAUNCHES = (
    Patch("triton.runtime.jit", "JITFunction.run"),
    Patch("triton.runtime.interpreter", "InterpretedFunction.run"),
)

# From the first time that calls are followed. It is a second wrapper, beside that of RUN_COMPILED.
FOLLOW_COMPILED = Patch("torch._inductor.output_code", "CompiledFxGraph.__call__", ("self",))

# Only while a forecast is on.
NEW_AUTOCAST = Patch(
    "torch.amp.autocast_mode",
    "autocast.__init__",
    ("self", "device_type", "dtype", "enabled", "cache_enabled"),
)
CHECKPOINT_DEVICE = Patch("torch.utils.checkpoint", "_infer_device_type")
CLEAR_AUTOCAST = Patch("torch", "clear_autocast_cache")

# Only in a process of `repro forecast`, which also wraps public functions: see launcher/forecast.
CALL_MODULE = Patch("torch.nn.modules.module", "Module._call_impl")
RUN_BACKWARD = Patch("torch.autograd", "_engine_run_backward")
SAVED_TENSOR_HOOKS = Patch(
    "torch.autograd.graph", "saved_tensors_hooks.__init__", ("self", "pack_hook", "unpack_hook")
)
PICKLE_TENSOR = Patch("torch", "Tensor._reduce_ex_internal")
ACCELERATOR = Patch("torch._C", "_get_accelerator")
RESIZE_STORAGE = Patch("torch", "UntypedStorage.resize_")
STORAGE_ADDRESS = Patch("torch", "UntypedStorage.data_ptr")
