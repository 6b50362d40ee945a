"""Times layers that are too large for torch under the guard, against torch at a size that it gets right.

python -m tools.split_costs [LAYER ...]
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

import repro
from repro.system import timing

GPU = torch.device("cuda")
SMALLER = 8  # torch is timed on this many times fewer elements
_IMAGE, _HALF_IMAGE = (1, 128, 4256, 4240), (1, 128, 2144, 2120)
_VOLUME = (1, 128, 288, 264, 264)


@functools.cache
def _classes(shape: Sequence[int]) -> Tensor:
    return torch.randint(shape[1], (shape[0], *shape[2:]), device=GPU)


LAYERS: dict[str, tuple[Sequence[int], Callable[[Tensor], Tensor]]] = {
    "nearest": (_HALF_IMAGE, lambda x: F.interpolate(x, scale_factor=2)),
    "bilinear": (_HALF_IMAGE, lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "replicate": (_VOLUME, lambda x: F.pad(x, [1] * 6, "replicate")),
    "reflect": (_IMAGE, lambda x: F.pad(x, [1] * 4, "reflect")),
    "max_pool3d": (_VOLUME, lambda x: F.max_pool3d(x, 2)),
    "adaptive_avg_pool2d": (_IMAGE, lambda x: F.adaptive_avg_pool2d(x, (x.size(2) // 2, x.size(3) // 2))),
    "softmax": (_VOLUME, lambda x: x.softmax(1)),
    "layer_norm": (_VOLUME, lambda x: F.layer_norm(x, x.shape[-1:])),
    "rms_norm": (_VOLUME, lambda x: F.rms_norm(x, x.shape[-1:])),
    "cross_entropy": (_VOLUME, lambda x: F.cross_entropy(x, _classes(x.shape))),
}


def times(layer: Callable[[Tensor], Tensor], shape: Sequence[int], channels_last: bool) -> list[float]:
    """Of the forward and of the backward pass, in ms."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}[len(shape)] if channels_last else None
    x = torch.empty(shape, dtype=torch.bfloat16, device=GPU, memory_format=layout).normal_().requires_grad_()
    y = layer(x)
    backward = functools.partial(torch.autograd.grad, y, x, torch.ones_like(y), retain_graph=True)
    return [min(timing.sample(run, GPU) for _ in range(2)) for run in (lambda: layer(x), backward)]


def ratios(name: str, channels_last: bool) -> str:
    shape, layer = LAYERS[name]
    small = (*shape[:2], shape[2] // SMALLER, *shape[3:])
    by_torch = times(layer, small, channels_last)
    with repro.guard():
        guarded = times(layer, shape, channels_last)
    return ", ".join(f"{ours / SMALLER / theirs:.2f}" for ours, theirs in zip(guarded, by_torch, strict=True))


if __name__ == "__main__":
    print("Time for each element, over torch's: forward, backward")
    for name in sys.argv[1:] or LAYERS:
        print(f"{name}: contiguous {ratios(name, False)}; channels-last {ratios(name, True)}")
