"""Batch, instance and group norm, and their gradients.

The sums over each channel are taken at once, in the kernel that computes a pending input. What is left is a
product and a sum for each element, which is deferred. Statistics are combined in float64.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from repro.fusion.graph import Kind
from repro.fusion.recipes import DTYPES, Operand, Recipe, writes_recipes
from repro.ops.norm import native
from repro.ops.norm.rules import BY_CUDNN
from repro.records import HALF, Args, Call, TensorSpec
from repro.records.flags import Flags

_WIDE = "float64"
_LEAST_POSITIONS = 16  # for each statistic of a channel


class _Norm:
    """Each vector and statistic is held as [samples or 1, groups, channels of a group or 1]."""

    def __init__(self, call: Call, recipe: Recipe) -> None:
        self.call, self.recipe, self.x = call, recipe, call.args.input
        self.is_grouped, shape = "group" in call.args, call.args.input.shape
        self.groups = call.args.group if self.is_grouped else shape[1]
        self.dims = [*[0] * (not self.is_grouped), *range(2, len(shape))]
        self.positions = math.prod(shape[dim] for dim in self.dims)
        self.count = self.positions * shape[1] // self.groups  # of the values behind a statistic
        self.shape = (shape[0] if self.is_grouped else 1, self.groups, shape[1] // self.groups)
        self.weight = self.vector(call.args.weight, 1.0)

    def vector(self, given: Operand | None, default: float = 0.0) -> Any:
        return given.viewed(lambda x: x.view(1, *self.shape[1:])) if given else default

    def statistic(self, given: Operand) -> Operand:
        return given.viewed(lambda x: x.view(*self.shape[:2], 1))

    def for_input(self, formula: str, **named: Any) -> Operand:
        """A float32 factor for each channel, which broadcasts to the input."""
        value = self.recipe.map(formula, TensorSpec.dense(self.shape, "float32"), **named)
        return value.viewed(lambda x: x.view(self.shape[0], -1, *[1] * (len(self.x.shape) - 2)))

    def channel_sums(self, terms: list[Operand], kind: Kind = Kind.SUMS) -> list[Operand]:
        return [
            each.viewed(lambda x: x.view(self.shape))
            for each in self.recipe.sums(terms, self.dims, _WIDE, kind)
        ]

    def group_sum(self, formula: str, **named: Any) -> Operand:
        return self.recipe.sums([self.recipe.map(formula, _WIDE, **named)], [2], _WIDE)[0]

    def flat(self, formula: str, dtype: str, **named: Any) -> Operand:
        """A statistic as torch returns it."""
        value = self.recipe.map(formula, dtype, **named)
        return value.viewed(lambda x: x.view(self.shape[:2] if self.is_grouped else -1))

    def like_input(self) -> TensorSpec:
        return native.like_input(self.call, self.recipe.device.type == "cuda")


def _prepared(call: Call, recipe: Recipe) -> _Norm | None:
    vectors = [x for name, x in call.tensors() if name not in ("input", "grad_output", "reserveSpace")]
    if native.KERNEL.fit(call, Flags(), None).refusal or call.args.input.dtype not in DTYPES:
        return None
    if any(x.layout != "contiguous" for x in vectors) or len({x.dtype for x in vectors}) > 1:
        return None
    if not call.is_backward and native.with_usual_names(call).eps <= 0:
        return None  # torch then has a rule of its own for a constant channel
    norm = _Norm(call, recipe)
    return norm if norm.positions >= _LEAST_POSITIONS else None


@writes_recipes(*native.FORWARD)
def _forward(call: Call, recipe: Recipe) -> Recipe | None:
    if not (norm := _prepared(call, recipe)):
        return None
    x, args, by_cudnn = norm.x, native.with_usual_names(call), call.family in BY_CUDNN
    running, updates = [args.get(name) for name in ("running_mean", "running_var")], []
    if trains := args.get("training", True):
        first, second = norm.channel_sums([x], Kind.MOMENTS)
        mean = recipe.map("total / n", _WIDE, total=norm.group_sum("x", x=first), n=norm.count)
        variance = recipe.map(
            "total / n - mean * mean", _WIDE, total=norm.group_sum("x", x=second), n=norm.count, mean=mean
        )
        variance = recipe.map("where(x < 0.0, 0.0, x)", _WIDE, x=variance)
        for old, new, factor in zip(
            running, (mean, variance), (1, norm.count / (norm.count - 1)), strict=True
        ):
            if old:
                named = {"old": norm.vector(old), "new": new, "momentum": args.momentum, "factor": factor}
                updates.append(
                    (recipe.map("(1.0 - momentum) * old + momentum * factor * new", old.dtype, **named), old)
                )
    else:
        mean, variance = map(norm.vector, running)
    rstd = recipe.map("1.0 / sqrt(variance + eps)", _WIDE, variance=variance, eps=args.eps)
    named = {"mean": mean, "rstd": rstd, "weight": norm.weight, "bias": norm.vector(args.bias)}
    factors = {"scale": norm.for_input("rstd * weight", **named)}
    if x.dtype in HALF:
        formula, factors["shift"] = (
            "fma(x, scale, shift)",
            norm.for_input("bias - mean * rstd * weight", **named),
        )
    else:  # float32 has no digits to spare for a large mean
        formula = "fma(x - centre, scale, shift)"
        factors["centre"] = norm.for_input("mean", **named)
        factors["shift"] = norm.for_input("bias - (mean - float32(mean)) * rstd * weight", **named)

    dtype = _saved_dtype(norm, args)
    if trains or (recipe.device.type == "cuda" and not by_cudnn):
        saved = [norm.flat("x", dtype, x=each) for each in (mean, rstd)]
    else:
        saved = [recipe.empty(TensorSpec.dense((0,), dtype)) for _ in range(2)]
    if by_cudnn:
        saved.append(recipe.empty(TensorSpec.dense((0,), "uint8")))
    recipe.compute(*factors.values(), *saved, into=updates)
    return recipe.returning(recipe.map(formula, norm.like_input(), x=x, **factors), *saved)


def _saved_dtype(norm: _Norm, args: Args) -> str:
    if norm.recipe.device.type == "cuda" and not norm.is_grouped:
        return "float32"
    return str((args.weight or args.get("running_mean") or norm.x).dtype)


@writes_recipes(*native.BACKWARD)
def _backward(call: Call, recipe: Recipe) -> Recipe | None:
    args = native.with_usual_names(call)
    if args.get("train") is False or not (norm := _prepared(call, recipe)):
        return None
    x, grad, wanted = norm.x, args.grad_output, args.get("output_mask") or (True,) * 3
    mean = norm.statistic(args.mean if norm.is_grouped else args.save_mean)
    rstd = norm.statistic(args.rstd if norm.is_grouped else args.save_invstd)
    products = TensorSpec.dense(x.shape, "float32", x.order)
    if norm.is_grouped:  # a mean that changes every few channels would narrow the kernel's accesses
        plain, centred = norm.channel_sums([grad, recipe.map("grad * x", products, grad=grad, x=x)])
        centred = recipe.map("total - mean * plain", _WIDE, total=centred, mean=mean, plain=plain)
    else:
        centre = mean.viewed(lambda each: each.view(1, -1, *[1] * (len(x.shape) - 2)))
        plain, centred = norm.channel_sums(
            [grad, recipe.map("grad * (x - mean)", products, grad=grad, x=x, mean=centre)]
        )

    named = {"mean": mean, "rstd": rstd, "weight": norm.weight, "n": norm.count}
    named["total"] = norm.group_sum("x * weight", x=plain, weight=norm.weight)
    slope = norm.group_sum("x * weight", x=centred, weight=norm.weight)
    named["slope"] = recipe.map("-x * rstd * rstd * rstd / n", _WIDE, x=slope, **named)
    factors = {"scale": norm.for_input("rstd * weight", **named), "slope": norm.for_input("slope", **named)}
    if x.dtype in HALF:
        formula, factors["shift"] = (
            "fma(x, slope, shift)",
            norm.for_input("-total * rstd / n - slope * mean", **named),
        )
    else:
        formula, factors["shift"] = (
            "fma(x - centre, slope, shift)",
            norm.for_input("-total * rstd / n", **named),
        )
        factors["centre"] = norm.for_input("mean", **named)

    def over_samples(term: Operand) -> Operand:
        value = recipe.map("x", (args.weight or x).dtype, x=recipe.sums([term], [0], _WIDE)[0])
        return replace(value, shape=x.shape[1:2], strides=(1,))

    grad_weight = over_samples(recipe.map("x * rstd", _WIDE, x=centred, rstd=rstd)) if wanted[1] else None
    grad_bias = over_samples(plain) if wanted[2] else None
    recipe.compute(*(factors.values() if wanted[0] else ()), grad_weight, grad_bias)
    grad_input = recipe.map(f"fma(grad, scale, {formula})", norm.like_input(), grad=grad, x=x, **factors)
    return recipe.returning(grad_input if wanted[0] else None, grad_weight, grad_bias)
