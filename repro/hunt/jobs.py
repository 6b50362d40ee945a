"""What a hunt asks of its child, besides trials."""

from __future__ import annotations

import inspect


def free_bytes(device: str) -> int:
    import torch

    from repro.cases import instruments

    return instruments.free_bytes(torch.device(device))


def load_function(name: str) -> int:
    """How many arguments it needs, or 1 if it does not say."""
    from repro.cases.functions import resolve

    function = resolve(name)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 1
    return max(
        sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters), 1
    )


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
