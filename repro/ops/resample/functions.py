"""``repro.interpolate``, and its ``torch.ops.repro`` operators. torch.compile traces this file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.ops import bandwidth
from repro.ops.resample.native import MODES, SCALES, resize
from repro.records import Args
from repro.runtime import native
from repro.runtime.arguments import check_tensors, per_dimension
from repro.runtime.library import define, is_plain, needs_grad
from repro.runtime.operation import Task
from repro.runtime.plan import all_to_torch, execute, plan_for
from repro.runtime.settings import check_backend, overrides

# torch's operator, by the mode, the number of spatial dimensions and whether it antialiases.
_OPERATORS = {
    **{("nearest", rank, False): f"upsample_nearest{rank}d" for rank in SCALES},
    **{("nearest-exact", rank, False): f"_upsample_nearest_exact{rank}d" for rank in SCALES},
    ("linear", 1, False): "upsample_linear1d",
    ("trilinear", 3, False): "upsample_trilinear3d",
    **{(mode, 2, False): f"upsample_{mode}2d" for mode in ("bilinear", "bicubic")},
    **{(mode, 2, True): f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic")},
}
_AUTOCAST = bandwidth.autocast_devices(*_OPERATORS.values())


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
    *,
    backend: str = "auto",
) -> Tensor:
    """``torch.nn.functional.interpolate``, right at any size. Nearest and linear modes are native."""
    check_backend(backend)
    check_tensors(input=input)
    given = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    if bandwidth.wants_torch(backend):
        return bandwidth.call_torch(F.interpolate, input, *given)
    name = _OPERATORS.get((mode, input.dim() - 2, bool(antialias)))
    if backend == "native" and name not in MODES:
        raise ValueError(
            f"there is no native kernel for mode {mode!r}{' with antialias' if antialias else ''} in "
            f"{input.dim()} dimensions; expected nearest, nearest-exact, linear, bilinear or trilinear in "
            "3 to 5. backend='auto' sends the other modes to torch"
        )
    sizes, scales = _sizes(input, size, scale_factor, bool(recompute_scale_factor))
    if name is None:
        return _by_planes(input, sizes, given)
    if align_corners is not None and "nearest" in mode:
        raise ValueError(f"align_corners is {align_corners}; expected None with mode {mode!r}")
    (input,) = bandwidth.autocast_to_float32(_AUTOCAST[name], input)
    args = input, name, list(input.shape[2:]), sizes, bool(align_corners), scales
    if is_plain(input):
        if backend == "auto" and all_to_torch(plan_for(_task(*args)).with_gradients()):
            return bandwidth.call_torch(F.interpolate, input, *given)
        if not needs_grad(input):
            return _resized(*args, backend)
    return _operator(*args, backend)  # type: ignore[no-any-return]


def _sizes(x: Tensor, size: Any, factor: Any, recompute: bool) -> tuple[list[int], list[float]]:
    """The result's spatial sizes, and the scale factors for the kernel, where 0 takes one from the sizes."""
    rank = x.dim() - 2
    if rank not in SCALES or min(x.shape[1:]) == 0:
        raise ValueError(
            f"input is {tuple(x.shape)}; expected 3 to 5 dimensions, and none empty but the batch"
        )
    if (size is None) == (factor is None):
        raise ValueError("expected exactly one of size and scale_factor")
    given = factor if size is None else size
    if isinstance(given, (tuple, list)) and len(given) != rank:
        raise ValueError(
            f"{'scale_factor' if size is None else 'size'} is {given}; expected one number or {rank}"
        )
    if size is not None:
        if recompute:
            raise ValueError("recompute_scale_factor is True; expected it only with a scale_factor")
        return list(per_dimension("size", size, rank, 1)), [0.0] * rank
    scales = [float(each) for each in (factor if isinstance(factor, (tuple, list)) else [factor] * rank)]
    pairs = list(zip(x.shape[2:], scales, strict=True))
    if not all([0 < scale < 2**40 and extent * scale >= 1 for extent, scale in pairs]):  # noqa: C419
        raise ValueError(
            f"scale_factor is {factor} and input {tuple(x.shape)}; expected a result that is not empty"
        )
    return [math.floor(extent * scale) for extent, scale in pairs], [0.0] * rank if recompute else scales


def _by_planes(x: Tensor, sizes: Sequence[int], given: Sequence[Any]) -> Tensor:
    """For "area", which has no operator. torch gets a large call a few planes at a time."""
    planes = max(overrides().limit // 2 // max(math.prod(sizes), math.prod(x.shape[2:])), 1)
    if x.shape[0] * x.shape[1] <= planes:
        return bandwidth.call_torch(F.interpolate, x, *given)
    parts = [
        bandwidth.call_torch(F.interpolate, part[None], *given)[0] for part in x.flatten(0, 1).split(planes)
    ]
    layout = bandwidth.memory_format(x.dim(), bandwidth.is_channels_last(x))
    return torch.cat(parts).unflatten(0, x.shape[:2]).contiguous(memory_format=layout)


def _task(
    x: Tensor, name: str, old: Sequence[int], new: Sequence[int], corners: bool, scales: Sequence[float]
) -> Task:
    """``x`` has the spatial sizes ``old``. It is the input, or for a backward operator the gradient."""
    if name.endswith("_backward"):
        args = Args(grad_output=x, output_size=list(old), input_size=[*x.shape[:2], *new])
    else:
        args = Args(input=x, output_size=list(new))
    if "nearest" not in name:
        args["align_corners"] = corners
    args |= {key: scale or None for key, scale in zip(SCALES[len(new)], scales, strict=True)}
    return Task(f"aten.{name}", args)


def _blank(x: Tensor, name: str, old: Sequence[int], new: Sequence[int], *rest: Any) -> Tensor:
    return bandwidth.empty(x, [*x.shape[:2], *new], bandwidth.is_channels_last(x))


def _resized(x: Tensor, *rest: Any) -> Tensor:
    *args, backend = rest
    task = _task(x, *args)
    if backend == "native":
        native.require(x, "interpolation")
    elif backend != "auto" or plan_for(task).backend != "native":
        return bandwidth.laid_out(execute(task, backend), bandwidth.is_channels_last(x))
    return resize(task, _blank(x, *args))


def _transposed(grad: Tensor, needs: Any, x: Any, name: str, old: Any, new: Any, *rest: Any) -> list[Tensor]:
    """Resizing is linear, so each of the two operators is the other's gradient."""
    other = name.removesuffix("_backward") if name.endswith("_backward") else f"{name}_backward"
    return [_operator(grad, other, new, old, *rest)]


_operator: Any = define(
    "interpolate(Tensor input, str operator, SymInt[] old, SymInt[] new, bool align_corners, float[] scales, "
    "str backend) -> Tensor",
    _resized,
    _blank,
    _transposed,
    batched=lambda mapped, x, *rest: _operator(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]),
)
