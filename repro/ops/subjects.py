"""What ``explain`` and ``verify`` are asked about: one function or one layer, and its arguments."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from repro.records import Call
from repro.runtime.library import readers
from repro.system.misuse import name_of


def has_layers(op: object) -> bool:
    """A parametrization, such as a weight norm, is a part of its layer."""
    children = op.named_children() if isinstance(op, torch.nn.Module) else ()
    return any(name != "parametrizations" for name, _ in children)


def read(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Call:
    """The call that one of ``readers`` makes. Python's own errors get the name that the user knows."""
    try:
        return readers[op](*args, **kwargs)
    except TypeError as error:
        raise TypeError(re.sub(r"^[\w.<>]+(?=\(\) )", name_of(op), str(error))) from None
