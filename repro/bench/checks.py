"""Whether the results that a benchmark times are right. Each check says what is wrong, or nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.bench.ways import Way, as_a_user_calls
from repro.bench.workloads import multiply_adds
from repro.cases.functions import through
from repro.internals.dispatcher import tree_leaves
from repro.oracle import checking, samples
from repro.records import Args, Call, Flags
from repro.runtime.operation import operation_for

_TF32_EPS = 2.0**-10


def on_exact_inputs(ways: Mapping[str, Way], calls: Sequence[Call], device: torch.device) -> dict[str, str]:
    """By the oracle, bit for bit. It is for convolutions, matmuls and permutes."""
    wrong, operands = dict.fromkeys(ways, ""), Args()
    for call in calls:
        operands.clear()  # frees the last ones first
        operands = samples.sample(call, device, 0, {}).args
        like = operation_for(call.op).function.named(call)[1]
        for name, way in ways.items():
            with way.context():
                result = through(way.function, call, like)(operands)
            check = checking.check_sample(Call(call.op, operands), [result])
            del result
            if not check.ok and not check.only_rounding:
                wrong[name] = check.summary()
    return wrong


class BesideTorch:
    """A result is right if it is within rounding of torch's.

    Where it is not, either may be at fault. It must then be at most twice as far as torch's from the same
    call in a wider dtype. torch may be wrong in that too, so the oracle has the last word.
    """

    def __init__(self, function: Callable[..., Any], calls: Sequence[Call], args: Args, theirs: Any) -> None:
        self._function, self._calls, self._args, self._theirs = function, calls, args, tree_leaves(theirs)
        dtype = self._theirs[0].dtype
        self._only_moves = "dims" in args
        multiplies = dtype is torch.float32 and args.input.is_cuda and multiply_adds(calls[0])
        rounds_to_tf32 = multiplies and Flags.current().matmul_tf32
        # Sums of float32 are rounded many times, and those of 16 bits once.
        self._rounding = 0.0 if self._only_moves else _TF32_EPS if rounds_to_tf32 else torch.finfo(dtype).eps
        self._allowed = 2 if rounds_to_tf32 or dtype.itemsize == 2 else 32

    def __call__(self, name: str, results: Any) -> str:
        for at, (ours, theirs) in enumerate(zip(tree_leaves(results), self._theirs, strict=True)):
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                return f"{name} gives {ours.dtype} {tuple(ours.shape)}, unlike torch"
            if self._only_moves:
                return "" if torch.equal(ours, theirs) else f"{name} differs from torch's copy"
            if (self._errors(ours, theirs) <= self._allowed).all():
                continue
            errors, torchs = (self._errors(x, self._wider[at]) for x in (ours, theirs))
            if not (errors <= (2 * torchs).clamp_min(self._allowed)).all() and not self._by_oracle(at, ours):
                return f"{name} is up to {errors[1]:.3g} roundings from the exact result"
        return ""

    def _by_oracle(self, at: int, result: Tensor) -> bool:
        call = self._calls[at]
        return checking.check(call.but(**{name: self._args[name] for name, _ in call.tensors()}), [result]).ok

    @functools.cached_property
    def _wider(self) -> list[Tensor]:
        wide = torch.float64 if self._theirs[0].itemsize > 2 else torch.float32
        args = Args({name: x.to(wide) if isinstance(x, Tensor) else x for name, x in self._args.items()})
        with Flags(conv_tf32=False).applied():
            return tree_leaves(as_a_user_calls(self._function, self._calls, args)())

    def _errors(self, result: Tensor, right: Tensor) -> Tensor:
        """The root mean square error and the largest, in roundings of a typical value and of the largest."""
        gap, wide = right - result, torch.promote_types(right.dtype, torch.float32)
        sizes = [
            torch.linalg.vector_norm(x, order, dtype=wide) for order in (2, math.inf) for x in (gap, right)
        ]
        return torch.stack([sizes[0] / sizes[1], sizes[2] / sizes[3]]) / self._rounding
