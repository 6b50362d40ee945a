"""The oracle's answer for any call: are these outputs right, and if not, where are they wrong?"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_map_only
from repro.oracle import checks, cuts, effects, functions, judging, randomness
from repro.oracle.bounds import Precision
from repro.oracle.contraction import Contraction
from repro.oracle.definitions import others
from repro.oracle.interpreter import Interpreter
from repro.oracle.judging import Subject
from repro.oracle.lazy import wide_dtype
from repro.oracle.outcome import CannotCheck, Check
from repro.oracle.table import Reference, references
from repro.oracle.tracing import by_definitions, traced
from repro.records import Args, Call, signature
from repro.records.contractions import FACTORS, conv_gradient
from repro.records.functions import ANY_FUNCTION

_CPU_ELEMENTS = 2**16  # a convolution or matmul with no larger tensor is checked on the CPU
_MOST_RESULTS = 16  # of one operator
_PARAMETERS = {"weight", "bias", "running_mean", "running_var", "mean", "rstd"}


def reference_for(call: Call) -> Reference:
    if call.is_function:
        return functions.reference(call)
    return references.get(call.family) or (others.ANY if call.op.startswith("aten.") else others.OPAQUE)


def is_random(call: Call) -> bool:
    if call.is_function or "dropout_p" in call.args:
        return bool(call.args.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in signature.of(call.op).operator.tags


def sums_of(call: Call) -> Contraction | None:
    """The call as a sum of products, if it is a convolution or a matrix product."""
    sums = reference_for(call).sums(call)
    if sums and (dtype := sums.factors()[1].tensor.dtype) not in checks.FLOATS:
        expected = "float16, bfloat16, float32 or float64"
        raise CannotCheck(f"cannot check {sums.family} in {dtype}: expected {expected}")
    return sums


def check(
    call: Call, outputs: Sequence[Any], reference: Reference | None = None, quick: bool = False
) -> Check:
    """Judge what a call of any values has returned and written, within rounding. Raises ``CannotCheck``.

    ``call`` has its arguments as they were before. A ``quick`` check may stop at the first wrong values.
    """
    if any(isinstance(x, Tensor) and x.is_nested for x in outputs):
        raise CannotCheck("its result is a nested tensor")
    if reference is None:
        if sums_of(call):
            return check_sums(call, next(x for x in outputs if x is not None))
        if call.family == "permute_copy":
            return checks.check_copy(call.args.input.permute(call.args.dims), outputs[0])
        if call.is_function and not call.args.get("gradient"):
            with contextlib.suppress(CannotCheck, RuntimeError, ValueError):
                return check_function(functions.function_of(call), outputs[:1], functions.arguments(call), {})
    reference = reference or reference_for(call)
    _refuse_unchecked(call, reference)
    if not (items := others.items(call)):
        by_autograd = bool(call.args.get("gradient") or conv_gradient(call.args))
        return judging.judge(Subject.of(call, outputs, reference), quick, few_may_cancel=by_autograd)
    for index, item in enumerate(items):
        own = reference if item.op == call.op else reference_for(item)
        if not (found := judging.judge(Subject.of(item, outputs[index :: len(items)], own), quick)).ok:
            break
    return replace(found, output=found.output * len(items) + index)


def _refuse_unchecked(call: Call, reference: Reference) -> None:
    if reason := reference.unchecked(call) or (is_random(call) and "its result is random"):
        raise CannotCheck(reason)


def check_sums(call: Call, result: Tensor, precision: Precision | None = None) -> Check:
    """A convolution or a matrix product. By default it may round what torch's settings allow."""
    device, args = result.device, effects.without_outs(call).args
    tensors = signature.tensors_of([result, *args.values()])
    if all(x.device == device and x.numel() <= _CPU_ELEMENTS for x in tensors) and not args.get("use_gelu"):
        args, result = Args(tree_map_only(Tensor, Tensor.cpu, dict(args))), result.cpu()
    sums = sums_of(Call(call.op, args))
    assert sums is not None
    precision = precision or Precision.allowed(sums.family, device)
    if (found := checks.check_rounded(sums, result, precision)).ok or result.is_cuda:
        return found
    with Interpreter():  # the fault may be in another of torch's kernels, which the check has used
        return checks.check_rounded(sums, result, precision)


def check_sample(call: Call, outputs: Sequence[Any], quick: bool = False) -> Check:
    """Like ``check``, but stricter: the inputs must be those that ``samples`` makes."""
    sums = sums_of(call)
    if sums and sums.alpha == sums.beta == 1 and not sums.activation:
        return checks.check_exact(sums, outputs[0], stop_early=quick)
    if is_random(call) and "query" in call.args and call.is_backward and not call.is_function:
        return randomness.check_same_dropout(call.args, outputs[2])
    if is_random(call) and not call.is_function and others.is_elementwise(call.op):
        return randomness.check_draws(outputs[-1 if call.family == "native_dropout" else 0])
    return check(call, outputs, quick=quick)


def check_function(function: Callable[..., Any], results: Sequence[Tensor], args: Any, kwargs: Any) -> Check:
    """The results of any function that is made of torch's operators."""
    calls, places = traced(function, args, kwargs)
    for call in calls:
        _refuse_unchecked(call, reference_for(call))
    if len(calls) == 1 and len(places) == len(results):  # one operator, which is checked at any size
        outputs: list[Any] = [None] * _MOST_RESULTS
        for (place, shape), result in zip(places, results, strict=True):
            checks.check_form(result, shape, result.device)
            outputs[place] = result
        return check(calls[0], outputs)

    def run(call: Call) -> Any:
        return by_definitions(function, *call.args.args, **call.args.kwargs)

    roundings = max(sum(reference_for(call).roundings_of(call) for call in calls), 2)
    judged = {call.family for call in calls if not reference_for(call).sums(call)}
    whole = Reference(function=run, on_cpu=True, judged=judged, roundings=roundings)
    return check(Call(ANY_FUNCTION, Args(args=list(args), kwargs=kwargs)), results, whole)


def supplied(call: Call, function: Callable[[Args], Any]) -> Reference:
    """Somebody's own reference for the call. Nothing is known of it, so its cut is tested."""
    with_gradients = torch.enable_grad()(lambda call: function(call.args))
    own = reference_for(call)
    known = {"suggested_cut": own.cut, "temporaries": own.temporaries}
    return Reference(function=with_gradients, on_cpu=True, judged=(), roundings=8, **known)  # type: ignore[arg-type]


def expected_form(call: Call, reference: Reference | None = None) -> tuple[Any, ...]:
    """The shape and the dtype of the first result, as far as they are known."""
    if reference and reference.function:  # it need not take meta tensors
        if max(x.numel() for x in signature.tensors_of(call.args)) > cuts.UNCUT:
            return ()
        wide = tree_map_only(Tensor, lambda x: x.to("cpu", wide_dtype(x.dtype), copy=True), dict(call.args))
        try:
            results = signature.tensors_of(reference.function(Call(call.op, Args(wide))))
        except Exception as error:
            raise CannotCheck(f"the reference raised {type(error).__name__}: {error}") from error
        return tuple(tuple(x.shape) for x in results[:1])
    if sums := sums_of(call):
        return sums.shape, call.args.input.dtype
    if call.family == "permute_copy":
        return tuple(call.args.input.shape[dim] for dim in call.args.dims), call.args.input.dtype
    with contextlib.suppress(RuntimeError, ValueError, IndexError, TypeError, AttributeError, AssertionError):
        if leaf := call.args.get("gradient"):
            blank = call.args[leaf]
        elif call.is_function:
            blank = functions.forward_on_meta(call)
        else:
            blank = effects.outputs(call, signature.of(call.op)(signature.on_meta(call.args)))[0]
        return tuple(blank.shape), blank.dtype
    return ()


def overwrite(call: Call, outputs: Sequence[Any]) -> None:
    """Put the reference's values in the place of the kernel's."""
    if sums_of(call):
        raise CannotCheck("it has no reference that could run it")
    judging.overwrite(Subject.of(call, outputs, reference_for(call)))


def proves_nothing(call: Call, blank: set[str], blank_result: bool) -> bool:
    """Whether a right result says nothing of the kernel, since these arguments were all zero or NaN."""
    if sums_of(call):
        factors = FACTORS.get(call.family) or {"input", "weight", "grad_output"} - {conv_gradient(call.args)}
        return not blank.isdisjoint(factors)
    if call.family in effects.WRITE_ONLY:
        return "src" in blank
    tensors = {name: signature.tensors_of(x) for name, x in effects.without_outs(call).args.items()}
    data = {name for name in tensors if any(x.is_floating_point() and x.numel() for x in tensors[name])}
    return bool(blank & data - _PARAMETERS) and (blank_result or data - _PARAMETERS <= blank)
