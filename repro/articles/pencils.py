"""The pencil notebook's pictures, and what its ranks do."""

from __future__ import annotations

import importlib.util
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import psutil
import torch
from matplotlib.patches import Rectangle

from repro.articles import page
from repro.articles.lab import inconclusive
from repro.batch import charts
from repro.cases import catalogue, narrowed, runner
from repro.display import ORANGE
from repro.pencil import Decomposition, counts, launcher
from repro.pencil.geometry import Geometry, shape_of
from repro.records import Case, Measurement, PencilSetup, Result, Verdict
from repro.system import timing
from repro.system.loaded import stack

_PASTELS = ("#cfe3f2", "#c6e9dd", "#f7ecb5", "#e6d5e8", "#e0e0e0")
_GPU_TRANSPORTS = ("nccl", "nvshmem")
_BYTES_PER_RANK = 2**29  # for Python and torch
_OURS = Case(
    "pencil-transpose",
    "repro.pencil transposes a large array wrongly",
    device="cpu",
    source=catalogue.find("pencil-int32-counts").source,
    advice="Choose another `transport`.",
)


def _missing_mpi() -> str | None:
    """The launcher remembers its answer, but the reader may have installed an MPI since the last cell."""
    if launcher.missing_mpi():
        importlib.invalidate_caches()
        launcher.missing_mpi.cache_clear()
    return launcher.missing_mpi()


def corrupt(case: Case) -> Result:
    """Run the model of the fault and its control, and draw the rows that arrived wrong."""
    assert isinstance(case.trigger, PencilSetup)
    _missing_mpi()
    if small := _too_small(case.trigger):
        page.heading("A small stand-in")
        page.say(small, "muted")
    trigger, wrong = narrowed.run(case.trigger, 600)
    control = narrowed.run(case.control, 600)[0] if isinstance(case.control, PencilSetup) else None
    rows = {str(case.trigger): trigger} | ({f"control: {case.control}": control} if control else {})
    page.table(("call", "result"), rows.items())
    if trigger.wrong_fraction is not None:
        _draw(case.trigger, wrong)
    verdict, reason = runner.judge(case, trigger, control)
    return qualified(Result(case, verdict, reason, stack(), "cpu", "torch", trigger, control))


def qualified(result: Result) -> Result:
    """Turn "not affected" into "not run" if the case is a transpose that is too small to show the fault."""
    setup = result.case.trigger
    small = _too_small(setup) if isinstance(setup, PencilSetup) else None
    return inconclusive(result, small) if small else result


def _too_small(setup: PencilSetup) -> str | None:
    """A sentence that says so, if every count and offset of this transpose fits 32 bits."""
    geometry, ranks, largest = Geometry(setup.shape, (setup.ranks, 1)), range(setup.ranks), 0
    for rank, (own, other) in itertools.product(ranks, (("x", "y"), ("y", "x"))):
        sizes = [math.prod(shape_of(geometry.block(own, rank, other, peer))) for peer in ranks]
        largest = max(largest, *sizes, sum(sizes[:-1]))
    if largest > counts.MAX_COUNT:
        return None
    return f"This shape is a small stand-in: its largest count or offset is {largest:,}, which fits 32 bits."


def _draw(setup: PencilSetup, wrong: narrowed.Rows) -> None:
    geometry = Geometry(setup.shape, (setup.ranks, 1))
    [plots] = page.subplots(3.2, columns=2)
    titles = {"x": "Before: x pencils", "y": "After: y pencils (hatched: wrong)"}
    for plot, (pencil, title) in zip(plots, titles.items(), strict=True):
        for rank in range(setup.ranks):
            xs, ys, _ = geometry.box(pencil, rank)
            size = ys.stop - ys.start, xs.stop - xs.start
            part = Rectangle((ys.start, xs.start), *size, facecolor=_PASTELS[rank % 5], edgecolor="black")
            plot.add_patch(part)
            plot.text(*part.get_center(), f"rank {rank}" if all(size) else "", ha="center", va="center")
        plot.set(xlim=(0, setup.shape[1]), ylim=(setup.shape[0], 0), xlabel="y", ylabel="x")
        plot.locator_params(integer=True)
        plot.set_title(title, loc="left", fontsize=11)
    for x, y in wrong:
        plots[1].add_patch(Rectangle((y, x), 1, 1, facecolor=ORANGE, hatch="//", edgecolor="white"))


def _uses_mpi(transport: str) -> bool:
    return transport.startswith("mpi") or (transport == "auto" and not _missing_mpi())


def _transport_obstacle(transport: str) -> str | None:
    """Why this machine cannot use a transport, if it cannot."""
    if _uses_mpi(transport) and (missing := _missing_mpi()):
        return f"the transport {transport} {missing}"
    if transport in _GPU_TRANSPORTS and not stack().has_gpu:
        return f"the transport {transport} needs a GPU: {stack().gpu_error}"
    if transport == "nvshmem" and not importlib.util.find_spec("nvshmem"):
        return "the transport nvshmem needs nvshmem4py, from the `nvshmem` extra"
    return None


def _transpose_obstacle(shape: Sequence[int], ranks: int, transport: str) -> str | None:
    size, copies = math.prod(shape), 3 if "alltoall" in transport else 1
    if reason := _transport_obstacle(transport):
        return reason
    if size * copies + ranks * _BYTES_PER_RANK > psutil.virtual_memory().available:
        return f"the array's {size / 2**30:.3g} GiB and {ranks} ranks do not fit the free memory"
    return None


def _launch(function: Callable[..., Any], ranks: int, transport: str, *args: Any) -> list[Any]:
    """Each rank's value of ``function(*args)``. If the transport cannot run, show why and return []."""
    if reason := _transport_obstacle(transport):
        page.not_run(reason)
        return []
    name = f"{function.__module__}:{function.__name__}"
    return launcher.launch(name, ranks, *args, mpi=_uses_mpi(transport))


def refuse(shape: Sequence[int], ranks: int) -> None:
    """Run cuDecomp's fix, which refuses a count past 32 bits, and show the sizes that it still allows."""
    halo = counts.MAX_COUNT // (shape[0] * shape[2]) + 1
    if outcomes := _launch(narrowed.refusals, ranks, "mpi", shape, halo):
        page.table(("operation", "on every rank"), outcomes[0].items())
    sizes = {"float32": 4, "float64 or complex64": 8, "complex128": 16}
    largest = {name: counts.MAX_COUNT * size / 2**30 for name, size in sizes.items()}
    rows = [(name, f"{gib:.0f} GiB", f"{ranks * gib:.0f} GiB") for name, gib in largest.items()]
    page.table(("dtype", "largest pencil, Alltoallv", f"Alltoall on {ranks} ranks"), rows)


def _start(shape: Sequence[int], grid: Sequence[int], transport: str) -> tuple[Decomposition, torch.device]:
    device = launcher.take_gpu() if transport in _GPU_TRANSPORTS else "cpu"
    return Decomposition(shape, grid, transport), torch.device(device)


def transpose_on_rank(
    shape: Sequence[int], grid: Sequence[int], transport: str
) -> tuple[int, int, float, int]:
    """One rank's part of ``ours``: how many marks are wrong, of how many, the time and the workspace.

    To save memory, only one byte in 2^20 along z is marked with a value and checked.
    """
    d, device = _start(shape, grid, transport)
    every = 2**20

    def marks(pencil: str) -> torch.Tensor:
        parts = zip(d.slices(pencil), (1, 1, every), strict=True)
        x, y, z = (torch.arange(part.start, part.stop, step) for part, step in parts)
        return (1 + (x[:, None, None] * shape[1] + y[:, None] + z) % 255).to(device, torch.uint8)

    local = torch.empty(d.shape("x"), dtype=torch.uint8, device=device)
    local[..., ::every] = marks("x")
    out = d.transpose(local, "x", "y")
    wrong = out[..., ::every] != marks("y")
    milliseconds, _ = timing.timed(lambda: d.transpose(local, "x", "y", out=out), device, 1)
    return int(wrong.sum()), wrong.numel(), milliseconds, d.workspace_bytes


def ours(shape: Sequence[int], grid: Sequence[int], transport: str) -> Result:
    """Transpose an array of the same size with ``repro.pencil``, check it and time it."""
    size, ranks = charts.memory(math.prod(shape)), math.prod(grid)
    if reason := _transpose_obstacle(shape, ranks, transport):
        page.not_run(reason)
        return Result(_OURS, Verdict.NOT_RUN, reason, stack())
    by_rank = _launch(transpose_on_rank, ranks, transport, shape, grid, transport)
    wrong, checked, times, workspaces = zip(*by_rank, strict=True)
    if any(wrong):
        raise ArithmeticError(f"{sum(wrong)} of {sum(checked)} marked bytes are wrong")
    cost = f"{max(times):,.0f} ms, with {charts.memory(max(workspaces))} of workspace on each rank"
    reason = f"All {sum(checked):,} marked bytes are right. {size} took {cost}."
    time = Measurement(f"X to Y transpose of {size} on {ranks} ranks", transport, max(times), "ms")
    device = "cuda" if transport in _GPU_TRANSPORTS else "cpu"
    result = Result(_OURS, Verdict.NOT_AFFECTED, reason, stack(), device, measurements=(time,))
    geometry = Geometry(tuple(shape), tuple(grid))
    if grid[0] > 1 and max(math.prod(shape_of(geometry.box(each, 0))) for each in "xy") > counts.MAX_COUNT:
        page.say(reason, "good")
        return result
    small = "This is a small stand-in: no rank exchanges a pencil of 2³¹ bytes."
    page.say(f"{reason} {small}", "muted")
    return inconclusive(result, small)


def fft(d: Decomposition, local: torch.Tensor) -> torch.Tensor:
    """From x pencils to z pencils of the transform."""
    local = d.transpose(torch.fft.fft(local, dim=0), "x", "y")
    local = d.transpose(torch.fft.fft(local, dim=1), "y", "z")
    return torch.fft.fft(local, dim=2)


def fft_on_rank(shape: Sequence[int], grid: Sequence[int], transport: str) -> float:
    """One rank's largest error, relative to the largest value."""
    d, device = _start(shape, grid, transport)
    generator = torch.Generator().manual_seed(0)
    array = torch.randn(tuple(shape), dtype=torch.complex128, generator=generator).to(device)
    got, expected = fft(d, array[d.slices("x")]), torch.fft.fftn(array)
    return float((got - expected[d.slices("z")]).abs().max() / expected.abs().max())


def check_fft(grid: Sequence[int], transport: str) -> None:
    shape = (97, 80, 66)
    if each := _launch(fft_on_rank, math.prod(grid), transport, shape, grid, transport):
        error = float(np.max(each))
        if not error < 1e-12:
            raise ArithmeticError(f"the distributed FFT is off by {error:.2g} of the largest value")
        result = f"The FFT of {shape} in complex128 is within {error:.1g} of torch.fft.fftn"
        page.say(f"{result}, relative to the largest value.", "good")
