"""The convolution as an entry of the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.conv import compiled, rules, shapes, sketches
from repro.ops.conv.native import KERNEL, compute
from repro.ops.conv.shapes import Pass, astuple, call_of
from repro.records import Args, Call
from repro.records.contractions import CONV, CONV_BACKWARD, MASKS, ConvArgs, conv_gradient
from repro.runtime import layouts
from repro.runtime.arguments import check_alike
from repro.runtime.operation import Compiled, Function, Operation, Parts, Spread, add, by_operator

# Traced models call ``_convolution``, and frozen TorchScript the two with a ReLU.
_WITH_RELU = ("aten.cudnn_convolution_relu", "aten.cudnn_convolution_add_relu")
_OPERATORS = (CONV, CONV_BACKWARD, "aten._convolution", *_WITH_RELU)


def _backward_calls(call: Call, grad: Any) -> list[Call]:
    x, w, conv = call.args.input, call.args.weight, astuple(ConvArgs.of(call.args))
    return [call_of(which, x, w, grad, conv) for which in (Pass.INPUT, Pass.WEIGHT)]


def _parts(call: Call) -> Parts | None:
    args, x, w = call.args, call.args.input, call.args.weight
    if not (x.numel() and w.numel()):
        return None
    if call.is_backward:
        summed = Args(input=args.grad_output, dim=[0, *range(2, x.dim())], keepdim=False, dtype=None)
        calls = [*_backward_calls(call, args.grad_output), Call("aten.sum.dim_IntList", summed)]
        return Parts([each if wanted else None for each, wanted in zip(calls, args.output_mask, strict=True)])

    def add_and_relu(y: Tensor) -> Tensor:
        return (y.add_(args.z, alpha=1 if args.alpha is None else args.alpha) if "z" in args else y).relu_()

    forward = call_of(Pass.OUTPUT, x, w, args.bias, astuple(ConvArgs.of(args)))
    return Parts([forward], add_and_relu if call.op in _WITH_RELU else None)


def _validate(call: Call) -> None:
    args = call.args
    shape = shapes.checked_shape(args.input, args.weight, args.get("bias"), ConvArgs.of(args))
    if call.is_backward:
        check_alike(input=args.input, grad_output=args.grad_output)
        if args.grad_output.shape != shape:
            raise ValueError(f"grad_output is {tuple(args.grad_output.shape)}; expected {shape}")


def _by_torch(call: Call) -> Any:
    """One gradient comes alone. ``torch.convolution`` is quicker to call than the operator."""
    if call.op == CONV:
        return torch.convolution(**call.args)
    gradient = conv_gradient(call.args)
    return by_operator(call)[MASKS[gradient].index(True)] if gradient else by_operator(call)


def _gradients(call: Call) -> Sequence[Call]:
    if call.is_backward:
        return ()
    grad = layouts.dense(shapes.output_shape(call), call.dtype, shapes.runs_channels_last(call))
    return _backward_calls(call, grad)


_PLAIN = "input weight bias stride padding dilation groups"
_TRANSPOSED = "input weight bias stride padding output_padding groups dilation"


def _arguments(call: Call, like: str) -> Spread:
    return [call.args.get(name) for name in (_TRANSPOSED if call.args.transposed else _PLAIN).split()], {}


def _named(call: Call) -> tuple[str, str]:
    return "torch.nn.functional", f"conv{'_transpose' * call.args.transposed}{len(call.args.stride)}d"


_PARAMETERS = {name: _TRANSPOSED if up else _PLAIN for name, (_, up) in sketches.FUNCTIONS.items()}
_SCRIPT = "conv/reproducer.py.jinja"
_FUNCTION = Function(_named, _arguments, _PARAMETERS, lambda call: conv_gradient(call.args), _SCRIPT)
CONVOLUTION = add(
    Operation(
        _OPERATORS,
        rules.RULES,
        lambda call: compute(call, "split"),
        KERNEL,
        sketches.DRAWS,
        _gradients,
        function=_FUNCTION,
        compiled=Compiled(
            has_templates=True, rewrite=compiled.fold_padding, least_seconds=compiled.least_seconds
        ),
        parts=_parts,
        validate=_validate,
        by_torch=_by_torch,
    )
)
