"""What a user's function is given, for each name that ``--like`` takes."""

from __future__ import annotations

from repro.hunt.sketches import operations_like
from repro.records import Args


def parameters(like: str) -> tuple[list[str], list[str]]:
    """The names of the positional arguments, and of the keywords, which are given unless they are None."""
    from repro.records import signature

    [operation] = operations_like(like)
    if like in operation.function.parameters:
        return operation.function.parameters[like].split(), []
    own = signature.of(operation.draws.names[like])  # type: ignore[union-attr]
    positional, keywords = own.spread(Args({name: name for name in own.names}))
    return positional, list(keywords)
