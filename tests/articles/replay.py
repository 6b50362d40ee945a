"""Runs a notebook's cells in this process, with a GPU's answers replayed in place of the child process.

The stack, errors, times and memory were recorded on an H100 with torch 2.11.0. What is made up says so.
"""

import base64
import importlib.util
import inspect
import io
import re
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec

import cloudpickle
import nbformat
import numpy as np
import torch
from matplotlib import pyplot

from repro import records
from repro.articles import models, page, publishing, slabs, upgrade, video
from repro.batch import notebooks
from repro.cases import catalogue, runner
from repro.oracle import Check
from repro.process.child import Ending, Environment, Reply
from repro.records import Result, Status, Trial
from repro.records.benchmark import Benchmark, ModelRow, ModelRun, Outcome, Row
from repro.records.files import RESULT_MIME_TYPE
from repro.records.summary import Finding, Reroute, Summary
from repro.system.loaded import Stack, release
from repro.system.timing import Timing
from repro.versions import cache, compiling, disassembly
from repro.versions.library import SKIP_CHECK, Library

H100 = Stack(
    python="3.12.3",
    torch="2.11.0+cu130",
    cuda="13.0",
    architectures=("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"),
    cudnn="9.19.0",
    cudnn_compiled="9.19.0",
    cudnn_pinned="nvidia-cudnn-cu13==9.19.0.56",
    driver="580.178.04",
    driver_cuda="13.0",
    gpu="NVIDIA H100 80GB HBM3",
    capability=(9, 0),
    gpu_memory=81559 * 2**20,
)
OLD_CUDNN = replace(H100, cudnn="9.14.0")
NO_GPU = Stack(python="3.11.7", torch="2.13.0+cpu", gpu_error="there is no NVIDIA driver")

# Milliseconds and extra GB of notebook 01's ways, on cuDNN 9.14.0.
WAYS = {
    "torch": (71.8, 22.0),
    "cudnn": (64.1, 32.9),
    "channels_last": (15.0, 0.000524),
    "benchmark": (22.8, 36.6),
    "errata": (22.8, 7.33),
    "frame_by_frame": (35.6, 0.119),
    "split": (82.5, 3.78),
    "native": (3.6, 0.000529),
    "guard": (3.64, 0.000529),
}
STEP_MILLISECONDS = {
    "cuDNN on": 5.74,
    "cuDNN off, as in torch 2.9": 47.1,
    "repro.guard()": 5.86,
    "repro.guard(fast=True)": 2.54,
}
TERAFLOPS = {
    "FP16 GEMM": (386, 399, 387, 776),
    "TF32 GEMM": (169, 168, 172, 390),
    "FP16 convolution": (352, 340, 349, 760),
}
MODEL_MILLISECONDS = {
    "wan": ((531, 269), (531, 269), (369, 107)),
    "unet": ((78.6, 35.4), (79.1, 35.3), (59.8, 16.2)),
}
ACCEPTED_CAPABILITIES = {"11.2": range(60, 87), "11.3": range(60, 87), "13.0": range(75, 121)}


def wrong_conv3d():
    """The count and the first wrong value are recorded. The rest are spread evenly after that one."""
    shape, wrong, first = (1, 16, 124, 1280, 720), 744_252_181, (0, 0, 72, 1046, 544)
    rows = (np.arange(124 * 1280) >= 72 * 1280 + 1046).reshape(124, 8, 160).sum(2)
    counts = np.tile(rows * wrong // (16 * rows.sum()), (16, 1, 1)).ravel().tolist()
    return Check(shape, wrong, True, first, None, -30, -8, 22, (1, 1, 1, 160, 720), tuple(counts))


class RecordedChild:
    def __init__(self, stack, environment):
        variables = (environment or Environment()).variables
        if "9.14" in variables.get("LD_PRELOAD", ""):
            error = None if SKIP_CHECK in variables else "RuntimeError: cuDNN version incompatibility"
            stack = replace(OLD_CUDNN, cudnn_error=error)
        self._stack = stack

    def renew(self, *_):
        pass

    close = share = renew

    def call(self, function, *args, timeout, **options):
        name = function.partition(":")[2]
        if name == "call_pickled":
            function, args = cloudpickle.loads(args[0])
            inspect.signature(function).bind(*args)
            name = function.__name__
        answer = getattr(self, name.lstrip("_"))(*args, **options)
        return answer if isinstance(answer, Reply) else Reply(Ending.RETURNED, answer)

    def stack(self, device):
        return self._stack

    def run(self, setup, device, target, **options):
        return self._trial(setup, device, "torch", options["repeats"])[0]

    def observe(self, setup, device, way, repeats):
        changes = [*way.flags, *(name for name in ("channels_last", "errata") if getattr(way, name))]
        changes += [name for name in [getattr(way.function, "__name__", "")] if name in WAYS]
        name = changes[0] if changes else way.backend
        if setup.call.args.input.shape[1] == 128 and name == "cudnn":
            return Reply(Ending.OUT_OF_MEMORY, detail="tried to allocate 196 GiB", stage="call")
        return self._trial(setup, device, name, repeats)

    def _trial(self, setup, device, way, repeats):
        """Any other call than the recorded one is right, and borrows its times."""
        assert device == "cuda" and self._stack.has_gpu
        faulty = (
            self._stack.cudnn == "9.14.0" and way == "torch" and setup == catalogue.cudnn_conv3d().trigger
        )
        check = wrong_conv3d() if faulty else Check(setup.call.stored.output_shape, exact=True)
        milliseconds, gigabytes = WAYS[way]
        trial = Trial(Status.WRONG if faulty else Status.RIGHT, check.summary(), check.fraction, check.first)
        return replace(
            trial, milliseconds=milliseconds if repeats else None, extra_bytes=round(gigabytes * 1e9)
        ), check

    def step_milliseconds(self, device, way):
        return STEP_MILLISECONDS[way]

    def use_cudnn(self):
        error = self._stack.cudnn_error
        return Reply(Ending.RAISED, detail=error) if error else "no error: cudnn.version() gives 91900"

    def start_up(self, image, device):
        loads = {b"compute_80": 280.0, b"sm_90": 0.777}
        return loads.get(image) or Reply(Ending.RAISED, detail="no kernel image is available")

    def launch(self, device):
        return 576.0

    def measure(self, subject, *args):
        if subject in TERAFLOPS:
            return dict(zip([*args[0], "the vendor's"], TERAFLOPS[subject], strict=True))
        ways = ("torch", "repro.guard()", "repro.guard(fast=True)")
        times = zip(ways, MODEL_MILLISECONDS[subject.__name__], strict=True)
        # The memory, the difference, the reroutes and the one layer are made up.
        runs = {way: models.Run(step, 10**9, 0.0, 0, {"conv": ms}) for way, (step, ms) in times}
        return runs, Summary(checked=25)

    def time_model(self, build, device, ways):
        """This is made up."""
        run = ModelRun(Timing.of([12.0]), 900.0, 10**9, 0.01, kernels={"a kernel": 7.0})
        return ModelRow(build.__name__, runs=dict.fromkeys(ways, run))

    def time_layers(self, device, shape):
        """And so is this."""
        ours = {"native": Outcome(Timing.of([1.0]), True)}
        return Benchmark(self._stack, (Row("pad", "forward", "", 0.9, {"eager": Timing.of([2.0])}, ours),))

    def decode(self, build, device, way, reference):
        """Plain torch's error is recorded. All else is made up."""
        error = {"torch": 0.88, video.REFERENCE: 0.0}.get(way, 0.01)
        frames = video.thumbnails(torch.randn(1, 3, 5, 9, 16))
        reroutes = (Reroute("upsample_nearest3d bfloat16", "split", "size", "it is large", 1),)
        return video.Run(error, 2000.0, 5 * 10**10, frames, Summary(reroutes if "guard" in way else ()))

    def audit(self, build, device, folder):
        """This is made up."""
        files = {"case": f"{folder}/a.json", "script_file": f"{folder}/a.py"}
        finding = Finding("decoder.upsampler", "upsample_nearest3d bfloat16", "wrong values", **files)
        return Summary(checked=9, findings=(finding,))

    def split(self, build, limit):
        """This needs no GPU, and so it really runs."""
        return slabs._split(build, limit)


class RecordedCompilers:
    """Which targets each NVRTC accepted. The code that they give is only the target's name."""

    def __init__(self, *_):
        self.versions, self.missing = sorted(ACCEPTED_CAPABILITIES, key=release), {}

    def label(self, version):
        return f"NVRTC {version}"

    def compile(self, version, sources):
        targets = [re.search(r"architecture=(\w+_(\d+))", " ".join(each.options)) for each in sources]
        return [
            compiling.Compiled(
                version,
                None
                if int(target[2]) in ACCEPTED_CAPABILITIES[version]
                else "invalid value for --gpu-architecture",
                target[1],
                base64.b64encode(target[1].encode()).decode(),
            )
            for target in targets
        ]


@dataclass
class Executed:
    notebook: nbformat.NotebookNode
    names: dict

    def outputs(self, kind):
        shown = (output.data for cell in self.notebook.cells for output in cell.get("outputs", ()))
        return [data[kind] for data in shown if kind in data]

    @property
    def text(self):
        return "\n".join(self.outputs("text/plain"))

    @property
    def html(self):
        return "\n".join(self.outputs("text/html"))

    @property
    def results(self):
        return tuple(records.from_document(Result, each) for each in self.outputs(RESULT_MIME_TYPE))

    @property
    def verdicts(self):
        return [result.verdict.value for result in self.results]


def replay(patch, folder, notebook, stack, **parameters):
    """``patch`` is pytest's monkeypatch. ``notebook`` is the name of one of ours."""
    libraries = [
        Library("cudnn", version, 13, folder / version, "installed") for version in ("9.14.0", "9.19.0")
    ]
    for library in libraries:
        records.write_atomically(library.folder / "libcudnn.so.9", "")
    find_spec, shown = importlib.util.find_spec, []
    installed = {name: ModuleSpec(name, None) for name in ("diffusers", "monai")}
    patch.setattr(
        importlib.util, "find_spec", lambda name, *rest: installed.get(name) or find_spec(name, *rest)
    )
    patch.setattr(runner, "torch_child", lambda environment=None: RecordedChild(stack, environment))
    patch.setattr(cache, "available", lambda *_: libraries if stack.has_gpu else [])
    patch.setattr(upgrade, "torch_cuda", lambda: 13)
    patch.setattr(compiling, "Compilers", RecordedCompilers)
    patch.setattr(disassembly, "find_nvdisasm", lambda: None)
    for module in (page, publishing):
        patch.setattr(module, "show_output", lambda data, raw: shown.append(data))
    pyplot.switch_backend("agg")

    executed = Executed(nbformat.read(notebooks.ours()[notebook], 4), {"__name__": "__main__"})
    for cell in executed.notebook.cells:
        if cell.cell_type == "code":
            exec(cell.source, executed.names)
            if "parameters" in cell.metadata.get("tags", ()):
                executed.names.update(parameters)
            cell.outputs = [nbformat.v4.new_output("display_data", data) for data in [*shown, *_pictures()]]
            shown.clear()
    return executed


def _pictures():
    for figure in map(pyplot.figure, pyplot.get_fignums()):
        figure.savefig(png := io.BytesIO())
        pyplot.close(figure)
        yield {
            "image/png": base64.b64encode(png.getvalue()).decode(),
            "text/plain": figure.axes[0].get_title("left"),
        }
