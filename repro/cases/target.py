"""What computes a call: torch, one of our backends, or somebody's function. It needs no torch."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import get_args

from repro.records.case import Backend
from repro.records.codec import OMIT_DEFAULT, suggestion

BACKENDS: tuple[Backend, ...] = get_args(Backend)


def signatures() -> list[str]:
    """The names that ``like`` may have. Asking imports torch."""
    import repro.ops  # noqa: F401 (it fills the table)
    from repro.runtime.operation import operations

    drawn = sorted((each.draws for each in operations if each.draws), key=lambda each: bool(each.share))
    return list(dict.fromkeys(name for each in drawn for name in each.names))


@dataclass(frozen=True)
class Target:
    backend: Backend = "torch"
    function: str = ""  # "module:function", called in place of the backend
    like: str = ""  # the torch operation whose signature the function has
    reference: str = field(default="", metadata=OMIT_DEFAULT)  # a "module:function" for the right results

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise ValueError(f"unknown backend {self.backend!r}; expected one of {', '.join(BACKENDS)}")
        if self.like and self.like not in signatures():
            raise ValueError(f"unknown operation {self.like!r}; {suggestion(self.like, signatures())}")
        for name in filter(None, (self.function, self.reference)):
            if not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name):
                raise ValueError(f"{name!r} does not name a function; expected module:function")
        if self.reference and not self.function:
            raise ValueError("--reference judges a function of your own; expected --op as well")
        if self.function and self.backend != "torch":
            raise ValueError(f"both a function and the backend {self.backend!r} are given; expected one")

    def __str__(self) -> str:
        names = {"torch": "torch", "guard": "torch under repro.guard()"}
        return self.function or names.get(self.backend, f"repro's {self.backend} backend")
