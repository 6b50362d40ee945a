"""A recorder with the audits that judge its calls, and ``repro record``'s file."""

from __future__ import annotations

import contextlib
import socket
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from repro.intercept.state import announce, state
from repro.oracle import live, reruns
from repro.records import runs, signature
from repro.records.runs import Header, Judgement, Part
from repro.records.summary import Summary, Unchecked
from repro.reproducers import signs
from repro.trace.following import Operator, Seen
from repro.trace.recorder import Recorder
from repro.watch.audits import Audit

_REPEATS = 4  # runs of a call, to see whether it is deterministic


class JudgedRecorder(Recorder):
    """``new_audit`` turns an audit on. The first call of each kind is judged, and those in ``replay``."""

    def __init__(
        self,
        write: Callable[[Part], None],
        new_audit: Callable[[], Audit] | None,
        replay: Collection[int] = (),
        samples: int = runs.SAMPLES,
    ) -> None:
        super().__init__(write, samples)
        self._new_audit, self._replay = new_audit, frozenset(replay)
        self._audit: Audit | None = None
        self.judges = new_audit is not None

    def start(self) -> None:
        self._audit = self._new_audit() if self._new_audit else None
        super().start()

    def stop(self) -> None:
        try:
            super().stop()
        finally:
            if self._audit:
                self._audit.remove()

    def judge(self, call: int, operator: Operator, args: Callable[[], Sequence[Any]]) -> Callable[[], None]:
        assert self._audit and self._new_audit
        audit, is_steady = self._audit, None
        if call in self._replay:
            is_steady, audit = _is_steady(Seen(operator, args())), self._new_audit()
        findings, checked = len(audit.findings), audit.checked

        def conclude() -> None:
            if audit is not self._audit:
                audit.remove()
            if is_steady is not None or (len(audit.findings), audit.checked) != (findings, checked):
                found = next(iter(audit.findings[findings:]), None)
                is_right = False if found else True if audit.checked > checked else None
                self.judgements.append(Judgement(call, is_right, is_steady, found))

        return conclude


def _is_steady(seen: Seen) -> bool | None:
    """None if it cannot run again. A call that the guard takes must not run past the guard."""
    call = seen.call
    if not call or state.guards or (live.is_opaque(call) and reruns.refusal(call.args)):
        return None
    first = None
    for _ in range(_REPEATS):
        try:
            with torch.random.fork_rng({x.device for x in seen.inputs if x.is_cuda}):
                result = signature.tensors_of(signs.run_on_copies(call))
            result = result if "backward" in call.family else result[:1]
            if first is not None and reruns.difference(result, first, share=0):
                return False
        except RuntimeError:
            return None
        first = first or result
    return True


class Recording:
    """The launcher's watcher. ``replay`` numbers the calls to judge. After ``steps`` the script ends."""

    def __init__(
        self,
        out: str,
        audit: bool = False,
        save_values: bool = False,
        steps: int | None = None,
        replay: Collection[int] = (),
    ) -> None:
        self._file = Path(out, f"{uuid.uuid4().hex[:12]}{runs.SUFFIX}")
        self._header: Header | None = Header(socket.gethostname(), time.time())
        self._problem: str | None = None
        self._steps, self._packer = steps, runs.Packer()
        new_audit = (lambda: Audit(out, save_values=save_values)) if audit else None
        self._recorder = JudgedRecorder(self._append, new_audit, replay)
        self._recorder.give_up = self._give_up
        self._recorder.places.on_step = self._begin_step
        self._recorder.start()

    def _begin_step(self, step: int) -> None:
        if self._steps is not None and step >= self._steps:
            self.close()
            raise SystemExit(0)

    def _append(self, part: Part) -> None:
        if self._problem or torch.utils.data.get_worker_info():  # its batches count where they are used
            return
        try:
            with open(self._file, "ab") as file:
                file.write((runs.opening(self._header) if self._header else b"") + self._packer.packed(part))
            self._header = None
        except OSError as error:  # the model's run must go on
            self._recorder.leave()
            self._give_up(f"{self._file} ends in step {part.notes.step}: {error.strerror}")

    def _give_up(self, reason: str) -> None:
        self._problem = reason
        announce()

    def summary(self) -> Summary:
        problems = [Unchecked("", "the record", self._problem, False)] if self._problem else []
        return Summary(checked=self._recorder.calls, unchecked=tuple(problems))

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # the script has lost its GPU
            self._recorder.stop()

    remove = close
