"""``repro run`` and ``repro report``."""

from __future__ import annotations

import contextlib
import itertools
import signal
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from filelock import FileLock, Timeout

from repro import records
from repro.cli.common import console, errors, finish, reading_arguments, refuse
from repro.cli.options import positive
from repro.cli.printing import STYLES, print_entry
from repro.records import Result, Verdict

# `-p NAME VALUE` takes two words, which typer cannot repeat, so it is picked out of the arguments.
SETTINGS = {"ignore_unknown_options": True}


def run(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Yours by path, or ours by name. Default: all of ours.",
            metavar="[NOTEBOOK]... [-p NAME VALUE]...",
        ),
    ] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="The folder to write, or to resume.")] = Path(
        "out"
    ),
    grid: Annotated[Path | None, typer.Option(help="Parameter values in a YAML or CSV file.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that one job may take.", callback=positive)] = 3600,
    again: Annotated[bool, typer.Option("--again", help="Run finished jobs too.")] = False,
    ignore_verdicts: Annotated[
        bool, typer.Option("--ignore-verdicts", help="Only a failed job sets the exit status.")
    ] = False,
    slurm: Annotated[bool, typer.Option("--slurm", help="Submit the jobs to Slurm.")] = False,
    gpus: Annotated[int, typer.Option(min=0, help="For each Slurm job.")] = 1,
    sbatch: Annotated[list[str] | None, typer.Option(help="Such as partition=gpu. May be repeated.")] = None,
) -> None:
    """Run notebooks through papermill, one job at a time on each GPU."""
    from repro.batch import jobs, local
    from repro.batch import slurm as cluster

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with reading_arguments():
        orders = jobs.plan(*_split(arguments or ()), grid, out)
        if sbatch and not slurm:
            raise ValueError("--sbatch needs --slurm")
        executor = cluster.executor(out, timeout, gpus, _sbatch_options(sbatch or ())) if slurm else None
        out.mkdir(parents=True, exist_ok=True)
    done = [(order, job) for order in orders if not again and (job := order.finished())]
    missing = [order for order in orders if all(order is not other for other, _ in done)]
    errors.print(f"{len(missing)} to run, {len(done)} done before", style="dim")
    ended = []
    try:
        with FileLock(out / ".lock", timeout=0), reading_arguments():
            queue: Any = (
                cluster.run(executor, missing, timeout)
                if executor and missing
                else local.run(missing, timeout)
            )
            with contextlib.closing(queue), errors.status("running"):
                for order, job in itertools.chain(done, queue):
                    ended.append(job)
                    head = (
                        f"[{len(ended)}/{len(orders)}] {order}, {job.seconds:.0f} s"
                        + f" on GPU {job.gpu}" * bool(job.gpu)
                    )
                    print_entry(
                        job.status,
                        "bold red" if job.error else "green",
                        head,
                        job.error,
                        str(order.folder / jobs.PAGE),
                    )
                    for result in job.results:
                        print_entry("", "", f"{result.case.name}{_where(result)}: {result.verdict.value}")
    except Timeout:
        refuse(f"another batch is running in {out}; expected another --out")
    except KeyboardInterrupt:
        errors.print(f"Stopped after {len(ended)} of {len(orders)}. The same command does the rest.")
        raise typer.Exit(130) from None
    _finish(
        any(job.error for job in ended), [] if ignore_verdicts else [r for job in ended for r in job.results]
    )


def report(
    folders: Annotated[list[Path], typer.Argument(help="Folders that `repro run` wrote.", metavar="DIR...")],
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The page. Default: report.html in the first.")
    ] = None,
) -> None:
    """Write one HTML page, and the same as JSON beside it."""
    from repro.batch import report as reports

    page = out or folders[0] / "report.html"
    with reading_arguments():
        if page.suffix != ".html" or page.stem == "job":
            raise ValueError(f"--out is {page}; expected a name such as report.html")
        merged = reports.gather(folders, page.parent)
        records.write_atomically(page, reports.page(merged))
        records.save(merged, page.with_suffix(".json"))
    for problem in merged.problems:
        errors.print(problem.text, style=STYLES[Verdict.NOT_RUN], soft_wrap=True)
    console.print(f"{page}\n{page.with_suffix('.json')}", soft_wrap=True)


def _where(result: Result) -> str:
    return f" (cuDNN {result.stack.cudnn})" if result.stack and result.stack.cudnn else ""


def _finish(failed: bool, results: Sequence[Result]) -> NoReturn:
    verdicts = {result.verdict for result in results if not result.case.model}
    finish(fault=failed or Verdict.AFFECTED in verdicts, incomplete=Verdict.NOT_RUN in verdicts)


def _split(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    names, given, words = [], [], list(arguments)
    while words:
        word = words.pop(0)
        if word in ("-p", "--parameters"):
            if len(words) < 2:
                raise ValueError(f"{word} needs a name and a value")
            given.append((words.pop(0), words.pop(0)))
        elif word.startswith("-"):
            raise ValueError(f"no such option: {word}")
        else:
            names.append(word)
    return names, given


def _sbatch_options(texts: Iterable[str]) -> dict[str, str]:
    options = {}
    for text in texts:
        name, _, value = text.lstrip("-").partition("=")
        if not (name.replace("-", "").isalnum() and value and value.isprintable()):
            raise ValueError(f"--sbatch is {text!r}; expected NAME=VALUE, such as partition=gpu")
        options[name] = value
    return options
