"""A call as this process meets it. Each kind is checked and decided once, which keeps later calls cheap."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from repro import rules
from repro.ops import checks, choice, describe
from repro.ops.describe import ALIGNMENT, Detail
from repro.ops.settings import overrides
from repro.records import Call, Flags, Op
from repro.records.flags import flag_values
from repro.rules import Decision

MAX_KINDS = 8192


@dataclass(eq=False)
class Request:
    call: Call
    shape: tuple[int, ...]  # of the forward call's output
    device: torch.device
    flags: Flags

    @cached_property
    def safe(self) -> Decision:
        """torch, unless a rule forbids it."""
        return self._decide(self.call, fast=False)

    @cached_property
    def fastest(self) -> Decision:
        return self._decide(self.call, fast=True)

    @cached_property
    def fallback(self) -> str:
        """The faster of "native" and "split"."""
        return rules.fallback(
            self.call, choice.kernel_for(self.call, choice.stack_of(self.device), self.flags, self.device)
        )

    @cached_property
    def gradients_at_risk(self) -> bool:
        """Whether a rule forbids a call of this one's backward pass."""
        return any(self._decide(call, fast=False).rule for call in rules.gradient_calls(self.call))

    @cached_property
    def all_to_torch(self) -> bool:
        """Whether "auto" leaves this call and its backward pass to torch."""
        calls = (self.call, *rules.gradient_calls(self.call))
        return all(self._decide(call, fast=True).backend == "torch" for call in calls)

    def resolve(self, backend: str) -> str:
        return self.fastest.backend if backend == "auto" else backend

    def _decide(self, call: Call, fast: bool) -> Decision:
        return choice.decide(call, choice.stack_of(self.device), self.flags, self.device, fast)


_known: dict[Hashable, Request] = {}


def request(op: Op, tensors: Sequence[Tensor | None], detail: Detail = None) -> Request:
    """Takes what ``describe.call_of`` does. Raises ValueError or TypeError if the call cannot be made."""
    flags = flag_values()
    layouts = [
        x if x is None else (x.shape, x.stride(), x.dtype, x.device, x.storage_offset() % ALIGNMENT)
        for x in tensors
    ]
    key = (op, detail, flags, overrides(), *layouts)
    if (known := _known.get(key)) is None:
        if len(_known) >= MAX_KINDS:
            _known.clear()
        known = _known[key] = _new(op, tensors, detail, Flags(*flags))
    return known


def try_request(op: Op, tensors: Sequence[Tensor | None], detail: Detail = None) -> Request | None:
    """None for a call that we would refuse, which torch can then refuse in its own words."""
    try:
        return request(op, tensors, detail)
    except (TypeError, ValueError):
        return None


def _new(op: Op, tensors: Sequence[Any], detail: Any, flags: Flags) -> Request:
    call = describe.call_of(op, tensors, detail)
    if op is Op.PERMUTE:
        shape = call.output_shape
    elif op is Op.MATMUL:
        shape = checks.check_matmul(tensors[0], tensors[1], tensors[2])
    else:
        shape = checks.check_conv(tensors[0], tensors[1], tensors[2], detail)
    if call.grad_output is not None:
        checks.check_alike(input=tensors[0], grad_output=tensors[3])
        if call.grad_output.shape != shape:
            raise ValueError(f"grad_output is {call.grad_output.shape}; expected {shape}")
    return Request(call, shape, tensors[0].device, flags)
