"""A check that all ranks make before data moves, so that an error on one rank raises on all of them."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator

from repro.pencil.transports.base import World

_KINDS = (TypeError, ValueError, RuntimeError)


@contextlib.contextmanager
def agreement(world: World) -> Iterator[list[str]]:
    """A block that all ranks enter, and in which each appends a description of what it is about to do.

    If the block raises on any rank, or the descriptions differ, every rank raises at its end.
    """
    description: list[str] = []
    if world.size == 1:
        yield description
        return
    problem: Exception | None = None
    try:
        yield description
    except Exception as error:
        problem = error
    text = str(problem) if problem else "".join(description)
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest(), "big")
    failed, most, least = world.maxima([problem is not None, digest, -digest])
    if not failed and most == -least:
        return
    kind = next((i for i, each in enumerate(_KINDS) if isinstance(problem, each)), len(_KINDS) - 1)
    reports = world.gather((kind if problem else None, text))
    for rank, (kind, text) in enumerate(reports):
        if kind is not None:
            raise _KINDS[kind](f"on rank {rank}: {text}") from problem
    texts = [text for _, text in reports]
    other = next(rank for rank, text in enumerate(texts) if text != texts[0])
    raise ValueError(f"the ranks disagree: rank 0 has {texts[0]}, and rank {other} has {texts[other]}")
