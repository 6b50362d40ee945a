"""A video decoder's layers on slices of their input, in plain PyTorch: a reference that needs no guard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CHANNELS = 8  # in one slice


def _by_channels(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.cat([function(part.contiguous(), *args, **kwargs) for part in x.split(_CHANNELS, 1)], 1)


def _by_frames(function: Callable[..., Tensor], x: Tensor, weight: Tensor, *args: Any) -> Tensor:
    _, stride, padding, dilation, _ = args
    if (stride[0], padding[0], dilation[0]) != (1, 0, 1):
        raise ValueError("only a conv3d with no stride, padding or dilation along time can be sliced by hand")
    depth = weight.shape[2]
    windows = (x[:, :, frame : frame + depth].contiguous() for frame in range(x.shape[2] - depth + 1))
    return torch.cat([function(window, weight, *args) for window in windows], 2)


def _by_groups(_: object, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    y, per_channel = torch.empty_like(x), (-1, *[1] * (x.dim() - 2))
    chunks = x.chunk(groups, 1), y.chunk(groups, 1), weight.chunk(groups), bias.chunk(groups)
    for part, out, scale, shift in zip(*chunks, strict=True):
        part = part.float()
        variance, mean = torch.var_mean(part, tuple(range(1, x.dim())), correction=0, keepdim=True)
        normalized = (part - mean) * (variance + eps).rsqrt()
        out.copy_(normalized * scale.view(per_channel) + shift.view(per_channel))
    return y


_SLICED: dict[object, Callable[..., Tensor]] = {
    F.interpolate: _by_channels,
    F.pad: _by_channels,
    F.conv3d: _by_frames,
    F.group_norm: _by_groups,
}


class SlicedLayers(TorchFunctionMode):
    """Upsampling and padding run on a few channels at a time, conv3d frame by frame, and norms by groups."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if sliced := _SLICED.get(func):
            return sliced(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
