"""Scans, ranges, indexing and embeddings: split under a small limit, against float64."""

import contextlib
import gc
import math
import os
import random
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import repro
from repro import ops
from repro.cases.trial import inputs_of
from repro.hunt.guide import Guide
from repro.hunt.sketches import call_of, is_valid, operations_like, setup_of
from repro.intercept.state import CoverageWarning, state
from repro.oracle import checking, effects
from repro.runtime.native import Declined
from repro.system.loaded import Stack
from tests.oracle.slabs import in_small_slabs

aten = torch.ops.aten
H100 = Stack(torch="2.11.0", cudnn="9.19.0", gpu="a pretend H100", capability=(9, 0))
CLOSE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}


@pytest.fixture(params=range(int(os.environ.get("REPRO_SEEDS", 2))))
def rng(request, device):
    torch.manual_seed(request.param)
    with torch.device(device):
        yield random.Random(request.param)
    state.warned.clear()


def guarded(function, *args, limit=2048):
    """The results, and the calls that were split."""
    with ops.override(limit=limit, stack=H100), repro.guard() as guard, warnings.catch_warnings():
        warnings.simplefilter("error", CoverageWarning)
        results = function(*args)
    return results, [each.call for each in guard.reroutes if each.backend == "split"]


def copies(args, wide=False):
    def copy(x):
        dtype = torch.float64 if wide and x.is_floating_point() else x.dtype
        return torch.empty_strided(x.shape, x.stride(), dtype=dtype).copy_(x)

    return tree_map_only(torch.Tensor, copy, args)


def assert_close(got, expected):
    for x, y in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if x.is_floating_point():
            size = float(y.detach().nan_to_num(0, 0, 0).abs().max()) if y.numel() else 0
            close = CLOSE[x.dtype]
            torch.testing.assert_close(x.double(), y.double(), rtol=close, atol=close * size, equal_nan=True)
        else:
            assert torch.equal(x, y)


def assert_split(function, *args, calls=1, limit=2048):
    """It is split, is as right as float64 says, and has torch's dtypes and strides."""
    got, split = guarded(function, *copies(args), limit=limit)
    assert len(split) >= calls
    assert_close(got, function(*copies(args, wide=True)))
    for x, y in zip(tree_leaves(got), tree_leaves(function(*copies(args))), strict=True):
        assert x.dtype == y.dtype
        assert all(
            a == b for a, b, n in zip(x.stride(), y.stride(), x.shape, strict=True) if n > 1 and x.numel()
        )


def with_gradients(function, count):
    def run(*args):
        leaves = [x.requires_grad_() for x in args[:count]]
        out = function(*args)
        grad = torch.arange(out.numel()).view(out.shape).remainder(7).sub(3).to(out.dtype)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return run


def shuffled(rng, *shape, dtype=None):
    """Random values, with the dimensions in any order in memory."""
    dtype = dtype or rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16])
    return torch.empty_permuted(shape, rng.sample(range(len(shape)), len(shape)), dtype=dtype).normal_()


@pytest.mark.parametrize("name", ["cumsum", "cumprod", "logcumsumexp", "cummax", "cummin"])
def test_scans(rng, name):
    shape = rng.choice([(2100,), (3, 700), (40, 9, 8), (2, 600, 2)])
    x, dim = shuffled(rng, *shape), rng.choice([shape.index(max(shape)), rng.randrange(-len(shape), 0)])
    if name == "cumprod":
        x.div_(50).add_(1)
    elif "cumm" in name:
        x.mul_(2).round_()[tuple(n * 2 // 3 for n in shape)] = math.nan
    assert_split(lambda x: getattr(torch, name)(x, dim), x)


def test_scans_of_integers_in_place_and_into_out(rng):
    x = torch.randn(2, 1500)
    assert_split(lambda x: x.cumsum(1), x > 0)
    assert_split(lambda x: x.cumsum(1, dtype=torch.int32), (x * 9).to(torch.int8))
    assert_split(lambda x: x.cumsum(1, dtype=torch.float64), x.bfloat16())
    assert_split(lambda x: torch.cumsum(x, 1, out=torch.empty(0).double()), x)
    for dim in (0, 1):
        assert_split(lambda x, dim=dim: (x.cumsum_(dim), x), x)
        assert_split(lambda x, dim=dim: torch.cumsum(x, dim, out=x.new_empty(0)), x)
        assert_split(lambda x, dim=dim: torch.cummax(x, dim, out=(x.new_empty(0), torch.empty(0).long())), x)
    assert_split(with_gradients(lambda x: x.cumsum(1), 1), x, calls=1)


def test_ranges(rng):
    count, start = rng.randint(2100, 3000), rng.randint(-50, 50)
    step, dtype = rng.choice([1, 3, -2]), rng.choice([torch.float32, torch.float64, torch.bfloat16])
    for make in (
        lambda dtype: torch.arange(count),
        lambda dtype: torch.arange(2**60, 2**60 + step * count + 1, step),
        lambda dtype: torch.arange(start + 0.5, start + step * count / 10, step / 10, dtype=dtype),
        lambda dtype: torch.arange(start, start + step * count, step, out=torch.empty(2 * count)[::2]),
        lambda dtype: torch.linspace(start, step, count, dtype=dtype),
        lambda dtype: torch.logspace(-2, step, count, base=3, dtype=dtype),
    ):
        got, split = guarded(make, dtype)
        assert split and got.dtype == make(dtype).dtype
        assert_close(got, make(torch.float64))
    assert guarded(torch.linspace, start, step, count)[0][[0, -1]].tolist() == [start, step]


def test_the_gradient_of_an_embedding(rng):
    rows, features, count = rng.choice([(1100, 2, 9), (5, 3, 400), (40, 60, 50), (2, 1100, 3)])
    index = torch.randint(rows, (3, count), dtype=rng.choice([torch.int32, torch.int64]))
    options = {"padding_idx": rng.choice([None, 1]), "scale_grad_by_freq": rng.random() < 0.5}
    weight = torch.randn(rows, features, dtype=rng.choice([torch.float32, torch.float64]))
    assert_split(with_gradients(lambda w: F.embedding(index, w, **options), 1), weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_gradients_of_an_embedding_bag(rng, mode):
    rows, features, count = rng.choice([(1100, 2, 30), (7, 3, 200), (40, 60, 50)])
    index, last = torch.randint(rows, (count,)), rng.random() < 0.5
    offsets = torch.tensor([0, *sorted(rng.choices(range(count), k=8)), *[count] * last])
    options = {"mode": mode, "padding_idx": rng.choice([None, 1]), "include_last_offset": last}

    def bag(weight, factors=None):
        return F.embedding_bag(index, weight, offsets, per_sample_weights=factors, **options)

    args = [torch.randn(rows, features), *[torch.randn(count)] * (mode == "sum")]
    assert_split(with_gradients(bag, len(args)), *args, calls=len(args))


def test_triangles_sorts_and_nonzero(rng):
    x, diagonal = shuffled(rng, *rng.choice([(50, 47), (3, 20, 41), (2, 2, 600)])), rng.randint(-9, 9)
    assert_split(lambda x: x.tril(diagonal), x)
    assert_split(lambda x: (x.triu_(diagonal), x), x)
    assert_split(lambda x: (x > 1).nonzero(), x)
    assert_split(lambda x: (x[x > 1], (x > 99).nonzero()), x)
    x, dim = shuffled(rng, 13, 14, 15, dtype=torch.float32), rng.randrange(-3, 3)
    assert_split(
        lambda x: (x.sort(dim, True), x.topk(3, dim), x.kthvalue(2, dim), x.median(dim, True)), x, calls=4
    )


def test_grid_sample(rng):
    rank = rng.choice([2, 3])
    x = torch.randn(2, 5, *[4] * rank)
    grid = torch.rand(2, *[(17, 7)[rank - 2]] * rank, rank) * 2.4 - 1.2
    options = {
        "padding_mode": rng.choice(["zeros", "border", "reflection"]),
        "align_corners": rng.random() < 0.5,
    }
    assert_split(with_gradients(lambda *args: F.grid_sample(*args, **options), 2), x, grid, calls=2)


MODULES = (
    "attention",
    "embedding",
    "grid_sample",
    "indexing",
    "nonzero",
    "ranges",
    "scan",
    "sorting",
    "triangles",
)
DRAWN = [
    (each, like)
    for each in operations_like("")
    for like in each.draws.names
    if each.draws.sketch.__module__.split(".")[2] in MODULES
]


@pytest.mark.parametrize(("operation", "like"), DRAWN, ids=[like for _, like in DRAWN])
def test_a_drawn_call_passes_its_check_and_a_spoiled_one_does_not(operation, like, device, monkeypatch):
    if "attention" in like and ("cpu" in like) != (device == "cpu"):
        pytest.skip("this operator is for the other device")
    for seed in range(2):
        if seed:
            in_small_slabs(monkeypatch)
        sketch = operation.draws.draw(Guide().draw(random.Random(f"{like} {seed}")), like, device == "cuda")
        sketch = type(sketch)(**vars(sketch) | {"sizes": tuple(n % 7 + 2 for n in sketch.sizes)})
        call = call_of(sketch)
        assert is_valid(sketch) and operation.draws.cost(call, True) > 0 and operation.draws.measures(call)
        task = inputs_of(setup_of(sketch), torch.device(device))
        before = effects.snapshot(task)
        outputs = effects.outputs(task, operation.by_torch(task))
        try:
            assert checking.check(before, outputs).ok, call
        except repro.oracle.CannotCheck as error:
            assert "own kernel" in str(error) and device == "cpu"
            pytest.skip(f"on a CPU, {error}")
        if outputs[0].numel():
            outputs[0][(-1,) * outputs[0].dim()] += 100
            assert not checking.check(before, outputs).ok, call


@pytest.mark.parametrize(("operation", "like"), DRAWN, ids=[like for _, like in DRAWN])
def test_neither_a_split_nor_a_check_keeps_a_tensor_alive(operation, like, monkeypatch):
    """A large tensor must not wait for the garbage collector."""
    if "attention" in like and "cpu" not in like:
        pytest.skip("this operator is for the other device")
    in_small_slabs(monkeypatch)
    sketch = operation.draws.draw(Guide().draw(random.Random(like)), like, False)
    sketch = type(sketch)(**vars(sketch) | {"sizes": tuple(n % 3 + 2 for n in sketch.sizes)})

    def run():
        task = inputs_of(setup_of(sketch), torch.device("cpu"))
        before = effects.snapshot(task)
        with contextlib.suppress(Declined), ops.override(limit=1024):
            operation.split(effects.snapshot(task))
        outputs = effects.outputs(task, operation.by_torch(task))
        with contextlib.suppress(repro.oracle.CannotCheck):
            checking.check(before, outputs)
        return [weakref.ref(x) for x in tree_leaves([*task.args.values(), *outputs]) if torch.is_tensor(x)]

    run()  # imports keep the frames that caused them
    gc.disable()
    try:
        assert not [x.shape for each in run() if (x := each()) is not None]
    finally:
        gc.enable()
