"""Whether a call is large, before it runs. Small tensors can make a large result, as ``cdist``'s do."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves
from repro.oracle import effects
from repro.records import Call, TensorSpec, signature
from repro.runtime.settings import overrides


def dense_tensors(values: Any) -> list[Tensor]:
    return [x for x in signature.tensors_of(values) if x.layout == torch.strided and not x.is_nested]


def holds_large(values: Any) -> bool:
    """Whether one of these tensors has or spans 2^31 elements."""
    extents = (max(x.numel(), TensorSpec.of(x).span) for x in dense_tensors(values))
    return max(extents, default=0) >= overrides().limit - 1


def result_bound(call: Call) -> int:
    """A result is taken to pair each place of one tensor with each of another, or each row with each row.

    The whole numbers among the arguments may be further sizes.
    """
    shapes = {tuple(x.shape) for x in dense_tensors(call.args)} or {()}
    pairs = [math.prod(a) * math.prod((Counter(b) - Counter(a)).elements()) for a in shapes for b in shapes]
    squares = [math.prod(a[:-2]) * max(a[-2:]) ** 2 for a in shapes if len(a) > 1]
    numbers = [n for n in tree_leaves(dict(call.args)) if type(n) is int and n > 1]
    return max(pairs + squares) * math.prod(numbers)


def blank_results(call: Call) -> list[Any] | None:
    """All that it returns or writes, as meta tensors. None if no meta kernel takes the call."""
    try:
        blank = Call(call.op, signature.on_meta(call.args))
        return list(effects.outputs(blank, signature.of(call.op)(blank.args)))
    except Exception:
        return None


def makes_large(call: Call) -> bool:
    """The meta kernel is asked last, since many import sympy or Dynamo, which takes seconds."""
    return result_bound(call) >= overrides().limit - 1 and holds_large(blank_results(call))
