"""Skips the cases of the catalogue whose operator this torch lacks."""

import pytest
import torch


def needs_its_operator(call):
    # torch 2.8 has another operator of that name, for Apple's GPUs.
    other = "_fused_rms_norm" in call.op and torch.__version__ < "2.9"
    if other or not hasattr(torch.ops.aten, call.op.split(".")[1]):
        pytest.skip(f"torch {torch.__version__} has no {call.op}")
