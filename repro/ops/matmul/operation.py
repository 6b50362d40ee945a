"""The matmul as an entry of the table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.matmul import gemm, reference, rules, shapes
from repro.ops.matmul.shapes import scale
from repro.records import Args, Call, Flags, Op, TensorSpec, matmul_call
from repro.records.calls import FLOATS, HALF
from repro.records.sketch import CPU_DTYPES, GPU_DTYPES, SIZES, Sketch
from repro.runtime import native, overlap, signature
from repro.runtime.contractions import SumOfProducts
from repro.runtime.operation import Declined, Description, Draw, Fit, Target, Task, register
from repro.runtime.plan import Plan
from repro.runtime.split import Axes, Box, Kernel, Tile, split
from repro.system.loaded import Stack

# The ranks of the two factors. torch refuses any others, in its own words.
_PLAIN = {"mm": (2, 2), "bmm": (3, 3), "dot": (1, 1), "vdot": (1, 1)}
_ADDING = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1), "addbmm": (3, 3), "_addmm_activation": (2, 2)}


def task_of(a: Tensor, b: Tensor, bias: Tensor | None = None, **options: Any) -> Task:
    return Task(Op.MATMUL, Args(input=a, weight=b, bias=bias, **options))


class Matmul(SumOfProducts):
    family = "matmul"
    names = (Op.MATMUL.value,)
    overloads = (
        *(f"aten::{name}{form}" for name in (*_PLAIN, *_ADDING) for form in ("", ".out")),
        *(f"aten::{name}_" for name in _ADDING if name[0] != "_"),
    )
    compiled_rules = (rules.INDUCTOR_MATMUL,)
    rules = rules.RULES
    signatures = ("matmul", "mm", "bmm", "linear")
    share = 1.2

    def describe(self, overload: str, args: Args) -> Description | None:
        form = overload.removeprefix("aten::")
        name, in_place = form.removesuffix(".out").removesuffix("_"), form.endswith("_")
        operands: list[Any] = [None] * (name in _PLAIN) + list(args.values())
        c, a, b = operands[:3]
        alpha, beta, out = scale(args.alpha), scale(args.beta), c if in_place else args.out
        if (a.dim(), b.dim()) != (_PLAIN | _ADDING)[name] or a.shape[:-2] != b.shape[:-2]:
            return None
        if out is not None and (out.dtype, out.device) != (a.dtype, a.device):
            return None
        if (
            c is not None
            and c.shape != (shape := shapes.output_shape(a, b, c, name == "addbmm"))
            and in_place
        ):
            raise ValueError(f"the target is {tuple(c.shape)}; expected {shape}")
        gelu = "tanh" if a.is_cuda else "none"
        task = task_of(
            a.conj() if name == "vdot" else a,
            b,
            None if beta == 0 else c,  # which is then not read, even if it is NaN
            alpha=None if alpha == 1 else alpha,
            beta=None if beta in (0, 1) else beta,
            summed=name == "addbmm" or None,
            activation=(gelu if args.use_gelu else "relu") if name == "_addmm_activation" else None,
            form=form,
            out=out,
        )
        return Description([task])

    def validate(self, task: Task) -> None:
        _shape_of(task.args)

    def contraction(self, task: Task) -> reference.Product:
        return reference.Product(task.args)

    def fit(self, call: Call, flags: Flags, target: Target | None) -> Fit:
        assert call.weight is not None
        if call.dtype not in FLOATS or 0 in (call.input.numel, math.prod(call.output_shape)):
            return Fit(refusal="it is empty, or not in float16, bfloat16, float32 or float64")
        if _is_scaled(call.args):
            return Fit(refusal="the native GEMM has no alpha, beta, activation or sum over the batch")
        if target is None:
            return Fit("general", "only the kernel for the CPU runs there")
        a, b = native.meta_tensor(call.input), native.meta_tensor(call.weight)
        bias = None if call.bias is None else native.meta_tensor(call.bias)
        (a, b, out, bias), _ = gemm.operands(*_matrices(a, b, bias, a.new_empty(call.output_shape)))
        kernel, _, refusal = native.load().gemm_plan(a, b, bias, out, flags.matmul_tf32, target.tier)
        return Fit(kernel, refusal, () if refusal else (0,))

    def faster_on(self, call: Call, stack: Stack, flags: Flags) -> str | None:
        _, m, n, k, _ = shapes.as_gemm(call)
        if not native.on_hopper(stack) or min(m, n, k) < 256 or m * n * k < 2**32:
            return None
        if _is_full_float32(call, flags):
            return "a large float32 matmul with TF32 off" if min(m, n) >= 1024 else None
        return (
            "a large matmul whose rows are not 16-byte aligned"
            if call.dtype in HALF and _is_unaligned(call)
            else None
        )

    def is_worth_timing(self, call: Call, flags: Flags) -> bool:
        """On all others cuBLAS is at the tensor cores' limit."""
        return call.work >= 2**30 and (_is_full_float32(call, flags) or _is_unaligned(call))

    def gradient_calls(self, call: Call) -> Sequence[Call]:
        count, m, n, k, batched = shapes.as_gemm(call)
        batch = (count,) * batched
        return [matmul_call((*batch, i, j), (*batch, j, p), call.dtype) for i, j, p in ((m, n, k), (k, m, n))]

    def by_torch(self, task: Task) -> Any:
        args = task.args
        a, b, bias = args.input, args.weight, args.bias
        if args.form:
            return _as_it_was_called(args)
        if bias is None or b.dim() != 2:
            return torch.matmul(a, b) if bias is None else torch.matmul(a, b).add_(bias)
        return torch.nn.functional.linear(a, b.T, bias)

    def split(self, task: Task) -> Any:
        return _deliver(task.args, lambda *tensors: _multiply_slabs(task.args, *tensors))

    def native(self, task: Task, plan: Plan) -> Any:
        native.require(task.args.input, "matmul")
        if _is_scaled(task.args):
            raise Declined("the native GEMM has no alpha, beta, activation or sum over the batch")
        settings = native.settings(task.args.input, "matmul", plan)[:2]
        return _deliver(task.args, lambda a, b, bias, out: gemm.multiply(a, b, bias, out, settings))

    def function_of(self, call: Call) -> tuple[str, str]:
        return ("torch.nn.functional", "linear") if call.bias else ("torch", "matmul")

    def arguments_like(self, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
        a, b = task.args.input, task.args.weight
        return (a, b.t(), task.args.bias) if like == "linear" else (a, b), {}

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        dtype = draw.pick("dtype", GPU_DTYPES if gpu else CPU_DTYPES)
        batched = draw.pick("batched", {False: 2 * (like != "bmm"), True: like not in ("mm", "linear")})
        transposed = dict.fromkeys(("a transposed", "b transposed", "both transposed"), 1.5)
        sizes = tuple(draw.rng.choice(SIZES) for _ in range(3 + batched))
        layout = draw.pick("layout", {"contiguous": 3, **transposed, "odd offset": 1, "gaps": 1})
        bias = like in ("", "linear") and not batched and draw.pick("bias", {False: 2, True: 1})
        return Sketch(Op.MATMUL, dtype, sizes, layout, bias=bias)

    def build(self, sketch: Sketch) -> Call:
        *batch, m, k, n = sketch.sizes
        swapped = (*range(len(batch)), len(batch) + 1, len(batch))
        a, b = (
            TensorSpec.dense(
                shape, sketch.dtype, swapped if sketch.layout in (own, "both transposed") else None
            )
            for shape, own in (((*batch, m, k), "a transposed"), ((*batch, k, n), "b transposed"))
        )
        return Call(Op.MATMUL, sketch.laid_out(a), b, sketch.tensor(n) if sketch.bias else None)

    def size_names(self, sketch: Sketch) -> Sequence[str]:
        return ("batch", "m", "k", "n")[-len(sketch.sizes) :]

    def measures(self, call: Call) -> dict[str, int]:
        assert call.weight is not None
        return {
            "input": call.input.span,
            "output": math.prod(call.output_shape),
            "right operand": call.weight.span,
        }

    def growing(self, sketch: Sketch, measure: str) -> Sequence[int]:
        fixed = len(sketch.sizes) - {"input": 1, "output": 2, "right operand": 3}[measure]
        return [axis for axis in range(len(sketch.sizes)) if axis != fixed]


def _is_full_float32(call: Call, flags: Flags) -> bool:
    return call.dtype == "float32" and not flags.matmul_tf32


def _is_unaligned(call: Call) -> bool:
    assert call.weight is not None
    steps = [*shapes.matrix_strides(call.input), *shapes.matrix_strides(call.weight), shapes.as_gemm(call).n]
    return any(step > 1 and step * call.input.itemsize % 16 for step in steps)


def _is_scaled(args: Args) -> bool:
    return any(args.get(name) is not None for name in ("alpha", "beta", "activation", "summed"))


def _shape_of(args: Args) -> tuple[int, ...]:
    return shapes.output_shape(args.input, args.weight, args.bias, bool(args.summed))


def _as_it_was_called(args: Args) -> Tensor:
    """The very operator that a saved case names."""
    if f"aten::{args.form}" not in Matmul.overloads:
        raise ValueError(f"form is {args.form!r}; expected a matmul operator, such as 'addmm' or 'mm.out'")
    own, a = signature.of(f"aten.{args.form}"), args.input
    tensors = [a.conj() if args.form.startswith("vdot") else a, args.weight]
    if "beta" in own.names:
        added = a.new_zeros(()) if args.bias is None else args.bias
        tensors.insert(0, added.expand(_shape_of(args)).clone() if own.updated else added)
    options = {"alpha": scale(args.alpha), "beta": 0 if args.bias is None else scale(args.beta)}
    options |= {"use_gelu": args.activation != "relu", "out": a.new_empty(0)}
    result = own(Args(dict(zip(own.names, tensors, strict=False)) | options))
    return result if args.out is None else args.out.resize_(result.shape).copy_(result)


def _matrices(a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> tuple[Any, ...]:
    added = None if bias is None else shapes.like_matrices(bias.expand_as(out), a, b)
    return *shapes.as_matrices(a, b), added, shapes.like_matrices(out, a, b)


def _deliver(args: Args, multiply: Callable[..., None]) -> Tensor:
    """Let ``multiply`` write matrices: those of ``out``, unless that is an operand too."""
    a, b, bias, out, shape = args.input, args.weight, args.bias, args.out, _shape_of(args)
    if out is not None and out.shape != shape:
        out.resize_(shape)
    shared = out is None or any(x is not None and overlap.overlaps(x, out) for x in (a, b, bias))
    result = a.new_empty(shape) if shared else out
    if a.numel() and b.numel():
        multiply(*_matrices(a, b, bias, result))
    else:
        result.copy_(
            shapes.activate(a.new_zeros(()) if bias is None else bias * scale(args.beta), args.activation)
        )
    return result if out is None or out is result else out.copy_(result)


def _multiply_slabs(args: Args, a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor) -> None:
    batch = a.shape[:-2] if args.summed else out.shape[:-2]
    a, b, batches = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1), range(len(batch))

    def part(box: Box, kernel: Kernel) -> list[Tensor]:
        outer, m, n, k = [box[axis] for axis in batches], box["m"], box["n"], box["k"]
        left, right = kernel.load(a[(*outer, m, k)]), kernel.load(b[(*outer, k, n)])
        if args.summed:
            left, right = left.transpose(0, 1).flatten(1), right.flatten(0, 1)
        first = bias is not None and not any(piece.start for piece in (k, *(outer if args.summed else ())))
        if not first and args.alpha is None:
            return [left @ right]
        # One kernel scales and adds before it rounds.
        shape = (*left.shape[:-1], right.shape[-1])
        added = (
            kernel.load(bias[(*outer[bool(args.summed) :], m, n)])
            if first and bias is not None
            else left.new_zeros(()).expand(shape)
        )  # type: ignore[index]
        stacks = (x.reshape(-1, *x.shape[-2:]) for x in (added, left, right))
        return [
            torch.baddbmm(*stacks, alpha=scale(args.alpha), beta=scale(args.beta) if first else 0).view(shape)
        ]

    def elements(tile: Tile) -> list[int]:
        m, n, k = tile["m"], tile["n"], tile["k"]
        return [math.prod(tile[axis] for axis in batches) * size for size in (m * k, k * n, m * n)]

    extents: Tile = {**dict(enumerate(batch)), "m": out.shape[-2], "n": out.shape[-1], "k": a.shape[-1]}
    labels = (*batches[bool(args.summed) :], "m", "n")
    split(Axes(extents, [labels], part, elements, out.dtype, widens=True), out=[out])
    if args.activation:
        for rows in out.split(max(Kernel().budget // out.itemsize // out.shape[-1], 1)):
            rows.copy_(shapes.activate(rows, args.activation))


MATMUL = register(Matmul())
