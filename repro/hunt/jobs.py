"""What a hunt asks of its child, besides trials."""

from __future__ import annotations

import inspect
import math


def load_function(name: str) -> tuple[int, float]:
    """Import the function, and return the least and the most positional arguments that it takes."""
    from repro.cases.functions import resolve

    function = resolve(name)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin does not say
        return 0, math.inf
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    any_number = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return sum(each.default is each.empty for each in positional), math.inf if any_number else len(positional)


def require_native(device: str) -> None:
    from repro.system import native

    native.load(device)


def run_script(source: str) -> int:
    """The exit status of a reproducer. The worker must be fresh, since the script forks."""
    try:
        exec(compile(source, "reproducer.py", "exec"), {"__name__": "__main__"})
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0
