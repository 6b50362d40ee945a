"""``repro.audit``."""

from __future__ import annotations

import hashlib
import warnings
from pathlib import Path

from repro import records
from repro.intercept import layers, retests
from repro.intercept.ledger import Ledger
from repro.intercept.state import WrongResultWarning, cannot_cover
from repro.oracle import Check
from repro.records import Call, Case, Setup
from repro.records.summary import Finding, Summary, Unchecked
from repro.runtime.plan import Plan
from repro.watch.watcher import Watcher

DEFAULT_FOLDER = "repro-cases"


class Audit(Watcher):
    _group = "audits"

    def __init__(
        self,
        out: str | Path = DEFAULT_FOLDER,
        every: int | None = None,
        save_all: bool = False,
        strict: bool = False,
    ) -> None:
        self.out = Path(out).expanduser().absolute()
        if self.out.exists() and not self.out.is_dir():
            raise ValueError(f"{self.out} is a file; expected a folder for the cases")
        if every is not None and (type(every) is not int or every < 1):
            raise ValueError(f"every is {every!r}; expected a whole number of calls, 1 or more")
        self.strict = strict
        self.findings: list[Finding] = []
        self.ledger = Ledger(every)
        self._recorder = layers.Recorder()
        self._saved: set[object] | None = set() if save_all else None
        retests.watch_launches()
        super().__init__()

    @property
    def checked(self) -> int:
        """How many kinds of call."""
        return len(self.ledger.checked)

    @property
    def unchecked(self) -> list[Unchecked]:
        """The kinds of call that it met and could not judge."""
        return list(dict.fromkeys(self.ledger.unchecked.values()))

    @property
    def ok(self) -> bool:
        return not self.findings and not (self.strict and self.unchecked)

    def notice(self, call: Call, plan: Plan) -> bool:
        """Note a call before it runs. Returns whether later calls of its kind must come to Python too."""
        if self._saved is not None and plan.kind not in self._saved:
            self._saved.add(plan.kind)
            self._save(plan, f"A call in {layers.current()}", "torch")
        return self._recorder.record(call, plan.kind)

    def report(self, plan: Plan, check: Check) -> None:
        layer, call = layers.current(), str(plan.call)
        if not any((each.layer, each.call) == (layer, call) for each in self.findings):
            backend = plan.backend if plan.backend in ("split", "native") else "torch"
            file = self._save(plan, f"A wrong result in {layer}", backend)
            self.findings.append(Finding(layer, call, check.summary(), file))
            warnings.warn(f"repro: {self.findings[-1]}", WrongResultWarning, stacklevel=2)

    def summary(self) -> Summary:
        return Summary(checked=self.checked, findings=tuple(self.findings), unchecked=tuple(self.unchecked))

    def _save(self, plan: Plan, title: str, backend: str) -> str | None:
        digest = hashlib.sha256(repr((plan.call, plan.flags)).encode()).hexdigest()[:8]
        try:
            case = Case(
                f"audit-{plan.call.stored.function[:80]}-{digest}",
                title,
                Setup(plan.call, plan.flags),
                device="cuda" if plan.device.type == "cuda" else "cpu",
                backend=backend,  # type: ignore[arg-type]
                advice="Call repro.guard(verify=True) once, or start the script with `repro guard --verify`.",
            )
            return str(records.save(case, self.out / f"{case.name}.json"))
        except (OSError, ValueError) as error:  # the model's run must go on
            cannot_cover(f"the case could not be saved: {error}")
            return None


def audit(
    out: str | Path = DEFAULT_FOLDER,
    *,
    every: int | None = None,
    save_all: bool = False,
    strict: bool = False,
) -> Audit:
    """Check the first result of each new kind of call, gradients too, and change nothing.

    A wrong call is saved in the folder ``out``, as a case that ``repro check FILE`` replays. With
    ``save_all`` every kind is. ``every`` checks each kind again after so many calls. With ``strict``,
    it is not ``ok`` once it has left any call unjudged.
    """
    return Audit(out, every, save_all, strict)
