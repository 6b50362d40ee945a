"""The public functions. Their arguments are those of ``torch.nn.functional``, and ``backend``."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from repro import vendor
from repro.ops import arguments, checks, convolutions, copies, eager, products
from repro.ops.arguments import Convolution, Ints
from repro.ops.library import ops
from repro.ops.requests import request
from repro.ops.settings import check_backend
from repro.records import Op


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv1d``, right at any size."""
    return _convolve(arguments.conv(1, input, weight, bias, stride, padding, dilation, groups), backend)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv2d``, right at any size."""
    return _convolve(arguments.conv(2, input, weight, bias, stride, padding, dilation, groups), backend)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv3d``, right at any size."""
    return _convolve(arguments.conv(3, input, weight, bias, stride, padding, dilation, groups), backend)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv_transpose1d``, right at any size."""
    call = arguments.conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(call, backend)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv_transpose2d``, right at any size."""
    call = arguments.conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(call, backend)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.conv_transpose3d``, right at any size."""
    call = arguments.conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
    return _convolve(call, backend)


def _convolve(call: Convolution, backend: str) -> Tensor:
    check_backend(backend)
    if call.input.is_complex() and backend != "native":
        return _convolve_complex(call, backend)
    if backend in ("auto", "torch"):
        call = call.evenly_padded()
    tensors, same = (call.input, call.weight, call.bias), any(call.behind)
    plain = not same and eager.is_plain(*tensors)
    conv = vendor.conv_args(*call.args) if plain else None
    if conv and (
        not eager.needs_grad(*tensors) or (backend == "auto" and request(Op.CONV, tensors, conv).all_to_torch)
    ):
        output = convolutions.convolution(*tensors, conv, backend)
    else:
        output = ops.convolution(*tensors, *call.args, same, backend)
    return output if call.batched else output.squeeze(0)


def _convolve_complex(call: Convolution, backend: str) -> Tensor:
    """Three real convolutions, as in torch."""
    checks.check_alike(input=call.input, weight=call.weight, bias=call.bias)
    x, w, bias = call.input, call.weight, call.bias
    real_bias, summed_bias = (None, None) if bias is None else (bias.real, bias.real + bias.imag)
    parts = (
        (x.real, w.real, real_bias),
        (x.imag, w.imag, None),
        (x.real + x.imag, w.real + w.imag, summed_bias),
    )
    a, b, c = [_convolve(Convolution(*tensors, *call[3:]), backend) for tensors in parts]
    return torch.complex(a - b, c - a - b)


def matmul(a: Tensor, b: Tensor, *, backend: str = "auto") -> Tensor:
    """``torch.matmul``, right at any size."""
    return _multiply(arguments.matmul(a, b), backend)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """``torch.nn.functional.linear``, right at any size."""
    return _multiply(arguments.linear(input, weight, bias), backend)


def _multiply(tensors: tuple[Tensor, Tensor, Tensor | None], backend: str) -> Tensor:
    check_backend(backend)
    if eager.is_plain(*tensors) and (
        not eager.needs_grad(*tensors) or (backend == "auto" and request(Op.MATMUL, tensors).all_to_torch)
    ):
        return products.product(*tensors, backend)
    return ops.matmul(*tensors, backend)


def permute(x: Tensor, dims: Sequence[int], *, out: Tensor | None = None, backend: str = "auto") -> Tensor:
    """``x.permute(dims).contiguous()``, and always a copy. ``out`` may have any strides."""
    return _copy(x, arguments.permute(x, dims, out), out, backend)


def transpose(x: Tensor, dim0: int, dim1: int, *, out: Tensor | None = None, backend: str = "auto") -> Tensor:
    """``x.transpose(dim0, dim1).contiguous()``, and always a copy. ``out`` may have any strides."""
    return _copy(x, arguments.transpose(x, dim0, dim1, out), out, backend)


def _copy(x: Tensor, dims: tuple[int, ...], out: Tensor | None, backend: str) -> Tensor:
    check_backend(backend)
    plain, recorded = eager.is_plain(x, out), eager.needs_grad(x, out)
    if out is None:
        return copies.permuted(x, dims, backend) if plain and not recorded else ops.permute(x, dims, backend)
    checks.check_out(out, [x.shape[dim] for dim in dims], x)
    if recorded:
        raise ValueError("x or out requires a gradient, which out= cannot give; expected no out")
    if plain:
        copies.permuted(x, dims, backend, out)
        torch.autograd.graph.increment_version(out)
    else:
        ops.permute_into(x, dims, out, backend)
    return out
