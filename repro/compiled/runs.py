"""One run of a compiled graph, stopped after each kernel to judge its results or to overwrite them."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from repro.compiled import philox
from repro.compiled.pieces import END, Piece, Pieces
from repro.compiled.steps import Size
from repro.intercept.ledger import is_blank
from repro.intercept.routing import run_by_rules
from repro.intercept.state import state
from repro.internals.dispatcher import without_modes
from repro.internals.inductor import NEVER
from repro.internals.threads import bypass, interrupt_safe, no_torch_function
from repro.oracle import CannotCheck, programs
from repro.oracle.programs import RANDOM, Program
from repro.records import Args, Call
from repro.reproducers.drafts import Draft
from repro.reproducers.programs import of_program

BLANK = "its inputs were all zero or NaN"
NO_MEMORY = "there was no memory for its check"


class _Current(threading.local):
    run: Run | None = None


current = _Current()  # the generated code reads this at each checkpoint


class Wrong(NamedTuple):
    step: int
    evidence: str
    is_mended: bool
    draft: Draft | str  # of its script, or why there is none

    def drafted(self) -> Draft:
        if isinstance(self.draft, str):
            raise ValueError(self.draft)
        return self.draft


@functools.lru_cache(maxsize=4096)
def _code(source: str) -> Any:
    return compile(source, "<size>", "eval")


def evaluated(source: str, names: Mapping[str, Any]) -> Any:
    """Of an expression that Inductor has printed for the graph's own code."""
    return eval(_code(source), {"math": math, "torch": torch}, names)


def _execute(call: Call) -> Any:
    return philox.uniform(call.args.size, call.args.seed) if call.op == RANDOM else run_by_rules(call)


def _is_same_memory(x: Any, y: Tensor) -> bool:
    return isinstance(x, Tensor) and (x.data_ptr(), x.numel()) == (y.data_ptr(), y.numel())


class Run:
    """It judges some of the pieces, and computes the ``replaced`` ones again in eager mode."""

    def __init__(
        self,
        pieces: Pieces,
        judged: Sequence[int],
        replaced: Sequence[int],
        mends: bool,
        in_cuda_graphs: bool,
    ) -> None:
        # By the piece's number: None is a right one, and a text says why one is not checked.
        self.verdicts: dict[int, Wrong | str | None] = dict.fromkeys(judged, "it ran in a CUDA graph")
        self._pieces, self._mends, self._in_cuda_graphs = pieces, mends, in_cuda_graphs
        self._symbols: dict[str, int] = {}
        self._module: dict[str, Any] | None = None
        self._outputs: list[Any] = []
        self._due: dict[int, list[int]] = defaultdict(list)  # the pieces at each checkpoint
        # An input is kept from its last checkpoint on if it is overwritten or freed before its piece ends.
        self._to_keep: dict[int, set[int]] = defaultdict(set)
        self._last_use: dict[int, int] = {}
        self._kept: dict[int, Callable[[], Tensor] | str] = {}
        for number in sorted([*judged, *replaced]):
            piece = pieces.judged[number]
            self._due[piece.checkpoint].append(number)
            for step, place in ((step, pieces.places[step]) for step in piece.inputs):
                if place.last < piece.checkpoint:
                    self._to_keep[place.first if place.last == NEVER else place.last].add(step)
                    self._last_use[step] = max(piece.checkpoint, self._last_use.get(step, 0))

    def __call__(self, code: Callable[[], Any], symbols: dict[str, int]) -> Any:
        self._symbols, outer = symbols, current.run
        try:
            current.run = self
            outputs = code()
        finally:
            current.run = outer
        if END not in self._due or self._module is None:
            return outputs
        self._outputs = list(outputs)
        self._stop(END, symbols)
        return type(outputs)(self._outputs)

    def checkpoint(self, number: int, module: dict[str, Any], variables: dict[str, Any]) -> None:
        self._module = self._module or module
        try:
            if module is self._module and (number in self._due or number in self._to_keep):
                self._stop(number, ChainMap(variables, self._symbols, module))
        finally:
            if type(variables) is dict:  # before Python 3.13 it is a copy, which would keep the buffers alive
                variables.clear()

    @interrupt_safe
    def _stop(self, checkpoint: int, names: Mapping[str, Any]) -> None:
        with no_torch_function(), without_modes(), bypass(), torch.no_grad():
            for number in self._due.get(checkpoint, ()):
                if number in self.verdicts:
                    self.verdicts[number] = self._verdict(self._pieces.judged[number], names)
                else:
                    self._replace(self._pieces.judged[number], names)
            self._kept = {step: x for step, x in self._kept.items() if self._last_use[step] > checkpoint}
            for step in self._to_keep.get(checkpoint, ()):
                self._kept[step] = self._keep(step, names)

    def _keep(self, step: int, names: Mapping[str, Any]) -> Callable[[], Tensor] | str:
        """A way to get the value back, or else the reason why there is none."""
        try:
            x = self._buffer(step, names)
            shape, device = x.shape, x.device
            if self._pieces.places[step].last < NEVER:
                stored = x[
                    tuple(slice(None) if stride else slice(1) for stride in x.stride())
                ]  # if it is expanded
                x = stored.to(
                    "cpu" if self._outlives_its_graph(step, self._last_use[step]) else device, copy=True
                )
        except (CannotCheck, torch.OutOfMemoryError) as error:
            return str(error) if isinstance(error, CannotCheck) else NO_MEMORY
        return lambda: x.to(device).expand(shape)

    def _outlives_its_graph(self, step: int, checkpoint: int) -> bool:
        """torch refuses a CUDA graph that leaves a tensor of ours in its memory."""
        starts, last = (*self._pieces.functions, END), self._pieces.places[step].last
        return self._in_cuda_graphs and any(last < start <= checkpoint for start in starts)

    def _verdict(self, piece: Piece, names: Mapping[str, Any]) -> Wrong | str | None:
        try:
            results = {step: self._result(piece, step, names) for step in piece.results}
            for gpu in {x.device for x in results.values() if x.is_cuda}:
                with torch.cuda.device(gpu):
                    if torch.cuda.is_current_stream_capturing():
                        return "it first ran while a CUDA graph was captured"
                    torch.cuda.synchronize()  # the graph may use several streams
            return self._judge(piece, names, results)
        except torch.OutOfMemoryError:
            return NO_MEMORY
        except Exception as error:  # any operator can come here, and the model's run must go on
            reason = str(error) if isinstance(error, CannotCheck) else f"its check failed with {error!r}"
            return reason.partition("\n")[0][:200]

    def _judge(
        self, piece: Piece, names: Mapping[str, Any], results: dict[int, Tensor]
    ) -> Wrong | str | None:
        program, doubt = self._program(piece, names), None
        if piece.output is not None and (got := results[step := piece.results[0]].dtype) != (
            dtype := self._pieces.steps[step].dtype
        ):
            return self._wrong(piece, names, step, f"its dtype is {got} instead of {dtype}")
        for step in programs.differing(program, results, piece.is_early):
            if piece.output is None and any(
                _is_same_memory(x, results[step]) for x in program.inputs.values()
            ):
                raise CannotCheck("it has overwritten its input, of which there is no copy")
            try:
                if (check := programs.check(program, step, results[step])).ok:
                    continue
                eager = program.only_for(step).results([step])[step].to(results[step].dtype)
                if programs.check(program, step, eager).ok:
                    return self._wrong(piece, names, step, check.summary())
                doubt = "eager torch is outside the bound too"
            except torch.OutOfMemoryError:
                doubt = NO_MEMORY
            if doubt == NO_MEMORY and (evidence := programs.gross_fault(program, step, results[step])):
                return self._wrong(piece, names, step, evidence)
        computes = not all(map(programs.is_view, program.steps.values()))
        proves_nothing = (
            computes and is_blank(list(results.values())) and any(map(is_blank, program.inputs.values()))
        )
        return doubt or (BLANK if proves_nothing else None)

    def _wrong(self, piece: Piece, names: Mapping[str, Any], step: int, evidence: str) -> Wrong:
        """A replay of a CUDA graph repeats only what has happened inside it."""
        leaves = piece.checkpoint == END or any(
            self._outlives_its_graph(n, piece.checkpoint) for n in piece.inputs
        )
        draft = self._draft(piece, names)
        if self._mends and not (self._in_cuda_graphs and leaves):
            with contextlib.suppress(RuntimeError):  # such as a lack of memory
                self._replace(piece, names)
                return Wrong(step, evidence, True, draft)
        return Wrong(step, evidence, False, draft)

    def _draft(self, piece: Piece, names: Mapping[str, Any]) -> Draft | str:
        """It holds none of the graph's memory, which later kernels overwrite."""
        try:
            draft = of_program(
                self._program(piece, names), piece.results, is_fused=False, is_dynamic=bool(self._symbols)
            )
            return draft.apart(keeps_values=any(audit.save_values for audit in state.audits))
        except Exception as error:  # the finding counts even so
            return repr(error)

    def _replace(self, piece: Piece, names: Mapping[str, Any]) -> None:
        """All results are computed before one is written, since a result may take the place of an input."""
        for step, value in self._program(piece, names).results(piece.results).items():
            if piece.output is None:
                self._buffer(step, names).copy_(value)
            else:  # the wrong one may share its memory with an input
                self._outputs[piece.output] = torch.empty_like(
                    self._outputs[piece.output], dtype=value.dtype
                ).copy_(value)

    def _program(self, piece: Piece, names: Mapping[str, Any]) -> Program:
        def sized(x: Any) -> Any:
            return evaluated(x.source, names) if isinstance(x, Size) else x

        steps, inputs = {}, {}
        for at in piece.steps:
            args: Any = map_aggregate(dict(self._pieces.steps[at].args), sized)
            steps[at] = self._pieces.steps[at]._replace(args=Args(args))
        for at in piece.inputs:
            if self._pieces.places[at].last >= piece.checkpoint:
                inputs[at] = self._buffer(at, names)
            elif callable(kept := self._kept.get(at, "it ran in a CUDA graph")):
                inputs[at] = kept()
            else:
                raise CannotCheck(kept)
        # Random numbers become inputs, so that a reference on another device gets the same ones.
        for at in [at for at, step in steps.items() if step.op == RANDOM]:
            inputs |= Program(steps, inputs, _execute).only_for(at).results([at])
            del steps[at]
        return Program(steps, inputs, run_by_rules)

    def _result(self, piece: Piece, step: int, names: Mapping[str, Any]) -> Tensor:
        return self._buffer(step, names) if piece.output is None else self._outputs[piece.output].detach()

    def _buffer(self, step: int, names: Mapping[str, Any]) -> Tensor:
        place = self._pieces.places[step]
        if not isinstance(buffer := names.get(place.name), Tensor):
            raise CannotCheck(f"the generated code has no {place.name} after this kernel")
        if place.view is None:
            return buffer.detach()
        sizes, strides, offset = evaluated(place.view, names)
        return buffer.detach().as_strided(sizes, strides, buffer.storage_offset() + offset)
