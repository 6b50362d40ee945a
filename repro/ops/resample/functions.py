"""``repro.interpolate``, and its ``torch.ops.repro`` operators. torch.compile traces this file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.ops.resample.filters import OPERATORS, SCALES
from repro.ops.resample.native import resize
from repro.records import Args, Call, signature
from repro.runtime import layouts, library, native
from repro.runtime.arguments import check_tensors, per_dimension
from repro.runtime.layouts import empty, is_channels_last
from repro.runtime.library import Form, Gradients, Needs, call_torch, wants_torch
from repro.runtime.replays import repeated
from repro.runtime.settings import overrides

_AUTOCAST = {name: library.autocast_devices(name) for name in OPERATORS.values()}


@repeated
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
    check_tensors(input=input)
    given = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    if wants_torch(backend):
        return call_torch(F.interpolate, input, *given)
    name = OPERATORS.get((mode, input.dim() - 2, bool(antialias)))
    if backend == "native" and (name is None or antialias or mode == "bicubic"):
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
    (input,) = library.autocast(input, float32_on=_AUTOCAST[name])
    args = name, False, list(input.shape[2:]), sizes, bool(align_corners), scales
    return _operator(input, *args, backend)  # type: ignore[no-any-return]


def _sizes(x: Tensor, size: Any, factor: Any, recompute: bool) -> tuple[list[int], list[float]]:
    """The result's spatial sizes, and the scale factors for the kernel, where 0 takes one from the sizes."""
    rank = x.dim() - 2
    if rank not in SCALES or min(x.shape[1:]) == 0:
        expected = "3 to 5 dimensions, and none empty but the batch"
        raise ValueError(f"input is {tuple(x.shape)}; expected {expected}")
    if (size is None) == (factor is None):
        raise ValueError("expected exactly one of size and scale_factor")
    name, given = ("scale_factor", factor) if size is None else ("size", size)
    if isinstance(given, (tuple, list)) and len(given) != rank:
        raise ValueError(f"{name} is {given}; expected one number or {rank}")
    if size is not None:
        if recompute:
            raise ValueError("recompute_scale_factor is True; expected it only with a scale_factor")
        return list(per_dimension("size", size, rank, 1)), [0.0] * rank
    scales = [float(each) for each in (factor if isinstance(factor, (tuple, list)) else [factor] * rank)]
    pairs = list(zip(x.shape[2:], scales, strict=True))
    if not all([0 < scale < 2**40 and extent * scale >= 1 for extent, scale in pairs]):  # noqa: C419
        expected = "a result that is not empty"
        raise ValueError(f"scale_factor is {factor} and input {tuple(x.shape)}; expected {expected}")
    return [math.floor(extent * scale) for extent, scale in pairs], [0.0] * rank if recompute else scales


def _by_planes(x: Tensor, sizes: Sequence[int], given: Sequence[Any]) -> Tensor:
    """For "area", which has no operator. torch gets a large call a few planes at a time."""
    planes = max(overrides().limit // 2 // max(math.prod(sizes), math.prod(x.shape[2:])), 1)
    if x.shape[0] * x.shape[1] <= planes:
        return call_torch(F.interpolate, x, *given)
    parts = [call_torch(F.interpolate, part[None], *given)[0] for part in x.flatten(0, 1).split(planes)]
    layout = layouts.memory_format(x.dim(), is_channels_last(x))
    return torch.cat(parts).unflatten(0, x.shape[:2]).contiguous(memory_format=layout)


def _call(x: Tensor, name: str, backward: bool, old: Any, new: Any, *rest: Any) -> Call:
    """``x`` has the spatial sizes ``old``. It is the input, or for a backward operator the gradient."""
    (corners, scales, _), op = rest, f"aten.{name}{'_backward' * backward}"
    known = Args(input=x, grad_output=x, align_corners=corners)
    known |= {"output_size": list(old if backward else new), "input_size": [*x.shape[:2], *new]}
    known |= {key: scale or None for key, scale in zip(SCALES[len(new)], scales, strict=True)}
    return Call(op, signature.taken_from(op, known))


def _form(x: Tensor, name: str, backward: bool, old: Any, new: Sequence[int], *rest: Any) -> Form:
    return [*x.shape[:2], *new], is_channels_last(x)


def _natively(x: Tensor, *rest: Any) -> Tensor:
    native.require(x, "interpolation")
    return resize(_call(x, *rest), empty(x, *_form(x, *rest)))


def _gradient(grad: Tensor, needs: Needs, x: Any, name: str, backward: bool, *rest: Any) -> Gradients:
    """Resizing is linear, so each of the two operators is the other's gradient."""
    old, new, *options = rest
    return [_operator(grad, name, not backward, new, old, *options)]


_operator: Any = library.route(
    "interpolate(Tensor input, str operator, bool backward, SymInt[] old, SymInt[] new, bool align_corners, "
    "float[] scales, str backend) -> Tensor",
    lambda *args: None if args[-1] == "native" else _call(*args),
    _form,
    _natively,
    backward=_gradient,
    batched=lambda mapped, x, *rest: _operator(x.flatten(0, 1), *rest).unflatten(0, x.shape[:2]),
)
