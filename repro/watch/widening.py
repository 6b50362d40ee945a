"""Runs any PyTorch code in float64, whatever dtypes it names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from repro.internals.dispatcher import tree_map_only

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_ABOUT_THE_TENSOR = ("__get__", "__set__", "register_hook", "retain_grad", "backward", "data_ptr")


class InFloat64(TorchFunctionMode):
    """Each call gets float64 copies of its arguments, through which gradients reach the originals."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ABOUT_THE_TENSOR:
            return func(*args, **kwargs)
        kept = int(name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        rest, kwargs = tree_map_only((Tensor, torch.dtype), _widened, (args[kept:], kwargs))
        result = (Tensor.double if func in _CASTS else func)(*args[:kept], *rest, **kwargs)
        return _widened(result) if isinstance(result, Tensor) and not kept else result


def _widened(x: Any) -> Any:
    if isinstance(x, torch.dtype):
        return torch.float64 if x.is_floating_point else x
    return x.double() if x.is_floating_point() else x
