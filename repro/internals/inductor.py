"""Watches Inductor generate a graph's code, to learn which buffer holds each node's value, and when.

It puts a line after each kernel, a checkpoint, at which a check can look at those buffers. The functions that
take another function first are wrappers: see ``patches``. Import this module only once Inductor is loaded.
"""

from __future__ import annotations

import operator
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._inductor import config, ir
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V
from torch._ops import OpOverloadPacket
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

NEVER = 2**62  # as the number of a checkpoint
_CHECKPOINT = "if _repro.run: _repro.run.checkpoint({}, globals(), locals())"
_KERNEL = re.compile(r"^\s+((?:triton|cpp)_\w+|multi_kernel_\d+)(?:\.run)?\(", re.MULTILINE)


class Buffer(NamedTuple):
    """Where the generated code keeps a node's value."""

    name: str  # of its variable
    view: str | None  # the source of the value's sizes, strides and offset, unless it is the whole buffer
    made: int  # the checkpoint after the kernels that compute the node
    writes: tuple[int, ...]  # the checkpoints after the kernels of later nodes that change it in place
    deleted: int  # the last checkpoint before its variable is deleted, or its memory is used again


class Generated(NamedTuple):
    graph: fx.Graph
    buffers: dict[fx.Node, Buffer]
    by_library: set[fx.Node]  # the nodes that run as calls of torch's own kernels
    constants: dict[fx.Node, torch.Tensor]  # on the CPU: those that are written into the kernels
    before_bias: dict[
        fx.Node, Buffer
    ]  # where a library's result lies, if a kernel adds the node's bias to it
    early: dict[fx.Node, fx.Node]  # a copy of each node from before the passes, those that are gone too
    kernels: list[str]  # the name of the generated kernel before each checkpoint, if there is one
    functions: list[int]  # the first checkpoint of each function

    def before_the_passes(self) -> Generated:
        def early(values: Any) -> dict[fx.Node, Any]:
            return {self.early[node]: x for node, x in values.items() if node in self.early}

        by_library, graph = set(early(dict.fromkeys(self.by_library))), next(iter(self.early.values())).graph
        return Generated(graph, {}, by_library, early(self.constants), early(self.before_bias), {}, [], [])


@dataclass
class _Record:
    header: str  # the import of `_repro`
    lowered: dict[fx.Node, tuple[Any, range]] = field(
        default_factory=dict
    )  # with the operations it has added
    done_at: dict[str, int] = field(default_factory=dict)  # the checkpoint after each operation
    functions: list[int] = field(default_factory=list)
    checkpoints: int = 0


def run_passes(
    header: Callable[[], str | None], run: Callable[..., None], module: Any, *args: Any, **kwargs: Any
) -> None:
    if header():
        copies: dict[fx.Node, fx.Node] = {}
        output = (early := fx.Graph()).graph_copy(module.graph, copies)
        module.graph.repro_early = copies | {module.graph.output_node(): early.output(output)}
    run(module, *args, **kwargs)


def lower_node(header: Callable[[], str | None], run: Callable[..., Any], graph: Any, node: fx.Node) -> Any:
    """``header`` gives the import of ``_repro``, or None if this graph is not to be checked."""
    if not hasattr(graph, "repro_record"):
        in_python = not (graph.cpp_wrapper or graph.aot_mode or getattr(graph, "fx_wrapper", False))
        pools_memory = (
            config.memory_planning and graph.is_inference
        )  # nothing then shows when a buffer is reused
        line = in_python and not pools_memory and not hasattr(graph, "parent") and header()
        graph.repro_record = line and _Record(line)
    start, result = len(graph.operations), run(graph, node)
    if graph.repro_record:
        graph.repro_record.lowered[node] = result, range(start, len(graph.operations))
    return result


def begin_kernels(codegen: Callable[..., None], scheduler: Any, nodes: Any) -> None:
    """It runs once for each function of the generated code."""
    if record := getattr(_lowering(), "repro_record", None):
        if not record.functions:
            code = _lowering().wrapper_code
            getattr(code, "parent_wrapper", code).header.writeline(record.header)
        record.functions.append(record.checkpoints)
        _add_checkpoint(record)
    codegen(scheduler, nodes)


def after_kernel(free_buffers: Callable[[Any], None], scheduler: Any) -> None:
    """Inductor frees buffers right after it has written the call of a kernel."""
    if (record := getattr(_lowering(), "repro_record", None)) and record.checkpoints:
        current = scheduler.current_node.get_operation_names() if scheduler.current_node else ()
        if len(scheduler.completed_operations) > len(record.done_at) or set(current) - record.done_at.keys():
            done = [
                name for name in (*scheduler.completed_operations, *current) if name not in record.done_at
            ]
            record.done_at |= dict.fromkeys(done, record.checkpoints)
            _add_checkpoint(record)
    free_buffers(scheduler)


def _add_checkpoint(record: _Record) -> None:
    _lowering().wrapper_code.writeline(_CHECKPOINT.format(record.checkpoints))
    record.checkpoints += 1


def generated(graph: Any, source: str) -> Generated | None:
    """For a ``GraphLowering`` whose code is complete. None if it has no checkpoints."""
    if not (record := getattr(graph, "repro_record", None)):
        return None
    _, *parts = re.split(r"if _repro\.run: _repro\.run\.checkpoint\((\d+),", source)
    after = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))  # the code up to the next checkpoint
    deleted: dict[str, int] = {}
    assigned: dict[str, int] = {}  # the first checkpoint at which each variable exists
    for number in sorted(after, reverse=True):
        for names in re.findall(r"\bdel ([\w, ]+)", after[number]):
            deleted |= dict.fromkeys(names.replace(",", " ").split(), number)
        assigned |= dict.fromkeys(re.findall(r"^\s+(buf\d+) = ", after[number], re.MULTILINE), number + 1)
    kernels = [_KERNEL.search(after.get(number - 1, "")) for number in range(record.checkpoints)]

    lowered = dict(record.lowered)
    for node in lowered:  # a pass may leave out the overload, where there is only one
        if isinstance(node.target, OpOverloadPacket) and {*node.target.overloads()} - {"out"} == {"default"}:
            node.target = node.target.default
    outputs = graph.module.graph.output_node().args[0]
    # An output may be copied to a buffer of its own after its node has been lowered.
    for node, value in zip(outputs, graph.graph_outputs, strict=False):
        if isinstance(node, fx.Node) and not _buffer_of(lowered[node][0]):
            lowered[node] = value, lowered[node][1]
    with V.set_graph_handler(graph):
        writers = _Writers(graph, record.done_at, assigned)
        buffers = {node: writers.buffer(value, own.stop, deleted) for node, (value, own) in lowered.items()}
        calls = {node: _call_before_bias(graph, node, *each) for node, each in lowered.items()}
        before_bias = {node: writers.buffer(x, lowered[node][1].stop, deleted) for node, x in calls.items()}
    inlined = [node for node in graph.module.graph.find_nodes(op="get_attr") if not buffers.get(node)]
    constants = {node: operator.attrgetter(node.target)(graph.module) for node in inlined}
    with _disable_current_modes():
        constants = {node: x.cpu() for node, x in constants.items() if type(x) is torch.Tensor}
    return Generated(
        graph.module.graph,
        {node: buffer for node, buffer in buffers.items() if buffer},
        {node for node, (value, _) in lowered.items() if _is_from_library(value)},
        constants,
        {node: buffer for node, buffer in before_bias.items() if buffer},
        getattr(graph.module.graph, "repro_early", {}),
        [found[1] if found else "" for found in kernels],
        record.functions,
    )


class _Writers:
    """The operations that write and read each buffer."""

    def __init__(self, graph: Any, done_at: dict[str, int], assigned: dict[str, int]) -> None:
        self._graph = graph
        self._made: dict[str, int] = {}
        self._whole: dict[str, str] = {}  # for a part of a concatenation, the buffer that it lies in
        self._changes: dict[str, list[tuple[int, int]]] = defaultdict(list)  # operations and checkpoints
        for index, operation in enumerate(graph.operations):
            done = done_at.get(operation.get_operation_name(), NEVER)
            for buffer in operation.get_outputs():
                name, is_cat = buffer.get_name(), isinstance(buffer, ir.ConcatKernel)
                parts = [part.get_name() for part in buffer.inputs] if is_cat else []
                self._whole |= dict.fromkeys(parts, name)
                self._made[name] = max((self._made.get(part, NEVER) for part in parts), default=done)
                if is_cat:  # it may be allocated only after its parts, if none of them is written into it
                    self._made[name] = max(self._made[name], assigned.get(name, 0))
                for changed in buffer.get_mutation_names() if done < NEVER else ():
                    self._changes[changed].append((index, done))
        self._last_read = dict.fromkeys(
            [*graph.get_output_names(), *graph.graph_inputs, *graph.constants, *self._whole], NEVER
        )
        for kernel in graph.scheduler.nodes:
            done = max(done_at.get(name, 0) for name in kernel.get_operation_names())
            for name in (read.name for read in kernel.read_writes.reads):
                self._last_read[name] = max(done, self._last_read.get(name, 0))

    def buffer(self, value: Any, operations: int, deleted: dict[str, int]) -> Buffer | None:
        if not (found := _buffer_of(value)) or (name := found.get_name()) in self._graph.removed_buffers:
            return None
        view = value.data if isinstance(value, ir.TensorBox) else value
        layout: Any = view.get_layout() if isinstance(view, ir.ReinterpretView) else None
        if not layout and isinstance(found, ir.ComputedBuffer):  # its variable may have another shape
            layout = found.layout if isinstance(found.layout, ir.FixedLayout | ir.NonOwningLayout) else None
        if layout and layout.dtype != found.get_dtype():
            return None
        if layout and any(
            stride == 0 and size != 1 for size, stride in zip(layout.size, layout.stride, strict=True)
        ):
            return None  # it could not take right values
        changes, whole = list(self._changes[name]), name
        while whole := self._whole.get(whole, ""):
            changes += self._changes[whole]
        made = max([self._made.get(name, 0), *(done for index, done in changes if index < operations)])
        source = (
            f"{source_of(layout.size)}, {source_of(layout.stride)}, {source_of(layout.offset)}"
            if layout
            else None
        )
        writes = tuple(sorted(done for index, done in changes if index >= operations))
        # A buffer that only its own kernel reads may be scratch memory, which never gets the node's value.
        is_used = made < NEVER and (changes or self._last_read.get(name, 0) > made)
        return Buffer(name, source, made, writes, deleted.get(name, NEVER)) if is_used else None


def _buffer_of(value: Any) -> Any:
    """None unless the value is in memory, as a buffer or a strided view of one."""
    while isinstance(value, ir.MutableBox | ir.ReinterpretView):
        value = value.data
    return value if isinstance(value, ir.Buffer) and value.has_tensor_output() else None


def _call_before_bias(graph: Any, node: fx.Node, value: Any, own: range) -> Any:
    """On a GPU, a convolution's lowering calls the library without the bias, and then adds that."""
    if node.target is not torch.ops.aten.convolution.default or node.args[2] is None:
        return None
    calls = [x for x in graph.operations[own.start : own.stop] if isinstance(x, ir.ExternKernelAlloc)]
    is_peeled = (
        len(calls) == 1 and len(calls[0].inputs) == 2 and list(calls[0].get_size()) == list(value.get_size())
    )
    return calls[0] if is_peeled else None


def uses_cuda_graphs(compiled: Any) -> bool:
    return compiled.cudagraph_info is not None


def _is_from_library(value: Any) -> bool:
    buffers = [_buffer_of(each) for each in tree_leaves(value) if isinstance(each, ir.IRNode)]
    return bool(buffers) and all(isinstance(each, ir.ExternKernel) for each in buffers)


def _lowering() -> Any:
    """The ``GraphLowering`` that this thread works on."""
    return V.graph


def current_graph() -> fx.Graph:
    return _lowering().module.graph  # type: ignore[no-any-return]


def source_of(size: Any) -> str:
    """A symbolic size, or a list of them, in Python. It may use ``math`` and ``torch``."""
    if isinstance(size, list | tuple):
        return f"[{', '.join(map(source_of, size))}]"
    return str(
        pexpr(
            size.node.expr
            if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool)
            else sympy.sympify(size)
        )
    )
