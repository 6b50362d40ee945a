"""Tells the guards and audits what the check of a compiled graph has found."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from typing import Any

from repro.compiled.pieces import END, Piece, Pieces
from repro.compiled.runs import NO_MEMORY, Wrong
from repro.intercept.state import Audit, Guard, WrongResultWarning, announce, cannot_cover
from repro.oracle.programs import is_view
from repro.records.calls import family
from repro.records.summary import Finding, Unchecked


class Report:
    """Of one run. Its warnings wait until the run is over, since a filter may make errors of them."""

    def __init__(self, graph: Any, guards: Sequence[Guard], audits: Sequence[Audit], large: bool) -> None:
        self._graph, self._guards, self._audits, self._large = id(graph), guards, audits, large
        self._unchecked = [*(each.gaps for each in guards), *(each.ledger.unchecked for each in audits)]
        self._findings: list[tuple[Finding, bool]] = []  # with whether each is mended
        self._gap: str | None = None

    def unreadable(self, reason: str) -> None:
        self._leave("whole", "compiled code", "torch.compile", reason)
        self._gap = reason

    def verdicts(self, pieces: Pieces, verdicts: dict[int, Wrong | str | None], is_first: bool) -> None:
        for at, (piece, reason) in enumerate(pieces.unchecked if is_first else ()):
            self._leave(("unknown", at), *_described(pieces, piece, piece.results[-1]), reason)
        wrong: set[int] = set()
        for number, verdict in verdicts.items():
            piece = pieces.judged[number]
            if isinstance(verdict, str):
                self._leave(number, *_described(pieces, piece, piece.results[-1]), verdict)
                self._gap = verdict if verdict == NO_MEMORY else self._gap
                continue
            for each in self._unchecked:
                each.pop((self._graph, number), None)
            for audit in self._audits:
                audit.ledger.checked.add((self._graph, piece.checkpoint))
            # An audit leaves a kernel wrong, so that its second piece finds the same fault.
            if verdict and (verdict.is_mended or piece.checkpoint not in wrong):
                wrong.add(piece.checkpoint)
                finding = Finding(*_described(pieces, piece, verdict.step), verdict.evidence, None)
                for guard in self._guards:
                    guard.findings += [finding] * (finding not in guard.findings)
                shown = finding
                for audit in (each for each in self._audits if not each.has(finding)):
                    audit.findings.append(shown := audit.with_kernel_script(finding, verdict.drafted))
                self._findings.append((shown, verdict.is_mended))
        if verdicts or is_first:
            announce()

    def _leave(self, key: Hashable, line: str, call: str, reason: str) -> None:
        for each in self._unchecked:
            each[self._graph, key] = Unchecked(line, call, reason, self._large)

    def warn(self) -> None:
        if self._findings:
            lines, others = [f"repro: {self._findings[0][0]}"], len(self._findings) - 1
            lines += [f"More of this graph's kernels are wrong: {others}."] * bool(others)
            if all(is_mended for _, is_mended in self._findings):
                lines.append("Eager torch has computed those values in its place, and will from now on.")
            elif self._guards:
                lines.append("The guard could not mend this. Keep that line out of torch.compile.")
            warnings.warn("\n    ".join(lines), WrongResultWarning, stacklevel=2)
        if self._gap:
            cannot_cover(f"a compiled graph is not wholly checked: {self._gap}")


def _described(pieces: Pieces, piece: Piece, result: int) -> tuple[str, str]:
    """The user's line, and the kernel with its operators."""
    steps = [pieces.steps[number] for number in piece.steps]
    operators = dict.fromkeys(
        family(x.op).removeprefix("prims.").rstrip(".") for x in steps if not is_view(x)
    )
    lines = (pieces.lines[number] for number in reversed([*piece.steps, result]) if number <= result)
    kernel = (
        f"output {piece.output}" if piece.checkpoint == END else pieces.kernels[piece.checkpoint] or "kernel"
    )
    return next(filter(None, lines), "compiled code"), f"{kernel} ({', '.join(operators)})"
