"""What PyTorch 2.9's workaround cost: it turned cuDNN off for half-precision conv3d of any size."""

from __future__ import annotations

import contextlib

import torch

import repro
from repro.articles import page, ways
from repro.articles.lab import Lab
from repro.records import Flags, Measurement, Setup, conv_call
from repro.system import timing

_SETTINGS = {  # whether cuDNN is on, and the guard's `fast`, or None for no guard
    "cuDNN on": (True, None),
    "cuDNN off, as in torch 2.9": (False, None),
    "repro.guard()": (True, False),
    "repro.guard(fast=True)": (True, True),
}


def _step_milliseconds(device: str, cudnn: bool, fast: bool | None) -> float:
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

    with Flags(cudnn=cudnn).applied(), contextlib.nullcontext() if fast is None else repro.guard(fast):
        step()
        return timing.timed(step, x.device, 9)[0]


def compare_steps(lab: Lab) -> tuple[Measurement, ...]:
    times: dict[str, float] = {}
    for name, settings in _SETTINGS.items():
        reply = lab.call(_step_milliseconds, lab.device, *settings, fresh=not times)
        if reply.ok:
            times[name] = reply.value
        else:
            page.say(f"{name}: {reply.failure}", "muted")
    title = "an autocast training step of one U-Net layer, 32 channels on 2×128³"
    page.bars(f"Time of {title}", times, "ms")
    return tuple(Measurement(title, name, value, "ms") for name, value in times.items())


def past_int32(lab: Lab) -> tuple[Measurement, ...]:
    """A layer whose input has more than 2^31 elements, with cuDNN off and under our guard."""
    setup = Setup(conv_call((1, 128, 35, 722, 1282), (128, 128, 3, 3, 3), "bfloat16"))
    page.say(str(setup))
    chosen = {"cuDNN off": ways.Way(flags={"cudnn": False}), "repro.guard()": ways.Way(backend="guard")}
    return ways.tabulate(
        {name: ways.observe(lab, setup, way, 3)[0] for name, way in chosen.items()}, "a video decoder's layer"
    )
