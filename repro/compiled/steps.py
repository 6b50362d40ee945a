"""Reads Inductor's graph as steps that change nothing in place, so that any part of it can be run again."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from repro.internals.dispatcher import OpOverload, tree_leaves
from repro.internals.inductor import Generated, source_of
from repro.oracle import programs
from repro.oracle.programs import ITEM, RANDOM, Result, Step
from repro.records import Args, signature
from repro.runtime.nodes import value_of

GIVEN = "it is fused with a call that cannot be run again"  # an input, or the result of another library
_SYMBOLIC = torch.SymInt | torch.SymFloat | torch.SymBool


@dataclass(frozen=True)
class Size:
    """As an argument: a number that depends on the sizes of a run."""

    source: str


class Steps:
    """A tensor that is changed in place gets a step for each of its states."""

    def __init__(self, generated: Generated, after: Steps | None = None) -> None:
        """For the graph from before the passes, it continues the lists of the steps ``after`` them."""
        self.steps: list[Step] = after.steps if after else []
        self.lines: list[str] = after.lines if after else []  # for each step, the user's line
        self.unknown: dict[int, str] = (
            after.unknown if after else {}
        )  # the steps that cannot run again, and why
        self.made: dict[fx.Node, range] = {}  # the steps of each node
        self.first: dict[fx.Node, int] = {}  # the step of its result, as it is made
        self.states: dict[fx.Node, list[int]] = {}  # and all its states, unless it is a view
        self.reads: dict[fx.Node, dict[fx.Node, int]] = {}  # the steps of its inputs and their bases, by then
        self.changed_by_torch: set[fx.Node] = set()  # and not by another library or a Triton kernel alone
        self._generated, self._is_early = generated, after is not None
        self._views: dict[tuple[fx.Node, int], int] = {}  # by the node and the step of its base
        self._same: dict[fx.Node, fx.Node] = {}  # an operator in place returns its argument
        for node in generated.graph.nodes:
            if not isinstance(value_of(node), _SYMBOLIC):
                self._read(node)
        values = [
            x if isinstance(x, fx.Node) and torch.is_tensor(value_of(x)) else None for x in node.args[0]
        ]
        self.outputs = [self._step_of(x) if x else None for x in values]

    def _read(self, node: fx.Node) -> None:
        self.reads[node] = {}
        for source in node.all_input_nodes:
            while source and not isinstance(value_of(source), _SYMBOLIC):
                self.reads[node][source], source = self._step_of(source), base_of(source)  # type: ignore[assignment]
        if node.op == "output":
            return
        start, is_operator = len(self.steps), isinstance(node.target, OpOverload)
        if (is_operator or not self._is_early) and (changed := _changed_by(node)):
            self._add_changes(node, changed)
        elif node.target is operator.getitem and (items := self._items_in_place(node.args[0])):
            self._same[node] = self._same.get(item := items[node.args[1]], item)  # type: ignore[index]
        elif not base_of(node):
            self.states[node] = [self._add_node(node)]
        if node not in self._same:
            self.first[node] = self._step_of(node)
        self.made[node] = range(start, len(self.steps))

    def _add(self, node: fx.Node, op: str, args: Args, like: Any, unknown: str | None = None) -> int:
        if unknown:  # only its sources are kept, since a cache may not be able to store the rest
            self.unknown[len(self.steps)] = unknown
            args = Args(all=[x for x in tree_leaves(dict(args)) if isinstance(x, Result)])
        by_library = node in self._generated.by_library and not base_of(node)
        self.steps.append(Step(op, args, like.dtype if isinstance(like, Tensor) else None, by_library))
        self.lines.append(_line_of(node))
        return len(self.steps) - 1

    def _args(self, node: fx.Node) -> Args:
        def argument(source: fx.Node) -> Any:
            x = value_of(source)
            return _size(x) if isinstance(x, _SYMBOLIC) else Result(self._step_of(source))

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
        if isinstance(node.target, OpOverload):
            return signature.of(node.target.name()).bind(args, kwargs)
        return Args({str(at): x for at, x in enumerate(args)}, **kwargs)

    def _add_node(self, node: fx.Node) -> int:
        x, op, args = value_of(node), _op_of(node), self._args(node)
        if (constant := self._generated.constants.get(node)) is not None:
            return self._add(node, programs.COPY_TO, Args(input=constant, dtype=x.dtype, device=x.device), x)
        if not (reason := _why_unknown(node, args)) and programs.reads_storage(op):
            traced = value_of(node.args[0])  # its input must be laid out as it was traced
            strides = [_size(n) for n in traced.stride()]
            laid_out = self._add(node, programs.LAY_OUT, Args(input=args.input, strides=strides), traced)
            args = args.but(input=Result(laid_out))
        if node in self._generated.before_bias:
            return self._add_with_bias(node, op, args)
        return self._add(node, op, args, x, reason)

    def _add_with_bias(self, node: fx.Node, op: str, args: Args) -> int:
        """A library computes the rest, and the next kernel adds the bias along the channels."""
        rest = self._add(node, op, args.but(bias=None), x := value_of(node))
        self.steps[rest] = self.steps[rest]._replace(by_library=True)
        bias = self._add(node, programs.RESHAPE, Args(input=args.bias, shape=[-1, *[1] * (x.dim() - 2)]), x)
        return self._add(node, programs.ADD, Args(input=Result(rest), other=Result(bias)), x)

    def _step_of(self, node: fx.Node) -> int:
        node = self._same.get(node, node)
        if not (base := base_of(node)):
            return self.states[node][-1]
        if (key := (node, self._step_of(base))) not in self._views:
            self._views[key] = self._add_node(node)
        return self._views[key]

    def _items_in_place(self, node: Any) -> list[fx.Node]:
        """Inductor makes an operator on lists work in place, and leaves the nodes that read its results."""
        returns_nothing = isinstance(node.target, OpOverload) and not _signature(node).schema.returns
        return _changed_by(node) if returns_nothing else []

    def _add_changes(self, node: fx.Node, changed: list[fx.Node]) -> None:
        args, own = self._args(node), _signature(node) if isinstance(node.target, OpOverload) else None
        reason = _why_unknown(node, args)
        if own and not (reason or own.outs) and len(own.updated) == 1 and own.functional not in (None, own):
            whole = self._add(node, own.functional.op, args, value_of(changed[0]))  # type: ignore[union-attr]
        else:
            whole = self._add(node, _op_of(node), args, None, reason or GIVEN)
        self.states[node] = [whole]
        for at, target in enumerate(changed):
            is_one = whole not in self.unknown and isinstance(node.args[0], fx.Node)
            item = Args(of=Result(whole), at=at)
            state = (
                whole
                if is_one
                else self._add(node, ITEM, item, value_of(target), self.unknown.get(whole) and GIVEN)
            )
            self._change(target, state, node)
        if own and own.schema.returns and own.schema.returns[0].alias_info:
            self._same[node] = self._same.get(changed[0], changed[0])

    def _change(self, target: fx.Node, state: int, by: fx.Node) -> None:
        """Through a view it changes the base too, as ``slice_scatter`` does for a slice."""
        target = self._same.get(target, target)
        if not (base := base_of(target)):
            self.states[target].append(state)
            self.changed_by_torch |= {target} if _op_of(by).startswith(("aten.", "prims.")) else set()
            return
        op, args = _op_of(target), self._args(target).but(src=Result(state))
        forms = (
            []
            if op == ITEM or programs.reads_storage(op)
            else signature.forms_of(f"{op.split('.')[1]}_scatter")
        )
        unknown = GIVEN if state in self.unknown or not forms else None
        self._change(base, self._add(by, ITEM if unknown else forms[0].op, args, value_of(base), unknown), by)


def base_of(node: fx.Node) -> fx.Node | None:
    """The node that this one is a view of."""
    source = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
    if node.target is operator.getitem:
        return source if source and base_of(source) else None
    return source if isinstance(node.target, OpOverload) and node.target.is_view else None


def _size(n: Any) -> Any:
    return Size(source_of(n)) if isinstance(n, _SYMBOLIC) else n


def _signature(node: fx.Node) -> signature.Signature:
    return signature.of(node.target.name())  # type: ignore[union-attr]


def _op_of(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return _signature(node).op
    return ITEM if node.target is operator.getitem else getattr(node.target, "__name__", "input")


def _changed_by(node: fx.Node) -> list[fx.Node]:
    values: Any = []
    if isinstance(node.target, OpOverload):
        args = (own := _signature(node)).bind(node.args, node.kwargs)
        values = [args[name] for name in (*own.updated, *own.outs)]
    elif node.op == "call_function" and node.target is not operator.getitem:  # such as a user's Triton kernel
        values = node.all_input_nodes
    return [x for x in tree_leaves(values) if isinstance(x, fx.Node) and isinstance(value_of(x), Tensor)]


def _why_unknown(node: fx.Node, args: Args) -> str | None:
    op, x = _op_of(node), value_of(node)
    if node.op != "call_function" or op == ITEM:
        return None if op == ITEM else GIVEN
    if not isinstance(node.target, OpOverload):
        return f"{op} has no reference"
    if node.target.namespace not in ("aten", "prims") or (
        programs.allocates(op) and not x.is_floating_point()
    ):
        return GIVEN
    if op == RANDOM:  # on a GPU, a later torch draws four numbers at a time
        by_philox = x.is_cpu or (x.is_cuda and torch.__version__ < "2.12")
        if by_philox and args.mode == "rand" and value_of(node.args[1]).dim() == 0:
            return None
    draws = args.get("dropout_p", torch.Tag.nondeterministic_seeded in node.target.tags)
    if draws or op.startswith(RANDOM[:-2]):
        return "its result is random"
    if programs.reads_storage(op) and base_of(node.all_input_nodes[0]):
        return "it reads memory beyond its input"
    return None


def _line_of(node: fx.Node) -> str:
    """The innermost frame that is not torch's own."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*\n\s*(.*)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return "{}:{} ({})".format(*own[-1]) if own else ""
