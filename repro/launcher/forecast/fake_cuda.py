"""Makes ``torch.cuda`` answer as it would with the forecast's GPU, for the rest of this process."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from repro.internals import patches, settings
from repro.launcher.forecast import stops, tensors
from repro.system.loaded import Stack
from repro.watch.peak_memory import PeakMemory

_NO_EFFECT = """init set_device set_device_index synchronize empty_cache ipc_collect set_stream manual_seed
    manual_seed_all seed seed_all set_rng_state set_rng_state_all reset_accumulated_memory_stats
    set_per_process_memory_fraction"""


def _nothing(*_: Any, **__: Any) -> None:
    return None


class _Idle(contextlib.nullcontext):
    """Stands for a stream, an event, or the choice of a device or a stream. Nothing has to wait."""

    device, device_index, cuda_stream = torch.device("cuda", 0), 0, 0

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__(self)

    synchronize = record = wait = wait_stream = wait_event = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or self

    def is_capturing(self) -> bool:
        return False

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: Any) -> float:
        return 1.0


_Generator = torch.Generator


class _AnyGenerator(type(_Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """The CPU's, whatever device is asked for."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return _Generator()


def install(stack: Stack, memory: PeakMemory) -> None:
    major, minor = stack.capability or (0, 0)
    total = stack.gpu_memory or 0
    properties = types.SimpleNamespace(
        name=stack.gpu, major=major, minor=minor, total_memory=total, multi_processor_count=100, warp_size=32
    )
    answers: dict[str, Callable[[], Any]] = {
        "is_available": lambda: True,
        "device_count": lambda: int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "current_device": tensors.own_gpu,
        "current_device_index": tensors.own_gpu,
        "current_accelerator": lambda: torch.device("cuda"),
        "get_device_name": lambda: stack.gpu,
        "get_device_capability": lambda: (major, minor),
        "get_device_properties": lambda: properties,
        "is_bf16_supported": lambda: True,  # torch emulates it on older GPUs
        "is_tf32_supported": lambda: major >= 8,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda: (max(total - memory.live, 0), total),
        "memory_stats": lambda: defaultdict(int),
        "memory_summary": str,
        "get_rng_state": torch.get_rng_state,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "initial_seed": torch.initial_seed,
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda: memory.live),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda: memory.recent_peak),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), memory.reset_recent),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle),
        **dict.fromkeys(_NO_EFFECT.split(), _nothing),
    }
    for module in ("torch.cuda", "torch.cuda.memory", "torch.cuda.random", "torch.accelerator"):
        for name, answer in answers.items():
            patches.Patch(module, name).wrap(lambda *_, answer=answer, **__: answer())
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.Patch("torch.cuda.nvtx", name).wrap(_nothing)
    for name in ("Stream", "Event", "device", "device_of"):
        setattr(torch.cuda, name, _Idle)
    patches.Patch("torch.cuda", "CUDAGraph.__new__").wrap(
        lambda *_, **__: stops.cannot_follow("it captures a CUDA graph")
    )
    for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool"):
        setattr(torch.cuda, f"{name}Tensor", _tensor_type(getattr(torch, f"{name}Tensor")))
    patches.Patch("torch", "Tensor.record_stream").wrap(_nothing)
    vars(torch.backends.cudnn)["is_acceptable"] = _nothing  # or a recurrent layer would call cuDNN
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton.runtime.jit")
        patches.TRITON_LAUNCHES[0].wrap(lambda *_, **__: stops.cannot_follow("it launches a Triton kernel"))
    torch.Generator = Generator  # type: ignore[misc]
    patches.STORAGE_ADDRESS.wrap(lambda original, storage: tensors.address(storage) or original(storage))
    patches.RESIZE_STORAGE.wrap(functools.partial(_resize, memory))
    patches.ACCELERATOR.wrap(lambda *_: torch.device("cuda"))
    patches.PICKLE_TENSOR.wrap(_as_it_is)
    torch.serialization.register_package(0, _nothing, _load_on_gpu)


def _tensor_type(on_host: Any) -> type:
    """Such as ``torch.cuda.FloatTensor``."""

    def make(_: type, *args: Any) -> Any:
        return on_host(*args).cuda()

    return type(on_host.__name__, (), {"__new__": make, "__module__": "torch.cuda", "dtype": on_host.dtype})


def _resize(memory: PeakMemory, original: Callable[..., Any], storage: Any, size: int) -> Any:
    result = original(storage, size)
    memory.resized(storage)
    if note := getattr(storage, "repro_note", None):
        note.values = note.pages = None
    return result


def _as_it_is(original: Callable[..., Any], *args: Any) -> Any:
    with settings.without_function_modes():
        return original(*args)


def _load_on_gpu(storage: Any, location: str) -> torch.UntypedStorage | None:
    """For ``torch.load`` of a tensor that was saved from a GPU, or is mapped to one."""
    if not location.startswith("cuda"):
        return None
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).cuda().untyped_storage()
