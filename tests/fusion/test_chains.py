"""What is fused into which kernels, and how right it is."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import repro
from repro.fusion import compiler, engine, launches, plans
from repro.intercept import fusing as wiring
from repro.ops.fusible import folding, pointwise
from tests.fusion.conftest import fusing, is_pending, ours

pytestmark = pytest.mark.native


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def planned(monkeypatch):
    """The launches of the plans that are made. A plan is made once, so each test has sizes of its own."""
    found, kernel = [], launches.Loops.kernel
    monkeypatch.setattr(
        launches.Loops, "kernel", lambda loops, *args: found.append(loops) or kernel(loops, *args)
    )
    return found


def channel_norm(x, gamma):
    return F.silu(F.normalize(x.float(), dim=1).to(x.dtype) * 4 * gamma)


def error(got, exact):
    return float((got.detach().cpu().double() - exact).norm() / exact.norm())


def test_a_hand_written_norm_and_its_padding_take_one_pass(device, planned):
    x = torch.randn(1, 32, 18, 14, device=device).bfloat16().contiguous(memory_format=torch.channels_last)
    gamma = torch.randn(32, 1, 1, device=device).bfloat16()
    with fusing(device) as guard:
        channel_norm(ours(x)[..., :2], gamma), planned.clear()  # for the self-tests
        y = F.pad(channel_norm(ours(x), gamma), (1, 1, 1, 1))
        assert is_pending(y)
    (reads,) = [each for each in planned if len(each.accesses) > 1]
    assert reads.has_row and reads.width == 8
    assert "linalg_vector_norm, clamp_min, div, to_copy, mul, mul, silu, constant_pad_nd" in str(
        guard.summary()
    )
    exact = F.pad(channel_norm(x.cpu().double(), gamma.cpu().double()), (1, 1, 1, 1))
    assert error(y, exact) < 1.1 * error(F.pad(channel_norm(x, gamma), (1, 1, 1, 1)), exact)


def test_a_new_size_needs_no_new_kernel(device):
    model = nn.Sequential(nn.GroupNorm(4, 16), nn.SiLU(), nn.ZeroPad2d(1)).to(device, torch.bfloat16)
    counts = []
    with torch.no_grad(), fusing(device):
        for size in (40, 48, 72):
            model(ours(torch.randn(1, 16, size, size + 8, device=device).bfloat16())).data_ptr()
            counts.append(compiler.function_for.cache_info().misses)
    assert len(set(counts)) == 1


def test_the_summary_says_what_ended_a_chain(device):
    x = torch.randn(16, 16, device=device)
    with fusing(device) as guard:
        for _ in range(3):
            (ours(x) * 2).relu() @ x
    assert "3 × fused: mul, relu\n    ended by mm" in str(guard.summary())


def test_a_pending_value_keeps_no_more_memory_alive_than_its_own(device):
    x = torch.randn(16, 16, device=device)
    with fusing(device):
        same, more = ours(x) * 2, ours(x) + ours(x)
        ours(x).cumsum(0)
        assert is_pending(same) and not is_pending(more)


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        convolutions = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(3)]
        self.layers = nn.Sequential(
            convolutions[0], norm(), nn.LeakyReLU(inplace=True), convolutions[1], norm()
        )
        self.up = nn.Sequential(nn.SiLU(), nn.Upsample(scale_factor=2), convolutions[2])

    def forward(self, x):
        return self.up(self.layers(x) + x)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(16),
    "instance": lambda: nn.InstanceNorm2d(16, affine=True, track_running_stats=True),
    "group": lambda: nn.GroupNorm(4, 16),
    "layer": lambda: nn.LayerNorm(24),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", NORMS)
def test_training_is_as_close_to_float64_as_torchs(device, name, dtype):
    def step(model, x):
        y = model(x.requires_grad_())
        gradients = torch.autograd.grad(y.float().square().sum() / 100, [x, *model.parameters()])
        return [y, gradients[0], torch.cat([each.flatten() for each in gradients[1:]]), *model.buffers()]

    model, x = Block(NORMS[name]).to(dtype), torch.randn(4, 16, 20, 24).to(dtype)
    exact = step(copy.deepcopy(model).double(), x.double())
    theirs = step(copy.deepcopy(model).to(device), x.to(device))
    with fusing(device) as guard:
        got = step(model.to(device), x.to(device))
    assert "_norm_backward" in str(guard.summary().fused)
    for mine, eager, right in zip(got, theirs, exact, strict=True):
        assert mine.stride() == eager.stride() and mine.dtype == eager.dtype
        if mine.is_floating_point():
            assert (
                error(mine, right.detach()) < 1.5 * error(eager, right.detach()) + torch.finfo(dtype).eps / 4
            )


def test_a_large_mean_costs_a_norm_no_digits(device):
    x = torch.randn(2, 8, 64, 64, device=device) + 1e4
    x[:, :, 0, 0] = 0
    with fusing(device):
        assert is_pending(y := F.instance_norm(ours(x)))
    assert error(y, F.instance_norm(x.cpu().double())) < 1e-6


def test_an_upsampling_is_folded_into_the_convolution_after_it(device, planned):
    x, conv = torch.randn(2, 8, 11, 13, device=device), nn.Conv2d(8, 16, 3, padding=1).to(device)
    with torch.no_grad(), fusing(device):
        y = conv(F.interpolate(ours(x), scale_factor=2).half().float())
    assert not [each for each in planned if each.sizes and torch.Size(each.sizes).numel() == 4 * x.numel()]
    assert (
        error(y, conv.cpu().double()(F.interpolate(x.cpu().half().double(), scale_factor=2)).detach()) < 1e-3
    )


@pytest.mark.parametrize("mode", ["constant", "replicate"])
@pytest.mark.parametrize(
    ("batch", "frames", "padding"), [(1, 1, 2), (2, 2, 2), (2, 4, 2), (1, 2, 1), (1, 3, 1)]
)
def test_a_convolution_skips_the_taps_on_causal_padding(device, monkeypatch, mode, batch, frames, padding):
    monkeypatch.setattr(folding, "_PASS", 0)
    monkeypatch.setattr(folding, "_LEAST_SAVED", 0)
    x, conv = torch.randn(batch, 8, frames, 9, 10, device=device), nn.Conv3d(8, 16, 3).to(device)

    def run(x, conv):
        return conv(F.pad(x.relu(), (1, 1, 1, 1, padding, 0), mode).to(conv.weight.dtype))

    filters, shortened = [], folding._shortened
    monkeypatch.setattr(folding, "_shortened", lambda *args: filters.append(args[2]) or shortened(*args))
    with torch.no_grad(), fusing(device):
        y = run(ours(x.half()), conv)
    exact = run(x.cpu().half(), conv.cpu().double()).detach()
    assert filters == list(range(padding, 0, -1))[: y.shape[2]]
    assert y.stride() == exact.stride() and error(y, exact) < 1e-3


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 1,
        lambda x: x[:, :, 1:],
        lambda x: x.transpose(2, 3),
        lambda x: x.view(1, 8, 9, 5, 12),
        lambda x: x.index_fill_(2, torch.tensor([0], device=x.device), 1.0),
        lambda x: F.pad(x, (0, 0, 0, 0, 1, 0), value=1.0),
    ],
)
def test_padding_that_has_changed_is_not_skipped(device, monkeypatch, change):
    monkeypatch.setattr(folding, "_PASS", 0)
    monkeypatch.setattr(folding, "_LEAST_SAVED", 0)
    x, conv = torch.randn(1, 8, 3, 9, 12, device=device), nn.Conv3d(8, 8, 3).to(device)
    with torch.no_grad(), fusing(device):
        y = conv(change(F.pad(ours(x), (0, 0, 0, 0, 2, 0))))
    assert error(y, conv.cpu().double()(change(F.pad(x.cpu().double(), (0, 0, 0, 0, 2, 0)))).detach()) < 1e-3


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("function", [F.pixel_shuffle, F.pixel_unshuffle])
def test_a_pixel_shuffle_has_torchs_layout(device, function, layout):
    x = torch.randn(2, 36, 6, 12, device=device).contiguous(memory_format=layout)
    with fusing(device):
        assert is_pending(y := function(ours(x), 3))
    assert y.stride() == function(x, 3).stride() and torch.equal(y, function(x, 3))


def test_a_formula_with_other_bits_is_not_used(device, monkeypatch):
    monkeypatch.setitem(
        engine.writers, "aten.cos", lambda *args: pointwise._write(["sin(input + 1.5707963)"], *args)
    )
    x = torch.randn(19, 16, device=device)
    with fusing(device):
        assert not is_pending(y := ours(x).cos())
    assert torch.equal(y, x.cos())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_usual_operators_pass_the_self_test(dtype):
    functions = (
        F.silu,
        F.gelu,
        F.relu,
        F.leaky_relu,
        F.mish,
        torch.sigmoid,
        torch.tanh,
        lambda x: x / (x + 3),
    )
    with fusing("cuda"):
        assert all(
            is_pending(each(ours(torch.ones(16, 16, device="cuda", dtype=dtype)))) for each in functions
        )


@pytest.fixture
def simulated_fault(monkeypatch):
    """A simulated fault: each load of a new plan starts one element late."""
    lowered = plans.pieces_of

    def wrong(*args):
        pieces = lowered(*args)
        for piece in (each for each in pieces if each.numel < 2**14):
            load = piece.terms[0].access
            piece.terms[0] = plans.Load(load._replace(address=load.address._replace(offset=1)))
        return pieces

    monkeypatch.setattr(plans, "pieces_of", wrong)
    monkeypatch.setattr(wiring, "_turn_off", lambda reason: None)


def test_an_audit_judges_fused_results(device, tmp_path):
    model = Block(NORMS["group"]).to(device, torch.bfloat16)
    with fusing(device) as guard, repro.audit(tmp_path) as audit:
        y = model(torch.randn(2, 16, 6, 10, device=device).bfloat16())
        F.pad(channel_norm(y, 0.5), (1, 1, 2, 0), "reflect").float().square().mean().backward()
    assert audit.ok and not [x for x in audit.unchecked if "fused" in x.call]
    assert sum(type(key[0]) is int for key in audit.ledger.checked) >= len(guard.summary().fused) > 5


def test_an_audit_finds_a_wrong_fused_kernel(device, tmp_path, simulated_fault):
    x = torch.randn(23, 16, device=device)
    with (
        pytest.warns(repro.WrongResultWarning, match="fused mul, relu"),
        fusing(device),
        repro.audit(tmp_path) as audit,
    ):
        audit.tries = 0
        (ours(x)[:-1] * 2).relu().data_ptr()
    assert not audit.ok


def test_a_verifying_guard_mends_it(device, simulated_fault):
    x = torch.randn(29, 16, device=device)
    with pytest.warns(repro.WrongResultWarning), fusing(device, verify=True) as guard:
        y = (ours(x)[:-1] * 2).relu()
    assert torch.equal(y, (x[:-1] * 2).relu()) and len(guard.findings) == 1


@pytest.mark.parametrize("factor", [(2, 2), (4, 2), (1, 3)])
def test_a_pixel_shuffle_that_is_read_twice_is_done_once(device, factor, planned):
    def shuffled(x):
        y = (x + 1).view(2, 32, *factor, 6, 10).permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
        return [
            (y * scale).contiguous(memory_format=torch.channels_last).cpu().numpy().tolist()
            for scale in (2, 3)
        ]

    x = torch.randn(2, 32 * factor[0] * factor[1], 6, 10, device=device).contiguous(
        memory_format=torch.channels_last
    )
    expected = shuffled(x)
    with fusing(device):
        assert shuffled(ours(x)) == expected
    assert sum(any(step > 1 for step in each.axes[0][1]) for each in planned) == 1
