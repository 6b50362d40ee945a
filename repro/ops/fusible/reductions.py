"""Sums, means and L2 norms, and the norms along a row that are made of them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from repro.fusion.lowering import LONGEST_ROW
from repro.fusion.recipes import DTYPES, Operand, Recipe, writes_recipes
from repro.records import Call, TensorSpec

_SHORTEST_ROW = 16


def _dims(x: Operand, dims: Sequence[int] | None) -> list[int] | None:
    """None if torch refuses them, or there is too little to add."""
    rank = len(x.shape)
    found = {dim % rank for dim in dims or range(rank) if -rank <= dim < rank}
    if len(found) != len(dims or x.shape) or math.prod(x.shape[dim] for dim in found) < _SHORTEST_ROW:
        return None
    return sorted(found)


@writes_recipes("aten.sum.dim_IntList", "aten.mean.dim", "aten.linalg_vector_norm")
def _reduce(call: Call, recipe: Recipe) -> Recipe | None:
    x, args, is_norm = call.args.input, call.args, "ord" in call.args
    if x.dtype not in DTYPES or args.dtype not in (None, torch.float32) or args.get("ord", 2) != 2:
        return None
    if not (dims := _dims(x, args.dim)):
        return None
    count, dtype = math.prod(x.shape[dim] for dim in dims), "float32" if args.dtype else x.dtype
    (total,) = recipe.sums([recipe.map("x * x", _wide(x), x=x) if is_norm else x], dims, "float32")
    formula = "sqrt(total)" if is_norm else "total * inverse(count)" if call.family == "mean" else "total"
    result = recipe.map(formula, dtype, total=total, count=count)
    if not args.keepdim:
        spec = TensorSpec.dense([size for dim, size in enumerate(x.shape) if dim not in dims], dtype)
        result = replace(result, shape=spec.shape, strides=spec.strides)
    if (
        count > LONGEST_ROW or sum(x.shape[dim] > 1 for dim in dims) > 1
    ):  # no later call could be fused with it
        recipe.compute(result)
    return recipe.returning(result, reductions=[result])


def _wide(x: Operand) -> TensorSpec:
    """For a step that is computed from each of its elements."""
    return TensorSpec.dense(x.shape, "float32", x.order)


def _row_vectors(call: Call) -> dict[str, Operand] | None:
    """A layer norm's weight and bias, where it has them. None unless a block can hold its row."""
    x, args, row = call.args.input, call.args, call.args.input.shape[-1:]
    vectors = {name: args[name] for name in ("weight", "bias") if args[name]}
    fits = args.normalized_shape == row and _SHORTEST_ROW <= math.prod(row) <= LONGEST_ROW
    are_alike = all((each.shape, each.dtype) == (row, x.dtype) for each in vectors.values())
    return vectors if x.dtype in DTYPES and fits and are_alike else None


@writes_recipes("aten.native_layer_norm")
def _layer_norm(call: Call, recipe: Recipe) -> Recipe | None:
    x, args = call.args.input, call.args
    if (vectors := _row_vectors(call)) is None:
        return None
    dims, count, saved = (
        [len(x.shape) - 1],
        x.shape[-1],
        "float32" if recipe.device.type == "cuda" else x.dtype,
    )
    mean = recipe.map("total / count", "float32", total=recipe.sums([x], dims, "float32")[0], count=count)
    centred = recipe.map("x - mean", _wide(x), x=x, mean=mean)
    (squares,) = recipe.sums([recipe.map("x * x", _wide(x), x=centred)], dims, "float32")
    rstd = recipe.map("rsqrt(squares / count + eps)", "float32", squares=squares, count=count, eps=args.eps)
    formula = "x * rstd" + " * weight" * ("weight" in vectors) + " + bias" * ("bias" in vectors)
    y = recipe.map(formula, x.dtype, x=centred, rstd=rstd, **vectors)
    statistics = [each if saved == "float32" else recipe.map("x", saved, x=each) for each in (mean, rstd)]
    return recipe.returning(y, *statistics, reductions=statistics)


@writes_recipes("aten.native_layer_norm_backward")
def _layer_norm_backward(call: Call, recipe: Recipe) -> Recipe | None:
    x, grad, args = call.args.input, call.args.grad_output, call.args
    if (vectors := _row_vectors(call)) is None or (grad.shape, grad.dtype) != (x.shape, x.dtype):
        return None
    wanted = dict(zip(("input", "weight", "bias"), args.output_mask, strict=True))
    statistics, (*outer, row) = {"mean": args.mean, "rstd": args.rstd}, range(len(x.shape))
    if any(each.shape != (*x.shape[:-1], 1) or each.dtype not in DTYPES for each in statistics.values()):
        return None
    if not wanted["input"] or any(wanted[name] and name not in vectors for name in ("weight", "bias")):
        return None
    normed = recipe.map("(x - mean) * rstd", _wide(x), x=x, **statistics)
    terms = {"weight": recipe.map("grad * x", _wide(x), grad=grad, x=normed), "bias": grad}
    terms = {name: term for name, term in terms.items() if wanted[name]}
    totals = recipe.sums(list(terms.values()), outer, "float32") if terms else []
    gradients = {
        name: recipe.map(
            "x", TensorSpec.dense(x.shape[-1:], x.dtype), x=total.viewed(lambda each: each.reshape(-1))
        )
        for name, total in zip(terms, totals, strict=True)
    }
    recipe.compute(*gradients.values())

    scaled = recipe.map("grad * weight", _wide(x), grad=grad, weight=vectors.get("weight", 1.0))
    plain, product = recipe.sums(
        [scaled, recipe.map("g * x", _wide(x), g=scaled, x=normed)], [row], "float32"
    )
    named = {"g": scaled, "x": normed, "plain": plain, "product": product, "rstd": args.rstd}
    formula = "(g - fma(x, product, plain) * inverse(count)) * rstd"
    grad_input = recipe.map(formula, TensorSpec.dense(x.shape, x.dtype), count=x.shape[-1], **named)
    return recipe.returning(grad_input, gradients.get("weight"), gradients.get("bias"))
