"""Every operator that has no module of its own: whether it is safe at any size, and how it is split."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor

from repro.ops.safe import families as safe
from repro.oracle import inputs
from repro.oracle.definitions.others import is_elementwise
from repro.records import Call, Cut, signature
from repro.records.calls import family
from repro.records.cut import all_but, trailing
from repro.runtime import derived
from repro.runtime.labels import labelled
from repro.runtime.native import Declined
from repro.runtime.operation import ANY, Operation, Parts, add
from repro.runtime.rules import size_rule
from repro.runtime.splitter import Splitter

_LONG_PRODUCT = 16  # factors, past which random ones would overflow or vanish
# These only call other operators, which the hooks see: always, or on a GPU.
_WRAPPERS = ("_embedding_bag_backward",)
_GPU_WRAPPERS = ("pixel_shuffle", "pixel_unshuffle", "masked_select")
_ALONG_DIM = ("glu", "glu_backward", "_fft_c2c", "_fft_c2r", "_fft_r2c")  # their other dimensions can be cut


def _cut(call: Call) -> Cut | None:
    args, tensors = call.args, {name: x for name, x in call.args.items() if isinstance(x, Tensor)}
    rank = max((x.dim() for x in tensors.values()), default=0)
    if call.family in _ALONG_DIM:
        own = all_but(args.dim if isinstance(args.dim, list | tuple) else [args.dim], rank)
        return Cut(own, **dict.fromkeys(tensors, own))
    is_mean_gradient = call.is_backward and args.get("reduction") == 1  # a slab would divide by its own size
    has_scratch = call.family.startswith("log_sigmoid")  # which is empty on a GPU
    if not is_elementwise(call.op) or is_mean_gradient or has_scratch:
        return None
    reduction = 0 if call.is_backward else args.get("reduction")  # of a loss: 1 is the mean, and 2 the sum
    results = [[] if reduction else range(rank)] * len(signature.of(call.op).schema.returns)
    return Cut(*results, averaged=reduction == 1, **{name: trailing(x, rank) for name, x in tensors.items()})


def prepare(call: Call, seed: int) -> None:
    """The result of a long reduction must depend on its last elements."""
    name, x = call.family, call.args.get("input")
    if isinstance(call.args.get("scalars"), Tensor):  # which torch wants on the CPU
        call.args["scalars"] = call.args.scalars.cpu()
    if name not in safe.REDUCTIONS or x is None or not x.is_floating_point() or x.numel() < 2:
        return
    stored = inputs.distinct(x)
    last = stored[(-1,) * (stored.dim() - 1)][-2:]
    if name == "prod" and (x.numel() if "dim" not in call.args else x.shape[call.args.dim]) > _LONG_PRODUCT:
        stored.sign_()
    if name == "any":
        stored.zero_()
    last.copy_(x.new_tensor([-3, 0 if name == "all" else 3][: len(last)]))


def _parts(call: Call) -> Parts:
    wraps = call.family in _WRAPPERS or (call.family in _GPU_WRAPPERS and call.args.input.is_cuda)
    return Parts([None if wraps else call])


def _is_safe(overload: str) -> bool:
    return family(overload) in (*_WRAPPERS, *_GPU_WRAPPERS) or safe.is_safe(overload)


def _split(call: Call) -> Any:
    """By its own cut if it has one that is fine enough, and else by one that trials find."""
    if derived.may_try(call.op) and signature.of(call.op).functional and _cut(call):
        with contextlib.suppress(Declined):
            return SPLITTER(call)
    return derived.run(call)


SPLITTER = Splitter(labelled(_cut))
add(Operation([ANY], split=_split, prepare=prepare, parts=_parts, is_safe=_is_safe, hooked=False))
# The other forms of bernoulli call this one, or take one probability. Each slab draws its numbers in turn.
add(Operation(["aten.bernoulli_.Tensor"], [size_rule("bernoulli")], SPLITTER))
