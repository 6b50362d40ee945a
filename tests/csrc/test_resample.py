"""Padding, interpolation and their gradients. The CPU runs the GPU's own thread code."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.csrc.views import FLOATS, any_layout, assert_nothing_around, assert_rounded, empty, exact, randn
from tests.gpu_memory import needs_gpu_memory

pytestmark = pytest.mark.native
ops = torch.ops.repro_native

LINEAR = {3: "linear", 4: "bilinear", 5: "trilinear"}


def draw_shape(rng, most):
    while True:
        spatial = [rng.choice([1, 2, 3, 5, 8, 16, 33, 96, 722, 2600]) for _ in range(rng.randint(1, 3))]
        shape = [rng.choice([1, 2]), rng.choice([1, 2, 3, 8, 20, 96, 1032]), *spatial]
        if math.prod(shape) < most:
            return shape


def draw_pads(rng, shape, mode):
    axes = rng.randint(0, len(shape)) if mode == "constant" else len(shape) - 2
    pads = []
    for size in shape[::-1][:axes]:
        pair = [
            rng.choice([0, 1, 1, 2, 3, -1, -2, 19 if size > 15 else 0, size - 1 if size < 99 else 0])
            for _ in "lr"
        ]
        pair = [min(pad, size - 1) if mode == "reflect" else pad for pad in pair]
        pads += pair if size + sum(min(pad, 0) for pad in pair) > 0 else [0, 0]
    return pads


@pytest.mark.parametrize("mode", ["constant", "replicate", "reflect"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_random_padding(device, dtype, mode):
    rng = random.Random(f"{dtype} {mode}")
    torch.manual_seed(0)
    for _ in range(50):
        shape, layout = draw_shape(rng, 30_000), any_layout(rng)
        pads, value = draw_pads(rng, shape, mode), -1.5 if mode == "constant" else 0
        x = randn(shape, dtype, device, any_layout(rng, layout))
        x64 = exact(x).requires_grad_()
        expected = F.pad(x64, pads, mode, value)
        out, store = empty(expected.shape, dtype, device, layout)
        ops.pad(x, pads, mode, value, out)
        assert torch.equal(exact(out), expected), (shape, x.stride(), layout, pads)
        assert_nothing_around(out, store)

        grad = randn(expected.shape, dtype, device, any_layout(rng, layout))
        if rng.random() < 0.1:
            grad = grad.flatten()[0].expand(grad.shape)
        grad_x, store = empty(shape, dtype, device, layout)
        ops.pad_backward(grad, pads, mode, grad_x)
        assert_rounded(grad_x, *torch.autograd.grad(expected, x64, exact(grad)), (shape, layout, pads))
        assert_nothing_around(grad_x, store)


@pytest.mark.parametrize("mode", ["replicate", "reflect"])
@pytest.mark.parametrize("pads", [[2500, 2999], [-2000, 2500], [2500, -2000], [300, 0]], ids=str)
def test_padding_wider_than_a_tile(device, mode, pads):
    torch.manual_seed(0)
    x = torch.randn(2, 3, 3000, dtype=torch.float64, requires_grad=True)
    grad = torch.randn(2, 3, 3000 + sum(pads))
    ops.pad_backward(grad.to(device), pads, mode, grad_x := torch.empty(x.shape, device=device))
    assert_rounded(grad_x, *torch.autograd.grad(F.pad(x, pads, mode), x, exact(grad)), pads)


def test_an_empty_input_pads_to_the_constant(device):
    ops.pad(
        torch.ones(2, 0, 9, device=device),
        [1, 1, 2, 1],
        "constant",
        7,
        out := torch.ones(2, 3, 11, device=device),
    )
    assert out.eq(7).all()


def resized(x, mode, align_corners, size, scales):
    """torch's result. Its nearest modes only pick elements, so they run on float32, one axis at a time."""
    if mode == "linear":
        function = getattr(torch.ops.aten, f"upsample_{LINEAR[x.dim()]}{x.dim() - 2}d")
        return function(x, size, align_corners, *scales)
    function = (
        torch.ops.aten.upsample_nearest1d if mode == "nearest" else torch.ops.aten._upsample_nearest_exact1d
    )
    for axis, length in enumerate(size):
        if length != x.size(axis + 2):
            picks = function(
                torch.arange(x.size(axis + 2)).float().view(1, 1, -1), [length], *scales[axis : axis + 1]
            )
            x = x.index_select(axis + 2, picks.flatten().long())
    return x


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_random_interpolation(device, dtype, mode):
    rng = random.Random(f"{dtype} {mode}")
    torch.manual_seed(0)
    for _ in range(50):
        shape, layout = draw_shape(rng, 12_000), any_layout(rng)
        scales = [rng.choice([2, 2, 2, 1, 3, 0.5, 0.3, 1.7, 40 if n < 4 else 1 / 3]) for n in shape[2:]]
        size = [max(int(n * scale), 1) for n, scale in zip(shape[2:], scales, strict=True)]
        if math.prod(shape[:2] + size) > 300_000:
            continue
        scales = rng.choice([scales, []])
        align_corners, multiprocessors = mode == "linear" and rng.random() < 0.5, rng.choice([0, 1, 132])
        note = (shape, layout, size, scales, align_corners)
        x = randn(shape, dtype, device, any_layout(rng, layout))
        x64 = exact(x).requires_grad_()
        expected = resized(x64, mode, align_corners, size, scales)
        out, store = empty(expected.shape, dtype, device, layout)
        ops.interpolate(x, mode, align_corners, scales, out, multiprocessors)
        # A position in float64 is off by its size in roundings.
        slack = 30 + 4 * max(shape[2:] + size) * (dtype == torch.float64)
        assert_rounded(out, expected, note, slack if mode == "linear" else 0)
        assert_nothing_around(out, store)

        grad = randn(expected.shape, dtype, device, any_layout(rng, layout))
        grad_x, store = empty(shape, dtype, device, layout)
        ops.interpolate_backward(grad, mode, align_corners, scales, grad_x, multiprocessors)
        assert_rounded(grad_x, *torch.autograd.grad(expected, x64, exact(grad)), note, slack)
        assert_nothing_around(grad_x, store)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients_that_roll_along_the_depth(device, dtype, layout):
    rng = random.Random(f"{dtype} {layout}")
    torch.manual_seed(0)
    for _ in range(12):
        width = rng.choice([20, 33, 300] if layout == "first" else [5, 14])
        shape = [1, rng.choice([3, 8] if layout == "last" else [2]), rng.randint(4, 13), 1100 // width, width]
        size = [
            int(n * rng.choice([2, 2, 3, 1.4] if axis != 1 else [2, 1, 0.6]))
            for axis, n in enumerate(shape[2:])
        ]
        align_corners, x = rng.random() < 0.4, torch.zeros(shape, dtype=torch.float64, requires_grad=True)
        grad = randn(shape[:2] + size, dtype, device, layout)
        grad_x, store = empty(shape, dtype, device, layout)
        ops.interpolate_backward(grad, "linear", align_corners, [], grad_x, rng.choice([1, 132]))
        (expected,) = torch.autograd.grad(resized(x, "linear", align_corners, size, []), x, exact(grad))
        assert_rounded(grad_x, expected, (shape, size, align_corners), 30)
        assert_nothing_around(grad_x, store)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
@pytest.mark.parametrize(
    "shape", [[1, 1, 5000], [3, 25, 2100], [1, 3, 2, 2500], [1, 1, 2**20 + 3, 1]], ids=str
)
def test_long_lines_need_no_table(device, mode, shape):
    torch.manual_seed(0)
    size = [int(n * 1.7) if n > 2 else n for n in shape[2:]]
    for layout in ("first", "last")[: 1 + (math.prod(shape) < 2**20)]:
        x = randn(shape, torch.float32, device, layout)
        x64, (out, store) = exact(x).requires_grad_(), empty(shape[:2] + size, x.dtype, device, layout)
        expected = resized(x64, mode, False, size, [])
        if mode == "linear" and shape[2] > 2**20:  # torch floors a position in float32, even for float64
            at = ((torch.arange(size[0]).double() + 0.5) * shape[2] / size[0] - 0.5).clamp(0, shape[2] - 1)
            expected = x64[:, :, at.long()].lerp(x64[:, :, at.ceil().long()], at.frac()[:, None])
        ops.interpolate(x, mode, False, [], out, 1)
        assert_rounded(out, expected, layout, 30)
        assert_nothing_around(out, store)
        ops.interpolate_backward(out, mode, False, [], x)
        assert_rounded(x, *torch.autograd.grad(expected, x64, exact(out)), layout, 30)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_nearest_keeps_infinities_and_the_sign_of_zero(device, layout):
    x, _ = empty([1, 8, 3, 5], torch.bfloat16, device, layout)
    x.copy_(torch.tensor([-0.0, torch.inf, 0.0, -torch.inf, 1.0]))
    out, _ = empty([1, 8, 6, 10], x.dtype, device, layout)
    ops.interpolate(x, "nearest", False, [], out)
    assert torch.equal(out.view(torch.int16), F.interpolate(x, scale_factor=2).view(torch.int16))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_positions_are_exact_on_a_long_axis(device, mode):
    length, size = 2**23 + 5, 100_003
    x, out = torch.arange(length, dtype=torch.float32, device=device), torch.empty(size, device=device)
    ops.interpolate(x[None, None], mode, False, [], out[None, None])
    expected = (2 * torch.arange(size) + (mode == "nearest-exact")) * length // (2 * size)
    assert torch.equal(out.long().cpu(), expected)


def test_linear_positions_are_exact_on_a_long_axis(device):
    x = torch.tensor([0.0, 1.0], device=device).repeat(1, 1, 2**21 + 2)
    ops.interpolate(x, "linear", False, [2], out := x.new_empty(1, 1, 2**23 + 8))
    assert out[0, 0, 1:-3].view(-1, 4).eq(torch.tensor([0.25, 0.75, 0.75, 0.25], device=device)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.pad(x, [3, 0], "reflect", 0, x.new_empty(1, 2, 6)), "shorter than its axis"),
        (lambda x: ops.pad(x, [1, 1], "circular", 0, x.new_empty(1, 2, 5)), "mode is 'circular'"),
        (lambda x: ops.pad(x, [1], "constant", 0, x.new_empty(1, 2, 4)), "at most 3 pairs"),
        (lambda x: ops.pad_backward(x, [1, 1], "constant", x.clone()), r"expected \[1, 2, 5\]"),
        (lambda x: ops.interpolate(x, "linear", False, [], x.new_empty(1, 3, 6)), "same batch and channels"),
        (lambda x: ops.interpolate(x, "nearest", True, [], x.clone()), "align_corners needs"),
        (lambda x: ops.interpolate(x, "linear", False, [math.nan], x.clone()), "scales is"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(1, 2, 3))


@pytest.mark.parametrize("stride", [2**31 + 5, 2**32 + 16])
def test_padding_a_view_with_offsets_past_32_bits(device, stride):
    """On a CPU, only the touched pages of the store are ever real."""
    store = torch.empty(stride + 2**12, dtype=torch.float16, device=device)
    x = store.as_strided((2, 20, 50), (stride, 50, 1)).copy_(torch.randn(2, 20, 50))
    ops.pad(x, [1, 2], "replicate", 0, out := x.new_empty(2, 20, 53))
    assert torch.equal(exact(out), F.pad(exact(x), [1, 2], "replicate"))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("mode", ["constant", "reflect", "nearest", "linear"])
def test_resampling_past_2_to_the_32(layout, mode):
    """Samples are independent, so each part of the batch must come out as it does alone."""
    needs_gpu_memory(24)
    pads = mode in ("constant", "reflect")
    small, large = (
        torch.empty((1030, 16, *size), dtype=torch.bfloat16, device="cuda", memory_format=layout)
        for size in ([510, 512] if pads else [256, 257], [512, 514])
    )

    def forward(x, out):
        ops.pad(x, [1] * 4, mode, 0, out) if pads else ops.interpolate(x, mode, False, [], out)

    def backward(grad, out):
        ops.pad_backward(grad, [1] * 4, mode, out) if pads else ops.interpolate_backward(
            grad, mode, False, [], out
        )

    for run, source, result in ((forward, small, large), (backward, large, small)):
        for part in source.split(103):
            part.normal_()
        run(source, result)
        for part, found in zip(source.split(103), result.split(103), strict=True):
            run(part, alone := torch.empty_like(found))
            assert torch.equal(found, alone)
