"""Softmax and the norms of lines, against torch in float64."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.native

EPS = 1e-3
FUNCTIONS = {
    "softmax": lambda x, weight, bias: x.softmax(1),
    "log_softmax": lambda x, weight, bias: x.log_softmax(1),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x.mT, x.shape[1:2], weight, bias, EPS).mT,
    "rms_norm": lambda x, weight, bias: F.rms_norm(x.mT, x.shape[1:2], weight, EPS).mT,
}


def both_passes(kind, x, grad, weight=None, bias=None):
    y, gradient = torch.full_like(x, math.nan), torch.full_like(x, math.nan)
    mean, scale = x.new_empty(2, x.shape[0] * x.shape[2], dtype=torch.float32)
    saved = mean if kind == "layer_norm" else None, None if "softmax" in kind else scale, EPS
    torch.ops.repro_native.lines(kind, x, None, weight, bias, *saved, y)
    torch.ops.repro_native.lines(kind, y if "softmax" in kind else x, grad, weight, None, *saved, gradient)
    return y, gradient


@pytest.mark.parametrize("kind", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_random_lines(device, kind, dtype):
    rng = random.Random(f"{kind} {dtype}")
    torch.manual_seed(0)
    for _ in range(25):
        inner = rng.choice([1, 1, 1, 3, 8, 24, 77, 400])
        length = rng.choice([3, 8, 21, 96, 300] + [4240, 9001] * (inner < 10))
        x, grad = torch.randn(
            2, rng.choice([1, 5, 70 if length * inner < 999 else 2]), length, inner, device=device
        ).to(dtype)
        grad /= 64
        weight, bias = torch.randn(2, length, device=device).to(dtype)
        weight = weight if kind.endswith("_norm") and inner == 1 else None
        bias = bias if kind == "layer_norm" and inner == 1 else None
        leaf = x.double().requires_grad_()
        y = FUNCTIONS[kind](leaf, *(each if each is None else each.double() for each in (weight, bias)))
        for got, exact in zip(
            both_passes(kind, x, grad, weight, bias),
            (y, *torch.autograd.grad(y, leaf, grad.double())),
            strict=True,
        ):
            underflow = torch.finfo(dtype).tiny * torch.finfo(dtype).eps * exact.numel() ** 0.5
            assert (got - exact).norm() <= 4 * torch.finfo(dtype).eps * exact.norm() + underflow, x.shape


def test_a_large_mean_and_values_that_are_not_finite(device):
    x = torch.randn(4, 64, 1, device=device) + 3000
    x[1, :60], x[2], x[3, 7] = -math.inf, -math.inf, math.nan
    for kind, function in FUNCTIONS.items():
        got = both_passes(kind, x, x)[0].cpu()
        torch.testing.assert_close(
            got, function(x.cpu().double(), None, None).float(), atol=1e-3, rtol=1e-3, equal_nan=True
        )


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**22 + 8, 1024, 1), (1, 16, 2**28 + 64)])
def test_lines_past_2_to_the_32(shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_()
    last = slice(-8, None), slice(None), slice(-8, None)
    expected = both_passes("rms_norm", x[last].contiguous(), x[last].contiguous())
    torch.testing.assert_close(
        [each[last] for each in both_passes("rms_norm", x, x)], list(expected), atol=1e-4, rtol=0.02
    )
