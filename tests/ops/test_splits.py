"""Attention, scans, ranges, indexing and embeddings: split under a small limit, against float64."""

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
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

import repro
from repro import ops
from repro.hunt.guide import Guide
from repro.intercept.state import CoverageWarning, WrongResultWarning, state
from repro.ops import attention
from repro.runtime import slices
from repro.runtime.operation import Declined, Task, operations
from repro.runtime.settings import Overrides
from repro.system.loaded import Stack
from tests.marks import slow

aten = torch.ops.aten
H100 = Stack(torch="2.11.0", cudnn="9.19.0", gpu="a pretend H100", capability=(9, 0))
CLOSE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}


@pytest.fixture(params=range(int(os.environ.get("REPRO_SEEDS", 2))))
def rng(request, device):
    torch.manual_seed(request.param)
    with torch.device(device):
        yield random.Random(request.param)
    state.warned.clear()
    state.guarded_backward = ()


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


def attention_inputs(rng, masked, grouped=True, dtype=None):
    dtype = dtype or rng.choice([torch.float32, torch.float64, torch.bfloat16])
    batch, heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 2) if grouped else 1
    queries, keys = rng.sample([rng.randint(129, 150), rng.randint(20, 70)], 2)
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    q, k, v = (
        torch.empty_permuted((batch, *sizes, 32), order, dtype=dtype).normal_()
        for sizes in ((heads * group, queries), (heads, keys), (heads, keys))
    )
    mask = None
    if masked:
        shape = [rng.choice([1, n]) for n in (batch, heads * group, queries)]
        mask = torch.randn(*shape, keys, dtype=dtype)
        mask[torch.rand(mask.shape) < 0.3] = -math.inf
        mask[..., : keys // 2] = -math.inf  # so that some blocks, and some causal rows, see nothing
    return q, k, v, mask


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("device", ["cpu"])
def test_attention_on_a_cpu(rng, masked):
    causal = rng.random() < 0.5 and not (masked and torch.__version__ >= "2.14")  # which refuses both at once
    options = {"is_causal": causal, "scale": rng.choice([None, 0.3]), "enable_gqa": True}

    def attend(q, k, v, mask):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, mask, **options)

    q, k, v, mask = attention_inputs(rng, masked, grouped=torch.__version__ >= "2.9")
    assert_split(with_gradients(attend, 3), q, k, v, mask, calls=2, limit=max(q.numel(), k.numel()))


def plain_attention(q, k, v, mask, shift):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + (0 if mask is None else mask)
    if shift is not None:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(shift + 1) > 0, -math.inf)
    return aten._safe_softmax(scores, -1) @ v, scores.logsumexp(-1).nan_to_num(0, 0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("mask", ["none", "causal", "given", "causal and given"])
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_on_a_gpu(rng, backend, mask):
    if ("given" in mask and backend == "FLASH") or ("and" in mask and backend == "CUDNN"):
        pytest.skip("this kernel takes no such mask")
    dtype = rng.choice([torch.bfloat16, torch.float16, *[torch.float32] * (backend == "EFFICIENT")])
    q, k, v, bias = attention_inputs(rng, "given" in mask, backend != "EFFICIENT", dtype)
    causal, count = "causal" in mask, 3 + (backend == "EFFICIENT" and "given" in mask)
    if causal:  # flash takes only a square, and kernels differ on a query that sees no key
        q, k, v = (x[:, :, : min(q.shape[2], k.shape[2])].repeat(1, 1, 2, 1) for x in (q, k, v))
        bias = None if bias is None else q.new_empty(q.shape[2], q.shape[2]).normal_()

    def attend(q, k, v, bias):
        if q.dtype is torch.float64:
            return plain_attention(q, k, v, bias, 0 if causal else None)[0]
        if causal and bias is not None:
            return fused("efficient", causal)(q, k, v, bias)
        with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
            grouped = q.shape[1] > k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)

    assert_split(with_gradients(attend, count), q, k, v, bias, calls=2, limit=max(q.numel(), k.numel()))


@pytest.fixture
def simulated_gpu_kernels():
    """Stand-ins on the CPU for the three CUDA operators, which insist on what their source insists on."""

    def shift_of(name, args):
        return (args.key.shape[2] - args.query.shape[2]) * ("flash" in name) if args.is_causal else None

    def kernel_of(name):
        own = attention.signature.of(f"aten.{name}")

        def kernel(*positional, **keywords):
            args = own.bind(positional, keywords)
            q, k, v, mask = (args.get(each) for each in ("query", "key", "value", "attn_bias"))
            results = operation.allocate(task := Task(f"aten.{name}", args), operation.on_meta(task))
            if mask is not None and "efficient" in name:
                assert mask.shape[:2] == q.shape[:2] and mask.stride(-1) == 1 and mask.data_ptr() % 16 == 0
                assert not any(step % 8 for step in mask.stride()[:-1])
            out, lse = plain_attention(q, k, v, mask, shift_of(name, args))
            if "backward" not in name:
                results[0].copy_(out)
                attention._unpadded(results[1].fill_(math.inf), q.shape[2]).copy_(lse)
                return tuple(results)
            assert args.logsumexp.is_contiguous() and args.max_k in (None, k.shape[2])
            assert args.logsumexp.shape[2] == q.shape[2] + -q.shape[2] % 32 * ("efficient" in name)
            formula = attention._Attention(Task(name, args), attention.Kernel(budget=2**30), plain=True)
            attention.split(formula.axes(), formula.kernel, results)
            if "cudnn" in name and mask is not None and k.shape[2] % 128 in nan_at:
                results[0].fill_(math.nan)  # a simulated #196678
            return tuple(results)

        return kernel

    operation, nan_at = attention.Attention(), {64}
    library = torch.library.Library("aten", "IMPL")
    for backend in ("flash", "efficient", "cudnn"):
        for way in ("", "_backward"):
            name = f"_scaled_dot_product_{backend}_attention{way}"
            library.impl(name, kernel_of(name), "CPU")
    yield nan_at
    library._destroy()


def fused(backend, causal):
    def attend(q, k, v, mask):
        if backend == "flash":
            return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal)[0]
        if backend == "efficient":
            mask = F.pad(mask, (0, -k.shape[2] % 16))[..., : k.shape[2]].expand(*q.shape[:3], -1)
        return getattr(aten, f"_scaled_dot_product_{backend}_attention")(q, k, v, mask, True, 0.0, causal)[0]

    return attend


@pytest.mark.parametrize("backend", [slow("flash"), "efficient", slow("cudnn")])
def test_the_gpu_attention_operators_on_simulated_kernels(simulated_gpu_kernels, backend):
    for seed in range(2):
        torch.manual_seed(seed)
        rng, causal = random.Random(seed), bool(seed)
        args = attention_inputs(rng, backend != "flash", backend != "efficient", torch.float32)
        shift = (args[1].shape[2] - args[0].shape[2]) * (backend == "flash") if causal else None
        count, limit = 3 + (backend == "efficient"), max(x.numel() for x in args[:2])
        got, split = guarded(with_gradients(fused(backend, causal), count), *copies(args), limit=limit)
        plain = with_gradients(lambda *args, shift=shift: plain_attention(*args, shift)[0], count)
        assert len(split) == 2
        assert_close(got, plain(*copies(args, wide=True)))


@pytest.mark.parametrize("keys", [192, 100])
def test_a_simulated_nan_gradient_is_mended_by_its_rule_or_else_by_verify(simulated_gpu_kernels, keys):
    simulated_gpu_kernels.add(100)
    args = [*torch.randn(3, 1, 1, keys, 8), torch.zeros(1, 1, keys, keys)]
    expected = with_gradients(lambda *args: plain_attention(*args, None)[0], 3)(*copies(args, wide=True))
    run = with_gradients(fused("cudnn", False), 3)
    assert run(*copies(args))[1].isnan().all()
    with ops.override(stack=H100), repro.guard(verify=keys == 100) as guard, warnings.catch_warnings():
        warnings.simplefilter("ignore", WrongResultWarning)
        for _ in range(2):
            assert_close(run(*copies(args)), expected)
    assert [each.rule for each in guard.reroutes] == ["verify" if keys == 100 else "attention-half-tile"]


def test_attention_with_dropout_is_declined_and_a_broadcast_mask_is_not_large(simulated_gpu_kernels):
    q = torch.randn(1, 2, 64, 8)
    mask = torch.zeros(64).expand(1, 2, 64, 64)
    assert not guarded(aten._scaled_dot_product_efficient_attention, q, q, q, mask, True)[1]
    with pytest.raises(CoverageWarning, match="dropout"):
        guarded(aten._scaled_dot_product_efficient_attention, q, q, q, mask.contiguous(), True, 0.1)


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


def test_a_row_that_cannot_be_cut_warns():
    with pytest.raises(CoverageWarning, match="sort"):
        guarded(torch.sort, torch.randn(3000))


MODULES = (
    "attention",
    "scan",
    "ranges",
    "indexing",
    "embedding",
    "sorting",
    "triangles",
    "grid_sample",
    "nonzero",
)
DRAWN = [
    (each, like)
    for each in operations
    if type(each).__module__.rpartition(".")[2] in MODULES
    for like in each.signatures
]


@pytest.mark.parametrize(("operation", "like"), DRAWN, ids=[like for _, like in DRAWN])
def test_a_drawn_call_passes_its_check_and_a_spoiled_one_does_not(operation, like, device, monkeypatch):
    if "attention" in like and ("cpu" in like) != (device == "cpu"):
        pytest.skip("this operator is for the other device")
    for seed in range(2):
        if seed:  # on slices
            monkeypatch.setattr(slices, "SMALL", 4)
            monkeypatch.setattr(slices, "overrides", lambda: Overrides(limit=1024))
        sketch = operation.draw(Guide().draw(random.Random(f"{like} {seed}")), like, device == "cuda")
        sketch = type(sketch)(**vars(sketch) | {"sizes": tuple(n % 7 + 2 for n in sketch.sizes)})
        call = operation.build(sketch)
        assert operation.accepts(call) and operation.cost(call, True) > 0 and operation.measures(call)
        task = Task(call.op, operation.inputs(call, torch.device(device), seed, {}))
        before = operation.snapshot(task)
        outputs = operation.outputs(task, operation.by_torch(task))
        try:
            assert operation.check(before, outputs).ok, call
        except repro.oracle.CannotCheck as error:
            assert "own kernel" in str(error) and device == "cpu"
            pytest.skip(f"on a CPU, {error}")
        if outputs[0].numel():
            outputs[0][(-1,) * outputs[0].dim()] += 100
            assert not operation.check(before, outputs).ok, call


@pytest.mark.parametrize(("operation", "like"), DRAWN, ids=[like for _, like in DRAWN])
def test_neither_a_split_nor_a_check_keeps_a_tensor_alive(operation, like, monkeypatch):
    """A large tensor must not wait for the garbage collector."""
    if "attention" in like and "cpu" not in like:
        pytest.skip("this operator is for the other device")
    monkeypatch.setattr(slices, "SMALL", 4)
    sketch = operation.draw(Guide().draw(random.Random(like)), like, False)
    call = operation.build(type(sketch)(**vars(sketch) | {"sizes": tuple(n % 3 + 2 for n in sketch.sizes)}))

    def run():
        task = Task(call.op, operation.inputs(call, torch.device("cpu"), 0, {}))
        before = operation.snapshot(task)
        with contextlib.suppress(Declined), ops.override(limit=1024):
            operation.split(operation.snapshot(task))
        outputs = operation.outputs(task, operation.by_torch(task))
        with contextlib.suppress(repro.oracle.CannotCheck):
            operation.check(before, outputs)
        return [weakref.ref(x) for x in tree_leaves([*task.args.values(), *outputs]) if torch.is_tensor(x)]

    run()  # imports keep the frames that caused them
    gc.disable()
    try:
        assert not [x.shape for each in run() if (x := each()) is not None]
    finally:
        gc.enable()
