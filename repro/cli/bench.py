"""``repro bench``"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from repro import records
from repro.bench import workloads
from repro.bench.workloads import Workload
from repro.cli.bench_common import Device, Out, Rounds, require_device, sizes
from repro.cli.bench_model import model
from repro.cli.common import console, errors, finish, reading_arguments
from repro.cli.options import Json
from repro.records.benchmark import Benchmark, Row

app = typer.Typer(rich_markup_mode=None)

Dtype = Annotated[str, typer.Option(help="The dtype of your own shape.")]


@app.callback(invoke_without_command=True)
def bench(context: typer.Context) -> None:
    """Time our kernels beside PyTorch and the hardware's limit. By default: conv, gemm and permute."""
    if context.invoked_subcommand is None:
        _measure([*workloads.conv_rows(), *workloads.gemm_rows(), *workloads.permute_rows()])


def _measure(
    rows: Sequence[Any],
    *,
    row: Annotated[list[str] | None, typer.Option(help="Only this row. May be repeated.")] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Not this row. May be repeated.")] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(help="native (the default, for layers with auto), split or auto. May be repeated."),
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
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
        import torch

        from repro.bench import layers, measure
        from repro.system.loaded import stack

        here = stack(device)
        of_layers = not isinstance(rows[0], Workload)
        backends = tuple(backend or ["native", *["auto"] * of_layers])
        options = measure.Options(
            torch.device(device), backends, rounds, autotune, compile, tier, shared_kb, tf32
        )
    require_device(here, device)
    result = Benchmark(here, ())
    with contextlib.suppress(KeyboardInterrupt):  # the rows so far are still shown
        for result in (layers.benchmark if of_layers else measure.benchmark)(rows, options):
            errors.print(
                f"[{len(result.rows)}/{len(rows)}] {result.rows[-1].name}: {result.rows[-1].group}",
                style="dim",
            )
            if out:
                with reading_arguments():
                    records.save(result, out)
    _report(result, options.backends, json, out, len(result.rows) < len(rows), exact=not of_layers)


def _report(
    result: Benchmark,
    backends: Sequence[str],
    json: bool,
    out: Path | None,
    stopped: bool = False,
    exact: bool = True,
) -> None:
    """``exact`` says that results were checked bit for bit, and not within rounding."""
    if json:
        print(records.dumps(result), end="")
    else:
        _show(result, backends, "exact" if exact else "right")
    if out:
        with reading_arguments():
            records.save(result, out)
    wrong = any(not outcome.exact for each in result.rows for outcome in each.ours.values())
    finish(fault=wrong, incomplete=stopped or any(each.problem for each in result.rows))


def _command(choose_rows: Callable[..., Sequence[Any]]) -> None:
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
        values = sizes(name, text)
        args[name] = values if len(values) > 1 else values[0]
    return list(
        workloads.conv("yours", sizes("input", input), sizes("weight", weight), dtype, passes, **args)
    )


@_command
def gemm(
    mnk: Annotated[
        list[str] | None, typer.Option(help="Your own sizes, such as 4096,4096,1024. May be repeated.")
    ] = None,
    form: Annotated[str, typer.Option(help="NN, NT, TN or TT: which operands are stored transposed.")] = "NT",
    dtype: Dtype = "bfloat16",
) -> Sequence[Workload]:
    """Matrix products. float32 runs as TF32, unless --no-tf32 is given."""
    yours = [workloads.gemm("your", sizes("mnk", text), dtype, form.upper()) for text in mnk or ()]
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
    return [workloads.permute("yours", sizes("shape", shape), sizes("dims", dims), dtype)]


@_command
def layer(
    passes: Annotated[
        list[str] | None,
        typer.Option("--pass", help="forward or backward, in both layouts. By default, both."),
    ] = None,
    input: Annotated[str | None, typer.Option(help="Your own input shape, of 4 or 5 sizes.")] = None,
    dtype: Annotated[str, typer.Option(help="The dtype of every row.")] = "bfloat16",
) -> Sequence[Any]:
    """Norms, padding, upsampling and cat. Their floor is a copy of the bytes that they must move."""
    from repro.bench import layers

    return layers.rows(passes or layers.PASSES, () if input is None else sizes("input", input), dtype)


app.command()(model)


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
    from repro.system.loaded import stack

    with reading_arguments():
        if backend not in BACKENDS:
            raise ValueError(f"unknown backend {backend!r}; expected one of {', '.join(BACKENDS)}")
        here = stack(device)
    try:
        if device != "cpu" and not here.has_gpu:
            raise ChildProcessError(f"no GPU ({here.gpu_error})")
        result = benchmark(size or (256, 512), ranks, backend, torch.device(device), rounds)
    except (ChildProcessError, torch.OutOfMemoryError) as error:
        errors.print(f"not run: {error}", soft_wrap=True)
        finish(fault=False, incomplete=True)
    _report(result, [backend], json, out)


@app.command()
def overhead(
    device: Device = "cuda",
    rounds: Rounds = 15,
    json: Json = False,
    out: Out = None,
) -> None:
    """The host time of small calls, under the guard and native, beside torch's own."""
    import torch

    from repro.bench.overhead import WAYS, benchmark
    from repro.system import native
    from repro.system.loaded import stack

    with reading_arguments():
        here = stack(device)
    try:
        if device != "cpu" and not here.has_gpu:
            raise native.NativeUnavailable(f"no GPU ({here.gpu_error})")
        native.load(device)
    except native.NativeUnavailable as error:
        errors.print(f"not run: {error}", soft_wrap=True)
        finish(fault=False, incomplete=True)
    result = benchmark(torch.device(device), rounds)
    if not json:
        for row in result.rows:
            peer = row.peers["eager"].median
            ours = (
                f"{way} {1e3 * x.timing.median:.1f} ({x.timing.median / peer:.2f}×)"
                for way, x in row.ours.items()
            )
            console.print(f"{row.name}, in µs: torch {1e3 * peer:.1f}, {', '.join(ours)}", soft_wrap=True)
    _report(result, WAYS, json, out)


def _show(result: Benchmark, backends: Sequence[str], passed: str) -> None:
    here = result.stack
    console.print(
        f"{here.gpu or 'CPU'}, torch {here.torch}, cuDNN {here.cudnn or 'none'}. Median times in ms."
    )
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
            console.print(table)
        for row in rows:
            for text in filter(None, (row.problem, *(outcome.detail for outcome in row.ours.values()))):
                console.print(f"{row.name}: {text}", style="red", soft_wrap=True)
    if result.means:
        console.print("\nGeometric means, and the worst row", style="bold")
    for mean in result.means:
        console.print(
            f"{mean.group}: {mean.backend} is {mean.speedup:.2f}× the peer's best ({mean.worst_speedup:.2f}×)"
            + (f", at {mean.of_floor:.0%} of the floor ({mean.worst_of_floor:.0%})" if mean.of_floor else "")
            + f"; rows: {mean.rows}",
            soft_wrap=True,
        )


def _cells(row: Row, backend: str, passed: str) -> list[str]:
    if (ours := row.ours.get(backend)) is None:
        return ["not run" if row.problem else "none"]
    time = ours.timing
    figures = (
        (time.median, "{:.4g}"),
        (50 * (time.most - time.least) / time.median, "{:.0f}"),
        (row.peer_best, "{:.4g}"),
        (row.speedup(backend), "{:.2f}×"),
        (row.floor, "{:.3g}"),
        (row.of_floor(backend), "{:.0%}"),
        (ours.extra_bytes and ours.extra_bytes / 1e6, "{:.0f}"),
    )
    cells = ["" if value is None else form.format(value) for value, form in figures]
    return [*cells, passed if ours.exact else "WRONG", row.auto]
