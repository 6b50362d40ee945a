"""``repro run`` and ``repro report``."""

from __future__ import annotations

import contextlib
import itertools
import signal
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from filelock import FileLock, Timeout

from repro import records
from repro.batch import advice, jobs
from repro.batch import report as reports
from repro.batch.jobs import Job
from repro.cli.common import STYLES, console, errors, finish, print_entry, reading_arguments, refuse
from repro.cli.options import positive
from repro.records import Verdict

if TYPE_CHECKING:
    from repro.cases.cluster import Cluster

# `-p NAME VALUE` takes two words, which typer cannot repeat, so it is picked out of the arguments.
SETTINGS = {"ignore_unknown_options": True}
_MOST_NAMES = 8  # of nodes, on the terminal; the page has all

Out = Annotated[Path, typer.Option(file_okay=False, help="The folder to write, or to resume.")]


def run(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="Yours by path, or ours by name. Default: all of ours.",
            metavar="[NOTEBOOK]... [-p NAME VALUE]...",
        ),
    ] = None,
    out: Out = Path("out"),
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
    from repro.batch import local
    from repro.batch import slurm as cluster

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with reading_arguments():
        with warnings.catch_warnings(record=True) as notes:
            planned_jobs = jobs.plan(*_split(arguments or ()), grid, out)
        for note in notes:
            errors.print(f"note: {note.message}", style="yellow")
        if sbatch and not slurm:
            raise ValueError("--sbatch needs --slurm")
        executor = cluster.executor(out, timeout, gpus, _sbatch_options(sbatch or ())) if slurm else None
        out.mkdir(parents=True, exist_ok=True)
    done = [(planned, job) for planned in planned_jobs if not again and (job := planned.finished())]
    finished = {planned.folder for planned, _ in done}
    missing = [planned for planned in planned_jobs if planned.folder not in finished]
    errors.print(f"{len(missing)} to run, {len(done)} done before", style="dim")
    ended = []
    queue = cluster.run(executor, missing, timeout) if executor and missing else local.run(missing, timeout)
    try:
        with reading_arguments(), _lock(out), contextlib.closing(queue), errors.status("running"):
            for planned, job in itertools.chain(done, queue):
                ended.append(job)
                _print_job(f"[{len(ended)}/{len(planned_jobs)}]", job, planned.folder / jobs.PAGE)
    except KeyboardInterrupt:
        errors.print(f"Stopped after {len(ended)} of {len(planned_jobs)}. The same command does the rest.")
        raise typer.Exit(130) from None
    results = [] if ignore_verdicts else [result for job in ended for result in job.results]
    # An affected model is no fault of this machine. One that could not run still counts as not run.
    affected = any(result.verdict is Verdict.AFFECTED and not result.case.model for result in results)
    incomplete = any(result.verdict is Verdict.NOT_RUN for result in results)
    finish(fault=affected or any(job.error for job in ended), incomplete=incomplete)


def report(
    folders: Annotated[
        list[Path],
        typer.Argument(
            help="Folders with the jobs of `repro run`, or the JSON of `repro check`.", metavar="DIR..."
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The page. Default: report.html in the first.")
    ] = None,
) -> None:
    """Write one HTML page, and the same as JSON beside it."""
    from repro.batch import report_page
    from repro.cases import cluster

    page = out or folders[0] / "report.html"
    with reading_arguments():
        if page.suffix != ".html" or page.stem == "job":
            raise ValueError(f"--out is {page}; expected a name such as report.html")
        if all(folder.is_dir() for folder in folders) and (nodes := cluster.gather(folders)):
            if str(page.with_suffix(".json").resolve()) in (node.file for node in nodes.nodes):
                raise ValueError(f"{page.with_suffix('.json')} is a node's checkup; expected another --out")
            has_jobs = any(next(folder.rglob(jobs.RECORD), None) for folder in folders)
            _print_nodes(nodes)
            _write(page.with_stem(f"{page.stem}-nodes") if has_jobs else page, cluster.render(nodes), nodes)
            if not has_jobs:
                return
        merged = reports.gather(folders, page.parent)
        for problem in merged.problems:
            errors.print(problem.text, style="yellow")
        _write(page, report_page.render(merged), merged)


def _write(page: Path, html: str, record: object) -> None:
    records.write_atomically(page, html)
    console.print(f"{page}\n{records.save(record, page.with_suffix('.json'))}")


def _print_nodes(found: Cluster) -> None:
    console.print(found.headline, style="bold")
    for node in found.nodes:
        if node.faults:
            print_entry(node.verdict.value, STYLES[node.verdict], node.name, *node.faults)
    for difference in found.differences:
        lines = (f"{group.value}: {_some(group.nodes)}" for group in difference.groups)
        print_entry("differs", "yellow", difference.subject, *lines)
    if not found.differences:
        console.print("The nodes do not differ.")
    for problem in found.problems:
        errors.print(f"not read: {problem}", style="yellow")


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


@contextlib.contextmanager
def _lock(out: Path) -> Iterator[None]:
    try:
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        refuse(f"another batch is running in {out}; expected another --out")


def _print_job(position: str, job: Job, page: Path) -> None:
    head = f"{position} {job.title}, {job.seconds:.0f} s" + (f" on GPU {job.gpu}" if job.gpu else "")
    print_entry(job.status, "bold red" if job.error else "green", head, job.error, str(page))
    for result in job.results:
        where = f" (cuDNN {result.stack.cudnn})" if result.stack and result.stack.cudnn else ""
        verdict = f"{result.case.name}{where}: {result.verdict.value}{advice.model_note(result.case)}"
        if result.verdict is Verdict.AFFECTED:
            source = result.case.source and f"report: {result.case.source}"
            print_entry("", "", verdict, f"fix: {advice.fix(result.case)}", source)
        else:
            print_entry("", "", verdict + f" ({result.reason})" * (result.verdict is Verdict.NOT_RUN))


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
