"""The tensor-core convolutions: on a GPU as they are, and on the CPU through their emulation."""

import math
import random

import pytest
import torch

from repro.bench import workloads
from repro.ops.conv.operation import CONVOLUTION
from repro.records import Flags
from repro.runtime.native import Target
from repro.system import native
from tests.csrc.convolutions import (
    FORWARD,
    GRAD_INPUT,
    GRAD_WEIGHT,
    PASSES,
    Conv,
    Tuned,
    check_all_passes,
    integers,
    placed,
)

pytestmark = pytest.mark.native


def random_conv(rng, tier):
    groups = rng.choice([1, 1, 1, 2])
    taps = [rng.choice([1, 2, 3, 3, 3]) for _ in range(3)]
    stride, dilation = ([rng.choice([1, 1, 1, 2]) for _ in range(3)] for _ in range(2))
    sizes = [rng.randint(5, 6), rng.randint(5, 20), rng.choice([rng.randint(16, 75), 4 * rng.randint(5, 18)])]
    inputs, outputs = rng.choice([1, 3, 8, 16, 20, 32]), rng.choice([3, 8, 16, 32, 40])
    padding = [rng.randint(0, 2) for _ in range(3)]
    x, w = (rng.randint(1, 2), inputs * groups, *sizes), (outputs * groups, inputs, *taps)
    return Tuned(x, w, stride, padding, dilation, groups, tier, rng.choice([0, rng.randrange(1000)]))


@pytest.mark.parametrize("layout", ["contiguous", "channels-last", "scattered"])
def test_random_calls(device, tier, layout):
    rng = random.Random(f"{tier} {layout}")
    torch.manual_seed(0)
    taken = []
    for _ in range(8 if device == "cpu" else 60):
        conv, dtype = (
            random_conv(rng, tier),
            rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float32]),
        )
        conv.tf32, conv.shared_bytes = rng.random() < 0.7, rng.choice([0, 0, 99 * 1024])
        check_all_passes(conv, dtype, device, placed(layout, dtype, device, rng))
        taken += conv.taken
    assert sum(taken) > 0.85 * len(taken)


def test_planes_that_are_smaller_than_any_tile(device, tier):
    rng = random.Random(tier)
    torch.manual_seed(0)
    for _ in range(5 if device == "cpu" else 60):
        stride, dtype = rng.choice([1, 1, 2]), rng.choice([torch.bfloat16, torch.float32])
        plane = rng.choice([(rng.randint(1, 9), rng.randint(1, 7)), (1, rng.randint(8, 15))])
        x, w = (3, 16, 2, *(side * stride for side in plane)), (24, 16, 1, 3, 3)
        conv = Tuned(x, w, (1, stride, stride), (0, 1, 1), tier=tier, choice=rng.randrange(1000), tf32=True)
        layout = rng.choice(["contiguous", "channels-last", "scattered"])
        check_all_passes(conv, dtype, device, placed(layout, dtype, device, rng))
        assert all(conv.taken)


@pytest.mark.parametrize("gap", [0, 2])
def test_rows_of_odd_length_are_read_in_shifted_pairs(device, tier, gap):
    """NaN lies around the tensor, and in the gaps between its rows, where half of a pair may fall."""
    rng = random.Random(f"{tier} {gap}")
    torch.manual_seed(0)
    for _ in range(10 if device == "cpu" else 60):
        conv = random_conv(rng, tier)
        shape = (*conv.x[:3], conv.x[3] // 2 * 2 + 2, conv.x[4] | 1)
        conv = Tuned(
            shape, conv.w, conv.stride, conv.padding, conv.dilation, conv.groups, tier, rng.randrange(1000)
        )
        pitch = shape[4] + gap
        store = torch.full((math.prod(shape[:4]) * pitch + 2,), math.nan, dtype=torch.bfloat16, device=device)
        x = store[:-2].view(*shape[:4], pitch)[..., gap:].copy_(integers(shape))
        w = integers(conv.w).to(device, x.dtype)
        expected = conv.reference(x.cpu().double(), w.cpu().double())
        conv.run((x, w, y := x.new_empty(expected.shape)), FORWARD)
        assert torch.equal(y.cpu(), expected.to(x.dtype)), conv


def results_of(conv, tensors, device):
    """Of the three passes, from x, w and the gradient of y."""
    found = []
    for which, slot in zip(PASSES, (2, 0, 1), strict=True):
        given = [x.to(device, copy=True) for x in tensors]
        conv.run(given, which)
        found.append(given[slot].cpu())
    return found


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize(("tf32", "most"), [(True, 3.2e-4), (False, 4e-7)])
def test_float32_is_as_accurate_as_its_mode(device, tier, layout, tf32, most):
    """Rounding both operands to TF32 gives 2.9e-4, and truncating them 7.7e-4."""
    torch.manual_seed(0)
    conv = Tuned((1, 24, 3, 8, 34), (24, 24, 3, 3, 3), padding=(1, 1, 1), tier=tier, tf32=tf32)
    tensors = [placed(layout, torch.float32, "cpu")(torch.randn(shape)) for shape in (conv.x, conv.w, conv.x)]
    exact = results_of(Conv(conv.x, conv.w, padding=conv.padding), [x.double() for x in tensors], "cpu")
    for got, expected in zip(results_of(conv, tensors, device), exact, strict=True):
        assert (got - expected).norm() < most * expected.norm()
    assert all(conv.taken)


def test_full_float32_keeps_every_bit_and_infinity(device, tier):
    conv, big = Tuned((1, 8, 1, 4, 32), (8, 8, 1, 3, 3), padding=(0, 1, 1), tier=tier), torch.finfo().max
    x, w = torch.randn(conv.x) * 10.0 ** torch.randint(-20, 20, conv.x), torch.zeros(conv.w)
    w[..., 0, 1, 1], x[0, 0, 0, 0, :2] = torch.eye(8), torch.tensor([big, -big])
    assert torch.equal(results_of(conv, [x, w, x], device)[FORWARD], x)
    x[0, 0, 0, 0, :2], x[0, 3, 0, 2, 9], x[0, 5, 0, 1, 20] = 0, math.inf, -math.inf
    w = torch.randn(conv.w)
    w[2] = w[2].bfloat16()  # so that its other pieces are zero
    got, expected = results_of(conv, [x, w, x], device)[FORWARD], conv.reference(x.double(), w.double())
    assert expected.isinf().sum() == 144 and torch.equal(got[expected.isinf()], expected[expected.isinf()])
    assert got[expected.isfinite()].isfinite().all() and all(conv.taken)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_offered_weight_gradient_of_a_layer_that_takes_several_slabs(dtype):
    x, y = (
        torch.randint(-1, 2, (2, 96, 5, 290 + halo, 300 + halo), device="cuda").to(dtype) for halo in (2, 0)
    )
    w = x.new_empty(96, 96, 1, 3, 3)
    expected = torch.nn.grad.conv3d_weight(x.float(), w.shape, y.float()).to(dtype)
    arguments = Conv(x.shape, w.shape, tier=-1, tf32=True).arguments((x, w, y), GRAD_WEIGHT, None)
    for choice in native.load().ConvPlanner(*arguments).choices(16):
        w.fill_(math.nan)
        torch.ops.repro_native.conv(*arguments, choice)
        assert torch.equal(w, expected)


@pytest.mark.parametrize("shared_kb", [99, 163])
def test_a_card_with_less_shared_memory_has_a_tuned_kernel_for_every_benchmark_row(shared_kb):
    if not native.architectures():
        pytest.skip("built without CUDA")
    calls = [call for row in workloads.conv_rows() for call in row.calls]
    fits = {call: CONVOLUTION.native.fit(call, Flags(), Target(1, 1024 * shared_kb)) for call in calls}
    assert [str(call) for call, fit in fits.items() if not fit.tuned] == []


@pytest.mark.parametrize("channels", [(3, 96), (64, 64), (24, 128), (16, 200), (96, 3)], ids=str)
def test_wide_layers(device, tier, channels):
    conv = Tuned((1, channels[0], 4, 9, 36), (*channels[::-1], 3, 3, 3), padding=(1, 1, 1), tier=tier)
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
    for choice in (0, *rng.sample(range(1000), 1 if device == "cpu" else 0)):
        conv = Tuned(*shapes, (stride,) * 3, (1, 1, 1), (1, 1, 1), groups, tier, choice)
        check_all_passes(conv, torch.bfloat16, device, lambda values: channels_last(values, device))
        assert all(conv.taken)


@pytest.mark.parametrize(
    ("outputs", "groups"), [(6, 1), (13, 1), (20, 1), (22, 1), (100, 1), (10, 2), (20, 2)]
)
def test_channels_last_results_with_ragged_runs_of_channels(device, tier, outputs, groups):
    rng = random.Random(outputs)
    shapes = (1, 12 * groups, 3, 5, 19), (outputs * groups, 12, 3, 3, 3)
    for choice in (0, *rng.sample(range(1000), 3 if device == "cpu" else 0)):
        conv = Tuned(*shapes, (1, 1, 1), (1, 1, 1), (1, 1, 1), groups, tier, choice)
        check_all_passes(conv, torch.bfloat16, device, lambda values: channels_last(values, device))
        assert all(conv.taken)


def test_a_nan_in_one_group_stays_out_of_the_next(device, tier):
    conv = Tuned((1, 48, 3, 9, 20), (32, 24, 3, 3, 3), groups=2, tier=tier)
    x, w, y = (channels_last(torch.ones(shape), device) for shape in (conv.x, conv.w, (1, 32, 1, 7, 18)))
    x[:, 24:] = math.nan
    conv.run([x, w, y], FORWARD)
    assert (y[:, :16] == 24 * 27).all() and y[:, 16:].isnan().all()


@pytest.mark.parametrize("dim", [0, 2])
def test_channels_last_strides_past_2_to_the_32(device, tier, dim):
    conv = Tuned((2 if dim == 0 else 1, 16, 2, 8, 32), (16, 16, 3, 3, 3), padding=(1, 1, 1), tier=tier)
    x, w = (channels_last(integers(shape), device) for shape in (conv.x, conv.w))
    strides = [2**32 + 8 if d == dim else stride for d, stride in enumerate(x.stride())]
    far, y = x.new_empty(2**32 + 2**20).as_strided(x.shape, strides).copy_(x), torch.empty_like(x)
    conv.run([far, w, y], FORWARD)
    assert torch.equal(y, torch.conv3d(x.double(), w.double(), padding=1).bfloat16())


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("corner", [0, -1])
def test_a_nan_reaches_only_the_results_that_it_is_a_term_of(device, tier, which, corner):
    conv = Tuned((1, 3, 4, 11, 22), (5, 3, 3, 3, 3), tier=tier)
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

    conv = Tuned((2, 2, 2, 8, 32), (2, 2, 3, 3, 3), padding=(1, 1, 1), tier=tier)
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

    conv = Tuned(*shapes, tier=tier)
    check_all_passes(conv, torch.float16, device, place)
    assert conv.taken[FORWARD] and conv.taken[GRAD_WEIGHT]


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
@pytest.mark.parametrize("outputs", [1, 3, 4, 7])
def test_results_of_few_channels_in_many_tilings(device, tier, layout, outputs):
    """Most of these fold the taps of a row into the columns of the product."""
    rng = random.Random(f"{layout} {outputs}")
    for choice in (0, *rng.sample(range(1000), 2 if device == "cpu" else 10)):
        inputs, dtype = rng.choice([5, 16, 24]), rng.choice([torch.float16, torch.float32])
        shapes = (1, inputs, 4, 7, rng.randint(30, 70)), (outputs, inputs, *rng.choices([1, 3, 3], k=2), 3)
        conv = Tuned(*shapes, padding=rng.choices([0, 1], k=3), tier=tier, choice=choice, tf32=True)
        check_all_passes(conv, dtype, device, placed(layout, dtype, device))
        assert all(conv.taken)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_wide_layer_whose_source_is_first_repacked_as_channels_last(device, dtype):
    """Rows of an odd length make threads stage one value at a time, so the copy pays."""
    conv = Tuned((2, 64, 2, 5, 9), (64, 64, 3, 3, 3), padding=(1, 1, 1), tier=2, tf32=True)
    x, w = (torch.empty(shape, dtype=dtype, device="meta") for shape in (conv.x, conv.w))
    if not native.architectures() or (device == "cuda" and native.load().best_tier(0) < 2):
        pytest.skip("needs Hopper's kernels")
    for which in (FORWARD, GRAD_INPUT):
        planner = native.load().ConvPlanner(*conv.arguments((x, w, x), which, None))
        assert "repacked" in planner.tiling(0)
    check_all_passes(conv, dtype, device, placed("contiguous", dtype, device))


def test_a_source_too_large_for_the_workspace_is_not_repacked():
    if not native.architectures():
        pytest.skip("built without CUDA")
    conv = Tuned((1, 512, 3, 279, 279), (512, 512, 3, 3, 3), padding=(1, 1, 1), tier=2)
    x, w = (torch.empty(shape, dtype=torch.half, device="meta") for shape in (conv.x, conv.w))
    planner = native.load().ConvPlanner(*conv.arguments((x, w, x), FORWARD, None))
    assert 2 * x.numel() < 240e6 < 2 * (x.numel() + w.numel())
    assert max(planner.plan(choice)[1] for choice in planner.choices(64)) < 20e6


def test_more_tiles_than_blocks_with_few_planes_between_padding(device, tier):
    """A block would meet the same plane in every turn, so the plan rotates them."""
    conv = Tuned((70, 8, 4, 2, 8), (8, 8, 3, 1, 2), padding=(3, 0, 0), dilation=(2, 1, 1), tier=tier)
    x, w = integers(conv.x), integers(conv.w)
    expected = conv.reference(x, w).half()
    tensors = [t.to(device, torch.half) for t in (x, w, expected * math.nan)]
    conv.run(tensors, FORWARD)
    assert conv.taken == [True] and torch.equal(tensors[2].cpu(), expected)
