"""Cuts a compiled graph into pieces that can be judged alone: one for each kernel, with its steps.

The result is plain data, so that Inductor's caches store it with the graph's code.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, fx

from repro.compiled.steps import GIVEN, Steps, base_of
from repro.internals.inductor import Buffer, Generated, source_of
from repro.oracle.programs import Step, allocates, is_view, sources
from repro.runtime.nodes import value_of


class Place(NamedTuple):
    """Where the generated code holds a step's result, and from which checkpoint to which."""

    name: str
    view: str | None
    first: int
    last: int
    is_shared: bool  # the buffer is another step's too, so a right value cannot be written there


class Piece(NamedTuple):
    kernel: str
    inputs: list[int]
    steps: list[int]
    results: list[int]


@dataclass
class Pieces:
    steps: list[Step]
    lines: list[str]  # for each step, the user's line that it comes from
    places: dict[int, Place]
    at: dict[int, Piece] = field(default_factory=dict)  # by the checkpoint after its kernel
    unchecked: list[tuple[Piece, str]] = field(default_factory=list)  # what cannot be run again, and why
    symbols: dict[str, str] = field(default_factory=dict)  # the source of each, in terms of `inputs`
    sizes: list[str] = field(default_factory=list)  # the source of each symbolic size and count of elements


def pieces_of(generated: Generated) -> Pieces:
    steps = Steps(generated)
    pieces, by_checkpoint = Pieces(steps.steps, steps.lines, _places(steps, generated)), defaultdict(list)
    for number, place in sorted(pieces.places.items()):
        by_checkpoint[place.first].append(number)
    for checkpoint, results in sorted(by_checkpoint.items()):
        _add_piece(pieces, steps.unknown, checkpoint, generated.kernels[checkpoint], results)
    _add_sizes(pieces, generated.graph)
    return pieces


def _add_piece(
    pieces: Pieces, unknown: dict[int, str], checkpoint: int, kernel: str, results: list[int]
) -> None:
    """A result that is not judged is taken as it is, and is an input to those after it."""
    judged, inputs, steps, given = [], set[int](), set[int](), set[int]()
    for result in results:
        own_inputs, own = _ancestors(pieces, result, checkpoint, given)
        reasons = [unknown[n] for n in sorted(own) if n in unknown]
        computing = [n for n in sorted(own) if unknown.get(n) != GIVEN and not is_view(pieces.steps[n])]
        by_library = [n for n in computing if pieces.steps[n].by_library and "." in pieces.steps[n].op]
        is_one_call = len(computing) == len(by_library) == 1  # which the hook sees
        if reasons or is_one_call or allocates(pieces.steps[result].op):
            given.add(result)
            if reasons and computing != by_library:
                reason = next((each for each in reasons if each != GIVEN), GIVEN)
                pieces.unchecked.append((Piece(kernel, [], computing, [result]), reason))
        else:
            judged.append(result)
            inputs |= own_inputs
            steps |= own
    if judged:
        pieces.at[checkpoint] = Piece(kernel, sorted(inputs), sorted(steps), judged)


def _ancestors(pieces: Pieces, result: int, checkpoint: int, given: set[int]) -> tuple[set[int], set[int]]:
    """The nearest values that earlier kernels have left in memory, and the steps from there to the result."""
    inputs, steps, waiting = set[int](), {result}, [result]
    while waiting:
        for source in set(sources(pieces.steps[waiting.pop()])) - steps:
            place = pieces.places.get(source)
            if source in given or (place and place.first < checkpoint and not place.is_shared):
                inputs.add(source)
            else:
                steps.add(source)
                waiting.append(source)
    return inputs, steps


def _places(steps: Steps, generated: Generated) -> dict[int, Place]:
    by_name, places = defaultdict(list), dict[int, Place]()
    for node in steps.first:
        if node in generated.buffers and isinstance(value_of(node), Tensor):
            by_name[generated.buffers[node].name].append(node)
    for nodes in by_name.values():
        held = _held(steps, {node: generated.buffers[node] for node in nodes})
        places |= {step: place for step, place in held if place.first <= place.last}
    return places


def _held(steps: Steps, nodes: dict[fx.Node, Buffer]) -> Iterator[tuple[int, Place]]:
    """The steps whose results a buffer holds, given all the nodes that Inductor has put there."""

    def as_made(node: fx.Node, is_shared: bool = False) -> tuple[int, Place]:
        name, view, made, writes, deleted = nodes[node]
        return steps.first[node], Place(name, view, made, min([deleted, *(n - 1 for n in writes)]), is_shared)

    first, *later = nodes
    own = [node for node in nodes if not base_of(node)] or [first]
    if changed := [node for node in own if len(steps.states.get(node, ())) > 1]:
        # Inductor may merge a change with the steps before it. Then only the last state is in memory.
        if (node := changed[-1]).op == "placeholder" or node not in steps.changed_by_torch:
            yield as_made(node)
        name, view, made, writes, deleted = nodes[node]
        yield steps.states[node][-1], Place(name, view, max([made, *writes]), deleted, False)
        yield from (as_made(x) for x in own[own.index(node) + 1 :] if steps.first[x] in steps.unknown)
    elif nodes[first].writes:  # a later node's code works in place, as the wait for a collective does
        yield as_made(own[-1])
    else:
        yield as_made(first)
        yield from (as_made(node, steps.first[node] not in steps.unknown) for node in later if node in own)


def _add_sizes(pieces: Pieces, graph: fx.Graph) -> None:
    found = set()
    for index, node in enumerate(graph.nodes):
        sizes = {f"inputs[{index}]": (x := value_of(node))}
        if isinstance(x, Tensor):
            sizes = {f"inputs[{index}].size({dim})": n for dim, n in enumerate(x.shape)} | {"": x.numel()}
        for source, size in sizes.items():
            if isinstance(size, torch.SymInt):
                found.add(name := source_of(size))
                if node.op == "placeholder" and source and name.isidentifier():
                    pieces.symbols.setdefault(name, source)
    known = {*pieces.symbols, "math", "torch", "min", "max"}  # other symbols depend on values
    pieces.sizes = sorted(size for size in found if known.issuperset(re.findall(r"(?<![.\w])[a-z]\w*", size)))
