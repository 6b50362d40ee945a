"""The tensors of a call, and the shape of its result."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from repro.records.calls import Call, Op


@dataclass(frozen=True)
class Operands:
    """The values for a ``Call``, under the same names."""

    input: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    grad_output: torch.Tensor | None = None


def result_shape(call: Call) -> tuple[int, ...]:
    """Worked out here, so that a kernel that gets its shape wrong cannot agree with itself."""
    x = call.input.shape
    if call.op is Op.PERMUTE:
        assert call.dims is not None
        return tuple(x[dim] for dim in call.dims)
    assert call.weight is not None
    w = call.weight.shape
    if call.op is Op.MATMUL:
        columns = w[-1:] if len(w) > 1 else ()
        return (*np.broadcast_shapes(x[:-2], w[:-2]), *x[-2:-1], *columns)
    if call.op is not Op.CONV:
        return x if call.op is Op.CONV_GRAD_INPUT else w
    conv = call.conv
    assert conv is not None
    reach = [d * (k - 1) + 1 - 2 * p for k, d, p in zip(w[2:], conv.dilation, conv.padding, strict=True)]
    axes = list(zip(x[2:], reach, conv.stride, conv.output_padding, strict=True))
    if conv.transposed:
        return (x[0], w[1] * conv.groups, *((n - 1) * s + r + extra for n, r, s, extra in axes))
    return (x[0], w[0], *((n - r) // s + 1 for n, r, s, _ in axes))
