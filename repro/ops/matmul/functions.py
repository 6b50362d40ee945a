"""``repro.matmul`` and ``repro.linear``, and their operator. torch.compile traces this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from repro.ops.matmul import shapes
from repro.ops.matmul.operation import task_of
from repro.runtime import native
from repro.runtime.arguments import check_alike, check_tensors
from repro.runtime.library import autocast, define, is_plain, needs_grad
from repro.runtime.operation import Task
from repro.runtime.plan import execute, plan_for
from repro.runtime.settings import check_backend

Operands = tuple[Tensor, Tensor, Tensor | None]


def matmul(a: Tensor, b: Tensor, *, backend: str = "auto") -> Tensor:
    """``torch.matmul``, right at any size."""
    return _multiply(_matmul_operands(a, b), backend)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """``torch.nn.functional.linear``, right at any size."""
    return _multiply(_linear_operands(input, weight, bias), backend)


def _matmul_operands(a: Tensor, b: Tensor) -> Operands:
    check_tensors(a=a, b=b)
    return autocast(a, b, None)


def _linear_operands(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Operands:
    check_tensors(input=input, weight=weight, bias=bias)
    if weight.dim() not in (1, 2):
        raise ValueError(f"weight is {tuple(weight.shape)}; expected 1 or 2 dimensions")
    if input.dim() == 0 or input.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"input is {tuple(input.shape)}; expected {weight.shape[-1]} features in its last dimension, "
            f"as weight is {tuple(weight.shape)}"
        )
    input, weight, bias = autocast(input, weight, bias)
    check_alike(input=input, weight=weight, bias=bias)
    if bias is not None and input.dim() == 1 and weight.dim() == 2 and bias.shape == (1, weight.shape[0]):
        bias = bias.squeeze(0)  # torch takes a vector for a matrix of one row here
    return input, weight.t(), bias


def _multiply(tensors: Operands, backend: str) -> Tensor:
    check_backend(backend)
    if is_plain(*tensors):
        a = tensors[0]
        if backend == "native" and a.dtype in native.DTYPES:
            result = native.load(a.device).simple_product(*tensors, *native.settings(a, "matmul")[:2])
            if result is not None:
                return result  # type: ignore[no-any-return]
        plan = plan_for(task := task_of(*tensors), tune=backend == "auto")
        # The gradients have the product's own sizes, so they are timed only where ours wins that.
        if not needs_grad(*tensors) or (
            backend == "auto" and all(each and each.backend == "torch" for each in plan.with_gradients())
        ):
            return execute(task, backend, plan)  # type: ignore[no-any-return]
    return _product(*tensors, backend)  # type: ignore[no-any-return]


def _gradients(
    grad: Tensor, needs: Sequence[bool], a: Tensor, b: Tensor, bias: Any, backend: str
) -> tuple[Any, ...]:
    (left, right), matrices = shapes.as_matrices(a, b), shapes.like_matrices(grad, a, b)
    return (
        _summed_product(matrices, right.mH, left.shape, backend).reshape(a.shape) if needs[0] else None,
        _summed_product(left.mH, matrices, right.shape, backend).reshape(b.shape) if needs[1] else None,
        grad.sum_to_size(bias.shape) if bias is not None and needs[2] else None,
    )


def _summed_product(a: Tensor, b: Tensor, shape: Sequence[int], backend: str) -> Tensor:
    """``a @ b``, summed over the batch dimensions that ``shape`` was broadcast along."""
    if len(shape) == 2 and a.dim() > 2:  # as for a layer's weight: one long sum, and no batch of results
        a, b = a.mT.flatten(0, -2).mT, b.flatten(0, -2)
    return _product(a, b, None, backend).sum_to_size(shape)


def _as_more_rows(mapped: Sequence[bool], a: Tensor, b: Tensor, *rest: Any) -> Tensor | None:
    return None if any(mapped[1:]) or b.dim() > max(a.dim() - 1, 2) else _product(a, b, *rest)


_product = define(
    "matmul(Tensor a, Tensor b, Tensor? bias, str backend) -> Tensor",
    lambda a, b, bias, backend: execute(task_of(a, b, bias), backend).contiguous(),
    lambda a, b, bias, backend: a.new_empty(shapes.output_shape(a, b, bias)),
    _gradients,
    saved=3,
    batched=_as_more_rows,
)


def as_task(name: str, *args: Any, **kwargs: Any) -> Task:
    """The task of a call of one of the public functions, or of torch's, which have other keywords."""
    if name == "linear":
        return task_of(*_linear_operands(*args, **kwargs))
    ours = {"input": "a", "other": "b", "mat2": "b", "vec": "b"}
    return task_of(*_matmul_operands(*args, **{ours.get(key, key): x for key, x in kwargs.items()}))
