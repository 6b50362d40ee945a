"""When a compiled graph is checked, and what the guards and audits are told of it."""

from __future__ import annotations

import bisect
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from repro.compiled import modes, runs
from repro.compiled.pieces import Pieces, pieces_of
from repro.compiled.runs import Run, Wrong
from repro.intercept import backward
from repro.intercept.state import WrongResultWarning, announce, cannot_cover, state
from repro.internals import autograd, inductor
from repro.oracle.programs import is_view
from repro.records.calls import family
from repro.records.summary import Finding, Unchecked
from repro.runtime.settings import overrides

_NO_CHECKPOINTS = "its code cannot be checked: Inductor has written its wrapper in C++"
_MOST_SIZES = 4096  # that are remembered for one graph
_LIMITS = (2**16, 2**24)  # of a launch's grid and of float32's integers, beside those around 2^31


@dataclass
class _History:
    """Of one graph in this process. A kind of run says which limits each of its sizes has passed."""

    guarded: set[Hashable] = field(default_factory=set)  # the kinds of run that a guard has checked
    audited: weakref.WeakKeyDictionary[Any, set[Hashable]] = field(
        default_factory=weakref.WeakKeyDictionary
    )  # by audit
    replaced: list[int] = field(default_factory=list)  # the checkpoints of its wrong kernels
    kinds: dict[Hashable, Hashable] = field(default_factory=dict)  # by the values of its symbols


def header() -> str | None:
    return f"from {runs.__name__} import current as _repro" if modes.mode() else None


def keep_pieces(
    init: Callable[..., None], graph: Any, function: Any, lowering: Any, *args: Any, **kwargs: Any
) -> None:
    """A graph takes its pieces along into Inductor's caches."""
    init(graph, function, lowering, *args, **kwargs)
    try:
        generated = inductor.generated(lowering, graph.source_code)
        graph.repro_pieces = pieces_of(generated) if generated else _NO_CHECKPOINTS
    except Exception as error:  # the user's compilation must go on
        graph.repro_pieces = f"its code cannot be checked: reading it failed with {error!r}"


def run(original: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    if state.guards and autograd.is_in_function_forward():
        backward.cover()  # no hook may see this forward pass, and yet its backward pass must be guarded
    guards, history = backward.guards_here(), _histories.get(id(graph))
    if not (guards or state.audits or (history and history.replaced)):
        return original(graph, inputs)
    history, pieces = history or _new_history(graph), getattr(graph, "repro_pieces", _NO_CHECKPOINTS)
    symbols = (
        {}
        if isinstance(pieces, str)
        else {name: runs.evaluated(x, {"inputs": inputs}) for name, x in pieces.symbols.items()}
    )
    kind = _kind_of_run(pieces, history, symbols) if symbols else ()
    guards = () if kind in history.guarded else guards
    audits = [audit for audit in state.audits if kind not in history.audited.get(audit, ())]
    if not (guards or audits or history.replaced):
        return original(graph, inputs)

    large = bool(guards or audits) and any(
        isinstance(x, Tensor) and x.numel() >= overrides().limit for x in inputs
    )
    report = _Report(graph, guards, audits, large)
    if isinstance(pieces, str):
        report.unchecked("compiled code", "torch.compile", pieces, warns=True)
        result = original(graph, inputs)
    else:
        judged = (
            [number for number in pieces.at if number not in history.replaced] if guards or audits else []
        )
        outer, this = (
            runs.current.run,
            Run(pieces, symbols, judged, history.replaced, bool(backward.guards_here())),
        )
        try:
            runs.current.run = this
            result = original(graph, inputs)
        finally:
            runs.current.run = outer
        history.replaced += [
            n for n, each in this.verdicts.items() if isinstance(each, Wrong) and each.is_mended
        ]
        report.verdicts(pieces, {n: this.verdicts.get(n, "it ran as part of a CUDA graph") for n in judged})
    history.guarded.update([kind] if guards else [])
    for audit in audits:
        history.audited.setdefault(audit, set()).add(kind)
    report.warn()
    return result


_histories: dict[
    int, _History
] = {}  # by the graph's id. It is no attribute, since a cache may store the graph later.


def _new_history(graph: Any) -> _History:
    weakref.finalize(graph, _histories.pop, id(graph), None)
    return _histories.setdefault(id(graph), _History())


def _kind_of_run(pieces: Pieces, history: _History, symbols: dict[str, int]) -> Hashable:
    if (key := (limit := overrides().limit, *symbols.values())) not in history.kinds:
        if len(history.kinds) >= _MOST_SIZES:
            history.kinds.clear()
        limits = sorted([*_LIMITS, limit // 8, limit // 4, limit // 2, limit, 2 * limit])  # in bytes too
        history.kinds[key] = tuple(
            bisect.bisect(limits, runs.evaluated(size, symbols)) for size in pieces.sizes
        )
    return history.kinds[key]


class _Report:
    """The warnings wait until the run is over, since a filter may make errors of them."""

    def __init__(self, graph: Any, guards: Sequence[Any], audits: Sequence[Any], large: bool) -> None:
        self._graph, self._guards, self._audits, self._large = id(graph), guards, audits, large
        self._findings: list[tuple[Finding, bool]] = []  # with whether each is mended
        self._uncovered: list[str] = []

    def verdicts(self, pieces: Pieces, verdicts: dict[int, Wrong | str | None]) -> None:
        for step, reason in pieces.unchecked if self._guards or self._audits else ():
            self.unchecked(
                pieces.lines[step] or "compiled code",
                f"{family(pieces.steps[step].op)} in compiled code",
                reason,
            )
        for number, verdict in verdicts.items():
            if verdict is None or isinstance(verdict, Wrong):
                for audit in self._audits:
                    audit.ledger.checked.add((self._graph, number))
            if isinstance(verdict, Wrong):
                finding = Finding(*_described(pieces, number, verdict.step), verdict.check.summary(), None)
                self._findings.append((finding, verdict.is_mended))
                for watcher in (*self._guards, *self._audits):
                    watcher.findings.append(finding)
            elif verdict:
                self.unchecked(
                    *_described(pieces, number, pieces.at[number].results[-1]),
                    verdict,
                    verdict == runs.NO_MEMORY,
                )

    def unchecked(self, line: str, call: str, reason: str, warns: bool = False) -> None:
        entry = Unchecked(line, call, reason, self._large)
        for each in (
            *(guard.unchecked for guard in self._guards),
            *(audit.ledger.unchecked for audit in self._audits),
        ):
            each[entry] = entry
        if warns and (self._guards or self._audits):
            self._uncovered.append(f"a compiled graph is not wholly checked: {reason}")

    def warn(self) -> None:
        if self._guards or self._audits:
            announce()
        if self._findings:
            first, others = self._findings[0][0], len(self._findings) - 1
            text = f"repro: {first}" + f"\n    {others} more of this graph's kernels are wrong" * bool(others)
            if all(is_mended for _, is_mended in self._findings):
                text += "\n    Eager torch has computed those values in its place, and will from now on."
            elif self._guards:
                text += "\n    The guard cannot mend this. Keep that line out of torch.compile."
            warnings.warn(text, WrongResultWarning, stacklevel=2)
        for text in self._uncovered:
            cannot_cover(text)


def _described(pieces: Pieces, checkpoint: int, result: int) -> tuple[str, str]:
    """The user's line, and the kernel with its operators."""
    piece = pieces.at[checkpoint]
    operators = dict.fromkeys(
        family(pieces.steps[n].op).removeprefix("prims.") for n in piece.steps if not is_view(pieces.steps[n])
    )
    lines = (pieces.lines[n] for n in reversed(piece.steps) if n <= result)
    return next(
        filter(None, lines), "compiled code"
    ), f"{piece.kernel or 'generated code'} ({', '.join(operators)})"
