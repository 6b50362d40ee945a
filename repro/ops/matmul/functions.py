"""``repro.matmul`` and ``repro.linear``, and their operator. torch.compile traces this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from repro.ops.matmul import shapes
from repro.records import Args, Call
from repro.records.contractions import plain_product
from repro.runtime.arguments import check_alike, check_tensors
from repro.runtime.library import Gradients, Needs, autocast, is_plain, readers, route, without_our_node
from repro.runtime.replays import repeated
from repro.runtime.settings import check_backend

Operands = tuple[Tensor, Tensor, Tensor | None]


@repeated
def matmul(a: Tensor, b: Tensor, *, backend: str = "auto") -> Tensor:
    """``torch.matmul``, right at any size."""
    check_backend(backend)
    return _product(*_matmul_operands(a, b), backend)


@repeated
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """``torch.nn.functional.linear``, right at any size."""
    check_backend(backend)
    x, w, bias = tensors = _linear_operands(input, weight, bias)
    if w.dim() == 2 and is_plain(*tensors):  # a transposed view would add to the time of both passes
        result = without_our_node(Call("aten.linear", Args(input=x, weight=w, bias=bias)), backend, tensors)
        if result is not None:
            return result
    return _product(x, w.t(), bias, backend)


def _matmul_operands(a: Tensor, b: Tensor) -> Operands:
    check_tensors(a=a, b=b)
    return autocast(a, b, None)


def _linear_operands(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Operands:
    check_tensors(input=input, weight=weight, bias=bias)
    if weight.dim() not in (1, 2):
        raise ValueError(f"weight is {tuple(weight.shape)}; expected 1 or 2 dimensions")
    if input.dim() == 0 or input.shape[-1] != weight.shape[-1]:
        expected = f"{weight.shape[-1]} features in its last dimension, as weight is {tuple(weight.shape)}"
        raise ValueError(f"input is {tuple(input.shape)}; expected {expected}")
    input, weight, bias = autocast(input, weight, bias)
    check_alike(input=input, weight=weight, bias=bias)
    if bias is not None and input.dim() == 1 and weight.dim() == 2 and bias.shape == (1, weight.shape[0]):
        bias = bias.squeeze(0)  # torch takes a vector for a matrix of one row here
    return input, weight, bias


def _gradients(grad: Tensor, needs: Needs, a: Tensor, b: Tensor, bias: Any, backend: str) -> Gradients:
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


def _call(a: Tensor, b: Tensor, bias: Tensor | None, backend: str = "") -> Call:
    return Call(*plain_product(a, b, bias))


def _read(*args: Any, **kwargs: Any) -> Call:
    """torch's functions have other names for the two factors."""
    ours = {"input": "a", "other": "b", "mat2": "b", "vec": "b"}
    return _call(*_matmul_operands(*args, **{ours.get(key, key): x for key, x in kwargs.items()}))


def _read_linear(*args: Any, **kwargs: Any) -> Call:
    x, w, bias = _linear_operands(*args, **kwargs)
    return _call(x, w.t(), bias)


_product = route(
    "matmul(Tensor a, Tensor b, Tensor? bias, str backend) -> Tensor",
    _call,
    lambda a, b, bias, backend: (shapes.output_shape(a, b, bias), False),
    backward=_gradients,
    saved=3,
    batched=_as_more_rows,
)
_TORCHS = [getattr(owner, name) for owner in (torch, Tensor) for name in ("matmul", "mm", "bmm", "mv")]
readers.update(dict.fromkeys((matmul, *_TORCHS), _read))
readers[linear] = readers[F.linear] = _read_linear
