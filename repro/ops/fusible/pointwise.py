"""Pointwise operators, as formulas of their arguments.

torch's kernels differ in the last bit between devices and versions, so an operator may have several formulas.
The first that passes the self-test is used, and with none the call runs at once.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence

import torch

from repro.fusion.exactness import exact_formula
from repro.fusion.recipes import DTYPES, Number, Operand, Recipe, writers
from repro.records import Args, Call, TensorSpec, signature
from repro.records.arguments import broadcast
from repro.runtime.layouts import pointwise_result

Formulas = Sequence[str]

_SIGMOID = "(1.0 / (1.0 + exp(-input)))"
_ROOT_HALF, _BETA, _KAPPA = repr(math.sqrt(0.5)), repr(math.sqrt(2 / math.pi)), "0.044715"
_TANH = f"tanh({_BETA} * fma({_KAPPA}, input * input * input, input))"
_POWERS = {
    1: ["input"],
    2: ["input * input"],
    3: ["rounded(input * input) * input", "input * input * input"],
    0.5: ["sqrt(input)"],
    -0.5: ["rsqrt(input)"],
    -1: ["1.0 / input"],
}


def _sum(sign: str) -> Callable[[Args], Formulas]:
    scaled = [f"fma({sign}alpha, other, input)", f"input {sign} alpha * other"]
    return lambda args: [f"input {sign} other"] if args.alpha == 1 else scaled


def _clamp(low: str | None, high: str | None) -> Formulas:
    """torch's kernels disagree on the sign of a zero that equals a bound."""
    by_function = by_test = "input"
    if low:
        by_function, by_test = f"fmax(input, {low})", f"where(input < {low}, {low}, input)"
    if high:
        by_function, by_test = f"fmin({by_function}, {high})", f"where({by_test} > {high}, {high}, {by_test})"
    return [f"where(input != input, input, {by_function})", by_test]


def _gelu_gradient(args: Args) -> Formulas:
    if args.approximate == "tanh":
        slope = f"({_BETA} * fma(3.0 * {_KAPPA}, input * input, 1.0))"
        right = f"0.5 * input * fma(-{_TANH}, {_TANH}, 1.0)"
        sums = f"fma(0.5, 1.0 + {_TANH}, {right} * {slope})", f"fma({right}, {slope}, 0.5 * (1.0 + {_TANH}))"
        return [f"grad_output * {each}" for each in sums]
    density = f"(exp(-0.5 * input * input) * {math.sqrt(0.5 / math.pi)!r})"
    below = f"(1.0 + erf(input * {_ROOT_HALF}))"
    sums = f"fma(input, {density}, 0.5 * {below})", f"fma(0.5, {below}, input * {density})"
    return [f"grad_output * {each}" for each in sums]


def _silu(args: Args) -> Formulas:
    """The exact division takes longer than the tensor takes to read."""
    quick = "0.25 * input * quick_inverse(fma(0.25, quick_exp(-input), 0.25))"  # so no inverse is subnormal
    return [*[quick] * (args.input.dtype == "bfloat16"), "input / (1.0 + exp(-input))"]


_COMPARISONS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}

# By the operator that returns a new tensor. Its form in place is fused too.
FORMULAS: dict[str, Formulas | Callable[[Args], Formulas]] = {
    "add.Tensor": _sum("+"),
    "sub.Tensor": _sum("-"),
    "mul.Tensor": ["input * other"],
    "div.Tensor": lambda args: [
        *["input * inverse(other)", "input * (1.0 / other)"] * isinstance(args.other, Number),
        "input / other",
    ],
    "addcmul": [
        "fma(value, tensor1 * tensor2, input)",
        "fma(value * tensor1, tensor2, input)",
        "input + value * tensor1 * tensor2",
    ],
    "neg": ["-input"],
    "reciprocal": ["1.0 / input"],
    **{
        name: [f"{name}(input)"]
        for name in ("abs", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "erf")
    },
    "pow.Tensor_Scalar": lambda args: _POWERS.get(args.exponent, ["pow(input, exponent)"]),
    "clamp": lambda args: _clamp(*(name if args[name] is not None else None for name in ("min", "max"))),
    "clamp_min": _clamp("min", None),
    "clamp_max": _clamp(None, "max"),
    "where.self": ["where(condition, input, other)"],
    "masked_fill.Scalar": ["where(mask, value, input)"],
    **{
        f"{name}.{form}": [f"input {sign} other"]
        for name, sign in _COMPARISONS.items()
        for form in ("Scalar", "Tensor")
    },
    "sigmoid": [_SIGMOID],
    "relu": _clamp("0.0", None),
    "hardtanh": _clamp("min_val", "max_val"),
    "leaky_relu": ["where(input > 0.0, input, input * negative_slope)"],
    "_prelu_kernel": ["where(input > 0.0, input, input * weight)"],
    "elu": ["where(input > 0.0, input * scale, expm1(input * input_scale) * (alpha * scale))"],
    "silu": _silu,
    "mish": ["input * tanh(log1p(exp(input)))"],
    "hardswish": [f"input * fmin(fmax(input + 3.0, 0.0), 6.0) {each}" for each in ("* (1.0 / 6.0)", "/ 6.0")],
    "gelu": lambda args: [
        f"0.5 * input * (1.0 + {_TANH})"
        if args.approximate == "tanh"
        else f"input * 0.5 * (1.0 + erf(input * {_ROOT_HALF}))"
    ],
    "threshold_backward": ["where(input <= threshold, 0.0, grad_output)"],
    "hardtanh_backward": ["where((input <= min_val) | (input >= max_val), 0.0, grad_output)"],
    "leaky_relu_backward": ["where(input > 0.0, grad_output, grad_output * negative_slope)"],
    "silu_backward": [f"grad_output * {_SIGMOID} * fma(input, 1.0 - {_SIGMOID}, 1.0)"],
    "gelu_backward": _gelu_gradient,
    "sigmoid_backward": [
        "rounded(grad_output * rounded(1.0 - output)) * output",
        "grad_output * (1.0 - output) * output",
    ],
    "tanh_backward": [
        "grad_output * rounded(1.0 - rounded(output * output))",
        "grad_output * fma(-output, output, 1.0)",
    ],
    "native_dropout_backward": ["mask * grad_output * scale"],
}
# The layout of these operators' results follows their last tensor before their first.
_LAST_TENSOR_FIRST = ("threshold_backward", "leaky_relu_backward")
# These allocate their result as ``empty_like`` does, or contiguous, which agrees only for a contiguous input.
_OWN_LAYOUT = ("hardtanh", "masked_fill", "native_dropout_backward", "_prelu_kernel")


def _variants(formulas: Formulas, args: Args) -> Iterator[str]:
    """Some kernels round a number to the tensors' dtype first."""
    numbers = "|".join(name for name, x in args.items() if isinstance(x, Number | int | float))
    for formula in formulas:
        yield formula
        yield re.sub(rf"(?<!inverse\()\b({numbers})\b", r"rounded(\1)", formula) if numbers else formula


def _write(formulas: Formulas | Callable[[Args], Formulas], call: Call, recipe: Recipe) -> Recipe | None:
    args, in_place = call.args, bool(signature.of(call.op).updated)
    # A comparison makes a tensor of its number, which has a say in the result's strides.
    given = [x for name, x in args.items() if isinstance(x, Operand | Number) or name == "other"]
    operands = [x if isinstance(x, Operand) else TensorSpec((), (), "") for x in given]
    shape, tensors = broadcast(*(x.shape for x in operands)), [x for _, x in call.tensors()]
    if not shape or any(x.dtype not in (*DTYPES, "bool") for x in tensors):
        return None
    # A tensor with no dimensions promotes as a number does, which the self-test does not try.
    if any(not x.shape and x.dtype not in [y.dtype for y in tensors if y.shape] for x in tensors):
        return None
    # On a CPU torch casts operands first, and the strides of those copies steer the result's.
    if (
        recipe.device.type == "cpu"
        and len({x.dtype for x in tensors}) > 1
        and not all(x.is_dense for x in tensors)
    ):
        return None
    if in_place and (args.input.shape != shape or not args.input.is_dense):
        return None
    first = tensors[0]
    if (
        call.family in _OWN_LAYOUT
        and not in_place
        and (first.shape, first.strides) != (shape, TensorSpec.dense(shape, "").strides)
    ):
        return None
    variants = dict.fromkeys(_variants(formulas(args) if callable(formulas) else formulas, args))
    if not (found := exact_formula(call, list(variants), recipe.device)):
        return None
    formula, dtype = found
    result = pointwise_result(shape, operands[:: -1 if call.family in _LAST_TENSOR_FIRST else 1], dtype)
    recipe.in_place = in_place
    recipe.largest_number = min(
        torch.finfo(getattr(torch, x.dtype)).max
        for x in [*tensors, TensorSpec((), (), "float32")]
        if x.dtype != "bool"
    )
    return recipe.returning(recipe.map(formula, args.input.spec if in_place else result, **args))


for _name, _formulas in FORMULAS.items():
    _packet, _dot, _overload = _name.partition(".")
    for _op in (_name, f"{_packet}_{_dot}{_overload}"):
        writers[f"aten.{_op}"] = lambda call, recipe, own=_formulas: _write(own, call, recipe)  # type: ignore[misc]
