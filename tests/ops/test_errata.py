"""The rules and cases that come from torch's own list of cuDNN errata."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import repro
from repro.cases import catalogue
from repro.ops.conv.shapes import Pass, call_of
from repro.records import Flags, conv_call
from repro.runtime.planner import execute, forbidding


@pytest.mark.parametrize(
    ("gpu", "cudnn", "version", "gradient", "rule"),
    [
        ("RTX 5090", "9.23.0", "2.13.0", None, "cudnn-sm120"),
        ("RTX 5090", "9.25.1", "2.11.0", "weight", "cudnn-sm120"),
        ("RTX 5090", "9.22.0", "2.13.0", None, None),
        ("RTX 5090", "9.24.0", "2.14.0", None, None),
        ("B200", "9.23.1", "2.13.0", None, None),
        ("A10G", "9.23.1", "2.13.0", None, "cudnn-sm86"),
        ("A10G", "9.23.1", "2.13.0", "input", None),
        ("A10G", "9.23.0", "2.13.0", None, None),
        ("A10G", "9.24.0", "2.13.0", None, None),
        ("A100", "9.23.1", "2.13.0", None, None),
    ],
)
def test_an_erratum_holds_on_its_own_gpu_and_versions(gpu, cudnn, version, gradient, rule):
    stack = repro.stack(gpu=gpu, cudnn=cudnn, torch=version)
    call = conv_call((1, 8, 9, 9), (8, 8, 3, 3), "float16", gradient=gradient)
    assert getattr(forbidding(call, stack), "name", None) == rule
    assert forbidding(call, stack, Flags(cudnn=False)) is None


@pytest.mark.parametrize("case", catalogue.ERRATA, ids=lambda case: case.name)
def test_each_case_meets_its_rule_and_its_control_none(case):
    stack = repro.stack(gpu="RTX 5090" if "sm120" in case.name else "A10G", cudnn="9.23.1", torch="2.13.0")
    assert case.name.startswith(forbidding(case.trigger.call, stack, case.trigger.flags).name)
    assert forbidding(case.control.call, stack, case.control.flags) is None
    assert "not run by us" in case.title


class Seen(TorchDispatchMode):
    """Notes for each convolution whether it may use cuDNN, and what other threads see meanwhile."""

    def __init__(self):
        super().__init__()
        self.may_use_cudnn, self.enabled = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.enabled.add(torch.backends.cudnn.enabled)
        if func.namespace == "aten" and "convolution" in func.name():
            self.may_use_cudnn.add(args[11] if func.name() == "aten::_convolution" else True)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("gpu", "cudnn_on"), [("RTX 5090", False), ("H100", True)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("shape", [(3, 4, 70), (2, 4, 13, 11), (2, 4, 5, 6, 7)])
def test_slabs_keep_away_from_cudnn_under_an_erratum(device, gpu, cudnn_on, transposed, shape):
    rank = len(shape) - 2
    conv = ((2, 1, 3)[:rank], (1, 2, 0)[:rank], (1, 2, 1)[:rank], transposed, (0,) * rank, 2)
    x, w = (
        torch.randint(-2, 3, each, device=device).double().requires_grad_()
        for each in (shape, (4, 2, *(3, 2, 2)[:rank]))
    )
    y = torch.convolution(x, w, None, *conv)
    grad = torch.randint_like(y, -2, 3)
    expected = [y, *torch.autograd.grad(y, (x, w), grad)]
    stack = repro.stack(gpu=gpu, cudnn="9.23.1", torch="2.13.0")
    with repro.ops.override(stack=stack, limit=2**14), torch.no_grad(), Seen() as seen:
        got = [execute(call_of(Pass.OUTPUT, x, w, None, conv), "split")]
        for op in (Pass.INPUT, Pass.WEIGHT):
            got.append(execute(call_of(op, x, w, grad, conv), "split"))
    torch.testing.assert_close(got, expected)
    assert seen.may_use_cudnn == {cudnn_on} and seen.enabled == {True}
