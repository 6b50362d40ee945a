"""The GEMM: the CPU kernel, each GPU tier, and on the CPU each tier's slabs, repacking and schedule."""

import math
import random

import pytest
import torch

from repro.system import native
from tests.csrc.convolutions import integers, scattered
from tests.gpu_memory import needs_gpu_memory

pytestmark = pytest.mark.native

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=[0, 1, 2], ids=["general", "sm80", "sm90"])
def tier(request, device):
    if device == "cuda" and native.load().best_tier(0) < request.param:
        pytest.skip("this GPU lacks the tier")
    return request.param


def gemm(a, b, bias, out, tier):
    if a.is_cuda or tier == 0:
        torch.ops.repro_native.gemm(a, b, bias, out, True, tier)
    else:  # with slabs of 256, which only operands of 2^30 would get
        native.load().emulate_gemm(a, b, bias, out, True, tier, 256, 200_000)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_products(device, tier, dtype):
    rng = random.Random(f"{tier} {dtype}")
    torch.manual_seed(0)

    def place(values):
        how = rng.choice(["rows", "columns", "scattered"])
        if how == "scattered":
            return scattered(values, rng, dtype, device)
        values = values.to(device, dtype)
        return values.mT.contiguous().mT if how == "columns" else values

    for _ in range(25):
        m, n, k = (rng.choice([1, 3, 8 * rng.randint(1, 40), rng.randint(1, 600)]) for _ in range(3))
        batch, summed = rng.choice([1, 1, 3]), rng.random() < 0.2
        a, b = integers((batch, m, k)), integers((rng.choice([1, batch]), k, n))
        bias = rng.choice([None, integers((1, n)), integers((m, 1)), integers((m, n))])
        expected = ((a @ b).sum(0) if summed else a @ b) + (0 if bias is None else bias)
        out = place(expected).fill_(math.nan)
        gemm(place(a), place(b).expand(batch, k, n), bias if bias is None else place(bias), out, tier)
        assert torch.equal(out.cpu(), expected.to(dtype)), (batch, m, n, k)
        if out._base is not None:
            assert (~out._base.isnan()).sum() == out.numel()


@pytest.mark.parametrize("mnk", [(130, 140, 40_000), (1, 1, 300_000), (70_000, 2, 3)], ids=str)
def test_deep_and_skinny_products_give_the_same_bits_each_time(device, tier, mnk):
    m, n, k = mnk
    a, b = (torch.randn(1, *shape, dtype=torch.bfloat16, device=device) for shape in ((m, k), (k, n)))
    first, second = a.new_empty(2, 1, m, n)
    gemm(a, b, None, first, tier)
    gemm(a, b, None, second, tier)
    assert torch.equal(first, second)
    torch.testing.assert_close(
        first.double(), a.double() @ b.double(), rtol=2**-7, atol=2**-14 * math.sqrt(k)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("mnk", [(128, 190, 4000), (256, 384, 4000), (16_896, 192, 72)], ids=str)
def test_widths_that_suit_a_tile_of_192_columns(device, tier, dtype, mnk):
    m, n, k = mnk
    a, b, bias = integers((1, m, k)), integers((1, k, n)), integers((1, n))
    expected = (a @ b + bias).to(device, dtype)
    for right in (b, b.mT.contiguous().mT):
        out = torch.full_like(expected, math.nan)
        gemm(*(x.to(device, dtype) for x in (a, right, bias)), out, tier)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("stride", [2**31 + 8, 2**32 + 3])
@pytest.mark.parametrize("far", range(3), ids=["a", "b", "out"])
def test_batches_that_lie_past_32_bits(device, tier, stride, far):
    """On a CPU, only the touched pages of the store are ever real."""
    values = [integers(shape) for shape in ((2, 40, 48), (2, 48, 56), (2, 40, 56))]
    tensors = [each.to(device, torch.float16) for each in values]
    near = tensors[far]
    tensors[far] = (
        near.new_empty(stride + 2**12).as_strided(near.shape, (stride, *near.stride()[1:])).copy_(near)
    )
    gemm(*tensors[:2], None, tensors[2], tier)
    assert torch.equal(tensors[2].cpu().double(), values[0] @ values[1])


@pytest.mark.gpu
@pytest.mark.parametrize("long", range(4), ids=["batch", "m", "n", "k"])
def test_one_extent_past_2_to_the_31(long):
    """Ones, but for the very last element of the long operand, so that a wrapped index shows."""
    needs_gpu_memory(30)
    batch, m, n, k = (2**31 + 64 if axis == long else 1 + axis % 2 for axis in range(4))
    a, b = (
        torch.ones(shape, dtype=torch.bfloat16, device="cuda")
        for shape in ((batch, m, 1 if long == 0 else k), (batch, 1 if long == 0 else k, n))
    )
    if long == 3:
        a.zero_()[..., :5] = 1
    (b if long == 2 else a).view(-1)[-1] = 9
    out = a.new_empty(batch, m, n)
    torch.ops.repro_native.gemm(a, b, None, out, False, -1)
    first = {0: 1, 3: 5}.get(long, 2)
    assert out.view(-1)[-1] == first + (9 if long == 3 else 8)
    assert out.view(-1)[0] == out.min() == first
    assert sum(part.ne(first).count_nonzero() for part in out.view(-1).split(2**27)) == (
        2 if long == 2 else 1
    )


def test_no_plan_passes_the_workspace_limit():
    for m, n, k in [
        (2**31 + 1, 9, 9),
        (100_001, 100_001, 100_001),
        (257, 257, 2**33 + 1),
        (2048, 2112, 2**33 + 1),  # whose carried tiles of 192 columns pass the side of a slab
        (8191, 6911, 8191),
    ]:
        a, b, out = (torch.empty(1, *s, dtype=torch.float16, device="meta") for s in ((m, k), (k, n), (m, n)))
        name, workspace, _ = native.load().gemm_plan(a, b, None, out, False, -1)
        assert name == "gemm_sm90_repacked"
        assert 0 < workspace <= 240e6


def test_full_float32_takes_the_tensor_cores_within_the_workspace_limit():
    for m, n, k in [(8192, 8192, 8192), (129, 2**31 + 1, 33), (257, 257, 2**33 + 1)]:
        a, b, out = (torch.empty(s, device="meta") for s in ((m, k), (k, n), (m, n)))
        name, workspace, _ = native.load().gemm_plan(a, b, None, out, False, -1)
        assert name == "gemm_pieces_sm90" and workspace <= 240e6
        assert native.load().gemm_plan(a, b, None, out, False, 1)[0] == "gemm_general"


def full_float32(a, b, bias=None):
    out = a.new_full((*a.shape[:-1], b.shape[-1]), torch.nan)
    if a.is_cuda:
        torch.ops.repro_native.gemm(a, b, bias, out, False, -1)
    else:
        native.load().emulate_gemm(a, b, bias, out, False, -1, 256, 600_000)
    return out


def test_random_products_in_full_float32(device):
    rng = random.Random(0)
    for _ in range(8 if device == "cpu" else 40):
        batch, m, n, k = (
            rng.choice([1, 3]),
            rng.randint(128, 400),
            rng.randint(32, 300),
            rng.choice([32, 77, 600]),
        )
        a, b = (
            torch.randint(-(2**e), 2**e, s, device=device).float()
            for e, s in ((12, (batch, m, k)), (2, (batch, k, n)))
        )
        a, b = (x.mT.contiguous().mT if rng.random() < 0.5 else x for x in (a, b))
        b = b[:1].expand_as(b) if rng.random() < 0.3 else b
        bias = rng.choice([None, b[0, 0], a[0, :, :1]])
        expected = a.double() @ b.double() + (0 if bias is None else bias)
        assert torch.equal(full_float32(a, b, bias).double(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("k", [32, 256, 4096, 200_000])
@pytest.mark.parametrize("mean", [0, 1])
def test_full_float32_is_as_accurate_as_cublas(k, mean):
    torch.manual_seed(0)
    a, b = torch.randn(1024, k, device="cuda") + mean, torch.randn(k, 1024, device="cuda") + mean
    exact = a.double() @ b.double()
    assert (full_float32(a, b) - exact).norm() <= (a @ b - exact).norm()


@pytest.mark.gpu
def test_full_float32_keeps_every_bit_and_infinity():
    a = torch.randn(256, 256, device="cuda") * 10.0 ** torch.randint(-20, 20, (256, 256), device="cuda")
    a[0, 0], eye = torch.finfo().max, torch.eye(256, device="cuda")
    assert torch.equal(full_float32(a, eye), a) and torch.equal(full_float32(eye, a), a)
    a, b = torch.randn_like(a), torch.randint_like(a, -2, 3)
    a[3, 4], a[9, 1], a[20, 20], b[4, 7] = torch.inf, -torch.inf, torch.nan, -torch.inf
    torch.testing.assert_close(full_float32(a, b), a @ b, equal_nan=True, rtol=1e-4, atol=1e-4)
