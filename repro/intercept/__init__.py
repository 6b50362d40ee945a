"""The guard and the audit: both watch an unchanged model through torch's dispatcher."""

from repro.intercept.audits import Audit, audit
from repro.intercept.guards import Guard, guard
from repro.intercept.state import CoverageWarning, WrongResultWarning

__all__ = ["Audit", "CoverageWarning", "Guard", "WrongResultWarning", "audit", "guard"]
