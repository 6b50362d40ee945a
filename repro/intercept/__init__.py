"""The guard and the audit: both watch an unchanged model through torch's dispatcher."""

from repro.intercept.auditing import Audit, audit
from repro.intercept.guarding import Guard, guard
from repro.intercept.watching import CoverageWarning, WrongResultWarning

__all__ = ["Audit", "CoverageWarning", "Guard", "WrongResultWarning", "audit", "guard"]
