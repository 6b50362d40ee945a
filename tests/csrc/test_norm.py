"""The norm kernels. The CPU runs the GPU's own thread code."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.csrc.views import FLOATS, any_layout, assert_nothing_around, assert_rounded, empty, exact, randn
from tests.gpu_memory import needs_gpu_memory

pytestmark = pytest.mark.native
ops = torch.ops.repro_native


def draw_shape(rng):
    while True:
        channels = rng.choice([1, 2, 3, 6, 8, 12, 32, 96, 100, 259, 1280, 2056])
        spatial = [rng.choice([1, 2, 3, 7, 8, 16, 45, 722, 5001]) for _ in range(rng.randint(0, 3))]
        shape = [rng.choice([1, 2, 3, 19]), channels, *spatial]
        if math.prod(shape) < 120_000:
            return shape


def statistics(x, groups):
    """Mean and variance, as flat vectors."""
    rows = x.reshape(x.size(0) * groups, -1) if groups else x.transpose(0, 1).flatten(1)
    return rows.mean(1), rows.var(1, correction=0)


def normalized(x, groups, mean, variance, weight, bias, eps):
    per_channel = [-1] + [1] * (x.dim() - 2)
    view, shape = (x.reshape(x.size(0) * groups, -1), [-1, 1]) if groups else (x, per_channel)
    y = ((view - mean.view(shape)) * (variance + eps).rsqrt().view(shape)).view(x.shape)
    return y * weight.view(per_channel) + bias.view(per_channel)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_random_norms(device, dtype):
    rng = random.Random(str(dtype))
    torch.manual_seed(0)
    wide, eps = torch.promote_types(dtype, torch.float32), 0.1
    for _ in range(70):
        shape, layout = draw_shape(rng), any_layout(rng)
        channels = shape[1]
        groups = rng.choice([0, 0, channels, rng.choice([g for g in (1, 2, 3, 4, 32) if channels % g == 0])])
        training, multiprocessors = groups > 0 or rng.random() < 0.7, rng.choice([0, 1, 132])
        note = (shape, layout, groups, training, multiprocessors)
        x, grad = randn(shape, dtype, device, layout), randn(shape, dtype, device, any_layout(rng, layout))
        vectors = (torch.rand(4, channels) + 0.5).to(device, rng.choice([dtype, wide]))
        weight, bias = (vector if rng.random() < 0.8 else None for vector in vectors[:2])
        running = (None, None) if groups else vectors[2:]

        x64 = exact(x).requires_grad_()
        weight64 = (torch.ones(channels).double() if weight is None else exact(weight)).requires_grad_()
        bias64 = (torch.zeros(channels).double() if bias is None else exact(bias)).requires_grad_()
        mean64, variance64 = statistics(x64, groups) if training else exact(running)
        expected = normalized(x64, groups, mean64, variance64, weight64, bias64, eps)
        gradients = torch.autograd.grad(expected, (x64, weight64, bias64), exact(grad))

        mean, rstd = torch.full((2, mean64.numel()), torch.nan, dtype=wide, device=device)
        out, store = empty(shape, dtype, device, any_layout(rng, layout))
        ops.norm(x, groups, weight, bias, *running, training, 0.1, eps, out, mean, rstd, multiprocessors)
        assert_rounded(mean, mean64, note)
        assert_rounded(rstd, (variance64 + eps).rsqrt(), note)
        assert_rounded(out, expected, note)
        assert_nothing_around(out, store)

        results = [t if rng.random() < 0.8 else None for t in (out, *torch.full_like(vectors[:2], torch.nan))]
        ops.norm_backward(grad, x, groups, weight, mean, rstd, training, *results, multiprocessors)
        for result, gradient in zip(results, gradients, strict=True):
            if result is not None:
                assert_rounded(result, gradient, note, slack=30 if result is out else 30 + x.numel() ** 0.5)
        assert_nothing_around(out, store)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_matches_aten(device, layout, training):
    torch.manual_seed(0)
    x, out = randn([3, 5, 7, 9], torch.float32, device, layout), torch.empty(3, 5, 7, 9, device=device)
    ours = torch.rand(6, 5, device=device) + 0.5
    theirs = ours.clone()
    ops.norm(x, 0, *ours[:4], training, 0.3, 1e-3, out, *ours[4:])
    expected, *saved = torch.native_batch_norm(x, *theirs[:4], training, 0.3, 1e-3)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(ours[:4], theirs[:4])
    if training:
        torch.testing.assert_close(ours[4:], torch.stack(saved))


@pytest.mark.parametrize("layout", ["first", "last"])
def test_the_result_does_not_use_statistics_rounded_to_16_bits(device, layout):
    torch.manual_seed(0)
    x = randn([2, 8, 500], torch.bfloat16, device, layout).add_(50)
    out, (mean, rstd) = torch.empty_like(x), x.new_empty(2, 2, 4)
    ops.norm(x, 4, None, None, None, None, True, 0, 1e-5, out, mean, rstd)
    expected = torch.native_group_norm(exact(x), None, None, 2, 8, 500, 4, 1e-5)
    for result, value in zip((out, mean, rstd), expected, strict=True):
        assert_rounded(result, value, layout)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e6), (torch.float64, 1e13)], ids=str)
@pytest.mark.parametrize("outlier", [0, 300])
def test_the_variance_survives_a_large_mean(device, layout, dtype, offset, outlier):
    torch.manual_seed(0)
    x = randn([1, 6, 40001], dtype, device, layout).add_(offset)
    x[..., 0] += outlier
    mean, rstd = x.new_empty(2, 3)
    ops.norm(x, 3, None, None, None, None, True, 0, 0, None, mean, rstd)
    torch.testing.assert_close(exact(rstd), statistics(exact(x) - offset, 3)[1].rsqrt(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_nan_stays_in_its_statistic(device, layout):
    x = randn([3, 3, 13], torch.float16, device, layout)
    x[1, 1] = torch.nan
    expected = x.isnan()
    ops.norm(x, 3, None, None, None, None, True, 0, 1e-5, x, *x.new_empty(2, 9))
    assert torch.equal(x.isnan(), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_random_vector_norms(device, dtype):
    rng = random.Random(str(dtype))
    torch.manual_seed(0)
    for _ in range(80):
        x = randn(draw_shape(rng), dtype, device, layout := any_layout(rng))
        dim, mean_square = rng.choice([1, 1, 0, -1]), rng.random() < 0.5
        squares = exact(x).square()
        expected = squares.mean(dim, True) if mean_square else squares.sum(dim, True).sqrt()
        out_dtype = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
        out, store = empty(expected.shape, out_dtype, device, any_layout(rng, layout))
        ops.vector_norm(x, dim, mean_square, out, rng.choice([0, 1, 132]))
        assert_rounded(out, expected, (x.shape, layout, dim))
        assert_nothing_around(out, store)


def test_an_empty_batch_gives_zero_gradients(device):
    x, none, sums = (
        torch.ones(0, 4, 3, device=device),
        torch.ones(0, device=device),
        torch.ones(2, 4, device=device),
    )
    ops.norm_backward(x, x, 2, None, none, none, True, x, *sums)
    assert not sums.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "does not divide 4 channels"),
        ({"weight": torch.ones(5)}, "expected 4 contiguous elements"),
        ({"mean": torch.ones(4).half()}, "mean has dtype Half"),
        ({"out": torch.ones(2, 4, 2)}, "out has shape"),
        ({"training": False}, "needs running_mean and running_var"),
        ({"running_var": torch.ones(4)}, "need groups=0"),
    ],
)
def test_bad_arguments_are_named(change, message):
    call = dict.fromkeys(["weight", "bias", "running_mean", "running_var", "out"])
    call |= {
        "groups": 2,
        "training": True,
        "momentum": 0,
        "eps": 0,
        "mean": torch.ones(4),
        "rstd": torch.ones(4),
    }
    with pytest.raises((TypeError, ValueError), match=message):
        ops.norm(torch.ones(2, 4, 3), **call | change)


def norm_of_a_repeated_tile(device, layout, repeats):
    """Repeating a tile along an axis changes no statistic, so every copy must come out as the tile does."""
    torch.manual_seed(0)
    tile, tile_grad = torch.randn(2, 1, 6, 1, 4099).bfloat16()
    memory_format = torch.channels_last if layout == "last" else torch.contiguous_format
    x, out = (
        t.to(device).expand(-1, -1, repeats, -1).contiguous(memory_format=memory_format)
        for t in (tile, tile_grad)
    )
    mean, rstd = torch.empty(2, 2, device=device)
    ops.norm(x, 2, None, None, None, None, True, 0, 1e-5, None, mean, rstd)
    tile64 = exact(tile).requires_grad_()
    expected = F.group_norm(tile64, 2)

    def check(result, value):
        assert_rounded(result[:, :, -1:], value, layout)
        for part in result.split(4096, 2):
            assert part.eq(result[:, :, -1:]).all()

    ops.norm_backward(out, x, 2, None, mean, rstd, True, out, None, None)
    check(out, *torch.autograd.grad(expected, tile64, exact(tile_grad)))
    ops.vector_norm(x, 1, False, norms := torch.empty_like(x[:, :1]))
    check(norms, tile64.norm(dim=1, keepdim=True))
    ops.norm(x, 2, None, None, None, None, True, 0, 1e-5, out, mean, rstd)
    check(out, expected)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_norm_of_many_parts(device, layout):
    norm_of_a_repeated_tile(device, layout, 40)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["first", "last"])
def test_norm_past_2_to_the_32(layout):
    needs_gpu_memory(24)
    norm_of_a_repeated_tile("cuda", layout, 175_000)
