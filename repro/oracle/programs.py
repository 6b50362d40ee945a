"""A short program of torch's operators, such as those that a compiler has fused into one kernel.

Its results are first compared with torch's, which is quick. Only those that differ get a float64 reference.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from repro.oracle import boxes, checking
from repro.oracle.lazy import Evaluation, Lazy
from repro.oracle.outcome import CannotCheck, Check
from repro.oracle.table import Reference
from repro.oracle.tracing import ByDefinition
from repro.records import Args, Call, TensorSpec, signature
from repro.records.calls import family
from repro.records.contractions import FACTORS
from repro.records.functions import ANY_FUNCTION

ITEM = "getitem"  # as a step's operator: one result of an earlier step
LAY_OUT = "lay_out"  # and this one: a copy of its input with the given strides
ADD, RESHAPE = "aten.add.Tensor", "aten.reshape"
COPY_TO, RANDOM = "aten._to_copy", "prims.inductor_random"
_LOOKUPS = (
    "embedding",
    "index",
    "_unsafe_index",
    "gather",
    "index_select",
)  # they may read little of a table
# For each operator that writes by indices, what reads the same places.
_READS: dict[str, Callable[[Tensor, Args], Tensor]] = {
    "index_put": lambda x, args: torch.ops.aten.index(x, args.indices),
    "scatter": lambda x, args: x.gather(args.dim, args.index),
    "index_copy": lambda x, args: x.index_select(args.dim, args.index),
}
_GROSS, _STRETCH = 0.1, 1024  # a share of a value, and a number of neighbouring values
_SAMPLE = 2**14
_CAST = "prims.convert_element_type"
_PRODUCTS = (*FACTORS, "convolution")  # in float32 they may round their factors to TF32


@dataclass(frozen=True)
class Result:
    """As an argument: the result of an earlier step, or an input."""

    step: int


class Step(NamedTuple):
    op: str  # as in a ``Call``
    args: Args
    dtype: torch.dtype | None  # of its result, as it was traced
    by_library: bool = False  # it is a call of torch's own kernel, which computes in the traced dtypes


@dataclass(frozen=True)
class Program:
    steps: Mapping[int, Step]  # in order, by number
    inputs: Mapping[int, Any]
    execute: Callable[[Call], Any]  # runs one operator by a kernel that is right at its size

    def only_for(self, result: int) -> Program:
        needed = {result}
        for number in reversed(list(self.steps)):
            needed.update(sources(self.steps[number]) if number in needed else ())
        steps, inputs = ({n: x for n, x in each.items() if n in needed} for each in (self.steps, self.inputs))
        return Program(steps, inputs, self.execute)

    def run(self, wide: torch.dtype | None, on_result: Callable[[int, Any], Any]) -> None:
        """Compute in ``wide`` or wider, or as traced. Later steps get what ``on_result`` returns."""
        values, dtypes = dict(self.inputs), {n: getattr(x, "dtype", None) for n, x in self.inputs.items()}
        last_use = {source: number for number, step in self.steps.items() for source in sources(step)}

        def argument(x: Any, step: Step, widens: bool) -> Any:
            value = values[x.step] if isinstance(x, Result) else x
            if isinstance(value, Tensor) and _needs_traced_dtypes(step, wide):
                return value.to(dtypes[x.step])
            is_cast = step.op == _CAST and isinstance(value, Tensor)  # which widens it anyway
            return _widened(value, wide) if widens and not is_cast else value

        for number, step in self.steps.items():
            widens = bool(wide) and _computes(step) and not _needs_traced_dtypes(step, wide)
            args = Args(map_aggregate(dict(step.args), lambda x: argument(x, step, widens)))  # type: ignore[arg-type]  # noqa: B023
            is_idle = widens and step.op == _CAST and args.a.dtype == args.dtype == torch.float32
            result = args.a if is_idle else self._result(step.op, args)
            del args
            values[number], dtypes[number] = on_result(number, result), step.dtype
            for source in [each for each in {number, *sources(step)} if last_use.get(each, number) == number]:
                del values[source]

    def _result(self, op: str, args: Args) -> Any:
        if op == ITEM:
            return operator.getitem(*args.values())
        if op == LAY_OUT:
            return args.input.new_empty_strided(args.input.shape, args.strides).copy_(args.input)
        result = self.execute(Call(op, args))
        return result.fill_(torch.nan) if allocates(op) else result  # beside NaN, any value is right

    def results(self, numbers: Sequence[int], wide: torch.dtype | None = None) -> dict[int, Tensor]:
        found = {number: x for number, x in self.inputs.items() if number in numbers}
        self.run(wide, lambda number, x: found.setdefault(number, x) if number in numbers else x)
        return found


def sources(step: Step) -> list[int]:
    found: list[Any] = []
    map_aggregate(dict(step.args), found.append)
    return [x.step for x in found if isinstance(x, Result)]


def is_view(step: Step) -> bool:
    if "." not in step.op:  # it is none of torch's operators
        return step.op in (ITEM, LAY_OUT)
    return not signature.computes(signature.of(step.op).operator.name())


def allocates(op: str) -> bool:
    return op.startswith(("aten.empty", "aten.new_empty", "prims.empty"))


def reads_storage(op: str) -> bool:
    """Whether the result depends on how the input is laid out."""
    return op.startswith(("aten.as_strided", "prims.as_strided"))


def _computes(step: Step) -> bool:
    return not is_view(step) and family(step.op) not in _LOOKUPS


def _needs_traced_dtypes(step: Step, wide: torch.dtype | None) -> bool:
    return step.op == "aten.view.dtype" or (step.by_library and wide is torch.float32)


def _widened(value: Any, wide: Any) -> Any:
    """Of a tensor or a dtype. 8-bit floats stay, since rounding to them is no matter of precision."""
    dtype = value.dtype if isinstance(value, Tensor) else value
    if not (
        isinstance(dtype, torch.dtype) and dtype.is_floating_point and 1 < dtype.itemsize < wide.itemsize
    ):
        return value
    return value.to(wide) if isinstance(value, Tensor) else wide


def differing(program: Program, results: Mapping[int, Tensor], is_rewritten: bool = False) -> list[int]:
    """Those results that are not, within a rounding, what torch gives in any way that a compiler may go.

    Where the steps are rewritten, or a library's kernel runs again, the roundings in between differ too.
    """
    left, steps = set(results), program.steps.values()
    is_loose = is_rewritten or any(step.by_library or _is_product(step) for step in steps)
    on_gpu = any(x.is_cuda for x in results.values())
    slack = 4 * max((torch.finfo(x).eps for x in _dtypes(program, on_gpu)), default=0) if is_loose else 0
    left -= {n for n in left & program.inputs.keys() if _is_close(results[n], program.inputs[n], 0)}
    # A fused kernel computes in float32. A later step may read a result from memory, where it is rounded.
    for wide, reads_back in ((torch.float32, False), (torch.float32, True), (None, True)):

        def compare(number: int, value: Any, reads_back: bool = reads_back) -> Any:
            if number in left and _is_close(results[number], value, slack):
                left.remove(number)
            return results.get(number, value) if reads_back else value

        if left:
            program.run(wide, compare)
    return sorted(left)


def _is_product(step: Step) -> bool:
    return family(step.op) in _PRODUCTS


def _dtypes(program: Program, on_gpu: bool) -> set[torch.dtype]:
    """Those to which a step may round. float16 stands for TF32, which has as many digits."""
    dtypes = {step.dtype for step in program.steps.values() if step.dtype and step.dtype.is_floating_point}
    in_tf32 = on_gpu and torch.float32 in dtypes and any(map(_is_product, program.steps.values()))
    return dtypes | {torch.float16} if in_tf32 else dtypes


def _is_close(got: Tensor, expected: Tensor, slack: float) -> bool:
    if got.shape != expected.shape:
        raise CannotCheck("its buffer and its reference differ in shape")
    order = TensorSpec.of(got).order  # so that each box is one stretch of memory
    got, expected = got.permute(order), expected.permute(order)
    return not got.numel() or all(
        _is_close_in(got[box], expected[box].to(got.device, got.dtype), slack)
        for box in boxes.runs(got.shape, boxes.slab(got.device))
    )


def _is_close_in(ours: Tensor, theirs: Tensor, slack: float) -> bool:
    """The difference of two close values is exact, so it needs no wider dtype."""
    if not (ours.is_floating_point() or ours.is_complex()):  # a share as large as the slack may lie at a jump
        return bool((ours != theirs).count_nonzero() <= slack * ours.numel())
    stored, wide = torch.finfo(ours.dtype), torch.finfo(ours.dtype if ours.itemsize > 2 else torch.float32)
    if ours.itemsize == 1:
        ours, theirs = ours.float(), theirs.float()
    sizes, working = theirs.abs(), 256 * wide.eps + slack
    sample = sizes.flatten()[:: 2 * (sizes.numel() // _SAMPLE) + 1].double().nan_to_num(0, 0, 0)
    allowed = working * sample.sort().values[3 * len(sample) // 4] + stored.tiny
    excess = (ours - theirs).abs().sub_(sizes, alpha=stored.eps + working)
    return bool(excess.amax() <= allowed or ((excess <= allowed) | (ours == theirs) | theirs.isnan()).all())


class _Unambiguous(ByDefinition):
    def run(self, call: Call, kernel: Callable[[], Any]) -> Any:
        if call.op.startswith("aten.") and (reason := checking.reference_for(call).unchecked(call)):
            raise CannotCheck(reason)
        if _has_ties(call):
            raise CannotCheck("it has more than one right result")
        return super().run(call, kernel)


def _has_ties(call: Call) -> bool:
    """Whether it sorts equal values, or writes to one place twice. A kernel may do that in any order."""
    args, name = call.args, call.family.removeprefix("_unsafe_")
    if name in ("sort", "topk") and not args.get("stable"):
        return bool((torch.atleast_1d(args.input).sort(args.dim)[0].diff(dim=args.dim) == 0).any())
    if name not in _READS or args.get("accumulate") or args.get("reduce"):
        return False
    places = torch.arange(args.input.numel(), device=args.input.device).view(args.input.shape)
    written = _READS[name](places, args)
    return bool(written.unique().numel() < written.numel())


def check(program: Program, number: int, result: Tensor) -> Check:
    """Judge one result against float64, with room for the roundings of all steps. Raises ``CannotCheck``."""
    program = program.only_for(number)
    roundings, dtypes = (
        sum(not is_view(step) for step in program.steps.values()),
        _dtypes(program, result.is_cuda),
    )
    # The bound follows the narrowest dtype of the arguments, so each dtype of a step gets one.
    blanks = [torch.zeros((), dtype=dtype, device=result.device) for dtype in {result.dtype, *dtypes}]

    def reference(_: str, args: Args, evaluation: Evaluation) -> list[Lazy]:
        wide = (evaluation.widen(x) if isinstance(x, Tensor) else x for x in args.args)
        inputs, steps, found = dict(zip(program.inputs, wide, strict=False)), program.steps, list[Tensor]()
        if evaluation.device.type == "cpu":  # a small call is checked there
            steps = {n: step._replace(args=_on_cpu(step.args)) for n, step in steps.items()}

        def on_result(at: int, value: Any) -> Any:
            """A cast may round a value just as storing an input has."""
            if at == number:
                found.append(value)
            return evaluation.interpreter.loaded(value) if at != number and _narrows(steps[at]) else value

        with _Unambiguous():
            Program(steps, inputs, program.execute).run(torch.float64, on_result)
        values = (found or [inputs[number]])[0]
        return [Lazy(evaluation, values.shape, values.__getitem__)]

    call = Call(ANY_FUNCTION, Args(args=[*program.inputs.values(), *blanks], kwargs={}))
    return checking.check(
        call, [result], Reference(definition=reference, judged=(), roundings=max(roundings, 2))
    )


def gross_fault(program: Program, number: int, result: Tensor) -> str | None:
    """Where float64 has no room: a stretch of the result that is far from torch's, which rounding is not."""
    program = program.only_for(number)
    wide, traced = (program.results([number], dtype)[number] for dtype in (torch.float32, None))
    for box in boxes.runs(result.shape, boxes.slab(result.device)):
        got, first, second = (x[box].flatten().float() for x in (result, wide, traced))
        bound = _GROSS * (first.abs() + first.abs().nanmean())
        is_far = ((first - second).abs() <= bound / 8) & ~((got - first).abs() <= bound)
        stretches = is_far[len(is_far) % _STRETCH :].view(-1, _STRETCH)
        if (stretches.sum(1) > _STRETCH // 4).any():
            return f"the values near {tuple(part.start for part in box)} are far from eager torch's"
    return None


def _narrows(step: Step) -> bool:
    return step.op == _CAST and step.args.dtype.is_floating_point and step.args.dtype.itemsize < 4


def _on_cpu(args: Args) -> Args:
    return Args({name: torch.device("cpu") if isinstance(x, torch.device) else x for name, x in args.items()})
