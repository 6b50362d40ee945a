"""What is particular to cuDNN's wrong conv3d: which calls can show it, and a model of it for the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from repro.articles import error_map, page
from repro.articles.lab import Lab
from repro.articles.ways import Way, observe
from repro.batch import charts
from repro.records import Call, Result, Setup, Verdict, conv_call
from repro.system import native

CASE_NAME = "cudnn-conv3d"
_LIMIT = 2**31  # bytes


def can_trigger(call: Call) -> tuple[bool, str]:
    """Whether this call is of the kind that has the fault, and a sentence that says so."""
    x = call.args.input
    size = x.numel * x.itemsize
    described = f"its input of shape {x.shape} takes {charts.memory(size)}"
    if x.dtype not in ("float16", "bfloat16"):
        return False, f"This call cannot trigger the fault: it is in {x.dtype}, and not in half precision."
    if size < _LIMIT:
        return False, f"This call cannot trigger the fault: {described}, less than 2³¹ bytes (2.15 GB)."
    return True, f"This call can trigger the fault: {described}, at least 2³¹ bytes (2.15 GB)."


def qualified(result: Result, call: Call) -> Result:
    """Turn "not affected" into "not run" if the call could not have triggered the fault."""
    possible, sentence = can_trigger(call)
    if possible or result.verdict is not Verdict.NOT_AFFECTED:
        return result
    reason = f"the result is right, but that says nothing about this stack. {sentence}"
    return replace(result, verdict=Verdict.NOT_RUN, reason=reason)


def _with_32_bit_offsets(call: Call) -> Callable[..., Any]:
    def convolve(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(call.stored.output_shape)
        native.load().conv_forward_int32(x, w, y, call.args.stride, call.args.padding, call.args.dilation, 1)
        return y

    return convolve


def model(lab: Lab, dtype: str) -> None:
    """Imitate the fault on the CPU: run our own kernel with 32-bit offsets, and then with 64-bit ones."""
    if not native.available():
        page.not_run("the model needs the native kernels, and so a C++ compiler")
        return
    depth = math.ceil(1.15 * _LIMIT / (16 * 1282 * 722 * getattr(torch, dtype).itemsize))
    # The input must pass 2^31 bytes. A large stride keeps the work small all the same.
    call = conv_call(
        (1, 16, depth, 1282, 722), (2, 16, 1, 3, 3), dtype, stride=(1, 32, 32), channels_last=True
    )
    narrow, check = observe(lab, Setup(call), Way(_with_32_bit_offsets(call)), device="cpu")
    wide, _ = observe(lab, Setup(call), Way(backend="native"), device="cpu")
    page.say(f"This is a model, not a fault of this machine. It has a shape of its own: {call}.", "muted")
    page.table(("offsets", "result"), [("32 bits", narrow), ("64 bits", wide)])
    error_map.draw(call, check, "Wrong outputs of the model with 32-bit offsets")
