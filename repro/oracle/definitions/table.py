"""The table of definitions, by the family of an operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from repro.oracle.lazy import Evaluation, Lazy
from repro.records import Args

Results = Sequence[Lazy | None]
Definition = Callable[[str, Args, Evaluation], Results]  # it gets the family's name
Condition = Callable[[Args], bool]

_DEFINITIONS: dict[str, tuple[Definition, Condition]] = {}


def defines(*families: str, where: Condition = lambda _: True) -> Callable[[Definition], Definition]:
    def add(definition: Definition) -> Definition:
        _DEFINITIONS.update(dict.fromkeys(families, (definition, where)))
        return definition

    return add


def definition_of(family: str, args: Args) -> Definition | None:
    definition, applies = _DEFINITIONS.get(family, (None, None))
    return definition if applies and applies(args) else None


def dimensions(args: Args, rank: int) -> list[int]:
    """The ones that ``dim`` or ``dims`` names. None or no dimension means all."""
    given = args.dims if "dims" in args else args.dim
    chosen = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [dim % max(rank, 1) for dim in chosen] or list(range(rank))
