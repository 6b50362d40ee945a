"""Lines up the graph from before Inductor's passes with the one that is lowered. A pass can be wrong too."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import fx

from repro.compiled.steps import Steps, base_of
from repro.internals.dispatcher import tree_leaves
from repro.oracle.programs import Result, Step, sources


def counterparts(early: Steps, late: Steps, copies: dict[fx.Node, fx.Node]) -> dict[int, int]:
    """For early steps, the late ones that must have the same results. ``copies`` has the early nodes."""
    intact: dict[fx.Node, fx.Node] = {}
    doubtful: set[fx.Node] = set()  # a pass that edits a node's arguments may change all values after it
    for node in late.reads:
        if (node in copies and _form(node) != _form(copies[node])) or doubtful.intersection(
            node.all_input_nodes
        ):
            doubtful.add(node)
        if node in copies and (node not in doubtful or node.op == "output"):
            intact[node] = copies[node]
    pairs = [pair for node, copy in intact.items() for pair in _same_node(early, late, copy, node)]
    # What a node reads in place of a node that is gone must be equal to it.
    for node, copy in intact.items():
        for old, new in zip(_inputs(copy), _inputs(node), strict=False) if not base_of(node) else ():
            while base_of(old) and intact.get(new) is old:
                old, new = old.args[0], new.args[0]  # type: ignore[assignment]
            if old in early.reads[copy] and new in late.reads[node] and _dtype(old) == _dtype(new):
                pairs.append((early.reads[copy][old], late.reads[node][new]))
    found: dict[int, int] = {}
    taken: set[int] = set()
    for old_step, new_step in pairs:
        if old_step not in found and new_step not in taken:
            found[old_step] = new_step
            taken.add(new_step)
    return found


def _same_node(early: Steps, late: Steps, copy: fx.Node, node: fx.Node) -> Iterator[tuple[int, int]]:
    old, new = early.made.get(copy, ()), late.made.get(node, ())
    yield from zip(old, new, strict=False) if len(old) == len(new) else zip(old[-1:], new[:1], strict=False)
    if node.op == "placeholder" and len(early.states.get(copy, ())) > 1:
        yield early.states[copy][-1], late.states[node][-1]


def _inputs(node: fx.Node) -> list[fx.Node]:
    return [x for x in tree_leaves((node.args, node.kwargs)) if isinstance(x, fx.Node)]


def _form(node: fx.Node) -> str:
    return repr(fx.node.map_arg((node.args, node.kwargs), lambda _: "node"))  # type: ignore[arg-type,return-value]


def _dtype(node: fx.Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def is_unchanged(number: int, steps: list[Step], same: dict[int, int]) -> bool:
    """Whether an early step has a counterpart that does the same with the counterparts of its sources."""
    if number not in same or not all(source in same for source in sources(steps[number])):
        return False

    def late(x: Any) -> Any:
        return Result(same[x.step]) if isinstance(x, Result) else x

    old, new = steps[number], steps[same[number]]
    return old.op == new.op and repr(fx.node.map_aggregate(dict(old.args), late)) == repr(dict(new.args))
