"""The strided copy: the CPU kernel, the GPU kernels' emulation, and the GPU kernels."""

import random

import pytest
import torch

from repro.system import native

pytestmark = pytest.mark.native

DTYPES = [torch.uint8, torch.int16, torch.float32, torch.float64, torch.complex128]
GAP = 251  # in the destination's padding, and in no element


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel(request):
    """The device, and a function that copies there."""
    if request.param == "emulated":
        return "cpu", native.load().emulate_copy
    return request.param, torch.ops.repro_native.copy


def padded(shape, dtype, device, rng):
    """A view with random padding and offset, and the storage around it."""
    pads = [rng.choice([0, 0, 0, 1, 3, 8]) for _ in shape]
    store = torch.full([n + pad for n, pad in zip(shape, pads, strict=True)], GAP, dtype=dtype, device=device)
    starts = [rng.randint(0, pad) for pad in pads]
    return store[tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))], store


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_copies(kernel, dtype):
    device, copy = kernel
    rng, used = random.Random(str(dtype)), set()
    torch.manual_seed(0)
    wanted = {"elements", "tiles"}
    for done in range(400):
        if done >= 80 and used >= wanted:
            break
        rank = rng.randint(1, 5)
        shape = [rng.choice([1, 2, 3, 5]) for _ in range(rank)]
        for dim in rng.sample(range(rank), min(rank, 2)):
            shape[dim] = rng.choice([3, 16, 64, 128, rng.randint(1, 800 // min(dtype.itemsize, 2))])
        source, _ = padded(shape, dtype, device, rng)
        source.copy_(torch.randint(GAP, shape))
        if rng.random() < 0.15:
            source = source[..., ::2]
        source = source.permute(rng.sample(range(rank), rank))
        out, store = padded(source.shape, dtype, device, rng)
        copy(source, out)
        assert torch.equal(out, source), (source.shape, source.stride(), out.stride())
        assert store.ne(GAP).sum() == out.numel()
        used.add(native.load().copy_kernel(source, out))
    assert used >= wanted


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_permutations_of_many_short_axes(kernel, dtype, seed):
    """Some are also expanded, or overlap in the source."""
    device, copy = kernel
    rng = random.Random(f"{dtype} {seed}")
    for _ in range(12):
        rank, numel = rng.randint(2, 7), rng.choice([2**15, 2**17, 2**19]) / dtype.itemsize
        shares = [rng.uniform(0.15, 1) for _ in range(rank)]
        shape = [max(round(numel ** (each / sum(shares))), 2) for each in shares]
        source = torch.randint(GAP, shape).to(device, dtype)
        strides = [*source.stride()]
        strides[dim] = rng.choice([strides[dim := rng.randrange(rank)]] * 3 + [0, strides[dim] // 2])
        source = source.as_strided(shape, strides).permute(rng.sample(range(rank), rank))
        out, store = padded([source.numel()], dtype, device, rng)
        copy(source, out.view(source.shape))
        assert torch.equal(out, source.flatten()), (source.shape, source.stride())
        assert store.ne(GAP).sum() == out.numel()


@pytest.mark.parametrize("stride", [2**31 + 5, 2**32 + 16])
@pytest.mark.parametrize("far", ["source", "out"])
@pytest.mark.parametrize("dims", [(0, 1, 2), (0, 2, 1), (2, 1, 0), (1, 2, 0)], ids=str)
def test_offsets_past_32_bits(kernel, stride, far, dims):
    """On a CPU, only the touched pages of the store are ever real."""
    device, copy = kernel
    values = torch.randint(GAP, (2, 130, 150), dtype=torch.uint8, device=device)
    view = torch.empty(stride + 2**15, dtype=torch.uint8, device=device).as_strided(
        values.shape, (stride, 150, 1)
    )
    near = torch.empty_like(values.permute(dims), memory_format=torch.contiguous_format)
    if far == "source":
        copy(view.copy_(values).permute(dims), near)
        assert torch.equal(near, values.permute(dims))
    else:
        copy(near.copy_(values.permute(dims)), view.permute(dims))
        assert torch.equal(view, values)


@pytest.mark.parametrize("dims", [(0, 1), (1, 0)], ids=str)
def test_a_copy_large_enough_to_pass_the_caches(device, dims):
    source = torch.randint(GAP, (4099, 4501), dtype=torch.uint8, device=device)[:, 3:].permute(dims)
    out, store = padded(source.shape, source.dtype, device, random.Random(1))
    torch.ops.repro_native.copy(source, out)
    assert torch.equal(out, source)
    assert store.ne(GAP).sum() == out.numel()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_many_short_lines_with_gaps(kernel, dtype):
    """Their tiles are tall, and cannot be made narrower to fit shared memory."""
    device, copy = kernel
    for width in range(1, 10):
        source = torch.randint(GAP, (2, 4100, width + 3)).to(device, dtype)[..., 1 : width + 1].mT
        out = torch.empty(source.shape, dtype=dtype, device=device)
        copy(source, out)
        assert torch.equal(out, source), width
