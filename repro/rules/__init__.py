"""Which backend a call goes to: a pure function of its description and a ``Stack``. It needs no torch."""

from repro.rules.faults import INDUCTOR_MATMUL, LIMIT, RULES, Rule, forbidding
from repro.rules.gradients import gradient_calls
from repro.rules.selection import Decision, fallback, select

__all__ = [
    "INDUCTOR_MATMUL",
    "LIMIT",
    "RULES",
    "Decision",
    "Rule",
    "fallback",
    "forbidding",
    "gradient_calls",
    "select",
]
