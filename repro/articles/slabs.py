"""Splitting, shown on the CPU: a small limit stands for 2^31, and the rules take this machine for a GPU."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import repro
from repro.articles import page, video
from repro.articles.lab import Lab
from repro.ops import override

Build = Callable[[], tuple[torch.nn.Module, torch.Tensor]]  # a small decoder and its input


def _split(build: Build, limit: int) -> tuple[list[tuple[object, ...]], float, dict[str, Any]]:
    """A row for each layer, the largest difference that splitting makes, and the frames of both results."""
    torch.manual_seed(0)
    model, latent = build()
    pretended = replace(repro.stack("cpu"), gpu="a pretended GPU", capability=(9, 0), gpu_error=None)
    rows: list[tuple[object, ...]] = []
    with torch.no_grad():
        whole, x = model(latent), latent
        for layer in model.children():
            profiler = torch.autograd.profiler.profile(record_shapes=True)
            with override(limit=limit, stack=pretended), repro.guard() as guard, profiler:
                x = layer(x)
            outcome = "; ".join(_describe(each.call, each.backend, profiler) for each in guard.reroutes)
            rows.append((type(layer).__name__, f"{x.numel():,}", outcome or "torch, in one piece"))
    difference = float((x - whole).abs().max() / whole.abs().max())
    return rows, difference, {"in one piece": video.thumbnails(whole), "in slabs": video.thumbnails(x)}


def _describe(call: str, backend: str, profiler: Any) -> str:
    """Say what computed a layer. The profiler shows the slabs, as calls of torch inside the guarded call."""
    if backend != "split":
        return "our own kernel"
    name = "convolution" if call.startswith("conv") else call.partition(" ")[0]
    events = [each for each in profiler.function_events if each.name == f"aten::{name}"]
    shapes = [tuple(each.input_shapes[0]) for each in events]
    whole = max(shapes, key=math.prod, default=())
    slabs = Counter(shape for shape in shapes if shape != whole)
    return "torch, on " + (", ".join(f"{count} × {shape}" for shape, count in slabs.items()) or "slabs")


def show(lab: Lab, build: Build, limit: int) -> None:
    reply = lab.call(_split, build, limit, fresh=True)
    if not reply.ok:
        raise RuntimeError(f"the small decoder {reply.failure}")
    rows, difference, frames = reply.value
    page.say(
        f"This is a demonstration on the CPU, with a limit of {limit:,} in place of 2³¹. "
        "It shows how the guard splits, and says nothing about any GPU.",
        "muted",
    )
    page.table(("layer", "elements of its result", "computed by"), rows)
    page.say(f"The largest difference from the unsplit result is {difference:.2g} of the largest value.")
    video.draw(frames)
