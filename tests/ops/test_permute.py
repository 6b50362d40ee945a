import random

import pytest
import torch

import repro
from repro.ops import override

BACKENDS = ["auto", "torch", "split", pytest.param("native", marks=pytest.mark.native)]
DTYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


@pytest.mark.parametrize("backend", BACKENDS)
def test_any_rank_dtype_and_strided_out(backend, device):
    for seed in range(60):
        rng = random.Random(seed)
        shape = [rng.choice([0, 1, 2, 3, 3, 5, 5, 9]) for _ in range(rng.randint(0, 5))]
        x = torch.randint(0, 100, shape, generator=torch.Generator().manual_seed(seed))
        x = x.to(device, rng.choice(DTYPES))
        dims = rng.sample(range(len(shape)), len(shape))
        expected = x.permute(dims)
        buffer = x.new_zeros((*expected.shape, 2))
        with override(limit=2**11):
            result = repro.permute(x, dims, backend=backend)
            repro.permute(x, dims, out=buffer[..., 1], backend=backend)
        assert result.is_contiguous() and torch.equal(result, expected), seed
        assert not x.numel() or result.data_ptr() != x.data_ptr()
        assert torch.equal(buffer[..., 1], expected) and not buffer[..., 0].any(), seed


@pytest.mark.parametrize("backend", BACKENDS)
def test_conjugate_and_negative_bits(backend, device):
    z = torch.randn(3, 4, dtype=torch.complex64, device=device)
    for x in (z.conj(), z.conj().imag):
        assert torch.equal(repro.transpose(x, 0, -1, backend=backend), x.T)
    out = z.new_empty(4, 3).conj()
    assert torch.equal(repro.transpose(z, 0, 1, out=out, backend=backend), z.T)


@pytest.mark.parametrize("backend", BACKENDS)
def test_gradients(backend, device):
    x = torch.randn(2, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: repro.permute(x, (1, 2, 0), backend=backend), x)
    assert torch.autograd.gradgradcheck(lambda x: repro.permute(x, (1, 2, 0), backend=backend), x)


def test_autograd_sees_that_out_was_written():
    out, w = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (out * w).sum()
    repro.transpose(torch.zeros(2, 2), 0, 1, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_interleaved_slices_of_one_buffer_do_not_overlap():
    buffer = torch.arange(18.0).view(3, 3, 2)
    repro.transpose(buffer[..., 0], 0, 1, out=buffer[..., 1])
    assert torch.equal(buffer[..., 1], buffer[..., 0].T)


@pytest.mark.parametrize(
    ("dims", "make_out", "error", "words"),
    [
        ((0, 0), lambda x: None, ValueError, "repeats a dimension"),
        ((0, 2), lambda x: None, IndexError, "dimension 2 is out of range"),
        ((0,), lambda x: None, ValueError, "expected 2 of them"),
        ((1, 0), lambda x: x.new_ones(3, 4), ValueError, r"out is \(3, 4\); expected \(4, 4\)"),
        ((1, 0), lambda x: x.double(), TypeError, "out is torch.float64"),
        ((1, 0), lambda x: x, ValueError, "out overlaps x"),
        ((1, 0), lambda x: x.new_ones(4).expand(4, 4), ValueError, "no shared elements"),
        ((1, 0), lambda x: x.clone().requires_grad_(), ValueError, "requires a gradient"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(dims, make_out, error, words):
    x = torch.arange(16.0).view(4, 4)
    out = make_out(x)
    before = None if out is None else out.clone()
    with pytest.raises(error, match=words):
        repro.permute(x, dims, out=out)
    assert out is None or torch.equal(out, before)
