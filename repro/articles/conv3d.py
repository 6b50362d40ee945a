"""cuDNN's wrong conv3d: which calls can show it, a model of it for the CPU, and what its workaround cost."""

from __future__ import annotations

import math

import torch

from repro.articles import error_map, page, ways
from repro.articles.lab import Lab, Measurements, inconclusive, measurements
from repro.articles.ways import Way, observe
from repro.batch import charts
from repro.fusion.compiler import finish_compiling
from repro.records import Call, Flags, Result, Setup, conv_call
from repro.system import native, timing

CASE_NAME = "cudnn-conv3d"
_LIMIT = 2**31  # bytes
_CUDNN_OFF = "cuDNN off, as in torch 2.9"  # which turned it off for half-precision conv3d of any size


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
    return result if possible else inconclusive(result, sentence)


def model(lab: Lab, dtype: str) -> None:
    """Imitate the fault on the CPU: run our own kernel with 32-bit offsets, and then with 64-bit ones."""
    if not native.available():
        page.not_run("the model needs the native kernels, and so a C++ compiler")
        return
    depth = math.ceil(1.15 * _LIMIT / (16 * 1282 * 722 * getattr(torch, dtype).itemsize))
    # The input must pass 2^31 bytes. A large stride keeps the work small all the same.
    shape = (1, 16, depth, 1282, 722)
    call = conv_call(shape, (2, 16, 1, 3, 3), dtype, stride=(1, 32, 32), channels_last=True)

    def with_32_bit_offsets(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        y = x.new_empty(call.stored.output_shape)
        native.load().conv_forward_int32(x, w, y, call.args.stride, call.args.padding, call.args.dilation, 1)
        return y

    narrow, check = observe(lab, Setup(call), Way(with_32_bit_offsets), device="cpu")
    wide, _ = observe(lab, Setup(call), Way(backend="native"), device="cpu")
    page.say(f"This is a model, not a fault of this machine. It has a shape of its own: {call}.", "muted")
    page.table(("offsets", "result"), [("32 bits", narrow), ("64 bits", wide)])
    error_map.draw(call, check, "Wrong outputs of the model with 32-bit offsets")


def _step_milliseconds(device: str, way: str) -> float:
    layer = torch.nn.Conv3d(32, 32, 3, padding=1, bias=False, device=device)
    optimizer = torch.optim.SGD(layer.parameters(), 1e-9)
    x = torch.randn(2, 32, 128, 128, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    gradient = torch.randn_like(x)

    def step() -> None:
        x.grad = None
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            y = layer(x)
        y.backward(gradient)
        optimizer.step()

    with Flags(cudnn=way != _CUDNN_OFF).applied(), ways.guarded(way):
        step()
        finish_compiling()
        return timing.timed(step, x.device, 9)[0]


def compare_steps(lab: Lab) -> Measurements:
    times: dict[str, float] = {}
    for name in ("cuDNN on", _CUDNN_OFF, *ways.GUARDS):
        reply = lab.call(_step_milliseconds, lab.device, name, fresh=not times)
        if reply.ok:
            times[name] = reply.value
        else:
            page.say(f"{name}: {reply.failure}", "muted")
    title = "an autocast training step of one U-Net layer, 32 channels on 2×128³"
    page.bars(f"Time of {title}", times, "ms")
    return measurements(title, times)


def past_int32(lab: Lab) -> Measurements:
    """A layer whose input has more than 2^31 elements, with cuDNN off and under our guard."""
    setup = Setup(conv_call((1, 128, 35, 722, 1282), (128, 128, 3, 3, 3), "bfloat16"))
    page.say(str(setup))
    chosen = {"cuDNN off": Way(flags={"cudnn": False}), "repro.guard()": Way(backend="guard")}
    trials = {name: observe(lab, setup, way, 3)[0] for name, way in chosen.items()}
    return ways.tabulate(trials, "a video decoder's layer")
