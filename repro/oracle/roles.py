"""What an operator does with the values that it gets, for those who follow a NaN or a difference."""

from __future__ import annotations

import enum

from repro.oracle import checking, effects
from repro.records import Args, Call
from repro.records.calls import family
from repro.records.signature import Signature


class Role(enum.Enum):
    ARITHMETIC = enum.auto()
    SELECTS = enum.auto()  # its results are values that it was given, or zeros
    CASTS = enum.auto()  # the same, but perhaps in another dtype or on another device
    FILLS = enum.auto()  # of its tensors it reads only the shapes
    SEEDS = enum.auto()  # the same, and autograd calls it on the loss to begin a backward pass
    UNSCALES = enum.auto()  # a gradient scaler looks for infinities with it
    COMMUNICATES = enum.auto()  # its results come from other ranks, and may arrive later


_SELECTS = ("clone", "cat", "stack", "relu", "neg", "abs", "repeat", "embedding", "threshold_backward")
_SELECTS_BY_PREFIX = ("reflection_pad", "replication_pad", "upsample_nearest")
_FILLS = ("zeros_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full")
_OVERWRITES = (*effects.WRITE_ONLY, "uniform", "normal", "bernoulli", "random", "exponential")


def role_of(op: str) -> Role:
    name = family(op)
    if (
        "c10d" in op.partition(".")[0] or name == "fsdp.all_gather_copy_in"
    ):  # the rest of its result comes later
        return Role.COMMUNICATES
    if name == "_amp_foreach_non_finite_check_and_unscale":
        return Role.UNSCALES
    if name in ("_to_copy", "copy"):
        return Role.CASTS
    if name in _FILLS or name == "ones_like":
        return Role.FILLS if name in _FILLS else Role.SEEDS
    moves = checking.reference_for(Call(op, Args())).roundings == 0
    if name in _SELECTS or ((moves or name.startswith(_SELECTS_BY_PREFIX)) and "backward" not in name):
        return Role.SELECTS
    return Role.ARITHMETIC


def unread(own: Signature) -> list[int]:
    """The positions of the arguments whose values the operator does not read."""
    overwrites = family(own.op) in _OVERWRITES and "input" in own.updated
    return [*map(own.names.index, own.outs), *[0] * (overwrites or family(own.op) in _FILLS)]
