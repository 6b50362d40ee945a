"""The tensor-core convolutions: on a GPU as they are, and on the CPU through their emulation."""

import math
import random
from dataclasses import dataclass, field

import pytest
import torch

from repro.system import native
from tests.csrc.convolutions import FORWARD, GRAD_WEIGHT, PASSES, Conv, check_all_passes, integers, scattered

pytestmark = pytest.mark.native


@dataclass
class Tiled(Conv):
    choice: int = 0  # among the tilings, where it is emulated
    taken: list = field(default_factory=list, repr=False)

    def run(self, tensors, which, bias=None):
        arguments = (*tensors, bias, which, *self.args)
        if tensors[0].is_cuda:
            self.taken.append("general" not in native.load().conv_kernel(*arguments, False, self.tier)[0])
        else:
            self.taken.append(native.load().emulate_conv(*arguments, self.tier, self.choice))
        if tensors[0].is_cuda or not self.taken[-1]:
            super().run(tensors, which, bias)


@pytest.fixture(params=[1, 2], ids=["sm80", "sm90"])
def tier(request, device):
    if device == "cuda" and native.load().best_tier(0) < request.param:
        pytest.skip("this GPU lacks the tier")
    return request.param


def random_conv(rng, tier):
    groups = rng.choice([1, 1, 1, 2])
    taps = [rng.choice([1, 2, 3, 3, 3]) for _ in range(3)]
    stride, dilation = ([rng.choice([1, 1, 1, 2]) for _ in range(3)] for _ in range(2))
    sizes = [rng.randint(5, 6), rng.randint(5, 20), rng.choice([rng.randint(16, 75), 4 * rng.randint(5, 18)])]
    inputs, outputs = rng.choice([1, 3, 8, 16, 20, 32]), rng.choice([3, 8, 16, 32, 40])
    padding = [rng.randint(0, 2) for _ in range(3)]
    x, w = (rng.randint(1, 2), inputs * groups, *sizes), (outputs * groups, inputs, *taps)
    return Tiled(x, w, stride, padding, dilation, groups, tier, rng.choice([0, rng.randrange(1000)]))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "scattered"])
def test_random_calls(device, tier, layout):
    rng = random.Random(f"{tier} {layout}")
    torch.manual_seed(0)
    taken = []
    for _ in range(20):
        conv, dtype = random_conv(rng, tier), rng.choice([torch.float16, torch.bfloat16])

        def place(values, dtype=dtype):
            if layout == "scattered":
                return scattered(values, rng, dtype, device)
            last = layout == "channels-last" and values.dim() == 5
            return values.to(
                device, dtype, memory_format=torch.channels_last_3d if last else torch.contiguous_format
            )

        check_all_passes(conv, dtype, device, place)
        taken += conv.taken
    assert sum(taken) > 0.9 * len(taken)


@pytest.mark.parametrize("channels", [(3, 96), (64, 64), (24, 128), (16, 200), (96, 3)], ids=str)
def test_wide_layers(device, tier, channels):
    conv = Tiled((1, channels[0], 4, 9, 36), (*channels[::-1], 3, 3, 3), padding=(1, 1, 1), tier=tier)
    check_all_passes(conv, torch.bfloat16, device, lambda t: t.to(device, torch.bfloat16))
    assert all(conv.taken)


def channels_last(values, device):
    values = values.to(device, torch.bfloat16)
    return values.contiguous(memory_format=torch.channels_last_3d) if values.dim() == 5 else values


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("inputs", "groups"), [(16, 1), (24, 1), (72, 1), (24, 2), (32, 2)])
def test_channels_last_layers_in_many_tilings(device, tier, stride, inputs, groups):
    rng = random.Random(inputs)
    shapes = (2, inputs * groups, 3, 11, 21), (16 * groups, inputs, 3, 3, 3)
    for choice in (0, *rng.sample(range(1000), 3 if device == "cpu" else 0)):
        conv = Tiled(*shapes, (stride,) * 3, (1, 1, 1), (1, 1, 1), groups, tier, choice)
        check_all_passes(conv, torch.bfloat16, device, lambda values: channels_last(values, device))
        assert all(conv.taken)


@pytest.mark.parametrize(
    ("outputs", "groups"), [(6, 1), (13, 1), (20, 1), (22, 1), (100, 1), (10, 2), (20, 2)]
)
def test_channels_last_results_with_ragged_runs_of_channels(device, tier, outputs, groups):
    rng = random.Random(outputs)
    shapes = (1, 12 * groups, 3, 5, 19), (outputs * groups, 12, 3, 3, 3)
    for choice in (0, *rng.sample(range(1000), 3 if device == "cpu" else 0)):
        conv = Tiled(*shapes, (1, 1, 1), (1, 1, 1), (1, 1, 1), groups, tier, choice)
        check_all_passes(conv, torch.bfloat16, device, lambda values: channels_last(values, device))
        assert all(conv.taken)


def test_a_nan_in_one_group_stays_out_of_the_next(device, tier):
    conv = Tiled((1, 48, 3, 9, 20), (32, 24, 3, 3, 3), groups=2, tier=tier)
    x, w, y = (channels_last(torch.ones(shape), device) for shape in (conv.x, conv.w, (1, 32, 1, 7, 18)))
    x[:, 24:] = math.nan
    conv.run([x, w, y], FORWARD)
    assert (y[:, :16] == 24 * 27).all() and y[:, 16:].isnan().all()


@pytest.mark.parametrize("dim", [0, 2])
def test_channels_last_strides_past_2_to_the_32(device, tier, dim):
    conv = Tiled((2 if dim == 0 else 1, 16, 2, 8, 32), (16, 16, 3, 3, 3), padding=(1, 1, 1), tier=tier)
    x, w = (channels_last(integers(shape), device) for shape in (conv.x, conv.w))
    strides = [2**32 + 8 if d == dim else stride for d, stride in enumerate(x.stride())]
    far, y = x.new_empty(2**32 + 2**20).as_strided(x.shape, strides).copy_(x), torch.empty_like(x)
    conv.run([far, w, y], FORWARD)
    assert torch.equal(y, torch.conv3d(x.double(), w.double(), padding=1).bfloat16())


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("corner", [0, -1])
def test_a_nan_reaches_only_the_results_that_it_is_a_term_of(device, tier, which, corner):
    conv = Tiled((1, 3, 4, 11, 22), (5, 3, 3, 3, 3), tier=tier)
    tensors = [torch.ones(shape, dtype=torch.bfloat16) for shape in (conv.x, conv.w, (1, 5, 2, 9, 20))]
    tensors[0 if which in (FORWARD, GRAD_WEIGHT) else 2][(0, corner, corner, corner, corner)] = math.nan
    expected, tensors = [t.clone() for t in tensors], [t.to(device) for t in tensors]
    Conv(conv.x, conv.w).run(expected, which)
    conv.run(tensors, which)
    assert conv.taken == [True]
    torch.testing.assert_close([t.cpu() for t in tensors], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dim", range(3))
def test_strides_past_2_to_the_32(device, tier, dim):
    """On a CPU, only the touched pages of the 8 GB store are ever real."""
    store = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device=device)
    used = 0

    def place(values):
        nonlocal used
        used += 2**14
        far = values.dim() == 5 and values.shape[-1] > 3
        strides = [2**32 + 8 if far and d == dim else stride for d, stride in enumerate(values.stride())]
        return store.new_empty(0).set_(store.untyped_storage(), used, values.shape, strides).copy_(values)

    conv = Tiled((2, 2, 2, 8, 32), (2, 2, 3, 3, 3), padding=(1, 1, 1), tier=tier)
    check_all_passes(conv, torch.bfloat16, device, place)
    assert all(conv.taken)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((50, 3, 2, 4, 4), (40, 3, 2, 4, 4)),
        ((3, 72, 2, 5, 7), (64, 72, 1, 1, 1)),
        ((1, 64, 4, 4, 16), (96, 64, 1, 1, 1)),
    ],
    ids=["patches", "pointwise", "one-sample"],
)
def test_plain_products(device, tier, layout, shapes):
    def place(values):
        values = values.to(device, torch.float16)
        return values.contiguous(memory_format=layout) if values.dim() == 5 else values

    conv = Tiled(*shapes, tier=tier)
    check_all_passes(conv, torch.float16, device, place)
    assert conv.taken[FORWARD] and conv.taken[GRAD_WEIGHT]
