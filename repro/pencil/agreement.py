"""A check that all ranks make before data moves, so that an error on one rank raises on all of them."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import TypeVar

from repro.pencil.transports.base import World

T = TypeVar("T")

_KINDS = (TypeError, ValueError, RuntimeError)


def agreed(world: World, prepare: Callable[[], tuple[str, T]]) -> T:
    """Run ``prepare``, which returns a description and a value. The descriptions must match on all ranks."""
    if world.size == 1:
        return prepare()[1]
    problem: Exception | None = None
    try:
        text, value = prepare()
    except Exception as error:
        text, problem = str(error), error
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "big")
    failed, most, least = world.maxima([problem is not None, digest, -digest])
    if not failed and most == -least:
        return value
    kind = next((i for i, each in enumerate(_KINDS) if isinstance(problem, each)), len(_KINDS) - 1)
    reports = world.gather((kind if problem else None, text))
    for rank, (kind, text) in enumerate(reports):
        if kind is not None:
            raise _KINDS[kind](f"on rank {rank}: {text}") from problem
    other = next(rank for rank, report in enumerate(reports) if report != reports[0])
    raise ValueError(
        f"the ranks disagree: rank 0 has {reports[0][1]}, and rank {other} has {reports[other][1]}"
    )
