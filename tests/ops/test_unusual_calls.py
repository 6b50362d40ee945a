"""Seeded random calls of the kinds that torch's samples lack. Each split must agree with torch."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import repro
from repro import ops
from repro.runtime.operation import by_overload
from tests import opinfo
from tests.ops.agreement import disagreement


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


@pytest.mark.parametrize("hidden", [-1e9, -1e4, -math.inf, torch.finfo(torch.float32).min], ids=str)
@pytest.mark.parametrize("limit", [512, 2048])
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
