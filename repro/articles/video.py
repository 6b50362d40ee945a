"""A video decoder past 2^32 elements, or the reader's model: run, audited, and mended by the guard."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import repro
from repro.articles import models, page, ways
from repro.articles.by_hand import SlicedLayers
from repro.articles.lab import Lab, Measurements
from repro.batch import charts
from repro.bench import models as benchmark_models
from repro.cases import instruments
from repro.fusion.compiler import finish_compiling
from repro.internals.dispatcher import tree_map_only
from repro.process.child import Ending, Reply
from repro.records import Case, Result, Verdict
from repro.records.summary import Summary
from repro.system import timing

# A function, or its "module:function", that returns a model and its inputs. It may take the device.
Build = Callable[..., Any] | str

CASE = Case(
    "model-AutoencoderKLHunyuanVideo",
    "torch decodes a large video wrongly with AutoencoderKLHunyuanVideo",
    advice="Call repro.guard() once, or start the script with `repro guard`.",
)
TOLERANCE = 0.05  # two right runs in bfloat16 differ, since they sum in another order
REFERENCE, TORCH = "sliced by hand", "torch"
_THUMBNAIL_ROWS = 180
_MISSED = "The reference does not show that fault, so agreeing with it does not make a run right."


@dataclass(frozen=True)
class Run:
    error: float  # the norm of its difference from the reference, over the reference's norm
    milliseconds: float
    peak_bytes: int | None
    frames: Mapping[int, np.ndarray]  # as ``thumbnails`` gives them
    summary: Summary  # of the guard

    @property
    def right(self) -> bool:
        return self.error <= TOLERANCE

    @property
    def outcome(self) -> str:
        return f"{self.error:.2g}" if math.isfinite(self.error) else "not finite"

    def label(self, way: str) -> str:
        return way if self.right else way + charts.WRONG


def smooth_latent(frames: int, height: int, width: int) -> Tensor:
    """Random blobs, so that the frames show shapes and not only noise."""
    return F.interpolate(torch.randn(1, 16, 2, 4, 7), (frames, height, width), mode="trilinear")


@contextlib.contextmanager
def _built(build: Build, device: str) -> Iterator[Callable[[], Any]]:
    """Build the model, with the same weights each time, and yield a function that runs it."""
    place = ways.start_on(device)
    torch.cuda.empty_cache()  # a kernel that writes nothing must not find an earlier result there
    found = (
        benchmark_models.find(build)
        if isinstance(build, str)
        else benchmark_models.Model(_name(build), build)
    )
    model, inputs = found.make(place)
    with torch.no_grad():
        yield lambda: model(*inputs)


def _name(build: Build) -> str:
    return build if isinstance(build, str) else getattr(build, "__name__", "your model")


def _tensors_in(output: Any) -> list[Tensor]:
    """Those of a model's output, on the CPU."""
    tensors: list[Tensor] = []
    tree_map_only(Tensor, lambda each: tensors.append(each.cpu()), output)
    if not tensors:
        raise TypeError(
            f"the model gave {type(output).__name__}; expected tensors, or a tuple or dict of them"
        )
    return tensors


def _relative_error(got: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    difference = size = 0.0
    for x, y in zip(got, right, strict=True):
        wide = torch.promote_types(y.dtype, torch.float32)
        x, y = x.to(wide), y.to(wide)
        difference += float((x - y).where(x != y, 0).abs().square().sum())  # a mask's infinities may agree
        size += float(y.where(y.isfinite(), 0).abs().square().sum())
    return difference and (math.sqrt(difference / size) if size else math.inf)


def _decode(build: Build, device: str, way: str, reference: Path) -> Run:
    """Run one way. ``REFERENCE`` saves its output at ``reference``, and the others compare with that."""
    slicing = SlicedLayers() if way == REFERENCE else contextlib.nullcontext()
    with _built(build, device) as decode, ways.guarded(way) as guard, slicing:
        output = _tensors_in(decode())
        summary = guard.summary() if guard else Summary()
        finish_compiling()
        with instruments.peak_memory(torch.device(device)) as peak:
            milliseconds, held = timing.sample(decode, device), peak()
    if way == REFERENCE:
        torch.save(output, reference)
    error = _relative_error(output, torch.load(reference))
    return Run(error, milliseconds, held, thumbnails(output[0]), summary)


def _audit(build: Build, device: str, folder: str) -> Summary:
    with _built(build, device) as decode, repro.audit(folder) as audit:
        decode()
    return audit.summary()


def thumbnails(output: Tensor) -> dict[int, np.ndarray]:
    """The first, middle and last frame, reduced: rows, columns, colours. Empty if it is no video or image."""
    if output.dim() not in (4, 5) or not output.numel() or output.is_complex():
        return {}
    video = output[0] if output.dim() == 5 else output[0, :, None]
    step, last = max(video.shape[2] // _THUMBNAIL_ROWS, 1), video.shape[1] - 1
    colours = video[:3] if len(video) >= 3 else video[:1].expand(3, -1, -1, -1)
    frames = colours[:, :, ::step, ::step].permute(1, 2, 3, 0)
    return {at: frames[at].float().numpy().copy() for at in (0, last // 2, last)}


def draw(videos: Mapping[str, Mapping[int, np.ndarray]]) -> None:
    """A column of frames for each video, all on the colour scale of the first."""
    first = next(iter(videos.values()))
    pixels = np.stack(list(first.values()))
    mean, deviation = pixels.mean((0, 1, 2)), pixels.std((0, 1, 2)) + 1e-30
    height = 0.4 + page.FIGURE_WIDTH / len(videos) * len(first) * min(pixels.shape[1] / pixels.shape[2], 1)
    plots = page.subplots(height, len(first), len(videos), dpi=150)
    for column, (title, frames) in zip(plots.T, videos.items(), strict=True):
        column[0].set_title(title, loc="left", fontsize=11)
        for plot, frame in zip(column, frames.values(), strict=True):
            plot.imshow(np.nan_to_num(0.5 + (frame - mean) / (5 * deviation)).clip(0, 1))
            plot.set(xticks=[], yticks=[])
    for plot, number in zip(plots[:, 0], first, strict=True):
        plot.set_ylabel(f"frame {number + 1}")


class Study:
    """Runs the reader's model in the lab's child process, and keeps what each way gave.

    Its steps may run in any order, and again after the verdict.
    """

    _OUTPUT, _WORK = "output", "one forward pass"

    def __init__(self, lab: Lab, build: Build) -> None:
        is_named = isinstance(build, str) and ":" in build
        if isinstance(build, nn.Module) or not (is_named or callable(build)):
            given = repr(build) if isinstance(build, str) else f"a {type(build).__name__}"
            raise ValueError(
                f'model is {given}; expected a function that returns (model, input), or its "module:function"'
            )
        self._lab, self._build, self._case = lab, build, models.case_of(_name(build))
        self._folder: tempfile.TemporaryDirectory[str] | None = (
            None  # holds the reference, while there is one
        )
        self._replies: dict[str, Reply] = {}
        self._audited: Summary | None = None
        self._obstacle: str | None = "its cells have not run"

    def run_plain(self) -> None:
        """Compare plain torch with the reference, and show the frames of both."""
        self._drop_reference()
        self._replies, self._audited = {}, None
        if not self._prepare():
            return
        reply = self._run(TORCH)
        is_right = reply.ok and reply.value.right
        page.say(self._evidence(), "bad" if not is_right else "plain" if self._doubt(reply.value) else "good")
        self._draw(TORCH)

    def audit(self) -> None:
        """Name the layers that plain torch gets wrong."""
        if not self._prepare():
            return
        with tempfile.TemporaryDirectory() as folder:
            reply = self._lab.call(_audit, self._build, self._lab.device, folder)
        if not reply.ok:
            page.not_run(f"the audit did not end ({reply.failure})")
            return
        # The findings' cases and scripts were in a temporary folder, so their paths are not shown.
        findings = tuple(replace(each, case=None, script_file=None) for each in reply.value.findings)
        self._audited = replace(reply.value, findings=findings)
        page.say(str(self._audited), "bad" if findings else "plain")
        if findings:
            page.say("To keep a script that repeats each finding, run the model in `with repro.audit():`.")

    def run_guarded(self) -> None:
        """Show the error and the cost of each way, and the calls that the plain guard rerouted."""
        if not self._prepare():
            return
        for way in ways.GUARDS:
            self._run(way)
        rows = [(way, *_cells(way, reply)) for way, reply in self._replies.items()]
        page.table(("way", "relative error", "time", "peak memory"), rows)
        if self._reference_misses_fault():
            page.say(_MISSED, "muted")
        times = {each.label: each.value for each in self._measurements() if each.unit == "ms"}
        page.bars(f"Time of {self._WORK}", times, "ms")
        if run := self._runs.get("repro.guard()"):
            self._draw("repro.guard()")
            calls = [(each.call, each.times, each.backend, each.rule) for each in run.summary.reroutes]
            page.table(("rerouted call", "times", "to", "rule"), calls)

    def result(self) -> Result:
        """The verdict. It is "not affected" only if this run could have shown a fault."""
        self._drop_reference()
        verdict, reason = Verdict.NOT_RUN, self._obstacle or self._evidence()
        reply = None if self._obstacle else self._replies.get(TORCH)
        if self._audited and self._audited.findings:
            verdict = Verdict.AFFECTED
            named = f"The audit names {', '.join(dict.fromkeys(f.layer for f in self._audited.findings))}."
            reason = f"{named} {_MISSED}" if self._reference_misses_fault() else f"{reason} {named}"
        elif reply and reply.ok and (doubt := self._doubt(reply.value)):
            reason += f" That says nothing about this stack. {doubt}"
        elif reply and reply.ending is not Ending.OUT_OF_MEMORY:
            verdict = Verdict.NOT_AFFECTED if reply.ok and reply.value.right else Verdict.AFFECTED
        if (run := self._runs.get("repro.guard()")) and not self._reference_misses_fault():
            reason += f" Under repro.guard() {self._describe(run)}."
        return self._lab.result(self._case, verdict, reason, self._measurements())

    def _reference_misses_fault(self) -> bool:
        """The reference leaves most layers to torch, so it may share the fault that the audit has found."""
        run = self._runs.get(TORCH)
        return bool(self._audited and self._audited.findings and run and run.right)

    def _missing(self) -> str | None:
        """What this machine lacks to run the model."""
        return None

    def _doubt(self, run: Run) -> str | None:
        """Why plain torch's run settles nothing, if so. The reference slices too few layers to decide."""
        if self._audited is None:
            return "The audit has not run."
        if models.verdict_of(self._audited) is Verdict.NOT_RUN:
            return "The audit could not check every large call, or met no call at all."
        if not run.right:
            return "The audit finds no wrong call, so the cause may be rounding."
        return None if self._lab.has_gpu else models.ON_THE_CPU

    def _describe(self, run: Run) -> str:
        relation = "agrees with" if run.right else "differs from"
        return f"the output {relation} the reference: its relative error is {run.outcome}"

    @property
    def _runs(self) -> dict[str, Run]:
        return {way: reply.value for way, reply in self._replies.items() if reply.ok}

    def _run(self, way: str) -> Reply:
        assert self._folder is not None
        reference = Path(self._folder.name, "reference.pt")
        # A fresh process imports the reader's module anew, in case it was edited.
        reply = self._lab.call(_decode, self._build, self._lab.device, way, reference, fresh=way == REFERENCE)
        self._replies[way] = reply
        return reply

    def _prepare(self) -> bool:
        """Compute the reference, unless that has been done. If it cannot be, say why and return False."""
        if self._folder is None:
            self._folder, self._obstacle = tempfile.TemporaryDirectory(), self._missing()
            if not self._obstacle and not (reply := self._run(REFERENCE)).ok:
                self._obstacle = f"the reference could not be computed ({reply.failure})"
            elif not self._obstacle and not reply.value.right:
                self._obstacle = "the reference holds NaN, so nothing can be compared with it"
        if self._obstacle:
            page.not_run(self._obstacle)
        return not self._obstacle

    def _drop_reference(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
            self._folder = None

    def _evidence(self) -> str:
        if (reply := self._replies.get(TORCH)) is None:
            return "Plain torch has not run."
        if not reply.ok:
            return f"Plain torch gave no {self._OUTPUT} ({reply.failure})."
        return f"With plain torch {self._describe(reply.value)}."

    def _draw(self, way: str) -> None:
        if (run := self._runs.get(way)) and run.frames:
            draw({REFERENCE: self._runs[REFERENCE].frames, run.label(way): run.frames})

    def _measurements(self) -> Measurements:
        figures = [(run.label(way), run.milliseconds, run.peak_bytes) for way, run in self._runs.items()]
        return sum((ways.costs(self._WORK, way, ms, "peak", size) for way, ms, size in figures), ())


class Hunyuan(Study):
    """The decoder whose fault is known. Its reference slices every large layer, and so can decide."""

    _OUTPUT, _WORK = "video", "decoding one video"

    def __init__(self, lab: Lab, build: Build, latent: Sequence[int]) -> None:
        super().__init__(lab, build)
        frames, height, width = latent
        upsampled = 256 * 4 * (frames - 1) * 8 * height * 8 * width  # by its last 3-D upsampling
        self._case, self._is_large = CASE, upsampled >= 2**32
        side = "past 2³² (4,294,967,296)" if self._is_large else "too few to pass 2³² and show the fault"
        self._size = f"The last upsampling makes {upsampled:,} elements, which is {side}."

    def run_plain(self) -> None:
        if not self._is_large:
            page.heading("A small stand-in")
        page.say(self._size)
        super().run_plain()

    def _missing(self) -> str | None:
        if not self._lab.has_gpu:
            return f"the decoder needs a GPU: {self._lab.why_no_gpu}"
        importlib.invalidate_caches()
        return (
            None
            if importlib.util.find_spec("diffusers")
            else "the decoder needs diffusers: `pip install diffusers`"
        )

    def _doubt(self, run: Run) -> str | None:
        return f"It is a small stand-in. {self._size}" if run.right and not self._is_large else None

    def _describe(self, run: Run) -> str:
        return f"the video is {'right' if run.right else 'wrong'}: its relative error is {run.outcome}"


def _cells(way: str, reply: Reply) -> tuple[str | None, ...]:
    """The error, the time and the peak memory of one way."""
    if not reply.ok:
        return reply.failure, None, None
    run: Run = reply.value
    error = "the reference" if way == REFERENCE else run.outcome
    return error, charts.quantity(run.milliseconds, "ms"), charts.memory(run.peak_bytes)
