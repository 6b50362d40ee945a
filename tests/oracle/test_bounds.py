"""The bounds on sums of products catch gross errors at any length, and pass every fair kernel."""

import pytest
import torch
import torch.nn.functional as F

import repro
from repro import WrongResultWarning
from repro.ops.conv.shapes import Pass, call_of
from repro.oracle import checking
from repro.records import Flags
from tests.intercept.faults import faulty


def test_two_percent_of_a_long_sum_are_caught():
    ones = torch.ones(2**25)
    verdicts = [repro.verify(torch.matmul, torch.tensor(x * 2.0**25), ones, ones).ok for x in (0, 0.98, 1)]
    assert verdicts == [False, False, True]


@pytest.mark.slow
def test_a_zeroed_gradient_of_a_long_sum_is_caught(tmp_path):
    layer = torch.nn.Conv3d(1, 2, 1)
    y = layer(torch.rand(1, 1, 64, 512, 512))
    with (
        faulty("convolution_backward", lambda gradients, *_: gradients[1].zero_()),
        repro.audit(tmp_path) as audit,
        pytest.warns(WrongResultWarning),
    ):
        torch.autograd.grad(y, layer.weight, torch.ones(()).expand(y.shape))
    assert [each.call[:15] for each in audit.findings] == ["weight gradient"]


def test_winograd_may_round_beside_zeros():
    torch.manual_seed(0)
    x, w = torch.randn(16, 8, 32, 32), torch.randn(8, 8, 3, 3)
    x[..., -19:] = 0
    with torch.backends.mkldnn.flags(enabled=False):
        y = F.conv2d(x, w)
    assert repro.verify(F.conv2d, y, x, w).ok
    y[3, 2, 5, -4] = 0.1
    assert repro.verify(F.conv2d, y, x, w).wrong == 1


def test_verify_takes_torchs_keyword_names():
    a, b = torch.randn(3, 4), torch.randn(4, 5)
    assert repro.verify(torch.matmul, a @ b, input=a, other=b).ok
    assert not repro.verify(torch.matmul, a @ b + 1, input=a, other=b).ok


def test_the_precision_settings_are_read():
    with Flags(conv_tf32=False, matmul_tf32=True, fp16_accumulation=True).applied():
        now = Flags.current()
    assert (now.conv_tf32, now.matmul_tf32, now.fp16_accumulation) == (False, True, True)


def test_a_long_sum_that_cancels_in_a_pattern_may_round_as_its_partial_sums_do():
    torch.manual_seed(0)
    x = (1 + torch.randn(1, 1, 256, 256) / 100).bfloat16()
    grad = torch.tensor([1.0, -1.0]).repeat(256, 128).view(1, 1, 256, 256).bfloat16()
    conv = ((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
    task = call_of(Pass.WEIGHT, x, x.new_ones(1, 1, 1, 1), grad, conv)
    right = (x.double() * grad.double()).sum().view(1, 1, 1, 1)
    # The even columns add up to 32,768, where a last place of bfloat16 is 256.
    assert checking.check(task, [(right + 256).bfloat16()]).ok
    assert not checking.check(task, [(right + 2048).bfloat16()]).ok


@pytest.mark.parametrize(
    ("mode", "shape", "scale", "corners"),
    [
        ("linear", (4, 16, 4273), 1.5, False),
        ("linear", (1, 4, 4273), 8.3, True),
        ("bilinear", (1, 1, 9, 9001), 1.7, True),
        ("bilinear", (1, 1, 700, 701), 1.3, False),
        ("bicubic", (2, 2, 9001, 9), 0.37, False),
    ],
)
def test_an_interpolation_may_round_each_position_its_own_way(mode, shape, scale, corners):
    torch.manual_seed(0)
    x = torch.randn(shape)
    y = F.interpolate(x, scale_factor=scale, mode=mode, align_corners=corners)
    name, scales = f"upsample_{mode}{x.dim() - 2}d", [scale] * (x.dim() - 2)
    for operator, args in (
        (getattr(torch.ops.aten, name), (x, y.shape[2:], corners, *scales)),
        (
            getattr(torch.ops.aten, f"{name}_backward"),
            (torch.randn_like(y), y.shape[2:], shape, corners, *scales),
        ),
    ):
        assert repro.verify(operator, operator(*args), *args).ok
        assert not repro.verify(operator, 1.02 * operator(*args), *args).ok


def test_a_value_beside_a_jump_may_fall_on_either_side():
    """These places are the edges between pixels, up to rounding."""
    torch.manual_seed(0)
    x, grid = torch.randn(1, 1, 99, 99), 2 * torch.randint(1, 40, (1, 20, 20, 2)) / 99 - 1
    grid[..., 1] = 0
    options = {"mode": "nearest", "align_corners": False}
    assert repro.verify(F.grid_sample, F.grid_sample(x, grid, **options), x, grid, **options).ok
    assert not repro.verify(F.grid_sample, F.grid_sample(x, grid + 0.04, **options), x, grid, **options).ok


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_an_activation_may_round_in_its_tail(approximate, tmp_path):
    """As in a trained BERT, whose loss reads one token. Below -8.3, erf is -1 even in float64."""
    x = torch.linspace(-14, 14, 320).repeat(16, 1).requires_grad_()

    def audited():
        with repro.audit(tmp_path) as audit:
            torch.autograd.grad(F.gelu(x, approximate=approximate)[0].sum(), x)
        return audit

    assert (audit := audited()).ok and not audit.unchecked, str(audit.summary())
    with (
        faulty("gelu_backward", lambda result, *_: result[0, 20:60].fill_(1e-6)),
        pytest.warns(WrongResultWarning),
    ):
        assert "40 of 5,120 values are wrong" in audited().findings[0].evidence


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("function", [F.linear, lambda x, w: F.conv1d(x[..., None], w[..., None])])
def test_a_partial_sum_may_overflow_where_the_whole_fits(function, dtype, tmp_path):
    """As when training diverges. It is the range's fault, and not the kernel's."""
    torch.manual_seed(0)
    x, w = (torch.randn(64, 256).mul(4e18).to(dtype) for _ in range(2))
    with pytest.warns(WrongResultWarning), repro.audit(tmp_path, nan=True) as audit:
        y = function(x, w)
    assert [each.blame for each in audit.findings] == ["range"]
    assert (~y.isfinite() & function(x.double(), w.double()).to(dtype).isfinite()).any()
    (y := function(x / 1000, w))[3, 5] = torch.inf
    assert repro.verify(function, y, x / 1000, w).wrong == 1


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x.mean(1), 2e37),
        (lambda x: F.avg_pool2d(x[None], 4), 7e37),
        (lambda x: F.batch_norm(x, None, None, training=True), 2e37),
        (lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3), 4e18),
    ],
)
def test_so_may_any_other_sum(function, size, tmp_path):
    torch.manual_seed(0)
    x = torch.randn(64, 256).clamp(-4, 4) * size
    with pytest.warns(WrongResultWarning), repro.audit(tmp_path, nan=True) as audit:
        function(x)
    assert [each.blame for each in audit.findings] == ["range"]


def test_a_mask_of_the_lowest_value_excuses_no_nan():
    x = torch.randn(64, 64).masked_fill(torch.ones(64, 64).triu(1).bool(), torch.finfo(torch.float32).min)
    (y := x.softmax(1))[3, 2] = torch.nan
    assert repro.verify(torch.softmax, y, x, 1).wrong == 1
