"""What a forecast has found, and how it is printed. It imports no torch."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from repro import display

# The CUDA context and the libraries' code take memory that torch does not count. This is an allowance.
OUTSIDE_TORCH = 2**30
CLOSE = 0.1  # a peak within this share of the card's memory could fall on either side
_FILES_SHOWN = 3


@dataclass(frozen=True)
class Prediction:
    """A kind of call, in one layer, that the guard would reroute or warn of."""

    layer: str
    call: str
    rule: str | None  # None if ours would only be faster
    backend: str  # "split" or "native"; "torch" if the guard would only warn
    reason: str
    gradient: bool  # it is made in a backward pass
    times: int = 1

    @property
    def where(self) -> str:
        return f"{self.layer}, backward" if self.gradient else self.layer

    @property
    def action(self) -> str:
        """What the guard would do, and why."""
        if self.backend == "torch":
            return f"warn, and leave it to torch: {self.reason}"
        cause = f"rule {self.rule}" if self.rule else "fast=True"
        return f"send it to {self.backend}, by {cause}: {self.reason}"

    def __str__(self) -> str:
        return f"{self.where}: {self.times} × {self.call}\n    the guard would {self.action}"


@dataclass(frozen=True)
class Report(display.Displayed):
    FORMAT = "repro.forecast"

    machine: str
    calls: int
    findings: tuple[Prediction, ...]
    peak_bytes: int
    peak_at: str | None  # the layer
    gpu_memory: int | None
    fits: bool | None  # None if the GPU's memory is not known, or nothing took any
    # The rest is about a script.
    steps: int = 0  # of its optimizers
    repeated: str | None = None  # why and where it was stopped, if its steps repeated
    problem: str | None = None  # why and where it could not be followed
    stopped: bool = False  # by the forecast, for either reason
    guesses: tuple[str, ...] = ()
    unwritten: tuple[str, ...] = ()  # the files that it meant to write

    @property
    def layers(self) -> list[str]:
        """Those that are at risk."""
        return list(dict.fromkeys(each.layer for each in self.findings if each.rule))

    @property
    def uses_gpu(self) -> bool:
        return bool(self.calls or self.peak_bytes)

    def __str__(self) -> str:
        verdict = f"layers at risk: {len(self.layers)}" if self.uses_gpu else "nothing ran on the GPU"
        lines = [f"forecast for {self.machine}; calls seen: {self.calls:,}, {verdict}"]
        lines += [*map(str, _merged(self.findings)), *([self._memory()] if self.uses_gpu else [])]
        return "\n  ".join(lines + self._notes())

    def _display(self) -> Iterator[display.Html]:
        about = f"This is a forecast for {self.machine}, from {display.counted(self.calls, 'call')}."
        if not self.uses_gpu:
            how = "Run a model inside `with repro.forecast():`, on meta tensors."
            yield display.verdict("Nothing ran on the GPU.", "muted", how, *self._notes())
            return
        risk = (
            f"{display.counted(len(self.layers), 'layer')} at risk."
            if self.layers
            else "No layer is at risk."
        )
        memory = {None: "", True: " It fits in memory.", False: " It does not fit in memory."}[self.fits]
        memory = " It may or may not fit in memory." if self._is_close else memory
        tone: display.Tone = (
            "bad" if self.layers or self.fits is False else "plain"
        )  # green is for a real run
        yield display.verdict(risk + memory * (not self.problem), tone, about, *self._notes())
        label = self._memory().replace("\n    ", "; ")
        if self.gpu_memory and self.peak_bytes:
            used = min((self.peak_bytes + OUTSIDE_TORCH) / self.gpu_memory, 1)
            yield display.strip(label, [(used, 1), (1 - used, 0)], "plain" if self.fits else "bad")
        else:
            yield display.box(label, "muted")
        rows = [(x.where, f"{x.times} × {x.call}", x.action) for x in _merged(self.findings)]
        yield display.listing(("layer", "calls", "the guard would"), rows)

    def _notes(self) -> list[str]:
        """What limits the forecast of a script."""
        lines = [f"guessed: {each}" for each in self.guesses]
        if self.unwritten:
            more = f" and {len(self.unwritten) - _FILES_SHOWN} more" * (len(self.unwritten) > _FILES_SHOWN)
            lines.append(f"not written: {', '.join(self.unwritten[:_FILES_SHOWN])}{more}")
        if self.repeated:
            lines.append(
                f"stopped, since {self.repeated}\n    what follows was not seen; --steps goes further"
            )
        if self.problem:
            lines.append(
                f"cannot follow the script: {self.problem}\n    the above is what was found up to there"
            )
        return lines

    @property
    def _is_close(self) -> bool:
        memory = self.gpu_memory or 0
        return abs(self.peak_bytes + OUTSIDE_TORCH - memory) < CLOSE * memory

    def _memory(self) -> str:
        if not self.peak_bytes:
            return "peak memory: not known, since only meta tensors count and the run had none"
        text = f"peak memory: {_size(self.peak_bytes)}, in {self.peak_at}"
        if self.gpu_memory is None:
            return f"{text}\n    this GPU's memory is not known"
        verdict = "does not fit" if not self.fits else "so far it fits" if self.problem else "fits"
        close = "; that is too close to be sure" * self._is_close
        return f"{text}\n    {verdict} in {_size(self.gpu_memory)}, with 1 GiB allowed for CUDA itself{close}"


def _size(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _merged(findings: tuple[Prediction, ...]) -> list[Prediction]:
    """Layers of one class that make the same call are one line."""
    groups: dict[Prediction, list[Prediction]] = defaultdict(list)
    for each in findings:
        groups[replace(each, layer=re.sub(r".* \(", "(", each.layer), times=0)].append(each)
    merged = []
    for key, (first, *others) in groups.items():
        layer = first.layer + f" and {len(others)} like it" * bool(others)
        merged.append(replace(key, layer=layer, times=first.times + sum(each.times for each in others)))
    return merged
