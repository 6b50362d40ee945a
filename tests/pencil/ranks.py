"""What each rank does in the tests. Every result is compared with slices of the global array."""

import itertools
import math
import os
import random
import signal
import time

import pytest
import torch

from repro.pencil import Decomposition, autotune, counts, environment, launcher, transports
from repro.pencil.geometry import grids
from repro.pencil.transports import base

DTYPES = [torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex128]


def whole(shape, dtype, device):
    values = (torch.arange(math.prod(shape), device=device) * 7 % 251).view(shape).to(dtype)
    return values * (1 + 2j) if dtype.is_complex else values


def with_halos(array, widths, periodic):
    for axis, (width, wraps) in enumerate(zip(widths, periodic, strict=True)):
        size = array.shape[axis]
        if wraps:
            array = array.index_select(axis, torch.arange(-width, size + width, device=array.device) % size)
        else:
            zeros = array.new_zeros(*array.shape[:axis], width, *array.shape[axis + 1 :])
            array = torch.cat([zeros, array, zeros], axis)  # torch 2.8 cannot pad an empty tensor
    return array


def halo_box(d, pencil, widths, rank=None):
    return tuple(slice(s.start, s.stop + 2 * w) for s, w in zip(d.slices(pencil, rank), widths, strict=True))


def transposes(rng, d, order, array):
    largest = (
        math.prod(d.global_shape)
        if d.ranks == 1
        else max(math.prod(s.stop - s.start for s in d.slices(p, 0)) for p in "xyz")
    )
    for source, target in itertools.product("xyz", repeat=2):
        local, expected = array[d.slices(source)], array[d.slices(target)]
        how = rng.choice(["new", "out", "inplace"])
        if how == "inplace":
            local = d.empty(source, array.dtype, array.device).copy_(local)
            got = d.transpose(local, source, target, inplace=True)
            assert got.untyped_storage().data_ptr() == local.untyped_storage().data_ptr()
        elif how == "out":
            out = array.new_empty(*expected.shape, 2)[..., 1]
            got = d.transpose(local, source, target, out=out)
            assert got is out
        else:
            got = d.transpose(local.conj(), source, target).conj()
            assert [got.stride(axis) for axis in order[target]] == sorted(got.stride(), reverse=True)
        assert torch.equal(got, expected), (d, source, target, how)
    windowed = d.backend == "auto" and d.ranks > 1 and array.is_cpu and transports.world(120).shares_memory
    most, slot = 2 * largest * array.element_size(), 2**22 * windowed
    if d.backend == "nvshmem":  # whose workspace earlier decompositions have grown
        assert d.workspace_bytes > 0
    elif d.backend != "mpi-alltoall":  # whose slots are all as large as the largest
        assert slot <= d.workspace_bytes <= slot + most


def halos(rng, d, array):
    for pencil in "xyz":
        thinnest = [s.stop - s.start for s in d.slices(pencil, d.ranks - 1)]
        widths, periodic = (
            [rng.randint(0, min(n, 2)) for n in thinnest],
            [rng.random() < 0.5 for _ in range(3)],
        )
        expected = with_halos(array, widths, periodic)[halo_box(d, pencil, widths)]
        assert torch.equal(d.exchange_halos(array[d.slices(pencil)], pencil, widths, periodic), expected)
        padded = with_halos(array[d.slices(pencil)], widths, [False] * 3).clone()
        d.exchange_halos(padded, pencil, widths, periodic)
        assert torch.equal(padded, expected), (d, pencil, widths, periodic)


def gradients(d, device):
    array = whole(d.global_shape, torch.float64, device).requires_grad_()
    widths, periodic = (1, 1, 2), (True, False, True)
    padded = with_halos(array, widths, periodic)
    total = sum(padded[halo_box(d, "z", widths, rank)].square().sum() for rank in range(d.ranks))
    local = array.detach()[d.slices("x")].requires_grad_()
    d.exchange_halos(d.transpose(local, "x", "z"), "z", widths, periodic).square().sum().backward()
    assert torch.equal(local.grad, torch.autograd.grad(total, array)[0][d.slices("x")])


def bad_input(backend, device):
    d = Decomposition((6, 6, 6), backend=backend)
    local, last = d.empty("x", device=device), d.rank == d.ranks - 1
    with pytest.raises(ValueError, match=f"needs 35 ranks, but there are {d.ranks}"):
        Decomposition((6, 6, 6), (5, 7), backend)
    with pytest.raises(ValueError, match=r"local has shape \(5, "):
        d.transpose(local[1:] if last else local, "x", "y")
    with pytest.raises(ValueError, match="unknown pencil 'w'"):
        d.transpose(local, "x", "w" if last else "y")
    with pytest.raises(ValueError, match="a halo of 7 along axis 1 is wider than its neighbour"):
        d.exchange_halos(local, "x", (0, 7, 0), True)
    if d.ranks > 1:
        with pytest.raises(ValueError, match=r"disagree.*\(6, 6, 6\).*\(6, 6, 7\)"):
            Decomposition((6, 6, 6 + last), backend=backend)
        with pytest.raises(ValueError, match=r"disagree.*float32.*float64"):
            d.transpose(local.double() if last else local, "x", "y")


def everything(backends, gpu=False):
    device = launcher.take_gpu() if gpu else "cpu"
    rng, ranks, checked = random.Random(0), transports.world(120).size, 0
    # Lower limits send small blocks in pieces, and in derived datatypes.
    for backend, grid in itertools.product(backends, grids(ranks)):
        for shape in ((7, 5, 9), (1, 2, 3), (4, 8, 4), (3, 5, 2100)):
            order = {pencil: rng.sample(range(3), 3) if shape[2] < 99 else [0, 1, 2] for pencil in "xyz"}
            d = Decomposition(shape, grid, backend, order=order, padding={"y": (1, 0, 3)})
            array = whole(shape, rng.choice(DTYPES), device)
            base.PIECE_BYTES = rng.choice([64 if shape[2] < 99 else 9000, 2**21])
            counts.MAX_COUNT = 2048 if "alltoall" in backend else 2**31 - 1
            transposes(rng, d, order, array)
            counts.MAX_COUNT = 2**31 - 1
            halos(rng, d, array)
            checked += 1
        gradients(Decomposition((5, 6, 7), grid, backend), device)
    bad_input(backends[0], device)
    if not gpu:
        best = autotune((8, 8, 8), backends=[backends[0], "nccl"], repeats=1)
        assert best.backend == backends[0] and "CUDA tensors only" in best.timings["nccl", best.process_grid]
    return checked


def past_2_to_the_31(backends, gpu=False):
    """Rank 1 sends one block of more than 2^31 bytes, which rank 0 places past 2^31."""
    device, length = launcher.take_gpu() if gpu else "cpu", 2**31 + 4099
    for backend in backends:
        d = Decomposition((1, 2, length), (2, 1), backend)
        marks = torch.cat([torch.arange(0, length, 2**20 - 3), torch.tensor([length - 1])]).to(device)
        local = torch.empty(d.shape("x"), dtype=torch.uint8, device=device)  # unmarked pages are never real
        local[0, 0, marks] = (marks % 249 + d.rank).byte()
        got = d.transpose(local, "x", "y")
        for row in range(2 if d.rank == 0 else 0):
            assert torch.equal(got[0, row, marks], (marks % 249 + row).byte()), backend
        del got, d
    return length


def one_rank_stops(how):
    d = Decomposition((4, 4, 4), timeout=2)
    if d.rank == 1:
        time.sleep(4 if how == "stalls" else 0)
        os._exit(0)
    start = time.monotonic()
    try:
        d.transpose(d.empty("x"), "x", "y")
    except transports.LostRank as error:
        raise RuntimeError(f"noticed after {int(time.monotonic() - start)} s: {error}") from None


def the_last_rank_fails():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun could end a rank before it has said why
    Decomposition((4, 4, 4))  # both are here
    raise ValueError("the cause") if environment.own_rank() else transports.LostRank("its echo")


def in_the_programs_group(variables, backend):
    """Opens a gloo group, adds another launcher's variables, and gives the kind and size of the world."""
    rank, size = environment.own_rank(), environment.launched_ranks()
    torch.distributed.init_process_group(
        "gloo", f"file://{variables.pop('store')}", rank=rank, world_size=size
    )
    for name in ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"):
        os.environ.pop(name, None)
    os.environ.update(variables)
    d, whole = Decomposition((4, 4, 4), backend=backend), torch.arange(64).view(4, 4, 4)
    assert torch.equal(d.transpose(whole[d.slices("x")], "x", "z"), whole[d.slices("z")])
    return type(d._world).__name__, d.ranks
