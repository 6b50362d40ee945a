"""Infinities and NaN in every convolution kernel and in the GEMM, against the definition in float64."""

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
    Stem,
    Tuned,
    integers,
    placed,
)

pytestmark = pytest.mark.native

WRITTEN = {FORWARD: 2, GRAD_INPUT: 0, GRAD_WEIGHT: 1}  # of x, w and y
FORMATS = [(torch.float16, False), (torch.bfloat16, False), (torch.float32, True), (torch.float32, False)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def by_definition(conv, tensors, which):
    """A sum over the taps that lie inside x, in which nothing is multiplied that is not a term."""
    x, w, y = (t.double() for t in tensors)
    x, y = (t.unflatten(1, (conv.groups, -1)) for t in (x, y))
    x, w, y = x.unsqueeze(2), w.unflatten(0, (conv.groups, -1))[None], y.unsqueeze(3)  # N, G, K, C, ...
    out, every = torch.zeros_like((x, w, y)[WRITTEN[which]]), (slice(None),) * 4
    for tap in itertools.product(*map(range, w.shape[4:])):
        at_x, at_w, at_y = every, (*every, *(slice(t, t + 1) for t in tap)), every
        for d, t in enumerate(tap):
            step, first = conv.stride[d], t * conv.dilation[d] - conv.padding[d]
            inside = [o for o in range(y.shape[4 + d]) if 0 <= first + o * step < x.shape[4 + d]]
            begin, end = (inside[0], inside[-1] + 1) if inside else (0, 0)
            at_x += (slice(first + begin * step, first + end * step, step),)
            at_y += (slice(begin, end),)
        factors = [x[at_x], w[at_w], y[at_y]]
        target = out[(at_x, at_w, at_y)[WRITTEN[which]]]
        del factors[WRITTEN[which]]
        target += (factors[0] * factors[1]).sum_to_size(target.shape)
    return out.reshape(tensors[WRITTEN[which]].shape)


def operands(conv):
    x, w = integers(conv.x), integers(conv.w)
    return [x, w, integers(conv.reference(x.to("meta"), w.to("meta")).shape)]


def plant(tensor, rng):
    """A few values, mostly at the edges: single ones, or the same place in all samples or channels."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        place = [rng.choice([0, n - 1, rng.randrange(n)]) for n in tensor.shape]
        if rng.random() < 0.3:
            place[rng.randrange(tensor.dim())] = slice(None)
        tensor[tuple(place)] = rng.choice([math.inf, math.inf, -math.inf, math.nan])


def check(conv, tensors, which, place, bias=None):
    """Returns whether the kernel under test took the call."""
    tensors = [place(t) for t in tensors]
    expected = by_definition(conv, tensors, which)
    if bias is not None:
        bias = place(bias)
        expected += bias.view(-1, *[1] * (expected.dim() - 2))
    out = tensors[WRITTEN[which]].fill_(77)
    if conv.run(tensors, which, bias) is False:
        return False
    note = f"{conv}, pass {which}, {out.dtype}"
    torch.testing.assert_close(
        out, expected.to(out.dtype), rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{note}\n{text}"
    )
    return all(getattr(conv, "taken", [True]))


def check_random_calls(draw, which, device, count, formats=FORMATS):
    """`draw` gives a convolution for a dtype. Either factor or both get values that are not finite."""
    rng, taken = random.Random(f"{draw.__qualname__} {which}"), 0
    for i in range(count):
        dtype, tf32 = formats[i % len(formats)]
        conv = draw(rng, dtype)
        conv.tf32, tensors = tf32, operands(conv)
        factors = [t for slot, t in enumerate(tensors) if slot != WRITTEN[which]]
        for factor in (factors[:1], factors[1:], factors)[i % 3]:
            plant(factor, rng)
        has_bias = which != GRAD_WEIGHT and rng.random() < 0.5
        bias = integers(tensors[WRITTEN[which]].shape[1:2]) if has_bias else None
        place = placed(rng.choice(["contiguous", "channels-last"]), dtype, device)
        taken += check(conv, tensors, which, place, bias)
    assert taken > 0.7 * count


def geometry(rng, strides):
    """Taps, stride, padding and dilation."""
    choices = [1, 2, 3, 3], strides, [0, 0, 1, 1, 2], [1, 1, 1, 2]
    return [rng.choices(values, k=3) for values in choices]


@pytest.mark.parametrize("which", PASSES)
def test_random_calls_of_the_halo_kernels(device, tier, which):
    def draw(rng, dtype):
        groups, inputs, outputs = rng.choice([1, 1, 2]), rng.choice([3, 8, 16, 36]), rng.choice([3, 8, 36])
        taps, *rest = geometry(rng, [1, 1, 2])
        x = (rng.randint(1, 2), groups * inputs, 5, rng.randint(7, 9), rng.randint(19, 26))
        return Tuned(x, (groups * outputs, inputs, *taps), *rest, groups, tier, rng.randrange(1000))

    check_random_calls(draw, which, device, 12 if device == "cpu" else 16)


@pytest.mark.parametrize("which", [FORWARD, GRAD_INPUT])
def test_random_calls_of_the_stem_kernel(device, tier, which):
    def draw(rng, dtype):
        channels = [rng.choice([16, 40]), rng.randint(1, 8 // dtype.itemsize)][
            :: 1 if which == FORWARD else -1
        ]
        taps, *rest = geometry(rng, [1, 2, 3] if which == FORWARD else [1])
        return Stem((1, channels[1], 5, 6, 24), (*channels, *taps), *rest, tier=tier, choice=rng.randrange(3))

    check_random_calls(draw, which, device, 12, FORMATS[:3] + FORMATS[:1])


@pytest.mark.parametrize("which", PASSES)
def test_random_calls_of_the_depthwise_kernel(device, which):
    def draw(rng, dtype):
        groups, inputs, outputs = rng.choice([3, 8]), rng.choice([1, 1, 2]), rng.choice([1, 1, 2])
        taps, *rest = geometry(rng, [1, 1, 2])
        x = (2, groups * inputs, *(rng.randint(5, 12) for _ in range(3)))
        return Tuned(x, (groups * outputs, inputs, *taps), *rest, groups, 0, rng.randrange(3))

    check_random_calls(draw, which, device, 12)


@pytest.mark.parametrize("which", PASSES)
def test_depthwise_calls_in_packs_of_channels(device, which):
    def draw(rng, dtype):
        taps, *rest = geometry(rng, [1, 1, 2])
        return Tuned((1, 8, 5, 6, rng.randint(5, 20)), (8, 1, *taps), *rest, 8, 0, rng.randrange(3))

    check_random_calls(draw, which, device, 18, FORMATS[:2])


def test_weight_gradients_of_planes_that_are_smaller_than_any_tile(device, tier):
    def draw(rng, dtype):
        taps, *rest = geometry(rng, [1, 2])
        return Tuned((2, 8, 5, rng.randint(5, 7), 5), (8, 8, *taps), *rest, 1, tier, rng.randrange(1000))

    check_random_calls(draw, GRAD_WEIGHT, device, 6)


@pytest.mark.parametrize("which", PASSES)
def test_random_calls_of_the_general_kernel(device, which):
    def draw(rng, dtype):
        taps, *rest = geometry(rng, [1, 2, 3])
        return Conv((2, 6, 5, 7, 11), (10, 3, *taps), *rest, 2)

    check_random_calls(draw, which, device, 6, [(torch.float16, False), (torch.float64, False)])


@pytest.mark.parametrize("which", PASSES)
def test_plain_products(device, tier, which):
    def draw(rng, dtype):
        shapes = [((2, 131, 1, 9, 15), (133, 131, 1, 1, 1)), ((131, 9, 1, 2, 2), (133, 9, 1, 2, 2))]
        return Tuned(*rng.choice(shapes), tier=tier)

    check_random_calls(draw, which, device, 4, FORMATS[: 2 + tier])


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_factor_with_no_finite_value(device, tier, which, value):
    """The padding is so wide that some sums have no terms, and stay 0."""
    conv = Tuned((1, 8, 1, 6, 17), (8, 8, 3, 3, 3), padding=(1, 3, 1), tier=tier)
    tensors = [t.abs() + 1 for t in operands(conv)]
    tensors[2 if which == GRAD_WEIGHT else 1].fill_(value)
    assert check(conv, tensors, which, placed("contiguous", torch.float16, device))


@pytest.mark.parametrize("which", PASSES)
def test_finite_terms_that_overflow_float16_do_not_cancel_an_infinity(device, tier, which):
    conv, rng = Tuned((1, 8, 1, 7, 19), (8, 8, 1, 3, 3), padding=(0, 1, 1), tier=tier), random.Random(which)
    tensors = [128 * (t + 0.5) for t in operands(conv)]
    for tensor in tensors:
        tensor[0, 0, 0, 0, 0], tensor[(0, *(rng.randrange(n) for n in tensor.shape[1:]))] = (
            math.inf,
            -math.inf,
        )
    assert check(conv, tensors, which, placed("contiguous", torch.float16, device))


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("tf32", [False, True])
def test_the_largest_float32_does_not_overflow_on_its_way_to_the_tensor_cores(device, tier, which, tf32):
    conv = Tuned((1, 5, 1, 6, 18), (5, 5, 1, 3, 3), padding=(0, 1, 1), tier=tier, tf32=tf32)
    for slot in {0, 1, 2} - {WRITTEN[which]}:
        tensors = [(t / 8).to(device, torch.float32) for t in operands(conv)]
        tensors[slot].zero_()[0, 0, 0, 0, 0] = torch.finfo().max
        expected = by_definition(conv, tensors, which)
        conv.run(tensors, which)
        torch.testing.assert_close(tensors[WRITTEN[which]].double(), expected, rtol=1e-3, atol=0)
    assert all(conv.taken)


def captured(call):
    """Without ``torch.cuda.graph``, which collects garbage each time."""
    call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        call()
        graph.capture_end()
    return graph


@pytest.mark.gpu
@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize("inputs", [3, 24])
def test_a_graph_sees_infinities_come_and_go(which, inputs):
    conv = Conv((2, inputs, 3, 12, 48), (32, inputs, 3, 3, 3), (1, 2, 2), (1, 1, 1), tier=-1, choice=0)
    tensors = [t.to("cuda", torch.float16) for t in operands(conv)]
    graph = captured(lambda: conv.run(tensors, which))
    for value in (math.inf, 1, math.nan):
        tensors[2 if which == GRAD_WEIGHT else 1][0, 0, 0, 0, 0] = value
        graph.replay()
        expected = by_definition(conv, tensors, which).half()
        torch.testing.assert_close(tensors[WRITTEN[which]], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_weight_gradients_that_take_many_works_and_slabs(dtype):
    """Only a few of their blocks take a second round."""
    conv = Conv((2, 96, 5, 290, 300), (96, 96, 1, 3, 3), padding=(0, 1, 1), tier=-1, tf32=True)
    x, y = (torch.randint(-1, 2, conv.x, device="cuda", dtype=dtype) for _ in range(2))
    expected = torch.nn.grad.conv3d_weight(x.float(), conv.w, y.float(), padding=conv.padding).round()
    for n, k, z, p, q in [(0, 3, 0, 0, 0), (1, 70, 2, 289, 150), (1, 95, 4, 100, 299)]:
        y[n, k, z, p, q] = math.inf
        for r, s in itertools.product(range(3), repeat=2):
            if 0 <= p + r - 1 < 290 and 0 <= q + s - 1 < 300:
                expected[k, :, 0, r, s] = math.inf * x[n, :, z, p + r - 1, q + s - 1]
    arguments = conv.arguments((x, w := x.new_empty(conv.w), y), GRAD_WEIGHT, None)
    for choice in native.load().ConvPlanner(*arguments).choices(8):
        w.fill_(77)
        torch.ops.repro_native.conv(*arguments, choice)
        torch.testing.assert_close(w, expected.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tf32"), FORMATS, ids=str)
@pytest.mark.parametrize("level", [0, 1, 2])
def test_products_with_ragged_edges(dtype, tf32, level):
    if native.load().best_tier(0) < level:
        pytest.skip("this GPU lacks the tier")
    rng = random.Random(level)
    for k in (37, 72, 1001):
        a, b = integers((131, k)), integers((k, 45))
        plant(a, rng), plant(b, rng)
        a, b = a.to("cuda", dtype), b.to("cuda", dtype)
        torch.ops.repro_native.gemm(a, b, None, out := a.new_empty(131, 45), tf32, level)
        expected = (a.double()[:, :, None] * b.double()).sum(1)
        torch.testing.assert_close(out, expected.to(dtype), rtol=0, atol=0, equal_nan=True)
