"""What every operation needs to call the kernels of csrc/."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from repro.internals.threads import locks
from repro.records import TensorSpec
from repro.records.flags import tf32
from repro.runtime.operation import Target
from repro.runtime.settings import BEST_TIER, TIERS, overrides
from repro.system import native as binding
from repro.system.loaded import Stack

if TYPE_CHECKING:
    from repro.runtime.plan import Plan

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SMALL_BYTES = 4 * 2**20  # below this a call is over in about the time that either side takes to launch it

# What a block may use, by compute capability. A launch reads it from the device.
_SHARED_KB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227}

load = functools.cache(binding.load)
locks.add(binding.lock)


@functools.cache
def operator(name: str, device: torch.device) -> Callable[..., None]:
    load(device)
    return getattr(torch.ops.repro_native, name).default


def refusal(device: torch.device) -> str | None:
    """Why the kernels cannot run there. A meta device stands for a GPU that need not be here."""
    try:
        load("cpu" if device.type == "meta" else device)
    except binding.NativeUnavailable as error:
        return str(error)
    return None


def require(like: Tensor, operation: str) -> None:
    """Raise with the reason unless the kernels run on this device and in this dtype."""
    if like.dtype not in DTYPES:
        raise TypeError(
            f"the native {operation} takes float16, bfloat16, float32 or float64, got {like.dtype}; "
            "backend='auto' sends other dtypes to torch"
        )
    load(like.device)


def on_hopper(stack: Stack) -> bool:
    """The priors were measured on no other generation."""
    return stack.has_gpu and stack.capability == (9, 0)


def target(device: torch.device, stack: Stack) -> Target | None:
    """The GPU that a call is planned for, or None where only the CPU's kernels run."""
    if device.type == "cpu" or not binding.architectures() or stack.capability is None:
        return None
    if overrides().tier != BEST_TIER:
        tier = overrides().tier
    elif device.type == "cuda":
        tier = load().best_tier(torch.cuda.current_device() if device.index is None else device.index)
    else:
        tier = TIERS[
            "sm90" if stack.capability == (9, 0) else "sm80" if stack.capability >= (8, 0) else "general"
        ]
    own = 1024 * _SHARED_KB.get(stack.capability, 227 if stack.capability[0] in (10, 11) else 99)
    return Target(tier, min(overrides().shared_bytes or own, own))


def settings(like: Tensor, family: str, plan: Plan | None = None) -> tuple[bool, int, int]:
    """What follows a call's own arguments for a "conv" or "matmul" kernel: TF32, and the limits imposed."""
    general, now = plan is not None and plan.backend == "general", overrides()
    return (
        like.dtype is torch.float32 and like.is_cuda and tf32(family),
        0 if general else now.tier,
        now.shared_bytes,
    )


def meta_tensor(spec: TensorSpec) -> Tensor:
    """A tensor with this layout and no memory."""
    storage = torch.empty(spec.offset + spec.span, dtype=getattr(torch, spec.dtype), device="meta")
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def copy(source: Tensor, out: Tensor) -> None:
    """The kernel moves bits, so a pending conjugation or negation is then made in place."""
    moved = _stored(out)
    operator("copy", out.device)(_stored(source), moved)
    if source.is_conj() != out.is_conj():
        moved.conj_physical_()
    if source.is_neg() != out.is_neg():
        moved.neg_()


def _stored(tensor: Tensor) -> Tensor:
    tensor = tensor.conj() if tensor.is_conj() else tensor
    return torch._neg_view(tensor) if tensor.is_neg() else tensor
