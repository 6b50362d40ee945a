"""Cuts a compiled graph into pieces that can be judged alone: one for each kernel, with its nodes.

The result is plain data, so that Inductor's caches store it with the graph's code.
"""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from repro.internals.dispatcher import OpOverload, tree_leaves
from repro.internals.inductor import Buffer, Generated, source_of
from repro.oracle.programs import ITEM, Result, Step, is_view, sources
from repro.records import Args, signature
from repro.runtime.nodes import value_of

_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool
_ON_STRIDES = ("aten.as_strided", "prims.as_strided")  # their results depend on how their input is laid out
_GIVEN = (
    "given"  # in the place of the reason why a step cannot be run again: it is an input, or no kernel's work
)
RANDOM = "prims.inductor_random"


@dataclass(frozen=True)
class Size:
    """As an argument: a number that depends on the sizes of a run."""

    source: str


class Place(NamedTuple):
    """Where and when the generated code holds a step's result."""

    name: str
    view: str | None
    first: int  # checkpoint
    last: int
    is_shared: bool = False  # the buffer is another step's too, so a right value cannot be written there


class Piece(NamedTuple):
    checkpoint: int
    kernel: str
    inputs: list[int]
    steps: list[int]
    results: list[int]


@dataclass
class Pieces:
    steps: list[Step] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # for each step, the user's line that it comes from
    places: dict[int, Place] = field(default_factory=dict)
    at: dict[int, Piece] = field(default_factory=dict)  # by the checkpoint after its kernel
    unchecked: list[tuple[int, str]] = field(default_factory=list)  # steps that no piece covers, and why
    symbols: dict[str, str] = field(default_factory=dict)  # the source of each, in terms of `inputs`
    sizes: list[str] = field(default_factory=list)  # the source of each symbolic size and count of elements


def pieces_of(generated: Generated) -> Pieces:
    steps = _Steps(generated)
    pieces, by_checkpoint, covered = steps.pieces, defaultdict(list), set[int]()
    for number, place in sorted(pieces.places.items()):
        by_checkpoint[place.first].append(number)
    blocked: dict[int, str] = {}
    for checkpoint, numbers in sorted(by_checkpoint.items()):
        piece, given = (
            Piece(checkpoint, generated.kernels[checkpoint] if generated.kernels else "", [], [], []),
            set[int](),
        )
        for number in numbers:
            inputs, own = _ancestors(pieces, number, checkpoint, given)
            computed = (
                [each for each in own if not is_view(pieces.steps[each])]
                if not steps.unknown.keys() & own
                else []
            )
            if reason := next((steps.unknown[each] for each in own if each in steps.unknown), None):
                blocked |= dict.fromkeys(own, reason)
                given.add(number)
            elif len(computed) == 1 and pieces.steps[computed[0]].by_library:
                given.add(number)  # the hook has seen that call
            else:
                piece.inputs.extend(inputs)
                piece.steps.extend(own)
                piece.results.append(number)
        if piece.results:
            pieces.at[checkpoint] = piece._replace(
                inputs=sorted({*piece.inputs}), steps=sorted({*piece.steps})
            )
            covered.update(piece.steps)
    for number in sorted(blocked.keys() - covered):
        step, reason = pieces.steps[number], steps.unknown.get(number, blocked[number])
        if (
            steps.unknown.get(number) != _GIVEN
            and not step.by_library
            and (number in steps.unknown or not is_view(step))
        ):
            pieces.unchecked.append(
                (number, reason if reason != _GIVEN else "it is fused with a call that cannot be run again")
            )
    return pieces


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


class _Steps:
    """The graph's nodes as steps that change nothing in place. A changed tensor has a step for each state."""

    def __init__(self, generated: Generated) -> None:
        self.pieces, self._generated = Pieces(), generated
        self.unknown: dict[int, str] = {}  # the steps that cannot be run again, and why
        self._current: dict[fx.Node, int] = {}  # for each node that is no view, the step of its latest state
        self._changed: dict[fx.Node, list[int]] = {}  # for each that is changed, the steps of all its states
        self._views: dict[tuple[fx.Node, int], int] = {}  # by the node and the step of its base
        self._same: dict[fx.Node, fx.Node] = {}  # an operator in place returns its argument
        placed = []
        for index, node in enumerate(generated.graph.nodes):
            self._note_sizes(index, node)
            if (
                node.op != "output"
                and not isinstance(value_of(node), _SYMBOLIC)
                and not self._add_changes(node)
            ):
                if not _base_of(node):
                    self._current[node] = self._add_node(node)
                placed.append((node, self._step_of(node)))
        self._place(placed)
        known = {*self.pieces.symbols, "math", "torch", "min", "max"}  # other symbols depend on values
        self.pieces.sizes = sorted(
            x for x in {*self.pieces.sizes} if {*re.findall(r"(?<![.\w])[a-z]\w*", x)} <= known
        )

    def _note_sizes(self, index: int, node: fx.Node) -> None:
        sizes = {f"inputs[{index}]": (x := value_of(node))}
        if isinstance(x, Tensor):
            sizes = {f"inputs[{index}].size({dim})": n for dim, n in enumerate(x.shape)} | {"": x.numel()}
        for source, size in sizes.items():
            if isinstance(size, torch.SymInt):
                self.pieces.sizes.append(name := source_of(size))
                if node.op == "placeholder" and source and name.isidentifier():
                    self.pieces.symbols.setdefault(name, source)

    def _add(self, node: fx.Node, op: str, args: Args, like: Any, unknown: str | None = None) -> int:
        number, library = len(self.pieces.steps), node in self._generated.by_library and not _base_of(node)
        # Of an unknown step's arguments only the sources are kept, since a cache may not store the rest.
        kept = Args(all=[x for x in tree_leaves(dict(args)) if isinstance(x, Result)]) if unknown else args
        self.pieces.steps.append(Step(op, kept, like.dtype if isinstance(like, Tensor) else None, library))
        self.pieces.lines.append(_line_of(node))
        self.unknown |= {number: unknown} if unknown else {}
        return number

    def _args(self, node: fx.Node) -> Args:
        def argument(source: fx.Node) -> Any:
            x = value_of(source)
            return Size(source_of(x)) if isinstance(x, _SYMBOLIC) else Result(self._step_of(source))

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
        if isinstance(node.target, OpOverload):
            return signature.of(node.target.name()).bind(args, kwargs)
        return Args({str(at): x for at, x in enumerate(args)}, **kwargs)

    def _add_node(self, node: fx.Node) -> int:
        args = self._args(node)
        return self._add(node, _op_of(node), args, value_of(node), _why_unknown(node, args))

    def _step_of(self, node: fx.Node) -> int:
        node = self._same.get(node, node)
        if not (base := _base_of(node)):
            return self._current[node]
        if (key := (node, self._step_of(base))) not in self._views:
            self._views[key] = self._add_node(node)
        return self._views[key]

    def _add_changes(self, node: fx.Node) -> bool:
        """Give each tensor that the node changes a new state. Returns whether the node does nothing else."""
        if not (changed := _changed_by(node)):
            return False
        args, own = self._args(node), isinstance(node.target, OpOverload) and signature.of(node.target.name())
        reason, form = _why_unknown(node, args), own and own.functional
        if reason or not form or form is own or own.outs or len(own.updated) > 1:
            whole = self._add(node, _op_of(node), args, None, reason or _GIVEN)
            states = [self._add(node, ITEM, Args(of=Result(whole)), value_of(x), _GIVEN) for x in changed]
        else:
            states = [whole := self._add(node, form.op, args, value_of(changed[0]))]
            if isinstance(node.args[0], list | tuple):
                items = enumerate(map(value_of, changed))
                states = [self._add(node, ITEM, Args(of=Result(whole), at=at), x) for at, x in items]
        self._current[node] = whole
        for target, state in zip(changed, states, strict=True):
            self._change(target, state, node)
        if own and own.schema.returns and own.schema.returns[0].alias_info:
            self._same[node] = self._same.get(changed[0], changed[0])
        return node in self._same or not tree_leaves(value_of(node) or ())

    def _change(self, target: fx.Node, state: int, by: fx.Node) -> None:
        target = self._same.get(target, target)
        if not (base := _base_of(target)):
            self._changed.setdefault(target, [self._current[target]]).append(state)
            self._current[target] = state
            return
        # As slice_scatter undoes a slice.
        inverse = (
            signature.forms_of(f"{_op_of(target).split('.')[1]}_scatter")
            if target.target is not operator.getitem
            else []
        )
        args = self._args(target).but(src=Result(state))
        known = inverse and state not in self.unknown and not inverse[0].op.startswith(_ON_STRIDES)
        self._change(
            base,
            self._add(by, inverse[0].op if known else ITEM, args, value_of(base), None if known else _GIVEN),
            by,
        )

    def _place(self, nodes: Iterable[tuple[fx.Node, int]]) -> None:
        """Nodes can share a buffer. It holds the first one's value, or if it is changed the last one's."""
        by_name: dict[str, list[tuple[fx.Node, int, Buffer]]] = defaultdict(list)
        for node, step in nodes:
            if (buffer := self._generated.buffers.get(node)) and isinstance(value_of(node), Tensor):
                by_name[buffer.name].append((node, step, buffer))
        for all_nodes in by_name.values():
            own = [each for each in all_nodes if not _base_of(each[0])] or all_nodes[:1]
            node, step, buffer = own[-1] if all_nodes[0][2].writes else own[0]
            if changed := [each for each in own if each[0] in self._changed]:
                node, step, buffer = changed[-1]
                states = self._changed[node]
                if node.op == "placeholder" or all(state in self.unknown for state in states[1:]):
                    self._put(step, buffer, buffer.made)
                self._put(states[-1], buffer, max([buffer.made, *buffer.writes]))
            elif buffer.writes:
                self._put(step, buffer, max(buffer.made, *buffer.writes))
            else:
                self._put(all_nodes[0][1], all_nodes[0][2], buffer.made)
                for _, step, buffer in [each for each in own if each is not all_nodes[0]]:
                    self._put(step, buffer, buffer.made, is_shared=step not in self.unknown)

    def _put(self, step: int, buffer: Buffer, first: int, is_shared: bool = False) -> None:
        last = min([buffer.deleted, *(write - 1 for write in buffer.writes if write > first)])
        if first <= last:
            self.pieces.places[step] = Place(buffer.name, buffer.view, first, last, is_shared)


def _op_of(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return signature.name_of(node.target.name())
    return ITEM if node.target is operator.getitem else getattr(node.target, "__name__", "input")


def _base_of(node: fx.Node) -> fx.Node | None:
    """The node that this one is a view of."""
    source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
    if node.target is operator.getitem:
        return source if source and _base_of(source) else None
    return source if isinstance(node.target, OpOverload) and node.target.is_view else None


def _changed_by(node: fx.Node) -> list[fx.Node]:
    values: Any = []
    if isinstance(node.target, OpOverload):
        own = signature.of(node.target.name())
        values = [
            x for name, x in own.bind(node.args, node.kwargs).items() if name in (*own.updated, *own.outs)
        ]
    elif node.op == "call_function" and node.target is not operator.getitem:  # such as a user's Triton kernel
        values = node.all_input_nodes
    return [x for x in tree_leaves(values) if isinstance(x, fx.Node) and isinstance(value_of(x), Tensor)]


def _why_unknown(node: fx.Node, args: Args) -> str | None:
    op = _op_of(node)
    if node.op != "call_function" or op == ITEM:
        return None if op == ITEM else _GIVEN
    if not isinstance(node.target, OpOverload):
        return f"{op} has no reference"
    if node.target.namespace not in ("aten", "prims") or "empty" in op:
        return _GIVEN
    if torch.Tag.nondeterministic_seeded in node.target.tags or op.startswith("prims.inductor_rand"):
        return None if op == RANDOM and _draws_by_philox(node, args) else "its result is random"
    if op.startswith(_ON_STRIDES) and node.all_input_nodes[0].op != "placeholder":
        return "it depends on the strides of a result"
    return None


def _draws_by_philox(node: fx.Node, args: Args) -> bool:
    """Whether ``philox.uniform`` gives these numbers. On a GPU, a later torch draws four at a time."""
    known = value_of(node).is_cpu or (value_of(node).is_cuda and torch.__version__ < "2.12")
    return bool(known and args.mode == "rand" and value_of(node.args[1]).dim() == 0)


def _line_of(node: fx.Node) -> str:
    """The innermost frame that is not torch's own."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return "{}:{} ({})".format(*own[-1]) if own else ""
