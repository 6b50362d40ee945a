"""Cuts a compiled graph into pieces that can be judged alone: one for each kernel, with its steps.

Where Inductor's passes have rewritten those steps, a second piece has them as they were. An output that is
no kernel's result, such as a view, has a piece too. All this is plain data, which Inductor's caches store.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, fx

from repro.compiled import rewrites
from repro.compiled.places import Place, places_of
from repro.compiled.steps import GIVEN, Steps
from repro.internals.inductor import NEVER, Generated, source_of
from repro.oracle.programs import Step, allocates, is_view, sources
from repro.runtime.nodes import value_of

END = NEVER + 1  # as a checkpoint: the graph has returned


class Piece(NamedTuple):
    checkpoint: int
    inputs: list[int]
    steps: list[int]
    results: list[int]
    is_early: bool = False  # its steps are from before the passes, which may have changed the roundings
    output: int | None = None  # at the END: which of the graph's outputs its result is


@dataclass
class Pieces:
    steps: list[Step]
    lines: list[str]  # for each step, the user's line that it comes from
    places: dict[int, Place]
    kernels: list[str]  # the name of the kernel before each checkpoint
    functions: list[int]  # the first checkpoint of each function of the generated code
    judged: list[Piece] = field(default_factory=list)
    unchecked: list[tuple[Piece, str]] = field(default_factory=list)  # what cannot be run again, and why
    symbols: dict[str, str] = field(default_factory=dict)  # the source of each, in terms of `inputs`
    sizes: list[str] = field(default_factory=list)  # the source of each symbolic size and count of elements


def pieces_of(generated: Generated) -> Pieces:
    late = Steps(generated)
    pieces = Pieces(
        late.steps, late.lines, places_of(late, generated), generated.kernels, generated.functions
    )
    for piece, reason in _cut(pieces, late.unknown, sorted(pieces.places)):
        if reason:
            pieces.unchecked.append((piece, reason))
        else:
            pieces.judged.append(piece)
    if generated.early and generated.functions:  # a graph of views alone has no code to stop in
        _add_early_pieces(pieces, late, generated)
    _add_sizes(pieces, generated.graph)
    return pieces


def _add_early_pieces(pieces: Pieces, late: Steps, generated: Generated) -> None:
    copies = generated.early
    early = Steps(generated.before_the_passes(), after=late)
    same = rewrites.counterparts(early, late, copies)
    placed = {old: pieces.places[new] for old, new in same.items() if new in pieces.places}
    pieces.places |= placed
    for piece, reason in _cut(pieces, late.unknown, sorted(placed)):
        if not reason and not all(rewrites.is_unchanged(n, pieces.steps, same) for n in piece.steps):
            pieces.judged.append(piece._replace(is_early=True))
    for at, (old, new) in enumerate(zip(early.outputs, late.outputs, strict=True)):
        if old is not None and not (old in placed and same[old] == new):
            inputs, steps = ({old}, set[int]()) if old in placed else _ancestors(pieces, old, END, set())
            if steps.isdisjoint(late.unknown):
                pieces.judged.append(Piece(END, sorted(inputs), sorted(steps), [old], True, at))


def _cut(pieces: Pieces, unknown: dict[int, str], placed: list[int]) -> Iterator[tuple[Piece, str | None]]:
    """Each piece, with the reason if it cannot be run. A result that is not judged is taken as given."""
    by_checkpoint = defaultdict(list)
    for number in placed:
        by_checkpoint[pieces.places[number].first].append(number)
    for checkpoint, results in sorted(by_checkpoint.items()):
        judged, inputs, steps, given = list[int](), set[int](), set[int](), set[int]()
        for result in results:
            own_inputs, own = _ancestors(pieces, result, checkpoint, given)
            reasons = [unknown[n] for n in sorted(own) if n in unknown]
            computing = [n for n in sorted(own) if unknown.get(n) != GIVEN and not is_view(pieces.steps[n])]
            by_library = [n for n in computing if pieces.steps[n].by_library and "." in pieces.steps[n].op]
            is_one_call = len(computing) == len(by_library) == 1  # which the hook sees
            if not (reasons or is_one_call or allocates(pieces.steps[result].op)):
                judged, inputs, steps = [*judged, result], inputs | own_inputs, steps | own
                continue
            given.add(result)
            if reasons and computing != by_library:
                yield (
                    Piece(checkpoint, [], computing, [result]),
                    next((x for x in reasons if x != GIVEN), GIVEN),
                )
        if judged:
            yield Piece(checkpoint, sorted(inputs), sorted(steps), judged), None


def _ancestors(pieces: Pieces, result: int, checkpoint: int, given: set[int]) -> tuple[set[int], set[int]]:
    """The nearest values that earlier kernels have left in memory, and the steps from there to the result."""
    inputs, steps, waiting = set[int](), {result}, [result]
    while waiting:
        for source in set(sources(pieces.steps[waiting.pop()])) - steps:
            if source in given or (source in pieces.places and pieces.places[source].first < checkpoint):
                inputs.add(source)
            else:
                steps.add(source)
                waiting.append(source)
    return inputs, steps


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
