"""The convolutions against torch in float64, on small integers, where every backend must be exact."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import repro
from repro.ops import override
from repro.ops.conv.shapes import padded_elements
from repro.records import TensorSpec

NATIVE = pytest.param("native", marks=pytest.mark.native)
OURS = ["split", NATIVE]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def integers(shape, rng, device, dtype):
    """Sparse values of -1, 0 and 1 in one of the layouts that break kernels."""
    generator = torch.Generator().manual_seed(rng.getrandbits(31))
    values = torch.randint(-1, 2, shape, generator=generator) * torch.randint(
        0, 2, shape, generator=generator
    )
    values = values.to(device, dtype)
    layout = rng.choice(["dense", "dense", "last", "last", "offset", "gaps", "negated"])
    if layout == "last" and len(shape) > 2:
        return values.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "offset":
        return values.new_empty(values.numel() + 1)[1:].view(shape).copy_(values)
    if layout == "gaps":
        return values.new_full((*shape, 2), float("nan"))[..., 0].copy_(values)
    return torch._neg_view(-values) if layout == "negated" else values


def random_call(rng, device, dtype):
    rank, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 2, 3]), rng.random() < 0.4

    def each(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    kernel, stride, dilation, padding = each(1, 2, 3), each(1, 1, 2, 3), each(1, 1, 2), each(0, 1, 2)
    inputs, outputs = rng.randint(1, 3), rng.randint(1, 3)
    size = [d * (k - 1) + 1 + rng.randint(0, 3) for k, d in zip(kernel, dilation, strict=True)]
    kwargs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if transposed:
        kwargs["output_padding"] = [rng.randrange(s) for s in stride]
        kwargs["padding"] = [min(p, (n - 1) // 2) for p, n in zip(padding, size, strict=True)]
    elif rng.random() < 0.3:
        kwargs.update(stride=1, padding=rng.choice(["same", "same", "valid"]))
    w = (inputs * groups, outputs, *kernel) if transposed else (outputs * groups, inputs, *kernel)
    x = (*rng.choice([(), (1,), (2,)]), inputs * groups, *size)
    shapes = [x, w, *([(outputs * groups,)] if rng.random() < 0.5 else [])]
    name = f"conv{'_transpose' if transposed else ''}{rank}d"
    return name, [integers(shape, rng, device, dtype).requires_grad_() for shape in shapes], kwargs


def reference(name, tensors, kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the copy that "same" makes
        return getattr(F, name)(*tensors, **kwargs)


@pytest.mark.parametrize("backend", ["auto", "torch", *OURS])
def test_all_arguments_forward_and_backward(backend, device):
    for seed in range(60 if backend in ("split", "native") else 15):
        rng = random.Random(seed)
        dtype = rng.choice(DTYPES) if backend in ("split", "native") else torch.float64
        name, tensors, kwargs = random_call(rng, device, dtype)
        wide = [x.detach().cpu().double().requires_grad_() for x in tensors]
        expected = reference(name, wide, kwargs)
        grad = integers(expected.shape, rng, device, dtype)
        with override(limit=rng.choice([2**14, 2**15, 2**31])):
            result = getattr(repro, name)(*tensors, **kwargs, backend=backend)
            gradients = torch.autograd.grad(result, tensors, grad)
        wanted = torch.autograd.grad(expected, wide, grad.cpu().double())
        for got, right in zip((result, *gradients), (expected, *wanted), strict=True):
            assert got.dtype == dtype
            assert torch.equal(got.cpu().double().round(decimals=3), right), (seed, name, kwargs)


@pytest.mark.parametrize("backend", OURS)
def test_output_strides_are_torchs(backend, device):
    for seed in range(120):
        name, tensors, kwargs = random_call(random.Random(seed), device, torch.float32)
        with torch.no_grad():
            ours, theirs = (
                getattr(repro, name)(*tensors, **kwargs, backend=backend),
                reference(name, tensors, kwargs),
            )
        steps = [[s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1] for y in (ours, theirs)]
        assert steps[0] == steps[1], (seed, name, kwargs)


@pytest.mark.parametrize("shapes", [((1, 2, 3, 900), (2, 2, 2, 3)), ((1, 300, 3, 3), (40, 300, 3, 3))])
def test_split_keeps_torch_under_the_limit_when_one_row_or_filter_is_over_it(shapes, monkeypatch):
    sizes, limit = [], 2**14
    for owner, name in ((torch, "convolution"), (torch.ops.aten, "convolution_backward")):
        original = getattr(owner, name)

        def spy(*args, original=original):
            result = original(*args)
            seen = [x for x in (*args, result) if isinstance(x, torch.Tensor)]
            sizes.extend(max(padded_elements(x.shape), TensorSpec.of(x).span) * x.itemsize for x in seen)
            return result

        monkeypatch.setattr(owner, name, spy)
    x, w = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    with override(limit=limit * 4):
        ours = torch.autograd.grad(repro.conv2d(x, w, backend="split").square().sum(), (x, w))
    monkeypatch.undo()
    torch.testing.assert_close(ours, torch.autograd.grad(F.conv2d(x, w).square().sum(), (x, w)))
    assert len(sizes) > 20 and max(sizes) <= limit


def test_split_adds_partial_sums_in_float32():
    x = torch.ones(1, 1, 4099, dtype=torch.bfloat16)
    w = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    with override(limit=2**10):  # bfloat16 would stop growing at 256 times a part
        repro.conv1d(x, w, backend="split").sum().backward()
    assert w.grad.item() == 4096


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("conv1d", {"stride": 2, "padding": 1}),
        ("conv1d", {"padding": "same"}),
        ("conv_transpose1d", {"stride": 2}),
    ],
)
def test_second_gradients(backend, name, kwargs, device):
    shapes = ((1, 2, 4), (2, 2, 2), (2,))
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(
        lambda *args: getattr(repro, name)(*args, **kwargs, backend=backend), tensors, fast_mode=True
    )


@pytest.mark.parametrize("backend", OURS)
@pytest.mark.parametrize("shapes", [((0, 2, 5, 5), (3, 2, 2, 2)), ((2, 0, 5, 5), (3, 0, 2, 2))])
def test_empty_inputs(backend, shapes, device):
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in shapes)
    ours = repro.conv2d(x, w, backend=backend)
    assert ours.shape == F.conv2d(x, w).shape
    ours.sum().backward()
    assert w.grad.shape == w.shape and not w.grad.any()


@pytest.mark.parametrize("backend", OURS)
def test_nan_reaches_only_the_outputs_that_read_it(backend, device):
    # On a CPU with bfloat16 instructions, torch's own kernel spreads NaN if the channels are odd in number.
    dtype = torch.float32 if (backend, device) == ("split", "cpu") else torch.bfloat16
    x = torch.ones(1, 3, 6, 20, 40, dtype=dtype, device=device)
    x[0, 2, 0, 0, 39] = x[0, 0, 5, 19, 0] = float("nan")
    y = repro.conv3d(x, x.new_ones(16, 3, 3, 3, 3), padding=1, backend=backend)
    assert torch.equal(y[0, 5].isnan(), F.max_pool3d(x.isnan().float(), 3, 1, 1)[0].amax(0) > 0)


@pytest.mark.parametrize("backend", OURS)
def test_a_tiny_view_whose_strides_pass_2_to_the_31(backend, device):
    x = torch.empty(2**31 + 128, dtype=torch.bfloat16, device=device).as_strided(
        (1, 2, 8, 8), (0, 2**31, 8, 1)
    )
    x.copy_(torch.arange(128).view(1, 2, 8, 8) % 5)
    w = x.new_ones(4, 2, 3, 3)
    assert torch.equal(repro.conv2d(x, w, backend=backend).double(), F.conv2d(x.double(), w.double()))


X, W = torch.zeros(1, 4, 5, 5, 5), torch.zeros(6, 4, 3, 3, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "words"),
    [
        ((X[0, 0], W), {}, ValueError, r"\(5, 5, 5\); expected 5 dimensions"),
        ((X, W[0]), {}, ValueError, r"weight is \(4, 3, 3, 3\); expected 5"),
        ((X[:, :3], W), {}, ValueError, "has 3 channels; expected 4"),
        ((X, W.half()), {}, TypeError, "float16; expected torch.float32"),
        ((X, W.to("meta")), {}, ValueError, "on meta; expected cpu"),
        ((X, W, torch.zeros(5)), {}, ValueError, r"bias is \(5,\); expected \(6,\)"),
        ((X.tolist(), W), {}, TypeError, "input must be a tensor, got list"),
        ((X.to_sparse(), W), {}, TypeError, "expected a dense one"),
        ((X, W), {"backend": "cudnn"}, ValueError, "unknown backend 'cudnn'"),
        ((X, W), {"stride": 0}, ValueError, "stride is 0; expected 1 or more"),
        ((X, W), {"stride": 1.5}, TypeError, "stride takes integers, got 1.5"),
        ((X, W), {"padding": (1, 1)}, ValueError, "expected one integer or 3"),
        ((X, W), {"padding": "full"}, ValueError, "padding is 'full'"),
        ((X, W), {"padding": "same", "stride": 2}, ValueError, "expected 1 with padding='same'"),
        ((X, W), {"groups": 4}, ValueError, "groups is 4"),
        ((X, W), {"dilation": 3}, ValueError, "too small for the kernel"),
        ((X.long(), W.long()), {"backend": "native"}, TypeError, "got torch.int64"),
    ],
)
def test_bad_input(args, kwargs, error, words):
    with pytest.raises(error, match=words):
        repro.conv3d(*args, **kwargs)


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64])
def test_auto_sends_other_dtypes_to_torch(dtype):
    tensors = [(5 * torch.randn(shape, dtype=torch.complex64)) for shape in ((1, 2, 5), (3, 2, 2), (3,))]
    tensors = [x if dtype.is_complex else x.real.to(dtype) for x in tensors]
    assert torch.equal(repro.conv1d(*tensors), F.conv1d(*tensors))
