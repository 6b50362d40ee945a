"""torch's global settings and its CUDA libraries, where the public functions are slow or say too little."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _device

_precision = getattr(torch._C, "_get_fp32_precision_getter", None)  # from torch 2.9 on


def tf32(family: str) -> bool:
    """Whether a float32 "conv" or "matmul" on a GPU may round its operands to TF32."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    if _precision:  # where it exists, the older flags may raise
        return bool(_precision("cuda", family) == "tf32")
    return torch._C._get_cudnn_allow_tf32() if family == "conv" else torch._C._get_cublas_allow_tf32()


def cpu_precision(family: str) -> str:
    """What a CPU may round those operands to, such as "bf16"."""
    if _precision:
        return str(_precision("mkldnn", family))
    return "bf16" if family == "matmul" and torch.get_float32_matmul_precision() == "medium" else "none"


def flag_values() -> tuple[Any, ...]:
    """A quick value that changes when ``Flags.current()`` does, for the keys of caches.

    It leaves out NVIDIA_TF32_OVERRIDE, which NVIDIA's libraries read only once too.
    """
    return (
        torch._C._get_cudnn_enabled(),
        torch._C._get_cudnn_benchmark(),
        torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms(),
        _precision("cuda", "conv") if _precision else tf32("conv"),
        _precision("cuda", "matmul") if _precision else tf32("matmul"),
        torch._C._get_cublas_allow_fp16_accumulation(),
    )


def restorers() -> list[Callable[[], None]]:
    """For each switch that ``Flags.applied`` can move, a function that puts it back to where it is now.

    ``Flags`` cannot do that: it merges switches, and knows only two of float32's precisions.
    """

    def restore(get: Callable[[], Any], put: Callable[[Any], None], value: Any) -> None:
        with suppress(RuntimeError):
            if get() == value:
                return
        put(value)

    names = ["cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cublas_allow_fp16_accumulation"]
    names += ["cudnn_allow_tf32", "float32_matmul_precision"]
    pairs = [(getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}")) for name in names]
    if _precision:  # the newer interface, which the older one writes too
        both = _precision, torch._C._set_fp32_precision_setter
        for place in (("cuda", "conv"), ("cuda", "rnn"), ("cuda", "matmul"), ("mkldnn", "matmul")):
            pairs.append(tuple(functools.partial(each, *place) for each in both))  # type: ignore[arg-type]
    found: list[Callable[[], None]] = []
    for get, put in pairs:
        with suppress(RuntimeError):  # the older interface cannot be read once the newer one contradicts it
            found.append(functools.partial(restore, get, put, get()))
    return found


def cuda_architectures() -> tuple[str, ...]:
    """The public ``get_arch_list()`` is empty without a GPU."""
    return tuple((torch._C._cuda_getArchFlags() or "").split())


def cudnn_versions() -> list[str]:
    """The loaded one and the one that torch was built with. The public ``version()`` raises on a mismatch."""
    cudnn: Any = getattr(torch._C, "_cudnn", None)
    return (
        [".".join(map(str, each)) for each in (cudnn.getRuntimeVersion(), cudnn.getCompileVersion())]
        if cudnn
        else []
    )


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


# For the script of a forecast, whose devices are not what it believes.
can_share_data = torch._has_compatible_shallow_copy_type  # a module asks this before it sets ``.data``
parse_to = torch._C._nn._parse_to  # type: ignore[attr-defined,unused-ignore]
with_function_modes = torch._C._EnableTorchFunction  # type: ignore[attr-defined,unused-ignore]
without_function_modes = torch._C.DisableTorchFunction


def default_device(function: Any) -> torch.device | None:
    """What ``with torch.device(...)`` or ``set_default_device`` would give this function as its device."""
    device = _device.CURRENT_DEVICE
    return device if device is not None and function in _device._device_constructors() else None


def replace_data(x: torch.Tensor, data: torch.Tensor) -> None:
    """``x.data = data``, which torch refuses between the CPU and "meta"."""
    other, gradient = data.detach().requires_grad_(x.requires_grad), x.grad
    x.grad = None
    torch._C._swap_tensor_impl(x, other)  # type: ignore[attr-defined,unused-ignore]
    if gradient is not None:
        replace_data(gradient, torch.empty_like(data))
        x.grad = gradient


def has_function_mode(kind: type) -> bool:
    return any(isinstance(each, kind) for each in torch.overrides._get_current_function_mode_stack())


def finished_work(results: list[torch.Tensor]) -> Any:
    """A collective's handle, as the dispatcher passes it on."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(results)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def has_fake_mode() -> bool:
    """Whether torch is working out shapes on fake tensors of its own, as DTensor does."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
