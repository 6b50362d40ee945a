"""``repro bench model``"""

from __future__ import annotations

import contextlib
import math
import statistics
from dataclasses import replace
from typing import Annotated

import typer
from rich.table import Table

from repro import records
from repro.cli.bench_common import Device, Out, Rounds, require_device, sizes
from repro.cli.common import console, errors, finish, reading_arguments
from repro.cli.options import Json
from repro.records.benchmark import ModelBenchmark, ModelRow

_NAME_WIDTH = 150  # of a kernel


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
        from repro.system.loaded import stack

        shape = () if input is None else sizes("input", input)
        found = [models.find(name, shape, train, autocast) for name in dict.fromkeys(names or models.MODELS)]
        result = ModelBenchmark(stack(device), ())
        options = steps.Options(torch.device(device), tuple(way or steps.WAYS), rounds, float32)
        if out:
            out.parent.mkdir(parents=True, exist_ok=True)
    require_device(result.stack, device)
    stopped = True
    with contextlib.suppress(KeyboardInterrupt):  # what was measured is still shown
        for result in steps.benchmark(
            [replace(each, channels_last=channels_last) for each in found], options
        ):
            errors.print(
                f"{result.rows[-1].name}: {', '.join(result.rows[-1].runs) or 'not run'}", style="dim"
            )
            if out:
                with reading_arguments():
                    records.save(result, out)
        stopped = False
    if json:
        print(records.dumps(result), end="")
    else:
        _show(result, kernels, summary)
    # Where eager torch's own results are not finite, no way can be told from it.
    comparable = [row for row in result.rows if row.runs and math.isfinite(row.runs["eager"].difference)]
    broken = any(not math.isfinite(run.difference) for row in comparable for run in row.runs.values())
    finish(fault=broken, incomplete=stopped or any(row.problem for row in result.rows))


def _show(result: ModelBenchmark, kernels: int, summary: bool) -> None:
    console.print(f"{result.stack.gpu or 'CPU'}, torch {result.stack.torch}. Median times in ms.")
    for row in result.rows:
        console.print(f"\n{row.name}: {row.step or 'not run'}", style="bold", soft_wrap=True)
        if row.runs:
            console.print(_table(row))
        if row.problem:
            console.print(row.problem, style="red", soft_wrap=True)
        for way, run in row.runs.items():
            if kernels:
                console.print(f"{way}: {sum(run.kernels.values()):.4g} ms in kernels, of which")
            for name, spent in list(run.kernels.items())[:kernels]:
                console.print(f"{spent:9.2f}  {_short(name)}", soft_wrap=True)
            if summary and run.summary:
                console.print(f"{way}: {run.summary}", soft_wrap=True)
    for way, over in (("fast", "eager"), ("fast", "compiled"), ("both", "compiled")):
        gains = [gain for row in result.rows if (gain := row.speedup(way, over))]
        if len(gains) > 1:
            console.print(
                f"{way} is {statistics.geometric_mean(gains):.2f}× {over}, as a mean of {len(gains)}"
            )


def _short(kernel: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::", "c10::", "at::"):
        kernel = kernel.replace(noise, "")
    return kernel[:_NAME_WIDTH]


def _table(row: ModelRow) -> Table:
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
