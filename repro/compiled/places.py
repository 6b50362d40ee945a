"""Which buffer of the generated code holds each step's result, and from which checkpoint to which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, fx

from repro.compiled.steps import Steps, base_of
from repro.internals.inductor import Buffer, Generated
from repro.runtime.nodes import value_of


class Place(NamedTuple):
    name: str
    view: str | None
    first: int
    last: int


def places_of(steps: Steps, generated: Generated) -> dict[int, Place]:
    by_name = defaultdict(list)
    for node in steps.first:
        if node in generated.buffers and isinstance(value_of(node), Tensor):
            by_name[generated.buffers[node].name].append(node)
    held = [(steps.made[node][0], _as_made(buffer)) for node, buffer in generated.before_bias.items()]
    for nodes in by_name.values():
        held += _held(steps, {node: generated.buffers[node] for node in nodes})
    return {step: place for step, place in held if place.first <= place.last}


def _as_made(buffer: Buffer) -> Place:
    return Place(
        buffer.name, buffer.view, buffer.made, min([buffer.deleted, *(n - 1 for n in buffer.writes)])
    )


def _held(steps: Steps, nodes: dict[fx.Node, Buffer]) -> Iterator[tuple[int, Place]]:
    """The steps whose results a buffer holds, given all the nodes that Inductor has put there."""
    first = next(iter(nodes))
    own = [node for node in nodes if not base_of(node)] or [first]
    if changed := [node for node in own if len(steps.states.get(node, ())) > 1]:
        first, (name, view, made, writes, deleted) = changed[-1], nodes[changed[-1]]
        yield steps.states[first][-1], Place(name, view, max([made, *writes]), deleted)
        # Inductor may merge a change with the steps before it. Then only the last state is in memory.
        owners = [first] * (first.op == "placeholder" or first not in steps.changed_by_torch)
    else:  # a later node's code may work in place, as the wait for a collective does
        owners = [first := own[-1] if nodes[first].writes else first]
    # A later node that only passes the buffer on gets no place, so its consumers' checks compute it again.
    later = list(nodes)[list(nodes).index(first) + 1 :]
    owners += [node for node in later if node in own and steps.first[node] in steps.unknown]
    yield from ((steps.first[node], _as_made(nodes[node])) for node in owners)
