"""Folds what stands beside a convolution into it, in a compiled graph for inference under ``fast=True``.

Inductor adds a bias in a pass of its own, and writes a norm's result to memory for the convolution to read.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor import inductor_prims

from repro.intercept import prologues
from repro.intercept.nodes import CAST, call_function, erase_unused, is_static_on_gpu, value_of
from repro.intercept.state import state
from repro.internals.threads import bypass
from repro.ops.bandwidth import is_channels_last
from repro.ops.conv import fused, shapes
from repro.ops.conv.fused import Fused
from repro.records import ConvArgs, TensorSpec
from repro.records.flags import flag_reader
from repro.runtime import native, settings, tuning
from repro.runtime.library import LIBRARY
from repro.runtime.plan import MAX_PLANS, Plan, kind_of

aten = torch.ops.aten
LEAST_BYTES = native.SMALL_BYTES  # of the input or the result


def zero_padding(conv: Any) -> tuple[Any, list[int]]:
    """Its input, less zero padding that nothing else reads, and all its pads as F.pad takes them."""
    source, own = conv.args[0], _each(conv, conv.args[4])
    pads = [amount for amount in own[::-1] for _ in range(2)]
    if source.target is not aten.constant_pad_nd.default or len(source.users) > 1 or source.kwargs:
        return source, pads
    args: tuple[Any, ...] = (*source.args, 0)
    inner, more, value = args[:3]
    if value != 0 or len(more) > len(pads) or not all(type(n) is int and n >= 0 for n in more):
        return source, pads
    if not is_static_on_gpu(inner) or not value_of(inner).numel():
        return source, pads
    return inner, [amount + (more[at] if at < len(more) else 0) for at, amount in enumerate(pads)]


def _each(conv: Any, values: Sequence[int]) -> list[int]:
    return list(values) * (value_of(conv).dim() - 2) if len(values) == 1 else list(values)


def fold(conv: Any, channels_last: bool) -> bool:
    """Replace a large 2-D or 3-D convolution of one group. With ``channels_last`` it takes that layout."""
    given, weight, bias, stride, _, dilation, transposed, _, groups = conv.args
    x, y = value_of(given), value_of(conv)
    if (
        transposed
        or groups != 1
        or x.dim() < 4
        or x.dtype not in native.DTYPES[:3]
        or native.refusal(x.device)
    ):
        return False
    if (
        not is_static_on_gpu(weight)
        or not x.numel()
        or max(each.numel() * each.itemsize for each in (x, y)) < LEAST_BYTES
    ):
        return False
    source, pads = zero_padding(conv)
    affine, activation = None, ("none", 0.0)
    if (
        x.itemsize == 2
        and x.shape[1] % 8 == 0
        and (found := prologues.before(source, conv if source is given else given))
    ):
        source, affine, activation = found
    last = (min(x.shape[1], y.shape[1]) >= 8 and channels_last) or is_channels_last(y)
    if x.shape[1] >= 8 and channels_last:
        source = _in_channels_last(source)
    operands = (
        source,
        weight,
        bias,
        affine,
        *activation,
        _each(conv, stride),
        pads,
        _each(conv, dilation),
        last,
    )
    node = call_function(conv.graph, torch.ops.repro.fused_convolution.default, *operands)
    node.meta["val"] = y
    conv.replace_all_uses_with(node)
    erase_unused(conv)
    return True


def _in_channels_last(source: Any) -> fx.Node:
    """The tensor, written once in that layout. Its other readers take that too, where they take any."""
    force = inductor_prims.force_stride_order
    if "repro" in source.meta:
        return source  # type: ignore[no-any-return]
    if forced := next((user for user in source.users if user.target is force and "repro" in user.meta), None):
        return forced  # type: ignore[no-any-return]
    strides = list(TensorSpec.channels_last(value_of(source).shape, "").strides)
    place = (
        next(node for node in source.graph.nodes if node.op != "placeholder")
        if source.op == "placeholder"
        else source.next
    )
    with source.graph.inserting_before(place):
        forced = call_function(source.graph, force, source, strides)
    forced.meta["repro"] = True
    source.replace_all_uses_with(forced, _takes_any_layout)
    return forced


def _takes_any_layout(user: Any) -> bool:
    computes = torch.Tag.pointwise in getattr(user.target, "tags", ()) and not user.is_impure()
    return computes or user.target in (CAST, torch.ops.repro.group_statistics.default)


def write_residuals(graph: fx.Graph) -> None:
    """Inductor would add up all earlier convolutions' results again for each reader of a residual sum."""
    for conv in graph.find_nodes(op="call_function", target=torch.ops.repro.fused_convolution.default):
        for user in list(conv.users) if conv.args[-1] else ():
            if (
                user.target is aten.add.Tensor
                and len(user.users) > 1
                and value_of(user).shape == value_of(conv).shape
            ):
                _in_channels_last(user)


_flag_values = flag_reader()
_plans: dict[Hashable, Plan] = {}
settings.on_change.append(_plans.clear)


def _through_the_dispatcher(x: Tensor, weight: Tensor, conv: ConvArgs) -> Tensor:
    return torch.convolution(x, weight, None, *shapes.aten_arguments(conv))


def _run(*operands: Any) -> Tensor:
    call = Fused(*operands)
    if state.checking:  # then the convolution must be seen by itself
        return fused.in_steps(call, _through_the_dispatcher)
    key = _flag_values(), settings.overrides(), *map(kind_of, operands)
    with bypass():
        if (plan := _plans.get(key)) is None or (plan.provisional and not tuning.must_wait(call.x.device)):
            if len(_plans) >= MAX_PLANS:
                _plans.clear()
            plan = _plans[key] = fused.plan_of(call)
        for guard in state.guards if plan.backend == "native" else ():
            guard.count(plan)
        return fused.run(call, plan)


LIBRARY.define(
    "fused_convolution(Tensor x, Tensor weight, Tensor? bias, Tensor? affine, str activation, "
    "float negative_slope, int[] stride, int[] pads, int[] dilation, bool channels_last) -> Tensor",
    tags=(torch.Tag.flexible_layout,),
)
LIBRARY.impl("fused_convolution", _run, "CompositeExplicitAutograd")
torch.library.register_fake(
    "repro::fused_convolution", lambda *operands: Fused(*operands).new_result(), lib=LIBRARY
)
