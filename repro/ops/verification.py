"""``repro.verify``: check a result, given the function and the arguments that made it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.internals.threads import bypass, interrupt_safe
from repro.ops.tracing import own_task, traced
from repro.oracle import CannotCheck, Check
from repro.oracle.checks import check_form
from repro.records import Args
from repro.runtime.checking import ByDefinition
from repro.runtime.operation import Task, operation_for
from repro.runtime.operator import Operator, family_of

_MOST_RESULTS = 16  # of one operator


@interrupt_safe
def verify(op: Callable[..., Any], result: Any, /, *args: Any, **kwargs: Any) -> Check:
    """Is ``result`` what ``op(*args, **kwargs)`` should give, and if not, where is it wrong?

    ``op`` is one of repro's operations, or any of torch's. Its kernel is never run. For one that works in
    place, give its arguments as they were before. A call that cannot be judged raises a ValueError.
    """
    name = getattr(op, "__name__", repr(op))
    kwargs = {key: value for key, value in kwargs.items() if key not in ("backend", "out")}
    results = [x.detach() for x in tree_leaves(result) if isinstance(x, Tensor)]
    if not results:
        raise TypeError(f"result is {type(result).__name__}, expected a tensor")
    for x in (*results, *tree_leaves((args, kwargs))):
        if isinstance(x, Tensor) and x.is_meta:
            raise ValueError(f"cannot verify {name}: an input is a meta tensor, expected one with values")
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    try:
        with bypass():
            if task := own_task(op, args, kwargs):
                return _check_own(task, results[0])
            return _check_traced(op, args, kwargs, results)
    except (TypeError, RuntimeError, CannotCheck) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot verify {name}: {error}") from error


def _check_own(task: Task, result: Tensor) -> Check:
    operation, args = operation_for(task.name), task.args
    if args.conv is None or result.dim() == args.input.dim():
        return operation.check(task, [result])
    check = operation.check(task, [result[None]])  # it was called with no batch
    first, last = (index and index[1:] for index in (check.first, check.last))
    return replace(check, shape=check.shape[1:], cell=check.cell[1:], first=first, last=last)


def _check_traced(
    op: Callable[..., Any], args: Any, kwargs: dict[str, Any], results: Sequence[Tensor]
) -> Check:
    tasks, places = traced(op, args, kwargs)
    operations = [operation_for(task.name) for task in tasks]
    for task, operation in zip(tasks, operations, strict=True):
        if isinstance(operation, Operator) and (reason := operation.why_unchecked(task)):
            raise CannotCheck(reason)
    if len(tasks) == 1 and len(places) == len(results):  # one operator, which is checked at any size
        outputs: list[Any] = [None] * _MOST_RESULTS
        for (place, shape), result in zip(places, results, strict=True):
            check_form(result, shape, result.device)
            outputs[place] = result
        return operations[0].check(tasks[0], outputs)
    return _Function(op, tasks).check(Task("", Args(args=list(args), kwargs=kwargs)), results)


class _Function(Operator):
    """Any function of torch operators, as one operation."""

    def __init__(self, function: Callable[..., Any], tasks: Sequence[Task]) -> None:
        self._function, self._tasks = function, [task for task in tasks if "." in task.name]

    def judged(self, task: Task) -> set[str]:
        return {family_of(each) for each in self._tasks}

    def why_unchecked(self, task: Task) -> None:
        return None

    def outs(self, task: Task) -> Sequence[str]:
        return ()

    def roundings(self, task: Task) -> float:
        return max(sum(operation_for(each.name).roundings(each) for each in self._tasks), 2)  # type: ignore[attr-defined,no-any-return]

    def reference(self, task: Task) -> Any:
        with ByDefinition():
            return self._function(*task.args.args, **task.args.kwargs)
