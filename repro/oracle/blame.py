"""Why a call has made a NaN or an infinity of finite inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_map_only
from repro.oracle import checking, effects
from repro.oracle.definitions import others
from repro.oracle.outcome import CannotCheck
from repro.records import Call, signature
from repro.records.summary import Blame

_TAME = 8.0  # nothing overflows float64 on inputs of this size, and every common pole lies within it


class Verdict(NamedTuple):
    blame: Blame
    reason: str


def narrowed(call: Call, outputs: Sequence[Any], index: int) -> tuple[Call, Sequence[Any], int]:
    """Of a call on lists, as an optimizer makes: the item that has this output."""
    if not (items := others.items(call)):
        return call, outputs, index
    return items[index % len(items)], outputs[index % len(items) :: len(items)], index // len(items)


def judge(call: Call, outputs: Sequence[Any], index: int) -> Verdict:
    """``call`` has its inputs as they were, and ``outputs[index]`` is not finite."""
    got = outputs[index]
    dtype, bad = str(got.dtype).removeprefix("torch."), ~got.isfinite()
    holds = f"{dtype} holds up to {torch.finfo(got.dtype).max:.5g}"
    if checking.is_random(call):
        return Verdict("unknown", "the call is random, so it cannot be repeated")
    check = None
    try:
        with contextlib.suppress(CannotCheck):
            check = checking.check(call, outputs)
        if check is not None and not check.ok:
            return Verdict("kernel", f"against float64, {check.summary()}")
        exact = _in_float64(call, outputs, index)[bad]
        if not exact.isfinite().all():
            tame = tree_map_only(Tensor, _tamed, dict(call.args))
            if not _in_float64(call.but(**tame), outputs, index)[bad].isfinite().all():
                return Verdict("mathematics", "float64 has no finite result for these inputs either")
            return Verdict("range", f"it overflows even float64, and {holds}")
        largest = float(exact.abs().max())
        if largest > torch.finfo(got.dtype).max:
            return Verdict("range", f"float64 gives {largest:.5g}, and {holds}")
        if check is None:
            return Verdict("kernel", f"the same operator in float64 gives at most {largest:.5g} there")
        return Verdict("range", f"float64 gives {largest:.5g}, but a value on the way is out of range")
    except (CannotCheck, RuntimeError) as error:
        return Verdict("unknown", f"it cannot be repeated in float64: {str(error).splitlines()[0][:200]}")


def judge_with_stand_ins(call: Call, outputs: Sequence[Any], index: int) -> Verdict:
    """The same, where ones stand for an input that was overwritten."""
    with contextlib.suppress(CannotCheck, RuntimeError):
        if not _in_float64(call, outputs, index).isfinite().all():
            return Verdict("mathematics", "with ones for the overwritten input, float64 is not finite either")
    return Verdict("unknown", "an input was overwritten in place before it could be judged")


def _tamed(x: Tensor) -> Tensor:
    return x.where(~x.isfinite(), x.clamp(-_TAME, _TAME)) if x.is_floating_point() else x


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64), copy=True) if _is_inexact(x) else x


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _in_float64(call: Call, outputs: Sequence[Any], index: int) -> Tensor:
    """By the oracle's formula where it has one, and else by the operator itself."""
    if checking.reference_for(call) is not others.OPAQUE:
        with contextlib.suppress(CannotCheck):
            exact = tree_map_only(Tensor, _widened, list(outputs))
            checking.overwrite(call, exact)
            return exact[index]  # type: ignore[no-any-return]
    wide = effects.functional(call)
    wide = wide.but(**tree_map_only(Tensor, _widened, dict(wide.args)))
    return effects.outputs(wide, signature.of(wide.op)(wide.args))[index]  # type: ignore[no-any-return]
