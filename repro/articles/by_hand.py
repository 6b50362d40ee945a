"""A model's layers on slices of their input, in plain PyTorch: a reference that needs no guard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CHANNELS = 8  # in one slice


# Each of these functions gives None for a call that cannot be sliced in its way.


def _by_channels(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    pads_channels = function is F.pad and len(args[0]) > 2 * (x.dim() - 2)
    if x.dim() < 3 or pads_channels:
        return None
    return torch.cat([function(part.contiguous(), *args, **kwargs) for part in x.split(_CHANNELS, 1)], 1)


def _by_frames(function: Callable[..., Tensor], x: Tensor, *given: Any, **kwargs: Any) -> Tensor | None:
    match given:
        case [weight, _, [1, _, _], [0, _, _], [1, _, _], _] if (
            x.dim() == 5
        ):  # bias, stride, padding, dilation
            args = given[1:]
        case _:
            return None
    depth = weight.shape[2]
    windows = (x[:, :, frame : frame + depth].contiguous() for frame in range(x.shape[2] - depth + 1))
    return torch.cat([function(window, weight, *args) for window in windows], 2)


def _by_groups(
    _: object, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    bias = x.new_zeros(x.shape[1]) if bias is None else bias
    y, per_channel = torch.empty_like(x), (-1, *[1] * (x.dim() - 2))
    chunks = x.chunk(groups, 1), y.chunk(groups, 1), weight.chunk(groups), bias.chunk(groups)
    for part, out, scale, shift in zip(*chunks, strict=True):
        part = part.float()
        variance, mean = torch.var_mean(part, tuple(range(1, x.dim())), correction=0, keepdim=True)
        normalized = (part - mean) * (variance + eps).rsqrt()
        out.copy_(normalized * scale.view(per_channel) + shift.view(per_channel))
    return y


_SLICED: dict[object, Callable[..., Tensor | None]] = {
    F.interpolate: _by_channels,
    F.pad: _by_channels,
    F.conv3d: _by_frames,
    F.group_norm: _by_groups,
}


class SlicedLayers(TorchFunctionMode):
    """Upsampling and padding run on a few channels at a time, conv3d frame by frame, and norms by groups.

    Any other call runs whole, as does a conv3d with a stride, padding or dilation along time.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        sliced = _SLICED.get(func) if args else None
        result = sliced(func, *args, **(kwargs or {})) if sliced else None
        return func(*args, **(kwargs or {})) if result is None else result
