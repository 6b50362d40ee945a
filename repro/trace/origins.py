"""The call at which a NaN or an infinity began, and what can be said of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle import blame, effects
from repro.oracle.blame import Verdict
from repro.records import Call
from repro.trace import ranges
from repro.trace.following import plain_tensors
from repro.trace.places import Phase
from repro.trace.ranges import Entry

_MOST_COPIED = 2**30  # bytes; larger tensors are only held, and may have changed when they are judged
_LABELS = {
    "mathematics": "the mathematics is to blame",
    "range": "the dtype's range is to blame",
    "kernel": "the kernel is to blame",
    "input": "no call is to blame",
    "unknown": "the blame is unknown",
}
_FROM_OUTSIDE = (
    "it came in with the data, a checkpoint, another rank, or a kernel that is no operator of torch"
)
_COMPILED = "its kernels are not followed. Run with TORCH_COMPILE_DISABLE=1, and if it goes, audit the graph"


class Origin:
    """It keeps the call's tensors, and judges them only if it does harm."""

    def __init__(
        self, entry: Entry, result: Tensor, lost: Collection[int], is_inherited: bool = False
    ) -> None:
        """``lost`` has the ids of the inputs that were overwritten. An inherited one had a flawed input."""
        self.place, self.step, self.order = entry.place, entry.step, entry.order
        self.text = entry.place.naming(entry.seen)
        self.is_inherited = is_inherited
        self.is_excused = False  # a gradient scaler has skipped the step
        self.call: Call | None = None
        self._lost: set[int] = set()
        seen = entry.seen
        copies = sum(x.nbytes for x in (*seen.inputs, *seen.outputs)) <= _MOST_COPIED

        def kept(x: Tensor) -> Tensor:
            return x.detach().clone() if copies else x.detach()

        def as_it_was(x: Tensor) -> Tensor:
            if id(x) not in lost:
                return entry.overwritten[id(x)] if id(x) in entry.overwritten else kept(x)
            self._lost.add(id(stand_in := torch.ones_like(x)))
            return stand_in

        if (call := seen.call) is None:
            self._outputs, self._index = [kept(result)], 0
            return
        outputs = effects.outputs(call, seen.result)
        index = next(at for at, x in enumerate(outputs) if x is result)
        call, outputs, self._index = blame.narrowed(call, outputs, index)
        self._outputs = tree_map_only(Tensor, kept, list(outputs))
        self.call = call.but(**tree_map_only(Tensor, as_it_was, dict(call.args)))

    @property
    def depends_on_scale(self) -> bool:
        return self.place.phase in (Phase.BACKWARD, Phase.SCALE)

    @property
    def has_inputs(self) -> bool:
        return self.call is not None and not self._lost

    @functools.cached_property
    def verdict(self) -> Verdict:
        if self.is_inherited:
            return Verdict("input", _FROM_OUTSIDE)
        if self.call is None:
            return Verdict("unknown", _COMPILED)
        if any(type(x) is float and math.isnan(x) for x in self.call.args.values()):
            return Verdict("input", "one of its arguments is the number NaN")
        if not self._lost:
            return blame.judge(self.call, self._outputs, self._index)
        return blame.judge_with_stand_ins(self.call, self._outputs, self._index)

    def evidence(self) -> str:
        lines = [f"its result is {ranges.in_words(self._outputs[self._index])}"]
        args: dict[str, Any] = effects.without_outs(self.call).args if self.call else {}
        for name, value in args.items():
            for x in plain_tensors(tree_leaves(value))[:4]:
                words = "was overwritten" if id(x) in self._lost else f"is {ranges.in_words(x)}"
                lines.append(f"{name} {words}")
        return "\n".join(["; ".join(lines), f"{_LABELS[self.verdict.blame]}: {self.verdict.reason}"])
