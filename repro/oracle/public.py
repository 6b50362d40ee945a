"""``repro.verify``: check a result, given the function and the arguments that made it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from repro.oracle.checks import check_rounded
from repro.oracle.operands import Operands
from repro.oracle.outcome import Check
from repro.records.calls import Call, ConvArgs, Op, TensorSpec
from repro.records.flags import tf32

Ints = int | Sequence[int]


def verify(op: Callable[..., Any], result: torch.Tensor, /, *args: Any, **kwargs: Any) -> Check:
    """Is ``result`` what ``op(*args, **kwargs)`` should give, and if not, where is it wrong?

    ``op`` is one of repro's operations or torch's of the same name; it is not called. Every element
    is compared with a float64 reference, within the rounding that its dtype, the length of its sum
    and torch's TF32 settings allow. A permute or transpose must be equal bit for bit.
    """
    name = getattr(op, "__name__", repr(op))
    if name not in _CHECKS:
        raise ValueError(f"cannot verify {name}: expected one of {', '.join(_CHECKS)}")
    kwargs = {key: value for key, value in kwargs.items() if key not in ("backend", "out")}
    try:
        given = inspect.signature(_CHECKS[name]).bind(result, *args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"cannot verify {name}: {error}") from None
    for key in filter(given.__contains__, ("result", "input", "weight", "bias", "a", "b", "x")):
        value = given[key]
        if value is None and key == "bias":
            continue
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{key} is {type(value).__name__}, expected a tensor")
        if value.is_meta:
            raise ValueError(f"{key} is a meta tensor, expected one with values")
        if value.device != result.device:
            raise ValueError(f"{key} is on {value.device}, but the result is on {result.device}")
    return _CHECKS[name](result, *args, **kwargs)


def allows_tf32(op: Op, device: torch.device) -> bool:
    """Whether torch's settings let this call round float32 operands."""
    return device.type == "cuda" and tf32("matmul" if op is Op.MATMUL else "conv")


def _check(op: Op, result: torch.Tensor, operands: Operands, **fields: Any) -> Check:
    tensors = (operands.weight, operands.bias)
    weight, bias = (None if tensor is None else TensorSpec.of(tensor) for tensor in tensors)
    call = Call(op, TensorSpec.of(operands.input), weight, bias, **fields)
    return check_rounded(call, operands, result, allows_tf32(op, result.device))


def _per_axis(name: str, value: Ints, rank: int, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, rank) or not all(isinstance(n, int) and n >= least for n in values):
        raise ValueError(f"{name} is {value!r}, expected 1 or {rank} integers of at least {least}")
    return values * (rank // len(values))


def _check_convolution(
    result: torch.Tensor, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, conv: ConvArgs
) -> Check:
    rank, groups = len(conv.stride), conv.groups
    if w.dim() != rank + 2 or x.dim() not in (rank + 1, rank + 2):
        raise ValueError(
            f"input {tuple(x.shape)} and weight {tuple(w.shape)} do not have {rank} spatial dimensions"
        )
    if groups < 1 or w.shape[0] % groups:
        raise ValueError(f"groups is {groups}, expected a divisor of {w.shape[0]}")
    sides = (w.shape[1] * groups, w.shape[0])
    inputs, outputs = reversed(sides) if conv.transposed else sides
    if x.shape[-rank - 1] != inputs:
        raise ValueError(f"input has {x.shape[-rank - 1]} channels, expected {inputs}")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}, expected ({outputs},)")
    if x.dim() == rank + 2:
        return _check(Op.CONV, result, Operands(x, w, bias), conv=conv)
    check = _check(Op.CONV, result[None], Operands(x[None], w, bias), conv=conv)
    first, last = (index and index[1:] for index in (check.first, check.last))
    return replace(check, shape=check.shape[1:], cell=check.cell[1:], first=first, last=last)


def _conv(
    rank: int,
    result: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Check:
    steps, gaps = _per_axis("stride", stride, rank, 1), _per_axis("dilation", dilation, rank, 1)
    back = None
    if padding == "same":
        total = [d * (k - 1) for d, k in zip(gaps, weight.shape[2:], strict=False)]
        padding, back = [n // 2 for n in total], [n % 2 for n in total]
    front = _per_axis("padding", 0 if padding == "valid" else padding, rank, 0)  # type: ignore[arg-type]
    if back and any(back):  # an even kernel has one more zero behind than in front
        input = torch.nn.functional.pad(input, [n for odd in reversed(back) for n in (0, odd)])
    conv = ConvArgs(steps, front, gaps, False, (0,) * rank, groups)
    return _check_convolution(result, input, weight, bias, conv)


def _conv_transpose(
    rank: int,
    result: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Check:
    conv = ConvArgs(
        stride=_per_axis("stride", stride, rank, 1),
        padding=_per_axis("padding", padding, rank, 0),
        dilation=_per_axis("dilation", dilation, rank, 1),
        transposed=True,
        output_padding=_per_axis("output_padding", output_padding, rank, 0),
        groups=groups,
    )
    return _check_convolution(result, input, weight, bias, conv)


def _check_product(
    result: torch.Tensor, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None
) -> Check:
    batches = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]), strict=False)
    if (
        not (a.dim() and b.dim())
        or a.shape[-1] != b.shape[max(b.dim() - 2, 0)]
        or any(m != n and 1 not in (m, n) for m, n in batches)
    ):
        raise ValueError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    return _check(Op.MATMUL, result, Operands(a, b, bias))


def _matmul(result: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> Check:
    return _check_product(result, a, b, None)


def _linear(
    result: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> Check:
    return _check_product(result, input, weight.t(), bias)


def _permute(result: torch.Tensor, x: torch.Tensor, dims: Sequence[int]) -> Check:
    order = tuple(dim + x.dim() if dim < 0 else dim for dim in dims)
    if sorted(order) != list(range(x.dim())):
        raise ValueError(f"dims is {tuple(dims)}, expected each of {x.dim()} dimensions once")
    return _check(Op.PERMUTE, result, Operands(x), dims=order)


def _transpose(result: torch.Tensor, x: torch.Tensor, dim0: int, dim1: int) -> Check:
    return _permute(result, x.transpose(dim0, dim1), range(x.dim()))


_CHECKS: dict[str, Callable[..., Check]] = {
    **{f"conv{n}d": functools.partial(_conv, n) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": functools.partial(_conv_transpose, n) for n in (1, 2, 3)},
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), _matmul),
    "linear": _linear,
    "permute": _permute,
    "transpose": _transpose,
}
