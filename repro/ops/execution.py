"""Running a described call."""

from __future__ import annotations

import torch
from torch import Tensor

from repro.ops import choice, convolutions, copies, products
from repro.ops.settings import check_backend
from repro.records import Call, Flags, Op
from repro.rules import Decision


def run(
    call: Call,
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    grad_output: Tensor | None = None,
    *,
    backend: str,
) -> Tensor:
    """The result of ``call`` on tensors that fit its description, with no autograd and no autocast."""
    check_backend(backend)
    with torch.no_grad():
        if call.dims is not None:
            return copies.permuted(input, call.dims, backend)
        assert weight is not None
        if call.conv is None:
            return products.product(input, weight, bias, backend)
        if call.op is Op.CONV:
            return convolutions.convolution(input, weight, bias, call.conv, backend)
        assert grad_output is not None
        return convolutions.gradient(call.op, grad_output, input, weight, call.conv, backend)


def decide(call: Call, device: torch.device | str, fast: bool = True) -> Decision:
    """What "auto" does with ``call`` here. Without ``fast``, it is what the guard does."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return choice.decide(call, choice.stack_of(device), Flags.current(), device, fast)
