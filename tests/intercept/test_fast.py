"""What fast=True takes of the calls that only move memory. Here small tensors count as large ones."""

import contextlib
import copy
import math
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import repro
from repro.intercept import routing, shortcuts
from repro.ops.attention import wide as wide_attention
from repro.records import Args
from repro.runtime import planner
from tests.csrc.views import FLOATS, any_layout, randn
from tests.intercept.conftest import large_from

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    with large_from(256, monkeypatch):
        yield


def taken(guard):
    assert all(
        each.backend == "native" and each.rule in (None, "batch-norm-half-sum") for each in guard.reroutes
    )
    return {each.call.partition(" ")[0] for each in guard.reroutes}


def assert_like(got, expected, **tolerances):
    torch.testing.assert_close(got, expected, **tolerances)
    assert [x.stride() for x in got] == [x.stride() for x in expected]


LAYERS = {
    "group_norm": lambda: nn.GroupNorm(4, 8),
    "instance_norm": lambda: nn.InstanceNorm3d(8, affine=True, track_running_stats=True),
    "instance_norm-bare": lambda: nn.InstanceNorm3d(8),
    "batch_norm": lambda: nn.BatchNorm3d(8),
    "batch_norm-eval": lambda: nn.BatchNorm3d(8).eval(),
    "constant_pad": lambda: nn.ConstantPad3d((1, 2, -1, 1, 2, 0), 0.5),
    "replication_pad": lambda: nn.ReplicationPad3d((1, 1, 1, 1, 2, 0)),
    "reflection_pad": lambda: nn.ReflectionPad3d(2),
    "upsample_nearest": lambda: nn.Upsample(scale_factor=(1, 2, 2)),
    "upsample_nearest_exact": lambda: nn.Upsample(scale_factor=2, mode="nearest-exact"),
    "upsample_trilinear": lambda: nn.Upsample((4, 9, 11), mode="trilinear"),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("layout", ["first", "last", "sliced"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_layer_trains_as_in_torch(device, name, layout, dtype):
    """cuDNN's batch norm takes float16 beside float32 parameters, and torch's own takes the rest."""
    layer = LAYERS[name]().to(
        device, torch.float32 if dtype is torch.float16 and "group" not in name else dtype
    )
    for tensor in layer.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    x = randn([2, 8, 3, 5, 6], dtype, device, layout).requires_grad_()

    def forward(layer):
        y = layer(x)
        grad = torch.empty_like(y).copy_((torch.arange(y.numel()) % 7 - 3).view(y.shape) / 4)
        return lambda: [y, *layer.buffers(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)]

    expected = forward(copy.deepcopy(layer))()
    with repro.guard(fast=True) as guard:
        got, later = forward(copy.deepcopy(layer))(), forward(layer)
    gap = 1e-4 if dtype is torch.float32 else 16 * torch.finfo(dtype).eps
    assert_like(got, expected, rtol=gap, atol=gap)
    assert_like(later(), expected, rtol=gap, atol=gap)  # torch's backward pass, from our statistics
    word = name.partition("-")[0].replace("instance", "batch")
    assert len([each for each in taken(guard) if word in each]) == 1 + (word != "constant_pad")


@pytest.mark.parametrize("layout", ["first", "last"])
def test_images_keep_torch_s_layouts(device, layout):
    x = randn([2, 8, 5, 6], torch.float32, device, layout).requires_grad_()

    def results():
        ys = [F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "replicate", "reflect")]
        ys += [
            F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear")
        ]
        ys += [F.pad(x, (0, 0, 0, 0), mode) for mode in ("constant", "replicate")]
        ys += [F.pad(x, (-1, 0)), F.pad(x, (1,) * 6, "replicate"), F.group_norm(x, 2), F.normalize(x)]
        return [*ys, *(torch.autograd.grad(y, x, y.detach().sin())[0] for y in ys)]

    expected = results()
    with repro.guard(fast=True) as guard:
        assert_like(results(), expected, rtol=1e-4, atol=1e-4)
    assert {"linalg_vector_norm", "reflection_pad2d_backward", "upsample_bilinear2d"} <= taken(guard)


def test_copies_and_arithmetic_give_torch_s_bits_and_strides(device):
    rng = random.Random(0)

    def draw(shape, layout, broadcasts=False):
        if broadcasts and rng.random() < 0.5:
            shape = [rng.choice([1, n]) for n in shape[rng.randrange(len(shape)) :]]
        return randn(shape, rng.choice([dtype, dtype, rng.choice(FLOATS)]), device, any_layout(rng, layout))

    calls = []
    for _ in range(60):
        shape = [rng.choice([1, 2]), rng.choice([1, 3, 40]), *rng.choices([1, 2, 5], k=rng.randint(0, 2)), 36]
        dtype, layout, op = rng.choice(FLOATS), any_layout(rng), rng.choice(["add", "sub", "mul", "div"])
        a, b, dim = draw(shape, layout), draw(shape, rng.choice([layout, "last"]), True), rng.randrange(-2, 2)
        calls += [
            lambda a=a, b=b, op=op: getattr(torch, op)(a, b),
            lambda a=a, b=b, op=op: getattr(torch, op)(b, a),
            lambda a=a, b=b, op=op: getattr(a.clone(), f"{op}_")(b),
            lambda a=a, b=b: torch.empty_like(a).copy_(b),
            lambda a=a, b=b, dim=dim: torch.cat([a, b.expand_as(a), a.narrow(dim, 0, 1)], dim),
        ]
    expected = [call() for call in calls]
    with repro.guard(fast=True) as guard:
        got = [call() for call in calls]
    assert_like(got, expected, rtol=0, atol=0)
    assert {"add.Tensor", "mul_.Tensor", "div.Tensor", "sub.Tensor", "copy_", "cat"} <= taken(guard)


def test_rare_operands_and_bad_calls_behave_as_in_torch(device):
    x, row = torch.randn(8, 64, device=device), torch.randn(64, device=device)
    calls = [
        lambda: torch.empty_like(x).copy_(torch._neg_view(x.double())),
        lambda: torch.empty(8, 64).copy_(x.half()),
        lambda: x.add(row, alpha=3) * torch.tensor(2.0) / 3,
        lambda: x.long() + row,
        lambda: torch.cat([x, x.new_empty(0), x.half()]),
        lambda: (x.norm(dim=0), x.norm(3, dim=0), x.norm(), x.half().norm(dim=1, dtype=torch.float32)),
        lambda: x + row[:5],
        lambda: row.clone().add_(x),
        lambda: row.expand(8, 64).mul_(row.clone()),
        lambda: row.expand(8, 64).copy_(x.half()),
        lambda: x[1:].add_(x[:-1].view(64, 7).T),
        lambda: torch.cat([x, x[:, :40]]),
        lambda: F.pad(x, (64, 0), "reflect"),
        lambda: F.pad(x.half(), (1, 1), value=1e9),
        lambda: F.group_norm(x, 2, row.double()),
    ]

    def outcome(call):
        try:
            return call()
        except RuntimeError as error:
            return str(error)

    for call in calls:
        before = x.clone()
        expected = outcome(call)
        x.copy_(before)
        with repro.guard(fast=True):
            got = outcome(call)
        assert got == expected if isinstance(expected, str) else not torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("by_torch", [None, "conv_grad_input", "conv_grad_weight"])
@pytest.mark.parametrize("layer", [nn.Conv3d, nn.ConvTranspose3d])
def test_later_calls_of_a_kind_take_a_shortcut(device, layer, by_torch, monkeypatch):
    def select(call, *args):
        if call.stored.conv:
            return planner.Plan("torch" if call.stored.op == by_torch else "native", None, "the test says so")
        return by_prior(call, *args)

    def step(x):
        y = model(x.requires_grad_())
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], y.detach().sin())]

    by_prior, planned, on_call = planner.select, [], routing.on_call
    monkeypatch.setattr(planner, "select", select)
    monkeypatch.setattr(routing, "on_call", lambda *args: planned.append(args[0]) or on_call(*args))
    model = nn.Sequential(layer(2, 4, 3, 2, 1), nn.GroupNorm(2, 4)).to(device, torch.float64)
    first, later = (torch.randn(2, 2, 5, 6, 7, dtype=torch.float64, device=device) for _ in range(2))
    expected = step(later)
    with repro.guard(fast=True) as guard:
        step(first)
        once, seen = [each.times for each in guard.reroutes], weakref.ref(first)
        del first, planned[:]
        got = step(later)
    assert_like(got, expected)
    assert not planned and seen() is None
    assert [each.times for each in guard.reroutes] == [2 * times for times in once]
    assert sum("conv" in each.call for each in guard.reroutes) == 3 - bool(by_torch)


@pytest.mark.parametrize("name", LAYERS)
def test_a_replayed_call_needs_no_python_and_gets_its_own_tensors(device, name, monkeypatch):
    def step(model, x):
        y = torch.cat([model(x.requires_grad_())[..., 1:] * scale] * 2, 1)
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], y.detach().sin()), *model.buffers()]

    ours, scale = LAYERS[name]().to(device, torch.float64), torch.rand(8, 1, 1, 1, device=device).double()
    theirs, in_python, run = copy.deepcopy(ours), [], shortcuts.run
    monkeypatch.setattr(shortcuts, "run", lambda *args: in_python.append(args[1][0].call.op) or run(*args))
    counts = []
    for _ in range(4):
        x = torch.randn(2, 8, 5, 6, 70, dtype=torch.float64, device=device)
        expected, in_python[:] = step(theirs, x), []
        with repro.guard(fast=True) as guard:
            assert_like(step(ours, x), expected)
        counts.append({each.call: each.times for each in guard.reroutes})
    assert len(counts[0]) > 1 and counts == [counts[0]] * 4
    assert set(in_python) <= {"aten.cat", "aten.native_batch_norm_backward"}


@pytest.mark.parametrize("write", [torch.Tensor.copy_, torch.Tensor.add_])
def test_a_call_in_place_is_replayed_only_while_its_tensors_are_apart(device, write, monkeypatch):
    def written(source_of):
        torch.manual_seed(0)
        pair = torch.randn(2, 8, 80, device=device)
        return write(pair[0, :, :64], source_of(pair)[:, :64])

    sources = [lambda pair: pair[1].clone()] * 3 + [lambda pair: pair[1], lambda pair: pair[0]]
    sources += [lambda pair: torch._neg_view(pair[1].clone()), sources[0]]
    expected, run, runs, in_python = list(map(written, sources)), shortcuts.run, [], []
    monkeypatch.setattr(shortcuts, "run", lambda *args: runs.append(None) or run(*args))
    with repro.guard(fast=True, fuse=False):
        for source, right in zip(sources, expected, strict=True):
            runs.clear()
            assert torch.equal(written(source), right)
            in_python.append(bool(runs))
    assert in_python[2:5] == [False, True, True] and not in_python[-1]


def test_a_replay_tells_zeros_and_tensors_apart(device):
    x, y = (torch.randn(4, 8, 70, device=device)[..., 1:] for _ in range(2))
    with repro.guard(fast=True) as guard:
        signs = [F.pad(x, (1, 0), value=zero)[0, 0, 0].signbit().item() for zero in (0.0, 0.0, 0.0, -0.0)]
        products = [x * x, x * x, x * x, x * y]
    assert signs == [False, False, False, True] and torch.equal(products[-1], x * y)
    assert taken(guard) == {"constant_pad_nd", "mul.Tensor"}


@pytest.mark.parametrize("fast", [False, True])
def test_a_rule_on_the_gradient_costs_inference_no_planning(fast, monkeypatch):
    planned, on_call = [], routing.on_call
    monkeypatch.setattr(routing, "on_call", lambda *args: planned.append(args[0]) or on_call(*args))
    norm, x = nn.BatchNorm2d(2).half().eval(), torch.randn(1, 2, 256, 256).half()
    with repro.guard(fast=fast), torch.no_grad():
        for _ in range(3):
            norm(x)
    assert planned.count("aten::native_batch_norm") == 1


def test_only_fast_takes_arithmetic_and_checks_still_see_it():
    x, row = torch.randn(8, 64), torch.randn(64)
    with repro.guard() as plain:
        F.group_norm(x * row, 2)
    assert not plain.reroutes and not plain.summary().left
    with repro.audit() as audit, repro.guard(fast=True) as guard:
        x * row
    assert taken(guard) == {"mul.Tensor"} and audit.ok and audit.checked == 1


def test_the_summary_says_what_was_left_and_why():
    x = torch.randn(2, 4, 8, 8)
    with repro.guard(fast=True) as guard:
        for _ in range(3):
            F.group_norm(x, 2)
        F.group_norm(x[:, :, 0, :2].contiguous(), 2)
        x.add(x[0], alpha=2)
    summary = guard.summary()
    assert [each.times for each in summary.reroutes] == [3]
    left = {each.function: each.reason for each in summary.left}
    assert left == {"add.Tensor": "alpha is not 1", "native_group_norm": "it is too small to gain"}
    assert "left to torch: add.Tensor, since alpha is not 1" in str(summary)


def test_a_guard_for_each_step_plans_nothing_again_and_has_its_own_summary(monkeypatch):
    def step(*more):
        with repro.guard(fast=True) as guard:
            F.group_norm(x, 2), F.group_norm(small, 2), small * small, torch.cat([small, small])
            for call in more:
                call()
        return guard

    planned, on_call = [], routing.on_call
    monkeypatch.setattr(routing, "on_call", lambda *args: planned.append(args[0]) or on_call(*args))
    x, small = torch.randn(2, 4, 8, 8), torch.randn(2, 4, 2)
    first, other = step(), step(lambda: x.add(x[0], alpha=2))
    assert "aten::mul.Tensor" not in planned and "aten::cat" not in planned
    planned.clear()
    later, again = step(), step(lambda: x.add(x[0], alpha=2))
    assert not planned
    assert later.summary() == first.summary() != other.summary() == again.summary()
    assert [each.times for each in later.reroutes] == [1] and len(later.summary().left) == 1


def test_the_plain_guard_does_not_take_what_a_fast_one_has_settled():
    x = torch.randn(2, 4, 8, 8)
    for fast in (True, False, True):
        with repro.guard(fast=fast) as guard:
            F.group_norm(x, 2)
        assert bool(guard.reroutes) == fast


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_wide_attention_in_blocks(device, dtype, masked, monkeypatch):
    """A CPU has no efficient kernel to take the place of, so there one head is called directly."""
    monkeypatch.setattr(wide_attention, "_BLOCK", 64)
    monkeypatch.setattr(wide_attention, "_SHORTEST", 1)
    *inputs, grad = (3 * torch.randn(2, 203, 2, 4, 264, device=device)).to(dtype).permute(3, 0, 2, 1, 4)
    mask = torch.randn(203, 208, device=device).to(dtype)[:, :203] if masked else None
    if masked:
        mask[:50, :130] = mask[7] = mask[60, 1:] = -math.inf

    def both_passes(dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        y = F.scaled_dot_product_attention(*leaves, mask.to(dtype) if masked else None, scale=0.03)
        return [y, *torch.autograd.grad(y, leaves, grad.to(dtype))]

    exact = both_passes(torch.float64)
    if device == "cpu":
        head = Args(
            zip(("query", "key", "value", "grad_output"), (x[1, 1] for x in (*inputs, grad)), strict=True)
        )
        head = head.but(attn_bias=mask, scale=0.03, out=torch.empty_like(head.query))
        got = [head.out, *wide_attention.gradients(head.but(logsumexp=wide_attention.attend(head, head.out)))]
        exact = [x[1, 1] for x in exact]
    else:
        with repro.guard(fast=True) as guard:
            got = both_passes(dtype)
        assert len([each for each in taken(guard) if "efficient_attention" in each]) == 2
        assert [x.stride() for x in got] == [x.stride() for x in both_passes(dtype)]
    for x, y in zip(got, exact, strict=True):
        assert (x - y).norm() < torch.finfo(dtype).eps * y.norm()


def test_compiled_code_folds_padding_and_takes_group_statistics(device):
    from torch._inductor.utils import run_and_get_code

    norm, conv = nn.GroupNorm(2, 4).to(device), nn.Conv3d(4, 4, 3).to(device)

    def block(x):
        y = conv(F.pad(F.silu(norm(x)), (1, 1, 1, 2, 2, 0)))
        seen = F.pad(x, (1,) * 6)
        return y, conv(seen), seen, conv(F.pad(x, (1,) * 6, value=1.0))

    x = torch.randn(2, 4, 3, 6, 8, device=device)
    x[0] = 5  # no variance at all
    with torch.no_grad(), repro.guard(fast=True), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        got, (code,) = run_and_get_code(torch.compile(block, fullgraph=True), x)
        assert_like(got, block(x), rtol=1e-4, atol=1e-4)
    assert "group_statistics.default(" in code and code.count("padding=(0, 1, 1)") == 1


def test_no_function_of_torch_is_replaced():
    before = dict(vars(F))
    with repro.guard(fast=True):
        assert vars(F) == before
        assert pickle.loads(pickle.dumps(F.normalize)) is before["normalize"]


@pytest.mark.parametrize("function", ["normalize", "instance_norm"])
@pytest.mark.parametrize("guarded", ["forward", "backward"])
def test_a_checkpoint_may_be_recomputed_on_the_other_side_of_the_with(device, function, guarded):
    x, grad = torch.randn(2, 2, 8, 5, 16, device=device)
    [expected] = torch.autograd.grad(getattr(F, function)(x.requires_grad_()), x, grad)
    with repro.guard(fast=True) if guarded == "forward" else contextlib.nullcontext():
        y = checkpoint(lambda x: getattr(F, function)(x), x, use_reentrant=False)
    with repro.guard(fast=True) if guarded == "backward" else contextlib.nullcontext():
        [got] = torch.autograd.grad(y, x, grad)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
