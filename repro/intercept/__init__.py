"""The guard, the audit and the forecast: each watches an unchanged model through torch's dispatcher."""

from repro.intercept.audits import Audit, audit
from repro.intercept.forecasts import Forecast, forecast
from repro.intercept.guards import Guard, guard
from repro.intercept.state import CoverageWarning, WrongResultWarning

__all__ = [
    "Audit",
    "CoverageWarning",
    "Forecast",
    "Guard",
    "WrongResultWarning",
    "audit",
    "forecast",
    "guard",
]
