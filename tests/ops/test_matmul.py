import random

import pytest
import torch
import torch.nn.functional as F

import repro
from repro.ops import override

OURS = ["split", pytest.param("native", marks=pytest.mark.native)]


def operand(shape, rng, device, dtype):
    order = rng.sample(range(len(shape)), len(shape))
    generator = torch.Generator().manual_seed(rng.getrandbits(31))
    stored = torch.randint(-1, 2, [shape[dim] for dim in order], generator=generator).to(device, dtype)
    return stored.permute([order.index(dim) for dim in range(len(shape))]).requires_grad_()


def assert_exact(ours, theirs, tensors, context):
    wide = [x.detach().cpu().double().requires_grad_() for x in tensors]
    result, expected = ours(*tensors), theirs(*wide)
    got = (result, *torch.autograd.grad(result.sum(), tensors))  # a gradient of stride 0
    for mine, right in zip(got, (expected, *torch.autograd.grad(expected.sum(), wide)), strict=True):
        assert torch.equal(mine.cpu().double(), right), context


@pytest.mark.parametrize("backend", ["auto", "torch", *OURS])
def test_batches_broadcasting_vectors_and_empty_dimensions(backend, device):
    for seed in range(80):
        rng = random.Random(seed)
        m, n, k = (rng.choice([0, 1, 1, 2, 3, 7, 8, 9]) for _ in range(3))
        batch = [rng.randint(1, 3) for _ in range(3)]
        left, right = ([rng.choice([1, size]) for size in batch[rng.randint(0, 3) :]] for _ in range(2))
        shapes = rng.choice([(k,), *[(*left, m, k)] * 4]), rng.choice([(k,), *[(*right, k, n)] * 4])
        dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
        tensors = [operand(shape, rng, device, dtype) for shape in shapes]
        with override(limit=rng.choice([2**10, 2**31])):
            assert_exact(lambda a, b: repro.matmul(a, b, backend=backend), torch.matmul, tensors, seed)


@pytest.mark.parametrize("backend", ["auto", *OURS])
@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (3, 5), (3,)],
        [(2, 4, 5), (3, 5), (3,)],
        [(4, 5), (3, 5), ()],
        [(4, 5), (5,)],
        [(4, 0), (3, 0), (3,)],
    ],
)
def test_linear(backend, shapes, device):
    tensors = [operand(shape, random.Random(0), device, torch.float32) for shape in shapes]
    assert_exact(lambda *args: repro.linear(*args, backend=backend), F.linear, tensors, shapes)


@pytest.mark.parametrize("backend", OURS)
def test_second_gradients(backend, device):
    shapes = ((2, 3, 4), (5, 4), (5,))
    tensors = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradgradcheck(lambda *args: repro.linear(*args, backend=backend), tensors)


def test_complex_gradients_on_split():
    tensors = [torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((2, 3), (3, 2))]
    assert torch.autograd.gradcheck(lambda a, b: repro.matmul(a, b, backend="split"), tensors)


def test_other_dtypes_go_to_torch_or_are_refused():
    a = torch.arange(6).view(2, 3)
    assert torch.equal(repro.matmul(a, a.T), a @ a.T)
    with pytest.raises(TypeError, match=r"got torch\.int64"):
        repro.matmul(a, a.T, backend="native")


@pytest.mark.parametrize(
    ("function", "shapes", "words"),
    [
        (repro.matmul, [(2, 3), (4, 5)], "expected 3 rows, got 4"),
        (repro.matmul, [(), (4, 5)], "at least one dimension"),
        (repro.matmul, [(2, 2, 3), (3, 3, 5)], "batch dimensions that broadcast"),
        (repro.linear, [(2, 3), (4, 5)], "expected 5 features"),
        (repro.linear, [(2, 3), (1, 4, 3)], "expected 1 or 2 dimensions"),
        (repro.linear, [(2, 3), (4, 3), (3,)], r"bias is \(3,\)"),
    ],
)
def test_mismatched_shapes(function, shapes, words):
    with pytest.raises(ValueError, match=words):
        function(*map(torch.zeros, shapes))


@pytest.mark.native
@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 5, 7)])
def test_the_shortcut_for_one_matrix_keeps_lazy_signs_and_refusals(device, shape):
    a, w, bias = (torch.randint(-3, 4, each, device=device).float() for each in (shape, (4, 7), (4,)))
    assert torch.equal(repro.linear(a, w, bias, backend="native"), a @ w.T + bias)
    negated = [torch._neg_view(each) for each in (a, w, bias)]
    assert torch.equal(repro.linear(*negated, backend="native"), a @ w.T - bias)
    with pytest.raises(TypeError, match="float64"):
        repro.matmul(a, w.T.double(), backend="native")
    with pytest.raises(ValueError):
        repro.matmul(a, w, backend="native")
