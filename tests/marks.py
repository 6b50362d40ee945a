"""For parameters that repeat a quicker test, and so run only under ``-m slow``."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)
