"""What a hunt asks of its child, besides trials."""

from __future__ import annotations


def free_bytes(device: str) -> int:
    import torch

    from repro.cases import instruments

    return instruments.free_bytes(torch.device(device))


def load_function(name: str) -> None:
    from repro.cases.functions import resolve

    resolve(name)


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
