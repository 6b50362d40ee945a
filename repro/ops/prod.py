"""``prod``, which torch gets wrong in half precision once it has to cut the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from repro.ops import generic
from repro.records import HALF, Call, Cut, Flags
from repro.records.cut import all_but
from repro.runtime.labels import axes_of, sliced
from repro.runtime.operation import Operation, add, by_operator
from repro.runtime.rules import Rule
from repro.runtime.split import Axes, Box, Kernel
from repro.runtime.splitter import Splitter


def _keeps_floats_in_halves(call: Call, _: Flags, limit: int) -> bool:
    x, result = call.args.input, call.args.dtype or call.args.get("out", call.args.input).dtype
    return result in (*HALF, "complex32") and max(x.span, x.numel) * max(x.itemsize, 2) >= limit - 1


def _axes(call: Call) -> Axes:
    """Partial results stay in float32, where they neither overflow nor round."""
    args, x, dtype = call.args, call.args.input, call.args.dtype or call.args.input.dtype
    kept = all_but([args.dim] if "dim" in args else range(x.dim()), x.dim())
    result = [axis for axis in kept if axis is not None or args.get("keepdim")]
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else None

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        slab = kernel.load(sliced(x, range(x.dim()), box))
        return kernel.run(args.but(input=slab.to(dtype), dtype=wide or args.dtype))

    return axes_of(Cut(result, combine=torch.mul, input=range(x.dim())), args, compute=compute)


def _split(call: Call) -> Any:
    if not call.args.input.numel():
        return by_operator(call)
    call = call.but(dtype=call.args.out.dtype) if "out" in call.args else call
    return Splitter(_axes, meta_strides=True)(call)


_RULE = Rule(
    "prod-half",
    "past 2^31 bytes, a half-precision prod keeps its float32 partial results in the narrower result",
    _keeps_floats_in_halves,
    url="https://github.com/pytorch/pytorch/issues/190964",
)
add(Operation(["prod"], [_RULE], _split, prepare=generic.prepare))
