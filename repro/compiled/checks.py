"""Decides which runs of a compiled graph are checked. A wrong kernel is mended in all later ones."""

from __future__ import annotations

import bisect
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from repro.compiled import modes, runs
from repro.compiled.pieces import Pieces, pieces_of
from repro.compiled.reports import Report
from repro.compiled.runs import Run, Wrong
from repro.intercept import backward, fusing
from repro.intercept.state import state
from repro.internals import autograd, inductor
from repro.runtime.settings import overrides

_NO_CHECKPOINTS = "it was compiled with cpp_wrapper or memory_planning, or while no guard or audit was on"
_MOST_SIZES = 4096  # that are remembered for one graph
_MOST_TRIES = 4  # for a kernel whose inputs are all zero or NaN
_LIMITS = (2**16, 2**24)  # of a launch's grid and of float32's integers, beside those around 2^31


@dataclass
class _History:
    """Of one graph in this process. A kind of run says which limits each of its sizes has passed."""

    guarded: set[Hashable] = field(default_factory=set)  # the kinds of run that a guard has checked
    audited: weakref.WeakKeyDictionary[Any, set[Hashable]] = field(default_factory=weakref.WeakKeyDictionary)
    replaced: list[int] = field(default_factory=list)  # the numbers of its wrong pieces
    blank: Counter[int] = field(default_factory=Counter)  # those to check again, with the tries so far
    kinds: dict[Hashable, Hashable] = field(default_factory=dict)  # by the values of its symbols


# By the graph's id. It is no attribute of the graph, since a cache may store that after it has run.
_histories: dict[int, _History] = {}


def header() -> str | None:
    return f"from {runs.__name__} import current as _repro" if modes.mode() else None


def keep_pieces(
    init: Callable[..., None], graph: Any, code: Any, lowering: Any, *args: Any, **kwargs: Any
) -> None:
    """A graph takes its pieces along into Inductor's caches."""
    init(graph, code, lowering, *args, **kwargs)
    try:
        if generated := inductor.generated(lowering, getattr(graph, "source_code", "")):
            graph.repro_pieces = pieces_of(generated)
    except Exception as error:  # the user's compilation must go on
        graph.repro_pieces = f"reading its code failed with {error!r}"


def run(original: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    return fusing.at_once(_run, original, graph, inputs)  # its kernels take the address of every result


def _run(original: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    if state.guards and autograd.is_in_function_forward():
        backward.cover()  # no hook may see this forward pass, and yet its backward pass must be guarded
    guards, history = backward.guards_here(), _histories.get(id(graph))
    if not (guards or state.audits or (history and history.replaced)):
        return original(graph, inputs)
    if history is None:
        history = _histories[id(graph)] = _History()
        weakref.finalize(graph, _histories.pop, id(graph), None)
    pieces, symbols = getattr(graph, "repro_pieces", _NO_CHECKPOINTS), {}
    if isinstance(pieces, Pieces) and pieces.symbols:
        symbols = {
            name: runs.evaluated(source, {"inputs": inputs}) for name, source in pieces.symbols.items()
        }
    kind = _kind_of_run(pieces, history, symbols) if symbols else ()
    is_new = bool(guards) and overrides().checks and kind not in history.guarded
    is_new = is_new or any(kind not in history.audited.get(audit, ()) for audit in state.audits)
    if not (is_new or history.blank or history.replaced):
        return original(graph, inputs)

    large = is_new and any(isinstance(x, Tensor) and x.numel() >= overrides().limit for x in inputs)
    report = Report(graph, guards, state.audits, large)
    if isinstance(pieces, str):
        result = original(graph, inputs)
        report.unreadable(pieces)
    else:
        due = range(len(pieces.judged)) if is_new else history.blank
        judged = [number for number in due if number not in history.replaced]
        this = Run(pieces, judged, history.replaced, bool(guards), inductor.uses_cuda_graphs(graph))
        result = this(lambda: original(graph, inputs), symbols)
        _remember(history, this.verdicts)
        report.verdicts(pieces, this.verdicts, is_new)
    if guards and overrides().checks:
        history.guarded.add(kind)
    for audit in state.audits:
        history.audited.setdefault(audit, set()).add(kind)
    report.warn()
    return result


def _remember(history: _History, verdicts: dict[int, Wrong | str | None]) -> None:
    history.replaced += [
        n for n, verdict in verdicts.items() if isinstance(verdict, Wrong) and verdict.is_mended
    ]
    tries = {n: history.blank[n] + 1 for n, verdict in verdicts.items() if verdict == runs.BLANK}
    history.blank = Counter({n: count for n, count in tries.items() if count < _MOST_TRIES})


def _kind_of_run(pieces: Any, history: _History, symbols: dict[str, int]) -> Hashable:
    if (key := (limit := overrides().limit, *symbols.values())) not in history.kinds:
        if len(history.kinds) >= _MOST_SIZES:
            history.kinds.clear()
        limits = sorted([*_LIMITS, limit // 8, limit // 4, limit // 2, limit, 2 * limit])  # in bytes too
        sizes = (runs.evaluated(size, symbols) for size in pieces.sizes)
        history.kinds[key] = tuple(bisect.bisect(limits, size) for size in sizes)
    return history.kinds[key]
