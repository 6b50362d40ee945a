"""``repro bench``"""

from __future__ import annotations

import inspect
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn, TypeVar

import typer
from rich.table import Table

from repro import records
from repro.bench import draws, workloads
from repro.bench.workloads import Workload
from repro.cli.common import console, errors, finish, not_run, print_json, reading_arguments
from repro.cli.options import Json
from repro.records.benchmark import Benchmark, ModelBenchmark, ModelRow, Row
from repro.system import native
from repro.system.loaded import Stack, stack

app = typer.Typer(rich_markup_mode=None)

_NAME_WIDTH = 150  # of a kernel
_BEHIND = 0.95  # of torch's speed; below it a call counts as slower, and not as noise

Measured = TypeVar("Measured", Benchmark, ModelBenchmark)
Show = Callable[[Benchmark, Sequence[str]], None]
Device = Annotated[str, typer.Option(help="cuda, cuda:N or cpu.")]
Rounds = Annotated[int, typer.Option(min=1, max=1000, help="Samples of each variant.")]
Out = Annotated[Path | None, typer.Option(dir_okay=False, help="Write the JSON to this file too.")]
Dtype = Annotated[str, typer.Option(help="The dtype of your own shape.")]


@app.callback(invoke_without_command=True)
def bench(context: typer.Context) -> None:
    """Time our kernels beside PyTorch and the hardware's limit. By default: conv, gemm and permute."""
    if context.invoked_subcommand is None:
        _measure([*workloads.conv_rows(), *workloads.gemm_rows(), *workloads.permute_rows()])


def _measure(
    rows: Sequence[Workload],
    *,
    row: Annotated[list[str] | None, typer.Option(help="Only this row. May be repeated.")] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Not this row. May be repeated.")] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="native, split, auto, or fast for torch under the guard. May be repeated."),
    ] = None,
    tier: Annotated[str | None, typer.Option(help="Use kernels up to general, sm80 or sm90.")] = None,
    shared_kb: Annotated[
        int | None, typer.Option(min=32, max=1024, help="Plan convolutions for so much shared memory.")
    ] = None,
    tf32: Annotated[bool, typer.Option(help="Let float32 run as TF32.")] = True,
    device: Device = "cuda",
    rounds: Rounds = 7,
    autotune: Annotated[bool, typer.Option(help="Time cudnn.benchmark=True too.")] = True,
    compile: Annotated[bool, typer.Option(help="Time torch.compile too, which takes seconds a row.")] = False,
    json: Json = False,
    out: Out = None,
) -> None:
    with reading_arguments():
        rows = workloads.pick(rows, row or (), skip or ())
        import torch

        from repro.bench import measure

        here = stack(device)
        drawn, of_layers = rows[0].drawn, rows[0].calls[0].is_function
        backends = tuple(backend or ["native", *["auto"] * (drawn or of_layers), *["fast"] * drawn])
        place = torch.device(device)
        options = measure.Options(place, backends, rounds, autotune, compile, tier, shared_kb, tf32)
    _require_device(here, device, " with a small shape")

    def progress(result: Benchmark) -> str:
        return f"[{len(result.rows)}/{len(rows)}] {result.rows[-1].name}: {result.rows[-1].group}"

    result, stopped = _follow(Benchmark(here, ()), measure.benchmark(rows, options), progress, out)
    show = _show_draw if drawn else partial(_show, passed="right" if of_layers else "exact")
    _report(result, backends, json, out, stopped, show)


def _sizes(name: str, text: str | None) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in (text or "").strip("()[] ").replace("x", ",").split(","))
    except ValueError:
        raise ValueError(f"--{name} is {text!r}; expected integers such as 2,64,128") from None


def _require_device(here: Stack, device: str, hint: str = "") -> None:
    if not device.startswith("cpu") and not here.has_gpu:
        not_run(f"no GPU ({here.gpu_error}). Try --device cpu{hint}.")


def _follow(
    latest: Measured, results: Iterable[Measured], progress: Callable[[Measured], str], out: Path | None
) -> tuple[Measured, bool]:
    """Log and save the partial results. Return the last one, and whether Ctrl-C cut the run short."""
    if out:
        with reading_arguments():
            out.parent.mkdir(parents=True, exist_ok=True)
    due, stopped = 0.0, False
    try:
        for latest in results:
            errors.print(progress(latest), style="dim")
            if (began := time.monotonic()) >= due:  # of many quick rows, saving takes a twentieth of the time
                _save(latest, out)
                due = began + 20 * (time.monotonic() - began)
    except KeyboardInterrupt:
        stopped = True
    _save(latest, out)
    return latest, stopped


def _save(result: object, out: Path | None) -> None:
    if out:
        with reading_arguments():
            records.save(result, out)


def _report(
    result: Benchmark,
    backends: Sequence[str],
    json: bool,
    out: Path | None,
    stopped: bool,
    show: Show | None = None,
) -> NoReturn:
    if json:
        print_json(result)
    else:
        (show or _show)(result, backends)
    _save(result, out)
    wrong = any(not outcome.exact for each in result.rows for outcome in each.ours.values())
    finish(fault=wrong, incomplete=stopped or any(each.problem for each in result.rows))


def _command(choose_rows: Callable[..., Sequence[Workload]]) -> None:
    """Register a command that has the options of ``choose_rows`` and those of ``_measure``."""
    own, shared = (inspect.signature(each, eval_str=True).parameters for each in (choose_rows, _measure))
    parameters = [*own.values(), *list(shared.values())[1:]]

    def command(**options: Any) -> None:
        with reading_arguments():
            rows = choose_rows(**{name: options.pop(name) for name in own})
        _measure(rows, **options)

    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(choose_rows.__name__, help=choose_rows.__doc__)(command)


@_command
def conv(
    passes: Annotated[
        list[str] | None, typer.Option("--pass", help="forward, channels-last or backward. By default, all.")
    ] = None,
    input: Annotated[str | None, typer.Option(help="Your own input shape, such as 2,32,64,64,64.")] = None,
    weight: Annotated[str | None, typer.Option(help="Its weight's shape.")] = None,
    stride: str = "1",
    padding: str = "0",
    dilation: str = "1",
    groups: int = 1,
    transposed: bool = False,
    dtype: Dtype = "bfloat16",
) -> Sequence[Workload]:
    """Convolutions: the forward pass in both layouts, and both gradients."""
    passes = list(dict.fromkeys(passes or workloads.PASSES))
    if input is None and weight is None:
        return workloads.conv_rows(passes)
    args: dict[str, Any] = {"groups": groups, "transposed": transposed}
    for name, text in {"stride": stride, "padding": padding, "dilation": dilation}.items():
        values = _sizes(name, text)
        args[name] = values if len(values) > 1 else values[0]
    shapes = _sizes("input", input), _sizes("weight", weight)
    return list(workloads.conv("yours", *shapes, dtype, passes, **args))


@_command
def gemm(
    mnk: Annotated[
        list[str] | None, typer.Option(help="Your own sizes, such as 4096,4096,1024. May be repeated.")
    ] = None,
    form: Annotated[str, typer.Option(help="NN, NT, TN or TT: which operands are stored transposed.")] = "NT",
    dtype: Dtype = "bfloat16",
) -> Sequence[Workload]:
    """Matrix products. float32 runs as TF32, unless --no-tf32 is given."""
    yours = [workloads.gemm("your", _sizes("mnk", text), dtype, form.upper()) for text in mnk or ()]
    return yours or workloads.gemm_rows()


@_command
def permute(
    shape: Annotated[str | None, typer.Option(help="Your own shape, such as 512,512,512.")] = None,
    dims: Annotated[str | None, typer.Option(help="Its permutation, such as 2,0,1.")] = None,
    dtype: Dtype = "float32",
) -> Sequence[Workload]:
    """Permuting copies. Their floor is a plain copy."""
    if shape is None and dims is None:
        return workloads.permute_rows()
    return [workloads.permute("yours", _sizes("shape", shape), _sizes("dims", dims), dtype)]


@_command
def layer(
    passes: Annotated[
        list[str] | None,
        typer.Option("--pass", help="forward or backward, in both layouts. By default, both."),
    ] = None,
    input: Annotated[str | None, typer.Option(help="Your own input shape, of 4 or 5 sizes.")] = None,
    dtype: Annotated[str, typer.Option(help="The dtype of every row.")] = "bfloat16",
) -> Sequence[Workload]:
    """Norms, padding, upsampling and cat. Their floor is a copy of the bytes that they must move."""
    shape = () if input is None else _sizes("input", input)
    return workloads.layer_rows(passes or workloads.LAYER_PASSES, shape, dtype)


@_command
def draw(
    families: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FAMILY]...", help=f"{', '.join(draws.FAMILIES)}; by default all."),
    ] = None,
    calls: Annotated[int, typer.Option(min=1, max=10000, help="Of each family and size.")] = 20,
    seed: Annotated[int, typer.Option(help="Another seed draws other calls.")] = 0,
    size: Annotated[
        list[str] | None,
        typer.Option(help="small (to 4 MiB), large (to 512 MiB) or 1GiB. By default the first two."),
    ] = None,
) -> Sequence[Workload]:
    """Random calls, as native, auto and under fast=True: each family's mean, and its worst call."""
    return draws.rows(families or list(draws.FAMILIES), size or draws.USUAL_SIZES, calls, seed)


@app.command()
def model(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help="wan, wan-fp32, flux-vae, dynunet, dynunet-fp32 or mednext; by default all. "
            "Or module:function, which returns (model, input, ...) and may take the device.",
        ),
    ] = None,
    way: Annotated[
        list[str] | None,
        typer.Option(help="fast, compiled or both, beside eager. By default all; compiling takes minutes."),
    ] = None,
    input: Annotated[str | None, typer.Option(help="Another input shape for a named model.")] = None,
    train: Annotated[bool, typer.Option(help="Time your model's gradients too.")] = False,
    autocast: Annotated[str | None, typer.Option(help="Run your model under bfloat16 or float16.")] = None,
    channels_last: Annotated[bool, typer.Option(help="Lay out weights and inputs so.")] = False,
    float32: Annotated[bool, typer.Option(help="Also measure the error from the model in float32.")] = False,
    kernels: Annotated[int, typer.Option(min=0, help="How many of the longest kernels to show.")] = 6,
    summary: Annotated[bool, typer.Option(help="Show what fast=True took and left.")] = False,
    device: Device = "cuda",
    rounds: Rounds = 5,
    json: Json = False,
    out: Out = None,
) -> None:
    """Whole models as eager torch, under fast=True, compiled, and both."""
    with reading_arguments():
        import torch

        from repro.bench import models, steps

        shape = () if input is None else _sizes("input", input)
        found = [models.find(name, shape, train, autocast) for name in dict.fromkeys(names or models.MODELS)]
        result = ModelBenchmark(stack(device), ())
        options = steps.Options(torch.device(device), tuple(way or steps.WAYS), rounds, float32)
    _require_device(result.stack, device, " with a small shape")

    def progress(result: ModelBenchmark) -> str:
        return f"{result.rows[-1].name}: {', '.join(result.rows[-1].runs) or 'not run'}"

    results = steps.benchmark([replace(each, channels_last=channels_last) for each in found], options)
    result, stopped = _follow(result, results, progress, out)
    if json:
        print_json(result)
    else:
        _show_models(result, kernels, summary)
    # Where eager torch's own results are not finite, no way can be told from it.
    comparable = [row for row in result.rows if row.runs and math.isfinite(row.runs["eager"].difference)]
    broken = any(not math.isfinite(run.difference) for row in comparable for run in row.runs.values())
    finish(fault=broken, incomplete=stopped or any(row.problem for row in result.rows))


@app.command()
def pencil(
    size: Annotated[
        list[int] | None, typer.Option(min=2, max=2048, help="The cube's side. Default: 256 and 512.")
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, max=64)] = 2,
    backend: Annotated[str, typer.Option(help="The transport.")] = "auto",
    device: Annotated[str, typer.Option(help="cpu, or cuda to time one rank's packing.")] = "cpu",
    rounds: Rounds = 15,
    json: Json = False,
    out: Out = None,
) -> None:
    """Pencil transposes on real ranks, beside mpi4py-fft."""
    import torch

    from repro.bench.pencil import benchmark
    from repro.pencil import BACKENDS

    with reading_arguments():
        if backend not in BACKENDS:
            raise ValueError(f"unknown backend {backend!r}; expected one of {', '.join(BACKENDS)}")
        here = stack(device)
    _require_device(here, device)
    try:
        result = benchmark(size or (256, 512), ranks, backend, torch.device(device), rounds)
    except (ChildProcessError, torch.OutOfMemoryError) as error:
        not_run(error)
    _report(result, [backend], json, out, stopped=False)


@app.command()
def overhead(device: Device = "cuda", rounds: Rounds = 15, json: Json = False, out: Out = None) -> None:
    """The host time of small calls, under the guard and native, beside torch's own."""
    import torch

    from repro.bench.overhead import WAYS, benchmark

    with reading_arguments():
        here = stack(device)
    _require_device(here, device)
    try:
        native.load(device)
    except native.NativeUnavailable as error:
        not_run(error)
    result = benchmark(torch.device(device), rounds)
    if not json:
        for row in result.rows:
            peer = row.peers["eager"].median
            medians = {way: outcome.timing.median for way, outcome in row.ours.items()}
            ours = ", ".join(f"{way} {1e3 * ms:.1f} ({ms / peer:.2f}×)" for way, ms in medians.items())
            console.print(f"{row.name}, in µs: torch {1e3 * peer:.1f}, {ours}")
    _report(result, WAYS, json, out, stopped=False)


def _machine(here: Stack) -> str:
    return f"{here.gpu or 'CPU'}, torch {here.torch}, cuDNN {here.cudnn or 'none'}"


def _show_problems(rows: Sequence[Row]) -> None:
    for row in rows:
        for text in filter(None, (row.problem, *(outcome.detail for outcome in row.ours.values()))):
            console.print(f"{row.name}: {text}", style="red")


def _show_draw(result: Benchmark, backends: Sequence[str]) -> None:
    console.print(f"{_machine(result.stack)}. Geometric means, and the worst call.")
    for group, means in itertools.groupby(result.means, lambda mean: mean.group):
        rows = [row for row in result.rows if row.group == group]
        console.print(f"\n{group}: {len(rows)} calls", style="bold")
        for mean in means:
            gains = {row.name: (gain, row) for row in rows if (gain := row.speedup(mean.backend))}
            worst, behind = min(gains, key=lambda x: gains[x][0]), sum(x < _BEHIND for x, _ in gains.values())
            console.print(f"{mean.backend}: {mean.speedup:.2f}× torch's best, and {behind} under {_BEHIND}×")
            console.print(f"  worst {mean.worst_speedup:.2f}×, {worst}: {gains[worst][1].call}")
            if mean.backend == "native" and mean.of_floor:
                worst_row = min(
                    (row for _, row in gains.values()), key=lambda row: row.of_floor("native") or 1
                )
                shares = f"{mean.of_floor:.0%} of the floor, and at worst {mean.worst_of_floor:.0%}"
                console.print(f"  {shares}, {worst_row.name}: {worst_row.call}")
        firsts = {
            x: [row.first_calls[x] for row in rows if x in row.first_calls] for x in ("eager", *backends)
        }
        times = [f"{x} {statistics.median(ms):.3g} ({max(ms):.3g})" for x, ms in firsts.items() if ms]
        console.print(f"A new shape's first call, median and longest, in ms of the host: {', '.join(times)}")
    _show_problems(result.rows)


def _show(result: Benchmark, backends: Sequence[str], passed: str = "exact") -> None:
    """``passed`` is the word for a good result: "exact" if bit for bit, "right" if within rounding."""
    console.print(f"{_machine(result.stack)}. Median times in ms.")
    for group in dict.fromkeys(row.group for row in result.rows):
        rows = [row for row in result.rows if row.group == group]
        for backend in backends:
            table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
            table.add_column("row", no_wrap=True)
            for heading in (backend, "±%", "peer", "gain", "floor", "of floor", "+MB", "check", "auto"):
                table.add_column(heading, justify="right")
            for row in rows:
                table.add_row(row.name, *_cells(row, backend, passed))
            console.print(f"\n{group}", style="bold")
            console.print(table, soft_wrap=False)
        _show_problems(rows)
    if result.means:
        console.print("\nGeometric means, and the worst row", style="bold")
    for mean in result.means:
        console.print(
            f"{mean.group}: {mean.backend} is {mean.speedup:.2f}× the peer's best ({mean.worst_speedup:.2f}×)"
            + (f", at {mean.of_floor:.0%} of the floor ({mean.worst_of_floor:.0%})" if mean.of_floor else "")
            + f"; rows: {mean.rows}"
        )


def _cells(row: Row, backend: str, passed: str) -> list[str]:
    if (ours := row.ours.get(backend)) is None:
        return ["not run" if row.problem else "none"]
    taken = ours.timing
    figures = (
        (taken.median, "{:.4g}"),
        (50 * (taken.most - taken.least) / taken.median, "{:.0f}"),
        (row.peer_best, "{:.4g}"),
        (row.speedup(backend), "{:.2f}×"),
        (row.floor, "{:.3g}"),
        (row.of_floor(backend), "{:.0%}"),
        (ours.extra_bytes and ours.extra_bytes / 1e6, "{:.0f}"),
    )
    cells = ["" if value is None else form.format(value) for value, form in figures]
    return [*cells, passed if ours.exact else "WRONG", row.auto]


def _show_models(result: ModelBenchmark, kernels: int, summary: bool) -> None:
    console.print(f"{result.stack.gpu or 'CPU'}, torch {result.stack.torch}. Median times in ms.")
    for row in result.rows:
        console.print(f"\n{row.name}: {row.step or 'not run'}", style="bold")
        if row.runs:
            console.print(_model_table(row), soft_wrap=False)
        if row.problem:
            console.print(row.problem, style="red")
        for way, run in row.runs.items():
            if kernels:
                console.print(f"{way}: {sum(run.kernels.values()):.4g} ms in kernels, of which")
            for name, spent in list(run.kernels.items())[:kernels]:
                console.print(f"{spent:9.2f}  {_short(name)}")
            if summary and run.summary:
                console.print(f"{way}: {run.summary}")
    for way, over in (("fast", "eager"), ("fast", "compiled"), ("both", "compiled")):
        gains = [gain for row in result.rows if (gain := row.speedup(way, over))]
        if len(gains) > 1:
            mean = statistics.geometric_mean(gains)
            console.print(f"{way} is {mean:.2f}× {over}, as a mean of {len(gains)}")


def _short(kernel: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "c10::", "at::"):
        kernel = kernel.replace(noise, "")
    return kernel[:_NAME_WIDTH]


def _model_table(row: ModelRow) -> Table:
    columns = {
        "step": lambda way, run: f"{run.timing.median:.4g}",
        "× eager": lambda way, run: f"{row.speedup(way):.2f}",
        "× compiled": lambda way, run: "compiled" in row.runs and f"{row.speedup(way, 'compiled'):.2f}",
        "first call": lambda way, run: f"{run.first_call:.0f}",
        "peak MB": lambda way, run: run.peak_bytes is not None and f"{run.peak_bytes / 1e6:.0f}",
        "from eager": lambda way, run: f"{run.difference:.2g}",
        "from float32": lambda way, run: run.error is not None and f"{run.error:.3g}",
    }
    cells = {heading: [cell(*each) or "" for each in row.runs.items()] for heading, cell in columns.items()}
    shown = {heading: column for heading, column in cells.items() if any(column)}
    table = Table("way", box=None, pad_edge=False)
    for heading in shown:
        table.add_column(heading, justify="right")
    for line in zip(row.runs, *shown.values(), strict=True):
        table.add_row(*line)
    return table
