"""Exact inputs and independent references: is this result right, and where is it wrong?

It knows no operation by name, and never runs the kernel that it judges.
"""

from repro.oracle.outcome import CannotCheck, Check

__all__ = ["CannotCheck", "Check"]
