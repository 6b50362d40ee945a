"""Random small calls, and torch's float64 answer to them."""

import dataclasses
import random

import torch

from repro.records import TensorSpec
from repro.records.contractions import ConvArgs
from repro.records.version1 import StoredCall
from tests.oracle import oracle

CONV_OPS = ["conv", "conv_grad_input", "conv_grad_weight"]


def spec(shape, dtype="float64", order=None):
    order = order or range(len(shape))
    return TensorSpec.of(torch.empty_permuted(shape, list(order), dtype=getattr(torch, dtype), device="meta"))


def random_spec(rng, shape, dtype):
    dense = spec(shape, dtype, rng.sample(range(len(shape)), len(shape)))
    step = rng.choice([1, 1, 2])
    return TensorSpec(dense.shape, tuple(s * step for s in dense.strides), dtype, rng.choice([0, 3]))


def conv_call(op, x, w, conv=None, bias=None):
    rank = len(x.shape) - 2
    conv = conv or ConvArgs((1,) * rank, (0,) * rank, (1,) * rank, False, (0,) * rank, 1)
    forward = StoredCall("conv", x, w, bias, conv=conv)
    if op == "conv":
        return forward
    return StoredCall(op, x, w, grad_output=spec(forward.output_shape, x.dtype), conv=conv)


def random_call(op, seed, dtype="float64"):
    rng = random.Random(seed)
    if op == "matmul":
        m, k, n = rng.randint(1, 9), rng.choice([0, 1, 7, 300]), rng.randint(1, 9)
        a = rng.choice([(k,), (m, k), (3, m, k), (2, 1, m, k)])
        b = rng.choice([(k,), (k, n), (3, k, n), (1, k, n)])
        call = StoredCall(op, random_spec(rng, a, dtype), random_spec(rng, b, dtype))
        bias = spec(call.output_shape[-1:], dtype) if rng.random() < 0.5 else None
        return dataclasses.replace(call, bias=bias)
    rank, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 3]), rng.random() < 0.4

    def draw(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    kernel, stride, dilation, padding = draw(1, 3), draw(1, 3), draw(1, 2), draw(0, 2)
    extra = tuple(rng.randrange(s) if transposed else 0 for s in stride)
    c, k = rng.choice([1, 2, 17]), rng.choice([1, 3, 8])
    x = random_spec(rng, (rng.randint(1, 2), c * groups, *draw(5, 7)), dtype)
    w = random_spec(rng, ((c * groups, k) if transposed else (k * groups, c)) + kernel, dtype)
    conv = ConvArgs(stride, padding, dilation, transposed, extra, groups)
    return conv_call(op, x, w, conv, spec((k * groups,), dtype) if rng.random() < 0.5 else None)


def transformed(operands, function):
    tensors = operands.values()
    return oracle.Operands(*(None if tensor is None else function(tensor) for tensor in tensors))


def torch_result(call, operands):
    x, w, bias, grad = operands.values()
    if call.op == "permute":
        return x.permute(call.dims).clone(memory_format=torch.contiguous_format)
    if call.op == "matmul":
        return x @ w if bias is None else x @ w + bias
    x, w, args = x.contiguous(), w.contiguous(), dataclasses.astuple(call.conv)
    if call.op == "conv":
        return torch.convolution(x, w, bias, *args)
    mask = [call.op == "conv_grad_input", call.op == "conv_grad_weight", False]
    return torch.ops.aten.convolution_backward(grad, x, w, None, *args, mask)[mask.index(True)]
