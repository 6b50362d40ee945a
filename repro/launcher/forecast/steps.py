"""Notices when a script's steps repeat, so that an endless loop ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from repro.launcher.forecast import source, stops
from repro.watch.peak_memory import PeakMemory

STEPS = 3  # in a row with nothing new: of an optimizer, or of a loop that has no way out
# Any other loop may end by itself, and what follows it matters, as a decoder does after denoising.
MODEL_CALLS = 250
ACCUMULATED = 1000  # calls of a model that may pass before its optimizer takes a step
VARYING = 10  # times as many steps are allowed while only their shapes are new
LOOSE_CALLS = 100  # outside any module, so many calls count as one call of a model


class Steps:
    def __init__(self, patience: int | None, memory: PeakMemory) -> None:
        self._memory = memory
        self.taken = 0  # by optimizers
        self._patience = patience
        self._seen: set[Hashable] = set()
        self._loose_calls = 0
        self._has_stepped: dict[Hashable, bool] = {}  # for each optimizer
        self._held: dict[Hashable, int] = {}  # the bytes in use as each optimizer or model last came round
        # How often each optimizer or model has come round since the last new shape or operator.
        self._same_shapes: Counter[Hashable] = Counter()
        self._same_operators: Counter[Hashable] = Counter()

    def expect(self, optimizer: Hashable) -> None:
        self._has_stepped[optimizer] = False

    def see(self, operator: Hashable, shapes: Hashable) -> None:
        if (operator, shapes) not in self._seen:
            self._same_shapes.clear()
            if operator not in self._seen:
                self._same_operators.clear()
            self._seen |= {operator, (operator, shapes)}

    # Each of these returns why the script can be stopped, or None.

    def after_optimizer(self, optimizer: Hashable) -> str | None:
        self.taken += 1
        self._has_stepped[optimizer] = True
        is_waiting = not all(
            self._has_stepped.values()
        )  # as for a generator that steps less often than its critic
        return self._count(
            optimizer, (self._patience or STEPS) * (VARYING if is_waiting else 1), "steps of the optimizer"
        )

    def after_step_on_host(self) -> str | None:
        return self._count("host", (self._patience or STEPS) * VARYING, "steps that used no GPU")

    def after_model(self, model: Hashable, what: str = "calls of the model") -> str | None:
        self._loose_calls = 0
        if self._has_stepped:
            return self._count(model, max(self._patience or 0, ACCUMULATED), what)
        is_endless = self._same_operators[model] >= STEPS and source.is_in_endless_loop(stops.script_lines())
        return self._count(model, self._patience or (STEPS if is_endless else MODEL_CALLS), what)

    def after_loose_call(self) -> str | None:
        self._loose_calls += 1
        if self._loose_calls < LOOSE_CALLS:
            return None
        return self.after_model(None, f"runs of {LOOSE_CALLS} calls")

    def _count(self, who: Hashable, patience: int, what: str) -> str | None:
        """The first count is that of the step which brought the news."""
        self._same_shapes[who] += 1
        self._same_operators[who] += 1
        growth = (self._memory.live - self._held.get(who, 0)) / 2**20
        self._held[who] = self._memory.live
        if self._same_shapes[who] > patience:
            leak = f", but the last kept {growth:,.0f} MiB more, so the peak will grow" * (growth >= 1)
            return f"{patience:,} {what} brought nothing new{leak}"
        if self._same_operators[who] > patience * VARYING:
            return f"{patience * VARYING:,} {what} differed only in shapes; a later one may need more memory"
        return None
