"""Takes the fingerprint of every result, and of every tensor that comes from outside torch's operators."""

from __future__ import annotations

import contextlib
import json
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.intercept.state import state
from repro.oracle.bounds import Precision
from repro.oracle.checking import sums_of
from repro.oracle.roles import Role
from repro.records import Argument, Flags, TensorSpec, runs
from repro.records.codec import encode
from repro.records.runs import SOURCES, Judgement, Notes, Part, Setting, Site
from repro.runtime.planner import describe
from repro.system.loaded import stack
from repro.trace import fingerprints
from repro.trace.following import Follower, Seen, fills_storage
from repro.trace.parcels import Parcel, Ticket
from repro.trace.places import Place
from repro.trace.ranges import FEW

_MOST_ROWS = 1024  # in one part
_RECEIVED = -1  # in the place of a row's number: another rank has written the tensor
_PADDING = (0,) * SOURCES


@dataclass
class _Draft:
    """A part whose values are still on their way."""

    step: int
    parcel: Parcel = field(default_factory=Parcel)
    numbers: list[tuple[int, ...]] = field(default_factory=list)  # of each row
    tickets: list[tuple[Ticket, Ticket]] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    judgements: list[Judgement] = field(default_factory=list)
    setting: Setting | None = None


class Recorder(Follower):
    def __init__(self, write: Callable[[Part], None], samples: int = runs.SAMPLES) -> None:
        super().__init__()
        self._write, self._samples = write, samples
        self.calls = self._rows = 0
        self._sites: dict[Hashable, int] = {}
        # For each storage, the row of the call that last wrote it, and whether that stands for a whole list.
        self._makers: weakref.WeakKeyDictionary[Any, tuple[int, bool]] = weakref.WeakKeyDictionary()
        self._draft, self._sent = _Draft(0), deque[_Draft]()
        self._setting: Setting | None = None
        self._gpu: torch.device | None = None
        self._steering = _steering()
        self._rank: int | None = None

    def before(self, seen: Seen, place: Place) -> Any:
        """Returns the rows of its inputs."""
        if self.places.step != self._draft.step or len(self._draft.numbers) >= _MOST_ROWS:
            self._send()
        self.calls += 1
        if seen.operator.role is Role.COMMUNICATES:  # some of its tensors are only room for the answer
            return []
        rows, reads_list = [], len(seen.inputs) > 2 * FEW or seen.operator.family.startswith("_foreach")
        for at, x in enumerate(seen.inputs):
            row, is_listed = self._makers.get(x.untyped_storage(), (None, False))
            if (row is None or row == _RECEIVED or is_listed) and not (reads_list and is_listed):
                row = self._add_input(seen, place, at, x, row)
            rows.append(row)
        return rows

    def _add_input(self, seen: Seen, place: Place, at: int, x: Tensor, maker: int | None) -> int:
        kind = "input" if maker is None else "received" if maker == _RECEIVED else "item"
        if maker is None or maker == _RECEIVED:  # on a GPU, a kernel that we do not see has made it
            maker = self._rows - 1 if x.is_cuda and self._rows else None
        row = self._add(seen, place, kind, at, x, 0, [] if maker is None else [maker])
        if fills_storage(x):  # else the next call may read another part
            self._makers[x.untyped_storage()] = row, False
        return row

    def after(self, seen: Seen, place: Place, note: Any) -> None:
        operator, outputs, makers = seen.operator, seen.outputs, self._makers
        if operator.role is Role.COMMUNICATES:
            makers.update({x.untyped_storage(): (_RECEIVED, False) for x in (*outputs, *seen.written)})
            return
        if not outputs:
            return
        sources = note + [
            makers[s][0]
            for x in seen.written[:1]
            if not fills_storage(x) and (s := x.untyped_storage()) in makers
        ]
        sources = [row for row in sources if row != _RECEIVED]
        numbers = _hash_of_numbers(seen)
        if is_list := len(outputs) > FEW or operator.family.startswith(("_foreach", "_fused")):
            shown = [fingerprints.of_list(outputs)]
        else:  # beside its result, a forward kernel may return scratch memory
            shown = outputs if "backward" in operator.family or not operator.is_aten else outputs[:1]
        kind = (
            "list"
            if is_list
            else "random"
            if _draws(seen)
            else "cast"
            if operator.role is Role.CASTS
            else "result"
        )
        rows = [self._add(seen, place, kind, at, x, numbers, sources) for at, x in enumerate(shown)]
        for at, x in enumerate(outputs):
            makers[x.untyped_storage()] = rows[min(at, len(rows) - 1)], is_list

    def _add(
        self, seen: Seen, place: Place, kind: Any, at: int, x: Tensor, numbers: int, sources: list[int]
    ) -> int:
        draft, row = self._draft, self._rows
        key = seen.operator, place, kind, at, x.shape, x.dtype, *[each.shape for each in seen.inputs[:FEW]]
        if (site := self._sites.get(key)) is None:
            site = self._sites[key] = len(self._sites)
            draft.sites.append(_site(seen, place, kind, x))
            self._gpu = self._gpu or (x.device if x.is_cuda else None)
            if place.layer or not site:  # as the model has them, which a block may set only around it
                self._steering = _steering()
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                self._rank = torch.distributed.get_rank()
        draft.tickets.append(fingerprints.take(x, self._samples, draft.parcel))
        if len(sources) > SOURCES:
            sources = sorted(set(sources))[-SOURCES:]
        back = (*[row - each for each in sources], *_PADDING)[:SOURCES]
        draft.numbers.append((site, self.calls, numbers & 0xFFFFFFFF, *back))
        self._rows += 1
        return row

    def judged(self, judgement: Judgement) -> None:
        self._draft.judgements.append(judgement)

    def finish(self) -> None:
        self._send()
        while self._sent:
            self._receive()
        if self._rows:
            self._write(
                Part(Notes(self._draft.step, is_last=True), np.zeros(0, runs.row_type(self._samples)))
            )

    def _send(self) -> None:
        draft, self._draft = self._draft, _Draft(self.places.step)
        if draft.numbers or draft.judgements:
            if (setting := self._current_setting()) != self._setting:
                self._setting = draft.setting = setting
            draft.parcel.send()
            self._sent.append(draft)
        while self._sent and self._sent[0].parcel.has_arrived:
            self._receive()

    def _receive(self) -> None:
        draft = self._sent.popleft()
        draft.parcel.open()
        rows = np.zeros(len(draft.numbers), runs.row_type(self._samples))
        if draft.numbers:
            numbers = np.array(draft.numbers, np.uint32)
            rows["site"], rows["call"], rows["numbers"], rows["sources"] = *numbers.T[:3], numbers[:, 3:]
            with np.errstate(over="ignore"):
                rows["values"][:, 0] = [draft.parcel[norm] for norm, _ in draft.tickets]
                rows["values"][:, 1:] = [draft.parcel[sample] for _, sample in draft.tickets]
        self._write(Part(Notes(draft.step, tuple(draft.sites), tuple(draft.judgements), draft.setting), rows))

    def _current_setting(self) -> Setting:
        return Setting(stack(self._gpu or "cpu"), *self._steering, self._rank)


def _steering() -> tuple[Flags, int, str]:
    return Flags.current(), torch.get_num_threads(), "fast" if state.fast else "on" if state.guards else "off"


def _hash_of_numbers(seen: Seen) -> int:
    """Python hashes numbers alike in every process."""
    numbers = []
    for x in (*seen.args, *seen.kwargs.values()):
        if type(x) is int or type(x) is float:
            numbers.append(x)
        elif type(x) is list and x and type(x[0]) in (int, float):
            numbers += x
    return hash(tuple([x for x in numbers if x == x]))  # but for NaN


def _draws(seen: Seen) -> bool:
    """Attention has the tag of a random operator, also with no dropout."""
    own = seen.operator.signature
    if not (seen.operator.is_random and own and "dropout_p" in own.names):
        return seen.operator.is_random
    return bool(own.bind(seen.args, seen.kwargs).dropout_p)


def _site(seen: Seen, place: Place, kind: Any, x: Tensor) -> Site:
    floats = [each.dtype for each in (x, *seen.inputs) if each.is_floating_point() or each.is_complex()]
    eps = max(torch.finfo(each).eps for each in floats) if x.dtype in floats else 0.0
    where = place.layer or place.line, place.line, place.phase.value
    site = Site(kind, seen.operator.family, place.naming(seen), *where, tuple(x.shape), eps)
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
