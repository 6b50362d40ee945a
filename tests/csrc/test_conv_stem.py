"""Convolutions from at most four channels: on a GPU as they are, and on the CPU thread by thread."""

import math
import random

import pytest
import torch

from repro.system import native
from tests.csrc.convolutions import FORWARD, GRAD_INPUT, Stem, integers, placed

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def tensor_cores(device):
    if device == "cuda" and native.load().best_tier(0) < 1:
        pytest.skip("this GPU has no tensor cores")


def inside_nan(shape, offset, dtype, device):
    """A contiguous view, but for channels that are padded to whole runs, and its storage."""
    plane = -(-math.prod(shape[2:]) // 8) * 8
    store = torch.full([offset + shape[0] * shape[1] * plane + 16], math.nan, dtype=dtype, device=device)
    strides = [shape[1] * plane, plane, *torch.empty(shape[2:], device="meta").stride()]
    return store.as_strided(shape, strides, offset), store


def random_stem(rng, which, dtype):
    rank, few, many = rng.randint(1, 3), rng.randint(1, 8 // dtype.itemsize), rng.choice([16, 24, 32, 40, 96])
    taps = [rng.choice([1, 2, 3, 3, 4 if rank == 3 else 7]) for _ in range(rank)]
    stride = [rng.choice([1, 1, 2, 3]) if which == FORWARD else 1 for _ in range(rank)]
    dilation, padding = ([rng.choice(values) for _ in range(rank)] for values in ([1, 1, 2], [0, 1, 3]))
    sizes = [
        rng.randint(7, 9),
        rng.randint(13, 20),
        rng.choice([rng.randint(60, 300), 8 * rng.randint(2, 20)]),
    ]
    inputs, outputs = (few, many) if which == FORWARD else (many, few)
    x = (rng.randint(1, 2), inputs, *sizes[-rank:])
    return Stem(x, (outputs, inputs, *taps), stride, padding, dilation, choice=rng.randrange(3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("which", [FORWARD, GRAD_INPUT])
def test_random_calls(device, dtype, which):
    rng = random.Random(f"{dtype} {which}")
    torch.manual_seed(0)
    for _ in range(12 if device == "cpu" else 100):
        conv = random_stem(rng, which, dtype)
        x, w = integers(conv.x).requires_grad_(), integers(conv.w)
        y = conv.reference(x, w)
        source = x.detach() if which == FORWARD else integers(y.shape)
        expected = y.detach() if which == FORWARD else torch.autograd.grad(y, x, source)[0]
        bias = integers(expected.shape[1:2]) * (has_bias := rng.random() < 0.5)
        expected = expected + bias.view(-1, *[1] * (x.dim() - 2))

        place = placed(rng.choice(["contiguous", "channels-last", "scattered"]), dtype, device, rng)
        out, store = inside_nan(expected.shape, rng.choice([0, rng.randrange(16)]), dtype, device)
        if rng.random() < 0.3:
            out = store = placed("channels-last", dtype, device)(expected * math.nan)
        tensors = [place(source), place(w), out][:: 1 if which == FORWARD else -1]
        if not conv.run(tensors, which, place(bias) if has_bias else None):
            assert out.stride(-1) == 1 and out.shape[-1] < 64, conv
            continue
        assert torch.equal(out.cpu(), expected.to(dtype)), conv
        assert (~store.isnan()).sum() == out.numel(), f"wrote outside the output: {conv}"


@pytest.mark.parametrize("dim", range(3))
def test_an_input_with_one_position_between_its_padding(device, dim):
    sizes = [1 if d == dim else 8 for d in range(3)]
    conv = Stem((2, 3, *sizes), (16, 3, 3, 3, 3), padding=(2, 2, 2))
    x, w = integers(conv.x), integers(conv.w)
    expected = conv.reference(x, w)
    y = placed("channels-last", torch.half, device)(expected * math.nan)
    assert conv.run([x.to(y), w.to(y), y], FORWARD) and torch.equal(y.cpu(), expected.half())


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_value_that_is_not_finite_reaches_only_the_results_that_it_is_a_term_of(device, value, channels):
    conv = Stem((1, channels, 4, 10, 70), (16, channels, 3, 3, 3), padding=(1, 1, 1))
    x, w = torch.ones(conv.x), torch.ones(conv.w)
    x[0, 0, 0, 0, 0] = x[0, -1, 2, 5, 9] = value
    expected = conv.reference(x.double(), w.double()).bfloat16()
    tensors = [t.to(device, torch.bfloat16) for t in (x, w, torch.zeros(expected.shape))]
    assert conv.run(tensors, FORWARD)
    torch.testing.assert_close(tensors[2].cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_float32_is_rounded_to_tf32_and_only_where_that_is_allowed(device):
    """Rounding both operands gives 2.9e-4, and truncating them 7.7e-4."""
    torch.manual_seed(0)
    conv = Stem((1, 2, 24, 40), (32, 2, 3, 3), padding=(1, 1))
    x, w, y = (torch.randn(shape, device=device) for shape in (conv.x, conv.w, (1, 32, 24, 40)))
    expected = conv.reference(x.double(), w.double())
    assert conv.run([x, w, y], FORWARD) and (y - expected).norm() < 3.2e-4 * expected.norm()
    conv.tf32 = False
    assert not conv.run([x, w, y], FORWARD)


def test_a_result_whose_channels_are_not_aligned_alike_is_left_to_another_kernel(device):
    conv = Stem((1, 3, 9, 99), (32, 3, 3, 3))
    shapes = conv.x, conv.w, (1, 32, 7, 97)
    assert not conv.run([torch.ones(shape, dtype=torch.half, device=device) for shape in shapes], FORWARD)


@pytest.mark.parametrize("dim", range(3))
def test_strides_past_2_to_the_32(device, dim):
    """On a CPU, only the touched pages of the 8 GB store are ever real."""
    store = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device=device)

    def far(values, offset):
        strides = list(values.stride())
        strides[dim] = (2**32 + 1024) // (values.shape[dim] - 1) // 8 * 8
        return store.as_strided(values.shape, strides, offset).copy_(values)

    conv = Stem((2, 2, 2, 2, 32), (16, 2, 3, 3, 3), padding=(1, 1, 1))
    x, w = integers(conv.x), integers(conv.w)
    expected = conv.reference(x, w)
    y = far(expected * math.nan, 2**16)
    assert conv.run([far(x, 0), w.to(store), y], FORWARD)
    assert torch.equal(y.cpu(), expected.bfloat16())
