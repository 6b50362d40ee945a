"""One run of a compiled graph, stopped after each kernel to judge its results or to overwrite them."""

from __future__ import annotations

import contextlib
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
from repro.compiled.pieces import Pieces
from repro.compiled.steps import Size
from repro.intercept.ledger import is_blank
from repro.intercept.routing import run_by_rules
from repro.internals.dispatcher import without_modes
from repro.internals.threads import bypass, interrupt_safe, no_torch_function
from repro.oracle import CannotCheck, Check, programs
from repro.oracle.programs import RANDOM, Program
from repro.records import Args, Call

BLANK = "its inputs were all zero or NaN"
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
        # By checkpoint: None is a right kernel, and a text says why one is not checked.
        self.verdicts: dict[int, Wrong | str | None] = dict.fromkeys(judged, "it ran in a CUDA graph")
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

    def __enter__(self) -> Run:
        self._outer, current.run = current.run, self
        return self

    def __exit__(self, *_: object) -> None:
        current.run = self._outer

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
                self._replace(number, names)
            elif number in self._due:
                self.verdicts[number] = self._verdict(number, names)
            self._copies = {step: x for step, x in self._copies.items() if self._last_use[step] > number}
            for step in self._to_copy.get(number, ()):
                with contextlib.suppress(CannotCheck, torch.OutOfMemoryError):  # its piece will say so
                    self._copies[step] = _copy_of(self._buffer(step, names))

    def _verdict(self, number: int, names: Mapping[str, Any]) -> Wrong | str | None:
        try:
            results = {step: self._buffer(step, names) for step in self._pieces.at[number].results}
            for gpu in {x.device for x in results.values() if x.is_cuda}:
                with torch.cuda.device(gpu):
                    if torch.cuda.is_current_stream_capturing():
                        return "it first ran while a CUDA graph was captured"
                    torch.cuda.synchronize()  # the graph may use several streams
            return self._judge(number, names, results)
        except torch.OutOfMemoryError:
            return NO_MEMORY
        except Exception as error:  # any operator can come here, and the model's run must go on
            reason = str(error) if isinstance(error, CannotCheck) else f"its check failed with {error!r}"
            return reason.partition("\n")[0][:200]

    def _judge(self, number: int, names: Mapping[str, Any], results: dict[int, Tensor]) -> Wrong | str | None:
        program, doubt = self._program(number, names), None
        for step in programs.differing(program, results):
            if (check := programs.check(program, step, results[step])).ok:
                continue
            eager = program.only_for(step).results([step])[step]
            if programs.check(program, step, eager.to(results[step].dtype)).ok:
                if mends := self._mends and not self._pieces.places[step].is_shared:
                    self._replace(number, names)
                return Wrong(step, check, mends)
            doubt = "eager torch is outside the bound too"
        proves_nothing = is_blank(list(results.values())) and any(map(is_blank, program.inputs.values()))
        return doubt or (BLANK if proves_nothing else None)

    def _replace(self, number: int, names: Mapping[str, Any]) -> None:
        """All results are computed before one is written, since a result may take the place of an input."""
        own = [step for step in self._pieces.at[number].results if not self._pieces.places[step].is_shared]
        for step, value in self._program(number, names).results(own).items():
            self._buffer(step, names).copy_(value)

    def _program(self, number: int, names: Mapping[str, Any]) -> Program:
        def sized(x: Any) -> Any:
            return evaluated(x.source, names) if isinstance(x, Size) else x

        piece, steps, inputs = self._pieces.at[number], {}, {}
        for at in piece.steps:
            args: Any = map_aggregate(dict(self._pieces.steps[at].args), sized)
            steps[at] = self._pieces.steps[at]._replace(args=Args(args))
        for at in piece.inputs:
            is_gone = self._pieces.places[at].last < number
            if is_gone and at not in self._copies:
                raise CannotCheck(NO_MEMORY)
            inputs[at] = self._copies[at] if is_gone else self._buffer(at, names)
        # Random numbers become inputs, so that a reference on another device gets the same ones.
        for at in [at for at, step in steps.items() if step.op == RANDOM]:
            inputs |= Program(steps, inputs, _execute).only_for(at).results([at])
            del steps[at]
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
