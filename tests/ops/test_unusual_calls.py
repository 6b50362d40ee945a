"""Seeded random calls of the kinds that torch's samples lack. Each split must agree with torch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import repro
from repro import ops
from repro.records import Args
from repro.runtime.operation import by_overload
from repro.runtime.split import Kernel
from tests import opinfo
from tests.ops.agreement import by_backend, disagreement


def assert_agrees(function, limit):
    """In each call that the function makes of the table's operators."""
    with opinfo.Calls({name for name, each in by_overload.items() if each.rules}) as calls:
        function()
    problems = [(name, disagreement(name, args, "split", limit)) for name, args in calls.found]
    assert any(problem is not None for _, problem in problems)
    assert not [pair for pair in problems if pair[1]]


def guarded(function, limit):
    with ops.override(stack=repro.stack(gpu="H100"), limit=limit), repro.guard() as guard:
        result = function()
    assert guard.reroutes
    return result


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic", "antialiased"])
@pytest.mark.parametrize("scales", [(1.01, 1.01), (1.01, 1.5), (2.02, 2.0), (2.02, 1.01)], ids=str)
def test_a_scale_that_leaves_the_size_as_it_is_or_doubles_it(device, mode, scales):
    torch.manual_seed(0)
    x = torch.randn(1, 1, 40, 12, device=device, requires_grad=True)
    options = {"mode": "bilinear", "antialias": True} if mode == "antialiased" else {"mode": mode}

    def both_passes():
        y = F.interpolate(x, scale_factor=scales, **options)
        y.backward(torch.randn_like(y))

    assert_agrees(both_passes, limit=2048)


def test_bilinear_with_a_scale_near_one_under_the_guard(device):
    x = torch.randn(1, 1, 40, 40, device=device)

    def resized():
        return F.interpolate(x, scale_factor=1.01, mode="bilinear")

    torch.testing.assert_close(guarded(resized, 256), resized())


@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), 256),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), 1024),
        (lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True), 1024),
        (lambda x: F.avg_pool2d(x.long() - 100, 3, 1, 1), 256),
    ],
)
def test_integers_are_weighed_as_torch_weighs_them(function, limit):
    x = torch.randint(256, (1, 1, 40, 40), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.equal(guarded(lambda: function(x), limit), function(x))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64], ids=str)
def test_evenly_spaced_integers(device, dtype):
    rng = random.Random(0)
    ranges = [
        (-10.7, 1000.9, 3001),
        *((rng.uniform(-99, 99), rng.uniform(-999, 999), rng.randint(300, 999)) for _ in range(6)),
    ]
    for start, end, steps in ranges:
        for make in (
            lambda: torch.linspace(start, end, steps, dtype=dtype, device=device),  # noqa: B023
            lambda: torch.logspace(start % 3, end % 9, steps, 2, dtype=dtype, device=device),  # noqa: B023
        ):
            assert torch.equal(guarded(make, 256), make())


@pytest.mark.parametrize(
    ("hidden", "limit"),
    [(-1e9, 512), (-1e4, 2048), (-math.inf, 2048), (torch.finfo(torch.float32).min, 2048)],
    ids=str,
)
def test_a_query_whose_keys_are_all_masked(hidden, limit):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 64, 16, requires_grad=True) for _ in range(3))
    mask = torch.zeros(64, 64)
    mask[5], mask[9, 20:], mask[11, :40] = hidden, hidden, hidden

    def attend():
        out = F.scaled_dot_product_attention(q, k, v, mask)
        return out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out).cumsum(-1) / 16)

    torch.testing.assert_close(guarded(attend, limit), attend(), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "function", [F.softmax, F.log_softmax, torch._logcumsumexp, torch.cumsum, torch.cummax]
)
def test_long_rows_with_infinities(device, function):
    torch.manual_seed(0)
    x = torch.randn(5, 700, device=device)
    x[0], x[1, :400], x[2, 300], x[3, 500] = -math.inf, -math.inf, math.inf, math.nan
    assert_agrees(lambda: function(x, 1), limit=512)


def test_signed_zeros_stay(device):
    x = torch.zeros(2, 2, 30, 30, device=device).neg_()
    x[..., ::3] = 0.0
    for limit in (128, 2048):
        for function in (
            lambda: F.pad(x, (1, 2, 2, 1), "reflect"),
            lambda: F.pad(x, (1, 2, 2, 1), "replicate"),
            lambda: F.interpolate(x, scale_factor=1.7),
            lambda: F.max_pool2d(x, 3, 2),
            lambda: x.tril(1),
        ):
            assert_agrees(function, limit)


@pytest.mark.parametrize(
    "change", [lambda x: x.cumsum_(1), lambda x: x.tril_(), lambda x: x.addmm_(x.clone(), x.clone())]
)
def test_a_split_in_place_leaves_a_lazy_clone_alone(device, change):
    x = torch.arange(2500.0, device=device).view(50, 50) % 3
    before, clone = x.clone(), x._lazy_clone()
    guarded(lambda: change(x), limit=48)
    assert torch.equal(clone, before) and torch.equal(x, change(before))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize(
    "numbers", [(0.0, -800.000001, -4.0), (0.5, 860.6, 2.5), (2.1, -290.9, -1.0)], ids=str
)
def test_a_range_of_integers_from_fractions(device, dtype, numbers):
    assert_agrees(lambda: torch.arange(*numbers, out=torch.empty(0, dtype=dtype, device=device)), limit=64)


@pytest.mark.parametrize("gap", [0, 1])
def test_a_solve_with_a_conjugated_matrix_has_torchs_strides(device, gap):
    stored = torch.eye(4, 4 + gap, dtype=torch.complex128, device=device) + 0.1j
    sides = torch.randn(4, 40, dtype=stored.dtype, device=device)
    assert_agrees(lambda: torch.linalg.solve_triangular(stored[:, :4].mH, sides, upper=True), limit=64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:, :1].expand(-1, 40).flip(0),
        lambda x: x.flip(0, 1),
        lambda x: (1 + x / 64).bfloat16().prod(0),
        lambda x: (1 + x / 64).half().prod(),
    ],
    ids=["flip-expanded", "flip", "prod", "prod-all"],
)
def test_flips_and_products(device, function):
    x = torch.randn(50, 40, generator=torch.Generator().manual_seed(0)).to(device)
    assert_agrees(lambda: function(x), limit=256)


def test_each_slab_of_a_bernoulli_has_its_own_draws_and_probabilities(device):
    torch.manual_seed(0)
    p = torch.tensor([0, 0.5, 1], device=device).repeat(64, 64, 1)
    drawn = guarded(lambda: torch.bernoulli(p), 2048)
    assert not drawn[..., 0].any() and drawn[..., 2].all() and 0.45 < drawn[..., 1].mean() < 0.55
    assert len(drawn[..., 1].unique(dim=0)) == 64


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 6, 50), (8, 6, 5, 10)], ids=str)
@pytest.mark.parametrize("backend", ["split", pytest.param("native", marks=pytest.mark.native)])
def test_the_gradient_of_a_batch_norm_has_torchs_strides(shape, backend):
    x = torch.randn(shape, device="cuda").movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_()
    with opinfo.Calls({"aten::native_batch_norm_backward"}) as calls:
        y = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[0]
        y.backward(torch.randn_like(y))
    [(name, args)] = calls.found
    assert disagreement(name, args, backend, 1024 if backend == "split" else 2**31) == ""


@pytest.mark.parametrize("length", [3, 1001])
def test_a_constant_row_is_normalized_to_its_bias(device, length):
    x = torch.tensor([7.3, -123.456], device=device).view(1, 2, 1).repeat(length, 1, 1)
    bias = torch.tensor([1.0, 2.0], device=device)
    args = Args(
        input=x,
        weight=bias,
        bias=bias,
        running_mean=None,
        running_var=None,
        training=True,
        momentum=0.1,
        eps=1e-5,
    )
    y = by_backend("aten::native_batch_norm", args, "split", 256)[0]
    assert torch.equal(y, bias.view(1, 2, 1).expand_as(y))


def test_overlapping_windows_that_span_as_many_elements_as_they_have(device):
    windows = torch.randn(125, device=device).as_strided((5, 5, 5), (28, 2, 1))
    assert torch.equal(Kernel().load(windows), windows)


def test_a_complex_solve_from_the_right(device):
    matrix, sides = (torch.randn(40, 1, 1, dtype=torch.complex128, device=device) for _ in range(2))
    factors = torch.linalg.lu_factor(matrix)
    assert_agrees(lambda: torch.linalg.lu_solve(*factors, sides, left=False), limit=256)


def test_the_gradient_of_pooling_an_unbatched_volume(device):
    x = torch.randn(2, 6, 6, 5, device=device, requires_grad=True)

    def both_passes():
        y = F.max_pool3d(x, 3, dilation=(1, 2, 1), ceil_mode=True)
        y.backward(torch.randn_like(y)[:, :1].expand_as(y))

    assert_agrees(both_passes, limit=720)


@pytest.mark.parametrize("function", [torch.median, torch.nanmedian])
def test_a_median_along_an_expanded_dimension_on_a_cpu(function):
    x = torch.arange(40.0)[:20, None].expand(20, 5)
    with repro.guard():
        assert torch.equal(function(x, 1)[0], x[:, 0])


@pytest.mark.parametrize("strides", [(100, 1, 8, 1), (100, 8, 1, 1), (1, 40, 8, 1)])
def test_attention_on_a_cpu_with_a_query_that_overlaps_itself(strides):
    signal, key = torch.randn(400, requires_grad=True), torch.randn(2, 3, 5, 8)

    def both_passes(query):
        y = F.scaled_dot_product_attention(query, key, key)
        return y, torch.autograd.grad(y, signal, key)

    expected = both_passes(signal.as_strided(key.shape, strides).contiguous())
    with repro.guard():
        torch.testing.assert_close(both_passes(signal.as_strided(key.shape, strides)), expected)
