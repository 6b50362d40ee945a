"""Which compiler knows which GPU, and what happens when code for this GPU is missing."""

from __future__ import annotations

from matplotlib.colors import ListedColormap

from repro.articles import page, tiles
from repro.articles.lab import Lab, Measurements, measurements
from repro.records import Case, Result, Verdict
from repro.system.compatibility import GENERATIONS
from repro.versions.compiling import Compilers, Source

CASE = Case(
    "gpu-too-new",
    "torch has no code that runs on this GPU",
    source="https://github.com/pytorch/pytorch/issues/21468",
    advice="Install a torch that was built for this GPU. `repro check` prints the command.",
)
CAPABILITIES = ((6, 0), (7, 0), (7, 5), (8, 0), (8, 6), (9, 0), (10, 0), (12, 0))


def show_missing(compilers: Compilers, download: bool) -> None:
    if download:
        for reason in compilers.missing.values():
            page.say(reason, "muted")
    elif compilers.missing:
        names, remedy = ", ".join(compilers.missing), "`download=True` fetches them, up to 1.5 GB each."
        page.say(f"Not on this machine: NVRTC {names}. {remedy}", "muted")


def matrix(compilers: Compilers, kernel: str) -> None:
    sources = [Source(kernel, ("--gpu-architecture=compute_{}{}".format(*each),)) for each in CAPABILITIES]
    errors = {v: [each.error for each in compilers.compile(v, sources)] for v in compilers.versions}
    if not errors:
        page.not_run("no NVRTC, the CUDA compiler as a library, was found")
        return
    plot = page.axes("Which compiler accepts which GPU", height=1.3 + 0.4 * len(errors))
    cells = [[error is None for error in row] for row in errors.values()]
    plot.imshow(cells, cmap=ListedColormap(["#f6d9c4", "#c6e9dd"]), vmin=0, vmax=1, aspect="auto")
    for row, accepted in enumerate(cells):
        for column, ok in enumerate(accepted):
            plot.text(column, row, "yes" if ok else "no", ha="center", va="center", fontsize=9)
    gpus = [f"{GENERATIONS[major, minor].name}\n{major}.{minor}" for major, minor in CAPABILITIES]
    plot.set_xticks(range(len(gpus)), gpus, fontsize=8)
    plot.set_yticks(range(len(errors)), [compilers.label(v).replace(" (", "\n(") for v in errors], fontsize=9)
    refusals = [(compilers.label(v), next(filter(None, row))) for v, row in errors.items() if any(row)]
    page.table(("compiler", "how it refuses"), refusals)


def missing_code(lab: Lab, compilers: Compilers) -> Measurements:
    """Load one kernel as machine code for another GPU, as PTX, and as machine code for this GPU."""
    if lab.lacks_gpu("loading code"):
        return ()
    assert lab.stack.capability is not None
    own = "sm_{}{}".format(*lab.stack.capability)
    if lab.stack.capability < (8, 0) or not compilers.versions:
        page.not_run("this needs an NVRTC, and a GPU of compute capability 8.0 or later")
        return ()
    other = "sm_90" if lab.stack.capability[0] == 8 else "sm_80"
    sources = [Source.of_file("tiles.cu", target, "FP16") for target in (other, "compute_80", own)]
    foreign, portable, native = compilers.compile(compilers.versions[-1], sources)
    images = {
        f"machine code for {other}": foreign.error or foreign.binary,
        "PTX for compute_80": portable.error or portable.ptx.encode(),
        f"machine code for {own}": native.error or native.binary,
    }
    rows, times = [], {}
    for name, image in images.items():
        reply = None if isinstance(image, str) else lab.call(tiles.start_up, image, lab.device, fresh=True)
        rows.append((name, image if reply is None else "runs, and is exact" if reply.ok else reply.detail))
        if reply and reply.ok:
            times[name] = reply.value
    page.table(("a GEMM kernel, as", "result"), rows)
    page.bars("Time to load one kernel, with the driver's cache off", times, "ms")
    return measurements("time to load one kernel", times)


def verdict(lab: Lab, launch_error: str | None, measured: Measurements) -> Result:
    """``launch_error`` is empty if torch launched a kernel, and None if that was not tried."""
    if launch_error is None:
        return lab.result(CASE, Verdict.NOT_RUN, f"needs a GPU: {lab.why_no_gpu}")
    if launch_error:
        return lab.result(CASE, Verdict.AFFECTED, launch_error, measured)
    return lab.result(CASE, Verdict.NOT_AFFECTED, "torch's own kernels and cuBLAS run here", measured)
