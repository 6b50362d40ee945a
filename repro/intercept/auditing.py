"""``repro.audit``."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Hashable
from pathlib import Path

from repro import oracle, records
from repro.intercept import layers
from repro.intercept.watcher import Watcher
from repro.intercept.watching import WrongResultWarning, announce, cannot_cover, family
from repro.ops.requests import Request
from repro.records import Case, Setup
from repro.records.summary import Finding, Summary

DEFAULT_FOLDER = "repro-cases"


class Audit(Watcher):
    def __init__(self, out: str | Path = DEFAULT_FOLDER) -> None:
        self.out = Path(out).expanduser().absolute()
        if self.out.exists() and not self.out.is_dir():
            raise ValueError(f"{self.out} is a file; expected a folder for the cases")
        self.findings: list[Finding] = []
        self._seen: set[Request] = set()
        self._layers: dict[Hashable, str] = {}  # a backward pass has no module to ask
        super().__init__("audits")

    @property
    def checked(self) -> int:
        """How many kinds of call."""
        return len(self._seen)

    @property
    def ok(self) -> bool:
        return not self.findings

    def has_seen(self, asked: Request) -> bool:
        return asked in self._seen

    def record(self, asked: Request, check: oracle.Check, backend: str) -> None:
        if self.has_seen(asked):
            return
        self._seen.add(asked)
        layers.notice_compiled_code()
        layer = layers.current() or self._layers.get(family(asked.call)) or layers.caller()
        self._layers.setdefault(family(asked.call), layer)
        if not check.ok:
            self.findings.append(
                Finding(layer, str(asked.call), check.summary(), self._save(asked, layer, backend))
            )
            warnings.warn(f"repro: {self.findings[-1]}", WrongResultWarning, stacklevel=2)
        announce()

    def summary(self) -> Summary:
        return Summary(checked=self.checked, findings=tuple(self.findings))

    def _save(self, asked: Request, layer: str, backend: str) -> str | None:
        call = asked.call
        digest = hashlib.sha256(repr((call, asked.flags)).encode()).hexdigest()[:8]
        try:
            case = Case(
                f"audit-{call.function}-{digest}",
                f"A wrong result in {layer}",
                Setup(call, asked.flags),
                device="cuda" if asked.device.type == "cuda" else "cpu",
                backend=backend,  # type: ignore[arg-type]
                advice="Call repro.guard(verify=True) once, or start the script with `repro guard --verify`.",
            )
            return str(records.save(case, self.out / f"{case.name}.json"))
        except (OSError, ValueError) as error:  # the model's run must go on
            cannot_cover(f"the case could not be saved: {error}")
            return None


def audit(out: str | Path = DEFAULT_FOLDER) -> Audit:
    """Check the first result of each new kind of convolution and matmul, gradients too, and change nothing.

    A wrong call is saved in the folder ``out``, as a case that ``repro check FILE`` replays.
    """
    return Audit(out)
