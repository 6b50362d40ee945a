"""A video decoder whose activations pass 2^32 elements: broken, audited, and mended by the guard."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import repro
from repro.articles import page, ways
from repro.articles.by_hand import SlicedLayers
from repro.articles.lab import Lab, Measurements
from repro.batch import charts
from repro.cases import instruments
from repro.process.child import Ending, Reply
from repro.records import Case, Result, Verdict
from repro.records.summary import Finding, Summary
from repro.system import timing

Build = Callable[[], tuple[nn.Module, Tensor]]  # the decoder and its input, on torch's default device

CASE = Case(
    "model-AutoencoderKLHunyuanVideo",
    "torch decodes a large video wrongly with AutoencoderKLHunyuanVideo",
    advice="Call repro.guard() once, or start the script with `repro guard`.",
)
TOLERANCE = 0.05  # two right runs in bfloat16 differ, since they sum in another order
REFERENCE, TORCH = "sliced by hand", "torch"
_THUMBNAIL_ROWS = 180


@dataclass(frozen=True)
class Run:
    error: float  # the norm of its difference from the reference, over the reference's norm
    milliseconds: float
    peak_bytes: int | None
    frames: Mapping[int, np.ndarray]  # the first, middle and last, reduced: rows, columns, colours
    summary: Summary  # of the guard

    @property
    def right(self) -> bool:
        return self.error <= TOLERANCE

    @property
    def outcome(self) -> str:
        return f"{self.error:.2g}" if math.isfinite(self.error) else "not finite"

    def label(self, way: str) -> str:
        return way if self.right else way + charts.WRONG

    def __str__(self) -> str:
        return f"the video is {'right' if self.right else 'wrong'}: its relative error is {self.outcome}"


def smooth_latent(frames: int, height: int, width: int) -> Tensor:
    """Random blobs, so that the frames show shapes and not only noise."""
    return F.interpolate(torch.randn(1, 16, 2, 4, 7), (frames, height, width), mode="trilinear")


@contextlib.contextmanager
def _built(build: Build, device: str) -> Iterator[Callable[[], Tensor]]:
    """Build the decoder, with the same weights each time, and yield a function that runs it."""
    place = ways.start_on(device)
    torch.cuda.empty_cache()  # a kernel that writes nothing must not find an earlier result there
    with place:
        model, latent = build()
    with torch.no_grad():
        yield lambda: model(latent)


def _decode(build: Build, device: str, way: str, reference: Path) -> Run:
    """Decode one way. ``REFERENCE`` saves its video at ``reference``, and the others compare with that."""
    slicing = SlicedLayers() if way == REFERENCE else contextlib.nullcontext()
    with _built(build, device) as decode, ways.guarded(way) as guard, slicing:
        video = decode().cpu()
        summary = guard.summary() if guard else Summary()
        with instruments.peak_memory(torch.device(device)) as peak:
            milliseconds, held = timing.sample(decode, device), peak()
    if way == REFERENCE:
        torch.save(video, reference)
    video, right = video.float(), torch.load(reference).float()
    error = float((video - right).square().sum().sqrt() / right.square().sum().sqrt())
    return Run(error, milliseconds, held, thumbnails(video), summary)


def _audit(build: Build, device: str, folder: str) -> Summary:
    with _built(build, device) as decode, repro.audit(folder) as audit:
        decode()
    return audit.summary()


def thumbnails(video: Tensor) -> dict[int, np.ndarray]:
    step, last = max(video.shape[3] // _THUMBNAIL_ROWS, 1), video.shape[2] - 1
    frames = video[0, :, :, ::step, ::step].permute(1, 2, 3, 0)
    return {at: frames[at].numpy().copy() for at in (0, last // 2, last)}


def draw(videos: Mapping[str, Mapping[int, np.ndarray]]) -> None:
    """A column of frames for each video, all on the colour scale of the first."""
    first = next(iter(videos.values()))
    pixels = np.stack(list(first.values()))
    mean, deviation = pixels.mean((0, 1, 2)), pixels.std((0, 1, 2))
    height = 0.4 + page.FIGURE_WIDTH / len(videos) * len(first) * min(pixels.shape[1] / pixels.shape[2], 1)
    plots = page.subplots(height, len(first), len(videos), dpi=150)
    for column, (title, frames) in zip(plots.T, videos.items(), strict=True):
        column[0].set_title(title, loc="left", fontsize=11)
        for plot, frame in zip(column, frames.values(), strict=True):
            plot.imshow(np.nan_to_num(0.5 + (frame - mean) / (5 * deviation)).clip(0, 1))
            plot.set(xticks=[], yticks=[])
    for plot, number in zip(plots[:, 0], first, strict=True):
        plot.set_ylabel(f"frame {number + 1}")


class Decoder:
    """Runs the decoder in the lab's child process, and keeps what each way gave."""

    def __init__(self, lab: Lab, build: Build, latent: Sequence[int]) -> None:
        self._lab, self._build = lab, build
        self._folder = tempfile.TemporaryDirectory()
        self._replies: dict[str, Reply] = {}
        self._findings: tuple[Finding, ...] = ()  # of the audit
        frames, height, width = latent
        upsampled = 256 * 4 * (frames - 1) * 8 * height * 8 * width  # by its last 3-D upsampling
        self._is_large = upsampled >= 2**32
        side = "past 2³² (4,294,967,296)" if self._is_large else "too few to pass 2³² and show the fault"
        self._size = f"The last upsampling makes {upsampled:,} elements, which is {side}."
        self._obstacle = None
        if not lab.has_gpu:
            self._obstacle = f"the decoder needs a GPU: {lab.why_no_gpu}"
        elif not importlib.util.find_spec("diffusers"):
            self._obstacle = "the decoder needs diffusers: `pip install diffusers`"

    @property
    def _runs(self) -> dict[str, Run]:
        return {way: reply.value for way, reply in self._replies.items() if reply.ok}

    def _run(self, way: str) -> Reply:
        reference = Path(self._folder.name, "reference.pt")
        self._replies[way] = self._lab.call(_decode, self._build, self._lab.device, way, reference)
        return self._replies[way]

    def _cannot_run(self) -> bool:
        if self._obstacle:
            page.not_run(self._obstacle)
        return bool(self._obstacle)

    def run_plain(self) -> None:
        """Compare plain torch with the reference, and show the frames of both."""
        page.say(self._size)
        if not self._obstacle and not (reply := self._run(REFERENCE)).ok:
            self._obstacle = f"the reference could not be computed ({reply.failure})"
        if self._cannot_run():
            return
        reply = self._run(TORCH)
        page.say(self._evidence(), "good" if reply.ok and reply.value.right else "bad")
        self._draw(TORCH)

    def audit(self) -> None:
        """Name the layers that plain torch gets wrong."""
        if self._cannot_run():
            return
        reply = self._lab.call(_audit, self._build, self._lab.device, self._folder.name)
        if not reply.ok:
            page.not_run(f"the audit did not end ({reply.failure})")
            return
        # The findings' case files are in a temporary folder, so their paths are not shown.
        self._findings = tuple(replace(each, case=None) for each in reply.value.findings)
        page.say(str(replace(reply.value, findings=self._findings)), "bad" if self._findings else "plain")

    def run_guarded(self) -> None:
        """Show the error and the cost of each way, and the calls that the plain guard rerouted."""
        if self._cannot_run():
            return
        for way in ways.GUARDS:
            self._run(way)
        rows = [(way, *_cells(way, reply)) for way, reply in self._replies.items()]
        page.table(("way", "relative error", "time", "peak memory"), rows)
        page.bars("Time to decode", {m.label: m.value for m in self._measurements() if m.unit == "ms"}, "ms")
        if run := self._runs.get("repro.guard()"):
            self._draw("repro.guard()")
            calls = [(each.call, each.times, each.backend, each.rule) for each in run.summary.reroutes]
            page.table(("rerouted call", "times", "to", "rule"), calls)

    def result(self) -> Result:
        """The verdict. It is "not affected" only if the video was large enough to show the fault."""
        self._folder.cleanup()
        verdict, reason = Verdict.NOT_RUN, self._obstacle or self._evidence()
        if not self._obstacle:
            reply = self._replies[TORCH]
            if reply.ok and reply.value.right and not self._is_large:
                reason += f" That says nothing about this stack. {self._size}"
            elif reply.ending is not Ending.OUT_OF_MEMORY:
                verdict = Verdict.NOT_AFFECTED if reply.ok and reply.value.right else Verdict.AFFECTED
        if self._findings:
            verdict = Verdict.AFFECTED
            reason += f" The audit names {', '.join(dict.fromkeys(f.layer for f in self._findings))}."
        if run := self._runs.get("repro.guard()"):
            reason += f" Under repro.guard() {run}."
        return self._lab.result(CASE, verdict, reason, self._measurements())

    def _evidence(self) -> str:
        reply = self._replies[TORCH]
        if not reply.ok:
            return f"Plain torch gave no video ({reply.failure})."
        return f"With plain torch {reply.value}."

    def _draw(self, way: str) -> None:
        if run := self._runs.get(way):
            draw({REFERENCE: self._runs[REFERENCE].frames, run.label(way): run.frames})

    def _measurements(self) -> Measurements:
        figures = [(run.label(way), run.milliseconds, run.peak_bytes) for way, run in self._runs.items()]
        return sum((ways.costs("decoding one video", way, ms, "peak", size) for way, ms, size in figures), ())


def _cells(way: str, reply: Reply) -> tuple[str | None, ...]:
    """The error, the time and the peak memory of one way."""
    if not reply.ok:
        return reply.failure, None, None
    run: Run = reply.value
    error = "the reference" if way == REFERENCE else run.outcome
    return error, charts.quantity(run.milliseconds, "ms"), charts.memory(run.peak_bytes)
