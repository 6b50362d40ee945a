"""The rules and cases that come from torch's own list of cuDNN errata."""

import pytest
import torch

import repro
from repro.cases import catalogue
from repro.ops.conv import rules
from repro.records import Flags, Op, conv_call
from repro.runtime.plan import forbidding


@pytest.mark.parametrize(
    ("gpu", "cudnn", "version", "op", "rule"),
    [
        ("RTX 5090", "9.23.0", "2.13.0", Op.CONV, "cudnn-sm120"),
        ("RTX 5090", "9.25.1", "2.11.0", Op.CONV_GRAD_WEIGHT, "cudnn-sm120"),
        ("RTX 5090", "9.22.0", "2.13.0", Op.CONV, None),
        ("RTX 5090", "9.24.0", "2.14.0", Op.CONV, None),
        ("B200", "9.23.1", "2.13.0", Op.CONV, None),
        ("A10G", "9.23.1", "2.13.0", Op.CONV, "cudnn-sm86"),
        ("A10G", "9.23.1", "2.13.0", Op.CONV_GRAD_INPUT, None),
        ("A10G", "9.23.0", "2.13.0", Op.CONV, None),
        ("A10G", "9.24.0", "2.13.0", Op.CONV, None),
        ("A100", "9.23.1", "2.13.0", Op.CONV, None),
    ],
)
def test_an_erratum_holds_on_its_own_gpu_and_versions(gpu, cudnn, version, op, rule):
    stack = repro.stack(gpu=gpu, cudnn=cudnn, torch=version)
    call = conv_call((1, 8, 9, 9), (8, 8, 3, 3), "float16", op=op)
    assert getattr(forbidding(call, stack), "name", None) == rule
    assert forbidding(call, stack, Flags(cudnn=False)) is None


@pytest.mark.parametrize("case", catalogue.ERRATA, ids=lambda case: case.name)
def test_each_case_meets_its_rule_and_its_control_none(case):
    stack = repro.stack(gpu="RTX 5090" if "sm120" in case.name else "A10G", cudnn="9.23.1", torch="2.13.0")
    assert case.name.startswith(forbidding(case.trigger.call, stack, case.trigger.flags).name)
    assert forbidding(case.control.call, stack, case.control.flags) is None
    assert "not run by us" in case.title


@pytest.mark.parametrize(("gpu", "cudnn_on"), [("RTX 5090", False), ("H100", True)])
def test_slabs_keep_away_from_cudnn_under_an_erratum(gpu, cudnn_on):
    with rules.for_slabs(repro.stack(gpu=gpu, cudnn="9.23.1", torch="2.13.0")):
        assert torch.backends.cudnn.enabled is cudnn_on
    assert torch.backends.cudnn.enabled
