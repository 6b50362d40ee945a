"""Takes the fingerprint of every result, and of every tensor that comes from outside torch's operators."""

from __future__ import annotations

import contextlib
import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.intercept.state import state
from repro.oracle.bounds import Precision
from repro.oracle.checking import sums_of
from repro.records import Argument, Flags, TensorSpec, runs
from repro.records.codec import encode
from repro.records.runs import Judgement, Notes, Part, Setting, Site
from repro.runtime.planner import describe
from repro.system.loaded import stack
from repro.trace import following
from repro.trace.following import Follower, Operator, Seen
from repro.trace.places import Place
from repro.trace.rows import Rows

_MOST_ROWS = 1024  # in one part


class Recorder(Follower):
    """It describes the sites and writes the parts. Their rows come from C++, or else from ``Rows``."""

    judges = False  # whether it wants `judge` to be called

    def __init__(self, write: Callable[[Part], None], samples: int = runs.SAMPLES) -> None:
        super().__init__()
        self._write, self._samples = write, samples
        self._rows = Rows(self._add_site, samples)
        self._step = self._site_count = 0
        self._sites: list[Site] = []  # of the open part
        self.judgements: list[Judgement] = []  # the same
        self._sent = deque[Notes]()  # of the parts whose rows are still on their way
        self._setting: Setting | None = None
        self._gpu: torch.device | None = None
        self._steering = _steering()
        self._rank: int | None = None

    @property
    def calls(self) -> int:
        return int((self.native or self._rows).calls)

    def make_native(self, cpp: Any) -> Any:
        return cpp.Recorder(self, self._samples, self.judges, following.QUEUES_ON_CPU)

    def release(self) -> None:
        self._rows.calls = self.calls
        super().release()

    def judge(
        self, call: int, operator: Operator, args: Callable[[], Sequence[Any]]
    ) -> Callable[[], None] | None:
        """Hook for subclasses: runs before each call. What it returns runs after the call."""

    def before(self, seen: Seen, place: Place) -> Any:
        if self.places.step != self._step or len(self._rows.waiting) >= _MOST_ROWS:
            self._write_waiting()
        self._step, sources = self.places.step, self._rows.of_inputs(seen, place)
        return sources, self.judges and self.judge(self.calls, seen.operator, lambda: seen.args)

    def after(self, seen: Seen, place: Place, note: Any) -> None:
        sources, then = note
        if then:
            then()
        self._rows.add_results(seen, place, sources)

    def finish(self) -> None:
        if not self.native:
            self._write_waiting()
        if self._site_count:
            self._write(Part(Notes(self._step, is_last=True), np.zeros(0, runs.row_type(self._samples))))

    def _write_waiting(self) -> None:
        self.end_part(self._step)
        self.write_part(self._rows.take())

    def take_site(self, operator: Operator, args: Sequence[Any], place: int, *rest: Any) -> int:
        """From C++."""
        return self._add_site(Seen(operator, args), self.places.numbered[place], *rest)

    def _add_site(self, seen: Seen, place: Place, kind: Any, x: Tensor, count: int) -> int:
        """Returns its number. ``x`` is the first of ``count`` tensors."""
        self._sites.append(_site(seen, place, kind, x, (count,) if kind == "list" else tuple(x.shape)))
        self._gpu = self._gpu or (x.device if x.is_cuda else None)
        if place.layer or not self._site_count:  # as the model has them, which a block may set only around it
            self._steering = _steering()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank = torch.distributed.get_rank()
        self._site_count += 1
        return self._site_count - 1

    def end_part(self, step: int) -> None:
        notes = Notes(step, tuple(self._sites), tuple(self.judgements))
        if (
            self._sites
            and (setting := Setting(stack(self._gpu or "cpu"), rank=self._rank, **self._steering))
            != self._setting
        ):
            self._setting, notes = setting, replace(notes, setting=setting)
        self._sent.append(notes)
        self._step, self._sites, self.judgements = step, [], []

    def write_part(self, rows: bytes) -> None:
        """The oldest that has ended."""
        notes = self._sent.popleft()
        if rows or notes.judgements:
            self._write(Part(notes, np.frombuffer(rows, runs.row_type(self._samples))))


def _steering() -> dict[str, Any]:
    """Those fields of a ``Setting``."""
    return {
        "flags": Flags.current(),
        "threads": torch.get_num_threads(),
        "guard": "fast" if state.fast else "on" if state.guards else "off",
        "mkldnn": bool(torch.backends.mkldnn.enabled),
    }


def _site(seen: Seen, place: Place, kind: Any, x: Tensor, shape: tuple[int, ...]) -> Site:
    floats = [each.dtype for each in (x, *seen.inputs) if each.is_floating_point() or each.is_complex()]
    eps = max(torch.finfo(each).eps for each in floats) if x.dtype in floats else 0.0
    where = place.layer or place.line, place.line, place.phase.value
    site = Site(kind, seen.operator.family, place.naming(seen), *where, shape, eps)
    if kind in ("input", "item", "received"):
        spec = TensorSpec.of(x)
        text = f"the {spec.dtype} tensor {spec} that {seen.operator.family} reads"
        return replace(site, call=text, eps=torch.finfo(x.dtype).eps if x.dtype in floats else 0.0)
    if kind != "list" and (call := seen.call):
        with contextlib.suppress(Exception):  # any operator can come here, and the record is of use without
            site = replace(site, described=json.dumps([call.op, encode(_listed(describe(call).args))]))
            family = "conv" if "conv" in call.family else (sums := sums_of(call)) and sums.family
            if family and x.dtype is torch.float32:
                site = replace(site, eps=max(eps, Precision.allowed(family, x.device).operands))
    return site


def _listed(args: Any) -> list[Argument]:
    return [Argument(name, value) for name, value in args.items()]
