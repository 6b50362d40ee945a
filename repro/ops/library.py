"""The ``torch.ops.repro`` operators, with their fake and autograd registrations.

Each gradient is made of these same operators, so gradients of any order work on every backend.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro import vendor
from repro.ops import checks, convolutions, copies, describe, products
from repro.records import ConvArgs, Op

LIBRARY = torch.library.Library("repro", "FRAGMENT")
ops = torch.ops.repro

_CONV = (
    "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, "
    "SymInt groups, bool same, str backend"
)


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
) -> None:
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"repro::{name}", fake, lib=LIBRARY)
    if backward:
        save = _save_nothing if name == "permute" else _save
        torch.library.register_autograd(f"repro::{name}", backward, setup_context=save, lib=LIBRARY)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.rest = inputs[3:]


def _save_nothing(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.rest = inputs[1:]


def _conv_args(rest: Sequence[Any]) -> tuple[ConvArgs, bool, str]:
    return vendor.conv_args(*rest[:6]), rest[6], rest[7]


def _laid_out_like(result: Tensor, wanted: torch.memory_format) -> Tensor:
    """A compiled graph relies on the layout that the fake kernel gave."""
    if result.dim() == 3 and wanted is not torch.contiguous_format:
        return _laid_out_like(result.unsqueeze(2), wanted).squeeze(2)
    return result.contiguous(memory_format=wanted)


def _convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    conv, same, backend = _conv_args(rest)
    if not same:
        result = convolutions.convolution(input, weight, bias, conv, backend)
        return _laid_out_like(result, convolutions.result_format(input, weight, conv))
    output = convolutions.new_output(input, weight, bias, conv, same)
    convolutions.write(Op.CONV, input, weight, output, bias, conv, backend)
    return output


def _fake_convolution(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    conv, same, _ = _conv_args(rest)
    return convolutions.new_output(input, weight, bias, conv, same)


def _convolution_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (input, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
    grad_bias = None
    if bias is not None and needs[2]:
        grad_bias = convolutions.bias_gradient(grad) if grad.numel() else torch.zeros_like(bias)
    return (
        ops.convolution_grad_input(grad, input, weight, *ctx.rest) if needs[0] else None,
        ops.convolution_grad_weight(grad, input, weight, *ctx.rest) if needs[1] else None,
        grad_bias,
        *[None] * len(ctx.rest),
    )


def _define_gradient(name: str, op: Op) -> None:
    of_input = op is Op.CONV_GRAD_INPUT

    def layout(input: Tensor, weight: Tensor, conv: ConvArgs, same: bool) -> torch.memory_format:
        return convolutions.result_format(input, weight, convolutions.covering(conv) if same else conv)

    def real(grad_output: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        conv, same, backend = _conv_args(rest)
        wanted = layout(input, weight, conv, same)
        return _laid_out_like(
            convolutions.gradient(op, grad_output, input, weight, conv, backend, wanted), wanted
        )

    def fake(grad_output: Tensor, input: Tensor, weight: Tensor, *rest: Any) -> Tensor:
        like = input if of_input else weight
        return convolutions.empty(like, like.shape, layout(input, weight, *_conv_args(rest)[:2]))

    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        # The three tensors enter one trilinear form, with `grad` in the place of the one that was computed.
        (grad_output, input, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        pair = (grad, weight) if of_input else (input, grad)
        return (
            ops.convolution(*pair, None, *ctx.rest) if needs[0] else None,
            ops.convolution_grad_input(grad_output, *pair, *ctx.rest) if needs[1] and not of_input else None,
            ops.convolution_grad_weight(grad_output, *pair, *ctx.rest) if needs[2] and of_input else None,
            *[None] * len(ctx.rest),
        )

    define(
        f"{name}(Tensor grad_output, Tensor input, Tensor weight, {_CONV}) -> Tensor", real, fake, backward
    )


def _matmul(a: Tensor, b: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return products.product(a, b, bias, backend).contiguous()


def _fake_matmul(a: Tensor, b: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    return a.new_empty(checks.check_matmul(a, b, bias))


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (a, b, bias), needs, (backend,) = ctx.saved_tensors, ctx.needs_input_grad, ctx.rest
    left, right = describe.as_matrices(a, b)
    matrices = grad.unsqueeze(-1) if b.dim() == 1 else grad
    matrices = matrices.unsqueeze(-2) if a.dim() == 1 else matrices
    return (
        _summed_product(matrices, right.mH, left.shape, backend).reshape(a.shape) if needs[0] else None,
        _summed_product(left.mH, matrices, right.shape, backend).reshape(b.shape) if needs[1] else None,
        grad.sum_to_size(bias.shape) if bias is not None and needs[2] else None,
        None,
    )


def _summed_product(a: Tensor, b: Tensor, shape: Sequence[int], backend: str) -> Tensor:
    """``a @ b``, summed over the batch dimensions that ``shape`` was broadcast along."""
    if len(shape) == 2 and a.dim() > 2:  # as for a layer's weight: one long sum, and no batch of results
        a, b = a.mT.flatten(0, -2).mT, b.flatten(0, -2)
    return ops.matmul(a, b, None, backend).sum_to_size(shape)


def _fake_permute(x: Tensor, dims: Sequence[int], backend: str) -> Tensor:
    return x.new_empty([x.shape[dim] for dim in dims])


def _permute_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    dims, backend = ctx.rest
    return ops.permute(grad, [dims.index(dim) for dim in range(len(dims))], backend), None, None


def _permute_into(x: Tensor, dims: Sequence[int], out: Tensor, backend: str) -> None:
    copies.permuted(x, dims, backend, out)


define(
    f"convolution(Tensor input, Tensor weight, Tensor? bias, {_CONV}) -> Tensor",
    _convolution,
    _fake_convolution,
    _convolution_backward,
)
_define_gradient("convolution_grad_input", Op.CONV_GRAD_INPUT)
_define_gradient("convolution_grad_weight", Op.CONV_GRAD_WEIGHT)
define(
    "matmul(Tensor a, Tensor b, Tensor? bias, str backend) -> Tensor", _matmul, _fake_matmul, _matmul_backward
)
define(
    "permute(Tensor x, int[] dims, str backend) -> Tensor", copies.permuted, _fake_permute, _permute_backward
)
define(
    "permute_into(Tensor x, int[] dims, Tensor(a!) out, str backend) -> ()", _permute_into, lambda *_: None
)
