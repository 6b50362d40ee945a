"""The part of an operation that is a kernel of csrc/, and what is needed to call one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.internals.dispatcher import negated_view
from repro.internals.settings import tf32
from repro.internals.threads import locks
from repro.records import FLOATS, Call, Flags, TensorSpec, signature
from repro.runtime.plan import Plan
from repro.runtime.settings import BEST_TIER, TIERS, overrides
from repro.system import native as binding
from repro.system.loaded import Stack

MB = 2**20
NOT_FLOATS = "it is empty, or not in float16, bfloat16, float32 or float64"
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SMALL_BYTES = 4 * MB  # below this a call is over in about the time that either side takes to launch it

# What a block may use, by compute capability. A launch reads it from the device.
_SHARED_KB = {(7, 0): 96, (7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227}

load = functools.cache(binding.load)
locks.add(binding.lock)


class Target(NamedTuple):
    """What a native kernel's plan needs to know of a GPU."""

    tier: int  # the highest family of kernels that it runs
    shared_bytes: int


class Fit(NamedTuple):
    """The native kernel that would run a call, if any."""

    kernel: str | None = None
    refusal: str | None = None  # why there is none, or only a general one that is slower than torch
    choices: tuple[int, ...] = ()  # its plans that are worth timing against torch, if the call is

    @property
    def tuned(self) -> bool:
        return self.kernel is not None and "general" not in self.kernel


class Declined(RuntimeError):
    """A backend cannot run a call, and has changed nothing. With no message, the call itself is invalid."""


@dataclass
class Native:
    """``fit``, ``faster_on`` and ``is_worth_timing`` get descriptions, and are pure functions."""

    fit: Callable[[Call, Flags, Target | None], Fit]  # with no target it is for the CPU's kernels
    run: Callable[[Call, Plan], Any]
    # The prior: the kind of this call, in words, if a tuned kernel beats torch on that kind.
    faster_on: Callable[[Call, Stack, Flags], str | None]
    is_worth_timing: Callable[[Call, Flags], bool] = lambda call, flags: False  # then times replace the prior
    least_bytes: int = 0  # a call with no tensor this large is never taken for speed
    replays: bool = False  # ``run`` calls a few operators, the same for each call of a kind


def largest_bytes(call: Call) -> int:
    return max((spec.numel * spec.itemsize for _, spec in call.tensors()), default=0)


def memory_bound(
    kernel: str,
    refusal: Callable[[Call], str | None],
    launch: Callable[[Call, Plan], Any],
    slow_kind: Callable[[Call], str | None] = lambda call: None,
    least_bytes: int = 16 * MB,
    size: Callable[[Call], int] = largest_bytes,
) -> Native:
    """A kernel that runs at about the speed of a copy, in one version for every GPU.

    ``refusal`` says why it cannot take a described call, and must refuse all that torch refuses.
    ``slow_kind`` gives the kind of a call, in words, if torch is far from a copy's speed on it. Below
    ``least_bytes``, the host's time for taking a call exceeds what the GPU saves.
    """

    def fit(call: Call, *_: object) -> Fit:
        reason = "it writes to out=" if signature.of(call.op).outs else refusal(call)
        return Fit(None if reason else kernel, reason)

    def run(call: Call, plan: Plan) -> Any:
        if "fit" not in plan.launch_cache:
            plan.launch_cache["fit"] = fit(plan.call)
        if reason := plan.launch_cache["fit"].refusal:
            raise Declined(reason)
        return launch(call, plan)

    def faster_on(call: Call, stack: Stack, _: Flags) -> str | None:
        return slow_kind(call) if stack.has_gpu and size(call) >= native.least_bytes else None

    native = Native(fit, run, faster_on, least_bytes=least_bytes, replays=True)
    return native


def holds_floats(*specs: Any) -> bool:
    return all(isinstance(spec, TensorSpec) and spec.dtype in FLOATS and spec.numel for spec in specs)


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
    elif stack.capability == (9, 0):
        tier = TIERS["sm90"]
    else:
        tier = TIERS["sm80" if stack.capability >= (8, 0) else "general"]
    own = 1024 * _SHARED_KB.get(stack.capability, 227 if stack.capability[0] in (10, 11) else 99)
    return Target(tier, min(overrides().shared_bytes or own, own))


def settings(like: Tensor, family: str, plan: Plan | None = None) -> tuple[bool, int, int]:
    """What follows a call's own arguments for a "conv" or "matmul" kernel: TF32, and the limits imposed."""
    general, now = plan is not None and plan.backend == "general", overrides()
    uses_tf32 = like.dtype is torch.float32 and like.is_cuda and tf32(family)
    return uses_tf32, 0 if general else now.tier, now.shared_bytes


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
    return negated_view(tensor) if tensor.is_neg() else tensor
