"""Exact inputs and independent references: is this result right, and where is it wrong?

It shares no arithmetic with the backends, and never runs the kernel that it judges.
"""

from repro.oracle.outcome import CannotCheck, Check

__all__ = ["CannotCheck", "Check"]
