"""``repro.audit``."""

from __future__ import annotations

import atexit
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from repro import records
from repro.intercept import layers, retests
from repro.intercept.ledger import Ledger
from repro.intercept.state import WrongResultWarning, announce, cannot_cover
from repro.oracle import Check, live
from repro.records import Call, Case, Flags, Setup
from repro.records.summary import Finding, Summary, Unchecked
from repro.reproducers import findings, signs
from repro.reproducers.drafts import Draft
from repro.runtime.plan import Plan
from repro.runtime.planner import describe
from repro.system.misuse import takes_no_model
from repro.trace.nans import FirstNan
from repro.trace.origins import Origin
from repro.trace.places import Phase
from repro.watch.watcher import Watcher

DEFAULT_FOLDER = "repro-cases"


class Audit(Watcher):
    _group, _name = "audits", "audit"
    _defaults = MappingProxyType({"strict": False, "nan": False, "save_values": False})

    def __init__(
        self,
        out: str | Path = DEFAULT_FOLDER,
        every: int | None = None,
        save_all: bool = False,
        strict: bool = False,
        nan: bool = False,
        save_values: bool = False,
    ) -> None:
        if not isinstance(out, str | os.PathLike):
            raise TypeError(f"out is {type(out).__name__}; expected a folder for the cases")
        self.out = Path(out).expanduser().absolute()
        if self.out.exists() and not self.out.is_dir():
            raise ValueError(f"{self.out} is a file; expected a folder for the cases")
        if every is not None and (type(every) is not int or every < 1):
            raise ValueError(f"every is {every!r}; expected a whole number of calls, 1 or more")
        self.strict, self.nan, self.save_values = strict, nan, save_values
        self._first_nan = FirstNan(self._report_nan) if nan else None
        if self._first_nan:
            self._first_nan.give_up = self._give_up_nan
        self.tries = 3  # so many more scripts of kernels are tried, each in a process of its own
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
            self._save_case(plan, None, f"A call in {layers.current()}", "torch")
        return self._recorder.record(call, plan.kind)

    def has(self, finding: Finding) -> bool:
        """Whether it has reported that call in that layer already."""
        return any((each.layer, each.call) == (finding.layer, finding.call) for each in self.findings)

    def report(self, plan: Plan, check: Check, call: Call | None = None, outputs: Sequence[Any] = ()) -> None:
        """``call`` has the tensors of the wrong call, as they were before it."""
        finding = Finding(layers.current(), str(plan.call), check.summary(), None)
        if self.has(finding):
            return
        backend = plan.backend if plan.backend in ("split", "native") else "torch"
        title, setup = f"A wrong result in {finding.layer}", None
        if call and backend == "torch":
            name = findings.name_of("audit", plan.call, plan.flags)
            finding, setup = self._with_script(
                finding, name, title, call, signs.wrong_value, signs.of_check(check, outputs)
            )
        elif call:
            ours = {"guarded": "fast" if backend == "native" else True, "modules": ["repro"]}
            finding = self.with_kernel_script(finding, lambda: Draft(call, ours))
        self._add(replace(finding, case=self._save_case(plan, setup, title, backend)))

    def _give_up_nan(self, reason: str) -> None:
        self.ledger.unchecked[reason] = Unchecked("", "NaN", reason, False)
        announce()
        cannot_cover(reason)

    def _report_nan(self, origin: Origin) -> None:
        place = origin.place
        finding = Finding(
            place.layer or place.line or "compiled code",
            origin.text,
            origin.evidence(),
            None,
            blame=origin.verdict.blame,
            step=origin.step,
            line=place.line,
            backward=place.phase in (Phase.BACKWARD, Phase.RECOMPUTE),
        )
        if origin.call:
            name = findings.name_of("nan", describe(origin.call), Flags.current())
            is_wrong = finding.blame == "kernel" and not live.is_opaque(origin.call)
            probe, seen = (signs.wrong_value, None) if is_wrong else (signs.not_finite, signs.Sign())
            finding, _ = self._with_script(
                finding, name, f"A NaN in {finding.layer}", origin.call, probe, seen, origin.has_inputs
            )
        self._add(finding)

    def with_retest_script(self, finding: Finding, call: Call) -> Finding:
        """For another library's operator, which has disagreed with itself."""
        name, title = (
            findings.name_of("audit", describe(call), Flags.current()),
            f"A wrong result in {finding.layer}",
        )
        return self._with_script(finding, name, title, call, signs.disagreement, None)[0]

    def with_kernel_script(self, finding: Finding, draft: Callable[[], Draft]) -> Finding:
        """For a compiled or fused kernel, a Triton launch, or a backend of ours."""
        tries, self.tries = self.tries > 0, self.tries - 1
        try:
            title = f"A wrong result in {finding.layer}"
            file, problem = draft().save(self.out, title, finding.call, self.save_values, tries)
            return _noting(replace(finding, script=file.read_text(), script_file=str(file)), problem)
        except Exception as error:  # the finding counts even so, and the model's run must go on
            return _noting(finding, f"its script could not be written: {error}")

    def _with_script(
        self,
        finding: Finding,
        name: str,
        title: str,
        call: Call,
        probe: signs.Probe,
        seen: signs.Sign | None,
        has_values: bool = True,
    ) -> tuple[Finding, Setup | None]:
        try:
            values_in = self.out if self.save_values and has_values else None
            made = findings.reproduce(name, title, call, probe, seen, values_in)
            finding = _noting(replace(finding, script=made.script), made.problem)
            return replace(finding, script_file=made.save(self.out)), made.setup
        except Exception as error:  # the finding counts even so, and the model's run must go on
            return _noting(finding, f"its script could not be written: {error}"), None

    def _add(self, finding: Finding) -> None:
        self.findings.append(finding)
        announce()
        warnings.warn(f"repro: {finding}", WrongResultWarning, stacklevel=2)

    def summary(self) -> Summary:
        return Summary(checked=self.checked, findings=tuple(self.findings), unchecked=tuple(self.unchecked))

    def close(self) -> None:
        """Stop looking for a NaN, and judge the calls whose results are still on their way."""
        if self._first_nan:
            atexit.unregister(self.close)
            self._first_nan.stop()

    def _switch(self, on: bool) -> None:
        try:
            if not on:
                self.close()
        finally:
            super()._switch(on)
        if self._first_nan and on:
            self._first_nan.start()
            atexit.register(self.close)

    def _save_case(self, plan: Plan, setup: Setup | None, title: str, backend: str) -> str | None:
        try:
            setup = setup or Setup(plan.call, plan.flags)
            case = Case(
                findings.name_of("audit", plan.call, plan.flags),
                title,
                setup,
                device="cuda" if plan.device.type == "cuda" else "cpu",
                backend=backend,  # type: ignore[arg-type]
                advice="Call repro.guard(verify=True) once, or start the script with `repro guard --verify`.",
            )
            return str(records.save(case, self.out / f"{case.name}.json"))
        except (OSError, ValueError) as error:  # the model's run must go on
            cannot_cover(f"the case could not be saved: {error}")
            return None


def _noting(finding: Finding, problem: str) -> Finding:
    return replace(finding, evidence="\n".join([finding.evidence, *problem.splitlines()[:1]]))


@takes_no_model("Run yours inside it: `with repro.audit() as audit: model(x)`")
def audit(
    out: str | Path = DEFAULT_FOLDER,
    *,
    every: int | None = None,
    save_all: bool = False,
    strict: bool = False,
    nan: bool = False,
    save_values: bool = False,
) -> Audit:
    """Check the first result of each new kind of call, gradients too, and change nothing.

    A wrong call is saved in the folder ``out``, as a script and as a case that ``repro check FILE`` replays.
    With ``save_values`` its inputs are too, and with ``save_all`` every kind of call is a case. ``every``
    checks each kind again after so many calls. With ``strict``, it is not ``ok`` once it has left any call
    unjudged. ``nan`` also finds the first call that makes a NaN or an infinity which does harm.
    """
    Audit.warn_if_on_already()
    return Audit(out, every, save_all, strict, nan, save_values)
