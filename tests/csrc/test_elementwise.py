"""Casts and broadcast arithmetic. The CPU runs the GPU's own thread code."""

import itertools
import math
import random

import pytest
import torch

from tests.csrc.views import FLOATS, any_layout, assert_nothing_around, empty, randn
from tests.gpu_memory import needs_gpu_memory

pytestmark = pytest.mark.native
ops = torch.ops.repro_native


def draw_shape(rng):
    while True:
        shape = [rng.choice([1, 2, 3, 8, 16, 37, 722]) for _ in range(rng.randint(0, 5))]
        if math.prod(shape) < 40_000:
            return shape


def broadcast_from(rng, shape):
    if rng.random() < 0.5:
        return shape
    return [rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :]]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(FLOATS, FLOATS)), ids=str)
def test_random_casts(device, source, target):
    rng = random.Random(f"{source} {target}")
    torch.manual_seed(0)
    for _ in range(25):
        shape, layout = draw_shape(rng), any_layout(rng)
        x = randn(broadcast_from(rng, shape), source, device, any_layout(rng, layout))
        x.mul_(rng.choice([1, 1e-6, 4e4]))
        out, store = empty(shape, target, device, layout)
        ops.cast(x, out)
        rounded = x.to(torch.promote_types(target, torch.float32)).to(target)
        assert torch.equal(out, rounded.expand(shape)), (shape, x.shape, x.stride(), layout)
        assert_nothing_around(out, store)


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div"])
def test_random_arithmetic_rounds_as_torch_does(device, op):
    rng = random.Random(op)
    torch.manual_seed(0)
    for _ in range(200):
        shape, layout = draw_shape(rng), any_layout(rng)
        dtypes = rng.choice([[rng.choice(FLOATS)] * 2, rng.choices(FLOATS, k=2)])
        a, b = (randn(broadcast_from(rng, shape), dtype, device, any_layout(rng, layout)) for dtype in dtypes)
        common = torch.result_type(a, b)
        alpha = {"alpha": rng.choice([1, -2])} if op in ("add", "sub") else {}
        out, store = empty(shape, rng.choice([common, common, rng.choice(FLOATS)]), device, layout)
        ops.arithmetic(op, a, b, out, **alpha)
        result = getattr(torch, op)(a.to(common), b.to(common), **alpha)
        expected = result.to(torch.promote_types(out.dtype, torch.float32)).to(out.dtype).expand(shape)
        assert torch.equal(out, expected), (shape, layout, a.shape, a.stride(), b.shape, b.stride(), dtypes)
        assert_nothing_around(out, store)


@pytest.mark.parametrize("layout", ["first", "last", "offset"])
@pytest.mark.parametrize("shape", [[1, 1, 70_001], [1, 4, 70_001]], ids=str)
def test_long_rows_in_place(device, layout, shape):
    torch.manual_seed(0)
    x, other = randn([1, 4, 70_001], torch.bfloat16, device, layout), torch.randn(shape, device=device)
    expected = x.clone().mul_(other)
    ops.arithmetic("mul", x, other, x)
    assert torch.equal(x, expected)


@pytest.mark.parametrize("stride", [2**31 + 5, 2**32 + 16])
def test_offsets_past_32_bits(device, stride):
    """On a CPU, only the touched pages of the store are ever real."""
    values = torch.randn(2, 999, device=device)
    view = torch.empty(stride + 2**12, dtype=torch.float16, device=device).as_strided((2, 999), (stride, 1))
    ops.cast(values, view)
    ops.arithmetic("add", view, values, out := torch.empty_like(values))
    assert torch.equal(out, values.half() + values)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.arithmetic("pow", x, x, x), "op is 'pow'"),
        (lambda x: ops.arithmetic("mul", x, x, x, 2), "takes none"),
        (lambda x: ops.arithmetic("add", x, torch.ones(4), x), "does not broadcast"),
        (lambda x: ops.cast(x.long(), x), "not Long"),
        (lambda x: ops.cast(x[1:], x[:-1]), "single memory location"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(torch.ones(5))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_arithmetic_past_2_to_the_32(dtype):
    """With a float64 operand a thread takes four elements, so the call takes more than one launch."""
    needs_gpu_memory(14)
    a, b = torch.randn(66_000, 1, device="cuda").bfloat16(), torch.randn(65_537, device="cuda").to(dtype)
    ops.arithmetic("mul", a, b, out := a.new_empty(66_000, 65_537))
    for rows, found in zip(a.split(2000), out.split(2000), strict=True):
        assert torch.equal(found, (rows * b).float().bfloat16())
