"""The matmul as an entry of the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from repro.ops.matmul import rules, shapes
from repro.ops.matmul.backends import KERNEL, by_slabs
from repro.records import Call, Sketch, TensorSpec, matmul_call
from repro.records.contractions import plain_product
from repro.records.sketch import SIZES
from repro.runtime.draws import Draw, Draws
from repro.runtime.operation import Compiled, Function, Operation, Parts, Spread, add, by_operator

# The ranks of the two factors. torch refuses any others, in its own words.
_PLAIN = {"mm": (2, 2), "bmm": (3, 3), "dot": (1, 1), "vdot": (1, 1)}
_ADDING = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1), "addbmm": (3, 3), "_addmm_activation": (2, 2)}
_OPERATORS = [f"aten.{name}{form}" for name in _PLAIN | _ADDING for form in ("", ".out")]
_OPERATORS += [f"aten.{name}_" for name in _ADDING if name != "_addmm_activation"]
_PARAMETERS = {**dict.fromkeys(("matmul", "mm", "bmm"), "a b"), "linear": "input weight bias"}


def _parts(call: Call) -> Parts | None:
    a, b, *_, out = shapes.product_of(call)
    fits = (a.dim(), b.dim()) == (_PLAIN | _ADDING)[call.family] and a.shape[:-2] == b.shape[:-2]
    return Parts([call]) if fits and (out is None or (out.dtype, out.device) == (a.dtype, a.device)) else None


def _validate(call: Call) -> None:
    """The tensor that is added must fit, even where ``beta`` is 0."""
    product = shapes.product_of(call)
    added = call.args.input if call.family in _ADDING else product.bias
    shape = shapes.output_shape(product.a, product.b, added, product.summed)
    if added is not None and product.out is added and "out" not in call.args and added.shape != shape:
        raise ValueError(f"the target is {tuple(added.shape)}; expected {shape}")


def _by_torch(call: Call) -> Any:
    """It calls torch's Python functions where it can, which cost less host time than ``torch.ops``."""
    if call.op != "aten.matmul":
        return F.linear(**call.args) if call.op == "aten.linear" else by_operator(call)
    a, b = call.args["input"], call.args["other"]
    alike = a.dim() == b.dim() and a.shape[:-2] == b.shape[:-2] != (1,)  # then matmul would only pass them on
    result = {2: torch.mm, 3: torch.bmm}.get(a.dim() * alike, torch.matmul)(a, b)
    return result.add_(call.args.bias) if "bias" in call.args else result


def _gradients(call: Call) -> Sequence[Call]:
    count, m, n, k, batched = shapes.as_gemm(call)
    batch = (count,) * batched
    return [matmul_call((*batch, i, j), (*batch, j, p), call.dtype) for i, j, p in ((m, n, k), (k, m, n))]


def _named(call: Call) -> tuple[str, str]:
    return ("torch", "matmul") if shapes.product_of(call).bias is None else ("torch.nn.functional", "linear")


def _arguments(call: Call, like: str) -> Spread:
    if like == call.family == "linear":
        return (call.args.input, call.args.weight, call.args.get("bias")), {}
    a, b, bias, *_ = shapes.product_of(call)
    return (a, b.t(), bias) if like == "linear" else (a, b), {}


def _sketch(draw: Draw) -> Sketch:
    dtype, like = draw.dtype(), draw.like
    batched = draw.pick("batched", {False: 2 * (like != "bmm"), True: like not in ("mm", "linear")})
    transposed = dict.fromkeys(("a transposed", "b transposed", "both transposed"), 1.5)
    sizes = tuple(draw.rng.choice(SIZES) for _ in range(3 + batched))
    layout = draw.pick("layout", {"contiguous": 3, **transposed, "odd offset": 1, "gaps": 1})
    bias = like in ("", "linear") and not batched and draw.pick("bias", {False: 2, True: 1})
    return Sketch("aten.matmul", dtype, sizes, layout).flagged(bias=bias)


def _example(sketch: Sketch) -> Call:
    *batch, m, k, n = sketch.sizes
    swapped = (*range(len(batch)), len(batch) + 1, len(batch))
    a, b = (
        TensorSpec.dense(shape, sketch.dtype, swapped if sketch.layout in (own, "both transposed") else None)
        for shape, own in (((*batch, m, k), "a transposed"), ((*batch, k, n), "b transposed"))
    )
    bias = sketch.tensor(n) if sketch.options.get("bias") else None
    return Call(*plain_product(sketch.laid_out(a), b, bias))


def _growing(sketch: Sketch, measure: str) -> Sequence[int]:
    fixed = len(sketch.sizes) - {"input": 1, "output": 2, "right operand": 3}[measure]
    return [axis for axis in range(len(sketch.sizes)) if axis != fixed]


_DRAWS = Draws(
    dict.fromkeys(_PARAMETERS, "aten.matmul"),
    _sketch,
    _example,
    share=1.2,
    accepts=lambda call: True,
    size_names=lambda sketch: ("batch", "m", "k", "n")[-len(sketch.sizes) :],
    aims=shapes.spans,
    growing=_growing,
)
_FUNCTION = Function(_named, _arguments, _PARAMETERS, script="matmul/reproducer.py.jinja")
add(
    Operation(
        [*_OPERATORS, "aten.matmul", "aten.linear"],
        rules.RULES,
        by_slabs,
        KERNEL,
        _DRAWS,
        _gradients,
        function=_FUNCTION,
        compiled=Compiled([rules.INDUCTOR_MATMUL], has_templates=True),
        parts=_parts,
        validate=_validate,
        by_torch=_by_torch,
    )
)
