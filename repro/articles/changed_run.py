"""One training script before and after an upgrade of cuDNN, and the call at which the two runs part."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from repro.articles import page
from repro.articles.lab import TIMEOUT, Lab
from repro.batch import comparison_page
from repro.cases import catalogue
from repro.drift import folders
from repro.process.child import BOOTSTRAP, Environment
from repro.process.command import Finished, run_command
from repro.records import Result, Verdict
from repro.records.comparison import Comparison
from repro.versions.environments import with_cudnn

_VIDEO, _SMALL = "1,16,124,1282,722", "1,16,4,24,24"
_NEEDED_BYTES = 30 * 2**30
_SIMULATION = (BOOTSTRAP, "-m", "repro.articles.wrapped_offsets")


@dataclass(frozen=True)
class Side:
    name: str
    variables: dict[str, str] = field(default_factory=dict)
    prefix: Sequence[str] = ()  # between `python` and the script


class Runs:
    """The two sides. With no GPU, or without both versions, the first has a simulated fault."""

    def __init__(self, lab: Lab, old: str, new: str, download: bool) -> None:
        self._lab, self._folder = lab, tempfile.TemporaryDirectory(prefix="repro-")
        self.folder = Path(self._folder.name)
        self.why_simulated = "" if lab.has_gpu else f"it needs a GPU: {lab.why_no_gpu}"
        if lab.has_gpu and (lab.stack.gpu_memory or 0) < _NEEDED_BYTES:
            self.why_simulated = f"it needs a GPU with {_NEEDED_BYTES >> 30} GiB"
        try:
            wanted = () if self.why_simulated else (old, new)
            self.sides = [
                Side(f"cuDNN {x}", dict(with_cudnn(Environment(), x, download).variables)) for x in wanted
            ]
        except ValueError as error:
            self.why_simulated = f"{error}. `download=True` fetches it"
        self._arguments = [lab.device, _VIDEO]
        lab.child.renew()  # frees the GPU's memory
        if self.why_simulated:
            self.sides = [Side("simulated fault", prefix=_SIMULATION), Side("torch as it is")]
            self._arguments = ["cpu", _SMALL]
            page.not_run(f"the real case, since {self.why_simulated}")
            page.heading("A simulated fault stands in for it")
            page.say(
                "Side a gets a conv3d whose offsets wrap at 2^16 bytes. This machine has no such fault.",
                "muted",
            )
        page.table(
            ("side", "runs with"), [(label, side.name) for label, side in zip("ab", self.sides, strict=True)]
        )

    def _run(self, side: Side, *words: object) -> Finished:
        return run_command([sys.executable, *words], side.variables, timeout=TIMEOUT)

    def record(self, script: str) -> None:
        """``repro record --audit`` on each side, and what the script prints there."""
        (file := self.folder / "train.py").write_text(script)
        rows = []
        for label, side in zip("ab", self.sides, strict=True):
            if any((out := self.folder / label).glob("*")):
                out.rename(tempfile.mkdtemp(dir=self.folder))  # the cell runs again
            recorder = BOOTSTRAP, "-m", "repro", "record", "--audit", "--out", out
            done = self._run(side, *recorder, *side.prefix, file, *self._arguments)
            if not done.ok:
                raise RuntimeError(f"the script failed with {side.name}: {done.last_lines(20)}")
            rows.append((side.name, " ".join(done.stdout.split())))
        page.table(("with", "the loss of each step"), rows)

    def compare(self) -> Comparison:
        comparison, _ = folders.compare(self.folder / "a", self.folder / "b")
        page.table(("what differs", "a", "b"), [(x.subject, x.a, x.b) for x in comparison.differences])
        label = "With the simulated fault: " * bool(self.why_simulated)
        text = f"they part in {comparison.first}" if comparison.first else comparison.headline
        page.say(label + text.replace(f"{self.folder}/", ""), "plain" if comparison.same else "bad")
        return comparison

    def plot(self, comparison: Comparison) -> None:
        for process in comparison.processes:
            [layers], [steps] = page.subplots(5.6, rows=2)
            comparison_page.along_layers(layers, process)
            comparison_page.along_steps(steps, process)

    def repeat(self, comparison: Comparison) -> None:
        """Run the finding's script on both sides."""
        if not (file := comparison.first and comparison.first.script_file):
            page.not_run("no call was found wrong, so there is no script")
            return
        done = [(side.name, self._run(side, *side.prefix, file)) for side in self.sides]
        page.table(("with", "exit status", "it prints"), [(n, x.status, x.stdout.strip()) for n, x in done])

    def results(self, comparison: Comparison) -> list[Result]:
        """A verdict for each cuDNN. A simulation gives none."""
        case, first = catalogue.find("cudnn-conv3d"), comparison.first
        if self.why_simulated:
            return [
                self._lab.result(
                    case, Verdict.NOT_RUN, f"only a simulated fault ran, since {self.why_simulated}"
                )
            ]
        found = []
        for label, side in zip("ab", self.sides, strict=True):
            if first and first.wrong in (label, "both"):
                verdict, reason = Verdict.AFFECTED, f"{first.call} is wrong against float64, in {first.layer}"
            elif comparison.gaps or (first and not first.wrong):
                verdict, reason = Verdict.NOT_RUN, f"no side was shown to be wrong. {comparison.headline}"
            else:
                verdict, reason = Verdict.NOT_AFFECTED, "the audit of its run found no wrong call"
            with Lab(self._lab.device, variables=side.variables) as own:
                found.append(own.result(case, verdict, reason))
        return found
