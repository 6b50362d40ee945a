"""A check sees every element and a steady bias, shares nothing with a split, and does not cry wolf."""

import math
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import repro
from repro.cases import trial
from repro.cases.target import Target
from repro.hunt.guide import Guide
from repro.hunt.sizing import Scope, aim
from repro.hunt.sketches import is_valid, setup_of
from repro.oracle.primitives import PRIMITIVES
from repro.oracle.randomness import check_draws
from repro.oracle.twins import TWINS
from repro.records import Status
from tests.intercept.faults import faulty
from tests.oracle.slabs import in_small_slabs
from tests.oracle.test_planted import KERNELS

pytestmark = pytest.mark.filterwarnings("ignore::repro.WrongResultWarning")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("place", [(0, 0), (4321, 777), (8191, 1023)])
def test_one_nan_in_a_large_result_is_found(device, place):
    x = torch.randn(8192, 1024, device=device)
    y = x.softmax(-1)
    y[place] = math.nan
    check = repro.verify(F.softmax, y, x, -1)
    assert (check.wrong, check.first, check.total) == (1, place, x.numel())


def test_an_audit_finds_zeroed_rows_anywhere(tmp_path):
    def spoil(result, *_):
        result.numpy()[1500:1700] = 0

    with faulty("gelu", spoil), repro.audit(tmp_path) as audit:
        F.gelu(torch.randn(4096, 1024))
    [finding] = audit.findings
    assert "of 4,194,304 values are wrong (4.8" in finding.evidence and "at (1500, 0)" in finding.evidence


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, [256]),
        lambda x: F.layer_norm(x, [256], x[0], x[1]),
        lambda x: F.group_norm(x, 8),
        lambda x: x.softmax(-1),
        F.silu,
        lambda x: x + x[0],
        lambda x: F.avg_pool2d(x[None], 2),
        lambda x: x @ x.T,
        lambda x: F.conv1d(x[None], x[:8, :256, None]),
    ],
)
@pytest.mark.parametrize("factor", [1.01, 0.99])
def test_a_steady_bias_within_each_values_bound_is_found(device, function, factor, tmp_path):
    x = torch.randn(256, 256, device=device).bfloat16()
    right = function(x)
    assert repro.verify(function, right, x).ok
    check = repro.verify(function, (right.float() * factor).bfloat16(), x)
    # Some values of a product are past their own bound too, and a check then names only those.
    assert not check.ok and check.note.endswith(
        f"{'large' if factor > 1 else 'small'} on average" * bool(check.note)
    )


def test_an_audit_finds_a_bias_and_an_offset(tmp_path):
    x = torch.randn(64, 1024).bfloat16()
    for spoil, words in ((lambda y: y.mul_(1.01), "too large"), (lambda y: y.add_(0.01), "too high")):
        with (
            faulty("native_layer_norm", lambda result, *_, f=spoil: f(result[0])),
            repro.audit(tmp_path) as audit,
        ):
            F.layer_norm(x, [1024])
        assert words in audit.findings[0].evidence


@pytest.mark.parametrize("name", KERNELS)
def test_a_right_call_passes_in_slabs_too(name, monkeypatch, tmp_path):
    in_small_slabs(monkeypatch)
    x = torch.randn(4, 6, 8)
    with repro.audit(tmp_path) as audit:
        KERNELS[name](x)
    assert audit.ok and audit.checked and not [each for each in audit.unchecked if "reference" in each.reason]


@pytest.mark.parametrize("name", sorted(TWINS.keys() & PRIMITIVES.keys()))
def test_a_twin_agrees_with_numpy(name, device):
    special = [0.0, -0.0, 1, -1, 2, -3, 0.5, 1e-30, 1e30, -1e30, math.inf, -math.inf, math.nan]
    x = torch.cat([torch.tensor(special, dtype=torch.float64), 3 * torch.randn(18, dtype=torch.float64)])
    a, b = x[:, None].repeat(1, len(x)), x.repeat(len(x), 1)
    if name.startswith("bitwise") or name in ("sum", "prod"):
        a, b = (torch.randint(-3, 4, a.shape) for _ in range(2))
    count = getattr(PRIMITIVES[name], "nin", 2 if name in ("add", "sub", "div", *COMPARISONS) else 1)
    args = {"where": (a > 0, a, b), "take": (a, torch.tensor([5, 99]))}.get(name, (a, b)[:count])
    if name == "pow":
        args = a[len(special) :].T, torch.tensor([0, 1, 2, 3, -1, 0.5], dtype=torch.float64)[:, None, None]
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(np.array(PRIMITIVES[name](*(each.numpy() for each in args))))
    got = TWINS[name](*(each.to(device) for each in args)).cpu()
    known = ~expected.isnan()
    torch.testing.assert_close(got[known], expected[known], rtol=1e-12, atol=1e-15, check_dtype=False)


def test_a_product_that_is_scaled_by_zero_need_not_keep_a_nan(device, tmp_path):
    a = torch.randn(2, 40, 40, device=device)
    a[:, 3, 4] = math.nan
    c = torch.randn(40, 40, device=device)
    with repro.audit(tmp_path) as audit:
        (
            torch.addmm(c, a[0], a[1], alpha=0),
            torch.baddbmm(c, a, a, alpha=0),
            torch.addmv(c[0], a[0], c[1], alpha=0),
        )
        torch.addmm(a[0], c, c, beta=0), torch.addbmm(c, a, a, alpha=0)
    assert audit.ok and audit.checked >= 5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_in_half_precision_raises_no_alarm(device, dtype, mode, tmp_path):
    for padding in ("zeros", "border", "reflection"):
        x = torch.randn(2, 3, 24, 20, device=device).to(dtype).requires_grad_()
        grid = (torch.rand(2, 16, 16, 2, device=device) * 2.2 - 1.1).to(dtype).requires_grad_()
        with repro.audit(tmp_path) as audit:
            y = F.grid_sample(x, grid, mode, padding, align_corners=padding == "border")
            y.backward(torch.ones_like(y).cumsum(-1).sin())
        assert audit.ok and not audit.unchecked, audit.summary()


@pytest.mark.parametrize("size", [1e20, 1e30, 1e-25])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_that_overflows_in_torch_too_raises_no_alarm(device, dtype, size, tmp_path):
    x = (torch.randn(4, 8, 50, device=device) * size).to(dtype)
    with repro.audit(tmp_path) as audit:
        (
            x.norm(),
            x.norm(dim=1),
            x.norm(p=3, dim=2),
            x.var(1),
            x.std(),
            F.normalize(x),
            torch._foreach_norm([x]),
        )
        (
            F.layer_norm(x, [50]),
            F.group_norm(x, 2),
            F.rms_norm(x, [50]),
            F.batch_norm(x, None, None, training=True),
        )
    assert audit.ok, audit.summary()


def test_many_values_beside_a_jump_may_fall_on_its_other_side():
    """As a GPU rounds them: 1.546875 × 10 is 15.5 in bfloat16."""
    x = torch.full((2**20,), 1.546875).bfloat16()
    assert repro.verify(torch.round, (x * 10).round() / 10, x, decimals=1).ok
    assert not repro.verify(torch.round, torch.full_like(x, 1.9), x, decimals=1).ok


def naive_softmax(x, dim):
    """A simulated fault: it does not subtract the maximum."""
    powers = x.float().exp()
    return (powers / powers.sum(dim, keepdim=True)).to(x.dtype)


def drawn_trials(like, function, count, change=lambda sketch: sketch):
    sketches = (change(aim(seed, 0, Guide(), Scope(like, False, 2**33), False)[0]) for seed in range(count))
    setups = [setup_of(each) for each in sketches if is_valid(each) and math.prod(each.sizes) < 2**16]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {setup: trial.run(setup, "cpu", Target(function=function, like=like)) for setup in setups}


def test_a_hunt_draws_values_whose_exponential_overflows():
    found = drawn_trials("softmax", f"{__name__}:naive_softmax", 24)
    assert min(setup.scale for setup, each in found.items() if each.status is Status.WRONG) == 64


def test_torchs_layer_norm_is_right_on_rows_of_two():
    def rows_of_two(sketch):
        return type(sketch)(**vars(sketch) | {"dtype": "float32", "sizes": (*sketch.sizes[:-1], 2)})

    found = drawn_trials("layer_norm", "torch.nn.functional:layer_norm", 24, rows_of_two)
    assert len(found) > 12 and {each.status for each in found.values()} == {Status.RIGHT}


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
def test_draws_that_repeat_or_are_missing_are_found(device, dtype):
    draws = torch.empty(2**20 + 3, dtype=dtype, device=device).bernoulli_(0.5)
    assert check_draws(draws).ok
    repeating, short = draws[: 8 * 12345].repeat(11), draws.clone()
    short[-(2**17) :] = 0
    assert "in a row" in check_draws(repeating).note and "share of draws" in check_draws(short).note


@pytest.mark.parametrize(
    "make",
    [torch.nn.BatchNorm2d, lambda n: torch.nn.InstanceNorm2d(n, affine=True, track_running_stats=True)],
)
def test_a_layer_of_several_calls_is_verified_and_keeps_its_buffers(make):
    layer, x = make(4), torch.randn(2, 4, 8, 8)
    right, mean = layer(x), layer.running_mean.clone()
    assert repro.verify(layer, right, x).ok and not repro.verify(layer, right * 1.02, x).ok
    assert torch.equal(layer.running_mean, mean) and layer.num_batches_tracked <= 1
