"""Random small calls, and torch's float64 answer to them."""

import dataclasses
import random

import torch

from repro.records.calls import Call, ConvArgs, Op, TensorSpec
from tests.oracle import oracle

CONV_OPS = [Op.CONV, Op.CONV_GRAD_INPUT, Op.CONV_GRAD_WEIGHT]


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
    forward = Call(Op.CONV, x, w, bias, conv=conv)
    if op is Op.CONV:
        return forward
    return Call(op, x, w, grad_output=spec(forward.result_shape, x.dtype), conv=conv)


def random_call(op, seed, dtype="float64"):
    rng = random.Random(seed)
    if op is Op.MATMUL:
        m, k, n = rng.randint(1, 9), rng.choice([0, 1, 7, 300]), rng.randint(1, 9)
        a = rng.choice([(k,), (m, k), (3, m, k), (2, 1, m, k)])
        b = rng.choice([(k,), (k, n), (3, k, n), (1, k, n)])
        call = Call(op, random_spec(rng, a, dtype), random_spec(rng, b, dtype))
        bias = spec(call.result_shape[-1:], dtype) if rng.random() < 0.5 else None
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
    if call.op is Op.PERMUTE:
        return x.permute(call.dims).clone(memory_format=torch.contiguous_format)
    if call.op is Op.MATMUL:
        return x @ w if bias is None else x @ w + bias
    x, w, args = x.contiguous(), w.contiguous(), dataclasses.astuple(call.conv)
    if call.op is Op.CONV:
        return torch.convolution(x, w, bias, *args)
    mask = [call.op is Op.CONV_GRAD_INPUT, call.op is Op.CONV_GRAD_WEIGHT, False]
    return torch.ops.aten.convolution_backward(grad, x, w, None, *args, mask)[mask.index(True)]
