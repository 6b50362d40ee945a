"""The depthwise convolutions: on a GPU, and thread by thread on the CPU."""

import math
import random

import pytest
import torch

from tests.csrc.convolutions import (
    FORWARD,
    GRAD_INPUT,
    GRAD_WEIGHT,
    PASSES,
    Conv,
    Tuned,
    check_all_passes,
    placed,
)

pytestmark = pytest.mark.native


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "scattered"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_calls(device, rank, layout):
    rng = random.Random(f"{rank} {layout}")
    torch.manual_seed(0)
    taken = []
    for _ in range(30):
        groups, (inputs, outputs) = (
            rng.choice([2, 3, 33, 64]),
            rng.choice([(1, 1)] * 4 + [(1, 2), (2, 1), (4, 3)]),
        )
        taps = [rng.choice([1, 2, 3, 3, 4, 5, 7, 9][: 10 - rank]) for _ in range(rank)]
        stride, dilation = zip(
            *(rng.choice([(1, 1)] * 5 + [(2, 1)] * 3 + [(3, 1), (1, 2), (1, 3)]) for _ in taps), strict=True
        )
        padding = [rng.randint(0, t) for t in taps]
        sizes = [
            d * (t - 1) + rng.randint(1, [400, 40, 12][rank - 1]) for t, d in zip(taps, dilation, strict=True)
        ]
        groups = groups if math.prod(sizes) < 2000 else 3
        conv = Tuned(
            (rng.randint(1, 2), groups * inputs, *sizes),
            (groups * outputs, inputs, *taps),
            stride,
            padding,
            dilation,
            groups,
            choice=rng.randrange(3),
        )
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32])
        check_all_passes(conv, dtype, device, placed(layout, dtype, device, rng))
        taken += conv.taken
    assert all(taken)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_channels_last_layers_in_packs_of_channels(device, dtype):
    rng = random.Random(str(dtype))
    torch.manual_seed(0)
    for _ in range(12 if device == "cpu" else 80):
        rank, channels = rng.choice([2, 2, 3]), rng.choice([4, 8, 36, 72, 100])
        taps, stride = rng.choice(
            [(1, 1), (2, 2), (3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (9, 1)][: 14 - 3 * rank]
        )
        x = (rng.randint(1, 2), channels, *(taps + rng.randint(0, 60 // rank**2) for _ in range(rank)))
        geometry = [stride] * rank, [rng.randint(0, taps // 2)] * rank
        conv = Tuned(x, (channels, 1, *[taps] * rank), *geometry, groups=channels, choice=rng.randrange(3))
        check_all_passes(conv, dtype, device, placed("channels-last", dtype, device))
        assert all(conv.taken)


def test_a_stride_with_a_dilation_leaves_only_the_input_gradient_to_the_general_kernel(device):
    conv = Tuned((1, 4, 40, 41), (4, 1, 3, 3), (2, 2), (1, 1), (2, 3), 4)
    check_all_passes(conv, torch.float32, device, placed("contiguous", torch.float32, device))
    assert conv.taken == [True, False, True]


@pytest.mark.parametrize("which", [FORWARD, GRAD_INPUT])
@pytest.mark.parametrize("choice", range(3))
def test_an_infinite_weight_meets_no_zero_from_outside(device, which, choice):
    shapes = (1, 3, 14, 12, 9), (3, 1, 3, 3, 3)
    tensors = [torch.ones(shape) for shape in (*shapes, shapes[0])]
    tensors[1][0, 0, 0, 0, 0] = math.inf
    expected, tensors = [t.clone() for t in tensors], [t.to(device) for t in tensors]
    Conv(*shapes, padding=(1, 1, 1), groups=3).run(expected, which)
    Tuned(*shapes, padding=(1, 1, 1), groups=3, choice=choice).run(tensors, which)
    torch.testing.assert_close([t.cpu() for t in tensors], expected, rtol=0, atol=0)


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("corner", [0, -1])
def test_a_nan_reaches_only_the_results_that_it_is_a_term_of(device, which, corner):
    conv = Tuned((1, 3, 14, 12, 9), (3, 1, 4, 3, 2), groups=3)
    tensors = [torch.ones(shape) for shape in (conv.x, conv.w, (1, 3, 11, 10, 8))]
    tensors[0 if which in (FORWARD, GRAD_WEIGHT) else 2][(0, corner, corner, corner, corner)] = math.nan
    expected, tensors = [t.clone() for t in tensors], [t.to(device) for t in tensors]
    Conv(conv.x, conv.w, groups=3).run(expected, which)
    conv.run(tensors, which)
    assert conv.taken == [True]
    torch.testing.assert_close([t.cpu() for t in tensors], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dim", range(4))
def test_strides_past_2_to_the_32(device, dim):
    """On a CPU, only the touched pages of the 8 GB store are ever real."""
    store, used = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device=device), 0

    def place(values):
        nonlocal used
        used += 2**12
        far = values.dim() == 5 and values.shape[-1] > 3
        strides = [2**32 + 8 if far and d == dim else stride for d, stride in enumerate(values.stride())]
        return store.new_empty(0).set_(store.untyped_storage(), used, values.shape, strides).copy_(values)

    conv = Tuned((2, 2, 2, 2, 20), (2, 1, 3, 3, 3), padding=(1, 1, 1), groups=2)
    check_all_passes(conv, torch.bfloat16, device, place)
    assert all(conv.taken)
