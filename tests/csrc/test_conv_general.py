"""The general convolution kernels, on the CPU and on a GPU, against float64 on exact inputs."""

import itertools
import math
import random

import pytest
import torch

from repro.system import native
from tests.csrc.convolutions import (
    FORWARD,
    GRAD_INPUT,
    GRAD_WEIGHT,
    PASSES,
    Conv,
    check_all_passes,
    integers,
    scattered,
)
from tests.marks import slow

pytestmark = pytest.mark.native

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_calls_in_random_layouts(device, dtype):
    rng = random.Random(str(dtype))
    torch.manual_seed(0)
    for _ in range(40):
        rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 5])
        taps, stride, dilation, padding = ([rng.randint(low, 4) for _ in range(rank)] for low in (1, 1, 1, 0))
        sizes = [
            max(d * (t - 1) + 1 - 2 * p, 1) + rng.randint(0, 7)
            for t, d, p in zip(taps, dilation, padding, strict=True)
        ]
        inputs, outputs = rng.choice([1, 3, 7]), rng.choice([1, 5, 9])
        conv = Conv(
            (rng.randint(1, 3), inputs * groups, *sizes),
            (outputs * groups, inputs, *taps),
            stride,
            padding,
            dilation,
            groups,
        )
        check_all_passes(conv, dtype, device, lambda t: scattered(t, rng, dtype, device))


@pytest.mark.parametrize(
    "conv",
    [
        Conv((2, 70, 5, 9, 11), (67, 70, 3, 3, 3), padding=(1, 1, 1)),
        Conv((1, 3, 300, 301), (2, 3, 3, 3), stride=(2, 1)),
        Conv((1, 1, 200_000), (1, 1, 1)),
        Conv((1, 3000, 3, 3), (2, 3000, 3, 3)),
        Conv((70_000, 1, 2), (2, 1, 2)),
        Conv((1, 70_000, 3), (70_000, 1, 2), groups=70_000),
        Conv((3, 3, 2, 16, 16), (40, 3, 2, 16, 16), stride=(2, 16, 16)),
    ],
    ids=["many-tiles", "long-rows", "one-weight", "one-position", "many-samples", "many-groups", "patches"],
)
def test_shapes_that_cross_tiles_and_split_the_sum(device, conv):
    torch.manual_seed(0)
    check_all_passes(conv, torch.float32, device, lambda t: t.to(device, torch.float32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 1, -1)
    w = torch.tensor([1, 1.5, 0.3, 1.001, 2**-9], dtype=dtype).view(-1, 1, 1)
    y = torch.empty(1, 5, 2**16, dtype=dtype, device=device)
    Conv(x.shape, w.shape).run([x.to(device), w.to(device), y], FORWARD)
    expected = (x.float() * w.float().view(1, -1, 1)).to(dtype)
    torch.testing.assert_close(y.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_sum_with_no_terms_gives_the_bias_or_zero(device):
    def nans(*shape):
        return torch.full(shape, math.nan, device=device)

    w = nans(2, 3, 2)
    Conv((0, 3, 5), w.shape).run([nans(0, 3, 5), w, nans(0, 2, 4)], GRAD_WEIGHT)
    assert w.eq(0).all()
    y = nans(1, 2, 4)
    Conv((1, 0, 5), (2, 0, 2)).run([nans(1, 0, 5), nans(2, 0, 2), y], FORWARD, torch.ones(2, device=device))
    assert y.eq(1).all()


def test_a_gradient_with_stride_zero(device):
    x = integers((2, 3, 9, 9))
    w = torch.empty(4, 3, 3, 3, dtype=x.dtype, device=device)
    ones = torch.ones((), dtype=x.dtype, device=device).expand(2, 4, 7, 7)
    Conv(x.shape, w.shape).run([x.to(device), w, ones], GRAD_WEIGHT)
    assert torch.equal(w.cpu(), x.unfold(2, 7, 1).unfold(3, 7, 1).sum((0, 4, 5)).expand_as(w))


def test_the_weight_gradient_has_the_same_bits_on_every_run_and_thread_count(device):
    x, grad = torch.randn(2, 3, 200, 200, device=device), torch.randn(2, 5, 198, 198, device=device)
    results, threads = [], torch.get_num_threads()
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(torch.empty(5, 3, 3, 3, device=device))
            Conv(x.shape, results[-1].shape).run([x, results[-1], grad], GRAD_WEIGHT)
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.parametrize("dim", range(3))
def test_tiny_views_whose_strides_pass_2_to_the_31(device, dim):
    """On a CPU, only the touched pages of the 4 GB store are ever real."""
    store = torch.empty(2**31 + 1024, dtype=torch.float16, device=device)
    offsets = itertools.count(0, 32)

    def place(values):
        strides = [2**31 + 8 if d == dim else stride for d, stride in enumerate(values.stride())]
        return (
            store.new_empty(0)
            .set_(store.untyped_storage(), next(offsets), values.shape, strides)
            .copy_(values)
        )

    check_all_passes(Conv((2, 2, 2), (2, 2, 2), padding=(1,), stride=(2,)), torch.float16, device, place)


@pytest.mark.parametrize("device", [slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_convolution_past_2_to_the_31_bytes(device):
    rows, width = 2**14 + 5, 2**16
    pattern = (torch.arange(251)[:, None] * 7 + torch.arange(width)) % 13  # 251 rows, so no wrap can match
    x = torch.empty(1, 1, rows, width, dtype=torch.bfloat16, device=device)
    pattern = pattern.to(x)
    for block in x[0, 0].split(251):
        block.copy_(pattern[: len(block)])
    assert x.nbytes > 2**31
    w = torch.tensor([1, 2], dtype=x.dtype, device=device).view(1, 1, 1, 2)
    conv = Conv(x.shape, w.shape, stride=(1, 64))
    y = torch.empty(1, 1, rows, width // 64, dtype=x.dtype, device=device)
    expected = x[..., ::64] + 2 * x[..., 1::64]
    conv.run([x, w, y], FORWARD)
    assert torch.equal(y, expected)

    if device == "cpu":
        native.load().conv_forward_int32(x, w, y, *conv.args)
        wrong_rows = (y != expected).any(-1).flatten().nonzero().flatten()
        assert wrong_rows.tolist() == list(range(2**14, rows))

    x[0, 0, -1].fill_(math.nan)
    conv.run([x, w, expected], GRAD_INPUT)
    assert torch.equal(x[..., ::64], expected)
    assert torch.equal(x[..., 1::64], 2 * expected)
    assert x[0, 0, -1].count_nonzero() == 2 * expected[0, 0, -1].count_nonzero()

    expected[..., :-1, :] = 0
    conv.run([x, w, expected], GRAD_WEIGHT)
    squares = expected[0, 0, -1].double().square().sum()
    assert torch.equal(w.flatten(), torch.stack([squares, 2 * squares]).bfloat16())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(1, 3, 5)}, "x has 3 channels; expected 2"),
        ({"x": torch.zeros(2, 5)}, "3, 4 or 5 dimensions"),
        ({"w": torch.zeros(4, 2, 3).double()}, "w has dtype Double, but x has Float"),
        ({"y": torch.zeros(1, 5, 3)}, "expected 1 samples and 4 channels"),
        ({"y": torch.zeros(1).expand(1, 4, 3)}, "single memory location"),
        ({"bias": torch.zeros(3)}, r"bias has shape \[3\]; expected \[4\]"),
        ({"which": 3}, "pass is 3"),
        ({"stride": [0]}, r"stride is \[0\]"),
        ({"padding": [0, 0]}, "expected 1 values"),
        ({"groups": 0}, "groups is 0"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    tensors = {"x": torch.zeros(1, 2, 5), "w": torch.zeros(4, 2, 3), "y": torch.zeros(1, 4, 3), "bias": None}
    rest = {
        "which": 0,
        "stride": [1],
        "padding": [0],
        "dilation": [1],
        "groups": 1,
        "tf32": False,
        "tier": -1,
    }
    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.ops.repro_native.conv(**{**tensors, **rest, **change})


@pytest.mark.parametrize("which", PASSES)
def test_the_general_plan_takes_any_size_within_the_workspace_limit(which):
    if not native.architectures():
        pytest.skip("built without CUDA")
    for channels, size in [(1, 2**13), (16, 2**11), (128, 64), (512, 4)]:
        x = torch.empty(2, channels, size, size, size, dtype=torch.float64, device="meta")
        w = x.new_empty(channels, channels, 3, 3, 3)
        ones = [1, 1, 1]
        name, workspace, _ = (
            native.load().ConvPlanner(x, w, x, None, which, ones, ones, ones, 1, False, -1, 0).plan(0)
        )
        assert name == "general"
        assert workspace <= 240e6
