"""One run of a compiled graph, stopped after each kernel to judge its results or to overwrite them."""

from __future__ import annotations

import functools
import math
import threading
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from repro.compiled import philox
from repro.compiled.pieces import RANDOM, Piece, Pieces, Size
from repro.intercept.routing import run_by_rules
from repro.internals.dispatcher import without_modes
from repro.internals.threads import bypass, interrupt_safe, no_torch_function
from repro.oracle import CannotCheck, Check, programs
from repro.oracle.programs import Program
from repro.records import Args, Call

NO_MEMORY = "there was no memory for its check"


class _Current(threading.local):
    run: Run | None = None


current = _Current()  # the generated code reads this at each checkpoint


class Wrong(NamedTuple):
    step: int
    check: Check
    is_mended: bool


@functools.lru_cache(maxsize=4096)
def _code(source: str) -> Any:
    return compile(source, "<size>", "eval")


def evaluated(source: str, names: Mapping[str, Any]) -> Any:
    """Of an expression that Inductor has printed for the graph's own code."""
    return eval(_code(source), {"math": math, "torch": torch}, names)


def _execute(call: Call) -> Any:
    return philox.uniform(call.args.size, call.args.seed) if call.op == RANDOM else run_by_rules(call)


class Run:
    """It judges the pieces at some checkpoints, and computes the ``replaced`` ones again in eager mode."""

    def __init__(
        self,
        pieces: Pieces,
        symbols: Mapping[str, int],
        judged: Sequence[int],
        replaced: Sequence[int],
        mends: bool,
    ) -> None:
        self.verdicts: dict[int, Wrong | str | None] = {}  # by checkpoint. A text says why it is unchecked.
        self._pieces, self._symbols, self._replaced, self._mends = pieces, symbols, set(replaced), mends
        self._due = {*judged, *replaced}
        self._module: Any = None
        # An input that is overwritten or freed before its piece ends is copied at its last checkpoint.
        self._to_copy: dict[int, set[int]] = defaultdict(set)
        self._last_use: dict[int, int] = {}
        self._copies: dict[int, Tensor] = {}
        for checkpoint in sorted(self._due):
            for step in pieces.at[checkpoint].inputs:
                if (last := pieces.places[step].last) < checkpoint:
                    self._to_copy[last].add(step)
                    self._last_use[step] = checkpoint

    def checkpoint(self, number: int, module: dict[str, Any], variables: dict[str, Any]) -> None:
        self._module = self._module or module
        try:
            if module is self._module and (number in self._due or number in self._to_copy):
                self._stop(number, ChainMap(variables, dict(self._symbols), module))
        finally:
            if type(variables) is dict:  # before Python 3.13 it is a copy, which would keep the buffers alive
                variables.clear()

    @interrupt_safe
    def _stop(self, number: int, names: Mapping[str, Any]) -> None:
        with no_torch_function(), without_modes(), bypass(), torch.no_grad():
            if number in self._replaced:
                self._replace(self._pieces.at[number], names)
            elif number in self._due:
                self.verdicts[number] = self._verdict(self._pieces.at[number], names)
            self._copies = {step: x for step, x in self._copies.items() if self._last_use[step] > number}
            for step in self._to_copy.get(number, ()):
                try:
                    self._copies[step] = _copy_of(self._buffer(step, names))
                except (CannotCheck, torch.OutOfMemoryError):
                    continue  # the piece that misses it says so

    def _verdict(self, piece: Piece, names: Mapping[str, Any]) -> Wrong | str | None:
        try:
            results = {step: self._buffer(step, names) for step in piece.results}
            if gpus := [x.device for x in results.values() if x.is_cuda]:
                with torch.cuda.device(gpus[0]):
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
        self, piece: Piece, names: Mapping[str, Any], results: Mapping[int, Tensor]
    ) -> Wrong | str | None:
        program, doubt = self._program(piece, names), None
        for step in programs.differing(program, results):
            if (check := programs.check(program, step, results[step])).ok:
                continue
            if programs.check(
                program, step, program.only_for(step).results([step])[step].to(results[step].dtype)
            ).ok:
                mends = self._mends and not self._pieces.places[step].is_shared
                if mends:
                    self._replace(piece, names)
                return Wrong(step, check, mends)
            doubt = "eager torch is outside the bound too"
        return doubt

    def _replace(self, piece: Piece, names: Mapping[str, Any]) -> None:
        """All results are computed before one is written, since a result may take the place of an input."""
        own = [step for step in piece.results if not self._pieces.places[step].is_shared]
        for step, value in self._program(piece, names).results(own).items():
            self._buffer(step, names).copy_(value)

    def _program(self, piece: Piece, names: Mapping[str, Any]) -> Program:
        def sized(x: Any) -> Any:
            return evaluated(x.source, names) if isinstance(x, Size) else x

        steps = {number: self._pieces.steps[number] for number in piece.steps}
        steps = {n: x._replace(args=Args(map_aggregate(dict(x.args), sized))) for n, x in steps.items()}  # type: ignore[arg-type]
        if any(
            step not in self._copies
            for step in piece.inputs
            if self._pieces.places[step].last < piece.checkpoint
        ):
            raise CannotCheck(NO_MEMORY)
        inputs = {
            step: self._copies[step] if step in self._copies else self._buffer(step, names)
            for step in piece.inputs
        }
        # Random numbers become inputs, so that a reference on another device gets the same ones.
        drawn = Program(steps, inputs, _execute)
        for number in [number for number, step in steps.items() if step.op == RANDOM]:
            inputs |= drawn.only_for(number).results([number])
            del steps[number]
        return Program(steps, inputs, run_by_rules)

    def _buffer(self, step: int, names: Mapping[str, Any]) -> Tensor:
        place = self._pieces.places[step]
        if not isinstance(buffer := names.get(place.name), Tensor):
            raise CannotCheck(f"the generated code has no {place.name} after this kernel")
        if place.view is None:
            return buffer.detach()
        sizes, strides, offset = evaluated(place.view, names)
        return buffer.detach().as_strided(sizes, strides, buffer.storage_offset() + offset)


def _copy_of(x: Tensor) -> Tensor:
    """An expanded tensor stays expanded."""
    return x[tuple(slice(None) if step else slice(1) for step in x.stride())].clone().expand(x.shape)
