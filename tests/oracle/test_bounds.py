"""The bounds on sums of products catch gross errors at any length, and pass every fair kernel."""

import pytest
import torch
import torch.nn.functional as F

import repro
from repro.intercept import WrongResultWarning
from repro.ops.conv.operation import CONVOLUTION, task_of
from repro.records import ConvArgs, Flags, Op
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
    conv = ConvArgs((1, 1), (0, 0), (1, 1), False, (0, 0), 1)
    task = task_of(Op.CONV_GRAD_WEIGHT, x, x.new_ones(1, 1, 1, 1), None, conv, grad)
    right = (x.double() * grad.double()).sum().view(1, 1, 1, 1)
    # The even columns add up to 32,768, where a last place of bfloat16 is 256.
    assert CONVOLUTION.check(task, [(right + 256).bfloat16()]).ok
    assert not CONVOLUTION.check(task, [(right + 2048).bfloat16()]).ok
