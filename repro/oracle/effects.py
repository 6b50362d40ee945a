"""Which tensors a call writes. A check needs them as they were before the call, and as they are after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import storage_address, tree_leaves, tree_map_only
from repro.records import Args, Call, signature

WRITE_ONLY = ("copy", "fill", "zero")  # they work in place, but do not read their input
BATCH_NORMS = ("native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update", "cudnn_batch_norm")


def outs(call: Call) -> Sequence[str]:
    """The names of the ``out=`` arguments."""
    return () if call.is_function else signature.of(call.op).outs


def updated(call: Call) -> Sequence[str]:
    """The names of the arguments that it reads and then changes."""
    if call.family in BATCH_NORMS:  # most of their schemas do not say so
        tracks = call.args.get("training", True) and call.args.get("running_mean") is not None
        return ("running_mean", "running_var") if tracks else ()
    return () if call.is_function or call.family in WRITE_ONLY else signature.of(call.op).updated


def generator_states(call: Call) -> list[Tensor]:
    """Of torch's default generators: the CPU's, and those of the call's GPUs."""
    gpus = dict.fromkeys(x.device for x in signature.tensors_of(call.args) if x.is_cuda)
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)]


def is_skipped_step(args: Args) -> bool:
    """Whether a gradient scaler has found an infinity, so that a fused optimizer must change nothing."""
    return "grads" in args and args.get("found_inf") is not None and float(args.found_inf) == 1


def is_first_step(args: Args) -> bool:
    """Whether a fused optimizer's state is still zero, which would hide a fault in reading it."""
    return bool(args.get("state_steps")) and float(args.state_steps[0]) == 1


def without_outs(call: Call) -> Call:
    names = outs(call)
    return Call(call.op, Args({name: x for name, x in call.args.items() if name not in names}))


def functional(call: Call) -> Call:
    """The same computation into new tensors, where the operator has such a form."""
    form = signature.of(call.op).functional
    return Call(form.op, without_outs(call).args) if form else call


def _written(call: Call) -> list[Any]:
    return tree_leaves([call.args.get(name) for name in (*outs(call), *updated(call))])


def outputs(call: Call, result: Any) -> Sequence[Any]:
    """Everything that a run of the call has returned or written."""
    returned = [] if result is None else tree_leaves(result)
    return [*returned, *(x for x in _written(call) if x is None or not any(x is each for each in returned))]


def snapshot(call: Call) -> Call:
    """The call with copies of the tensors that it both reads and overwrites."""
    storages = {storage_address(x) for x in _written(call) if isinstance(x, Tensor) and x.numel()}

    def kept(x: Tensor) -> Tensor:
        return x.detach().clone() if storage_address(x) in storages else x.detach()

    return call.but(**tree_map_only(Tensor, kept, dict(without_outs(call).args)))
