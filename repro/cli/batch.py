"""``repro run`` and ``repro report``."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer
from filelock import FileLock, Timeout

from repro import records
from repro.batch import advice, jobs
from repro.batch import report as reports
from repro.batch.folders import search
from repro.batch.jobs import Job
from repro.cases.subjects import backend_note
from repro.cli.common import STYLES, console, errors, finish, print_entry, reading_arguments, refuse
from repro.cli.options import positive
from repro.display import counted
from repro.records import Case, RecordError, Verdict

if TYPE_CHECKING:
    from repro.cases.cluster import Cluster

# `-p NAME VALUE` takes two words, which typer cannot repeat, so it is picked out of the arguments.
SETTINGS = {"ignore_unknown_options": True}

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
    if any(result.verdict is Verdict.NOT_RUN for _, job in done for result in job.results):
        errors.print("If you have since installed what was missing, --again runs those too.", style="dim")
    ended = []
    queue = cluster.run(executor, missing, timeout) if executor and missing else local.run(missing, timeout)
    try:
        with reading_arguments(), _lock(out), contextlib.closing(queue), errors.status("running"):
            for planned in missing:
                planned.announce()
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
    from repro.batch import cluster_page, report_page
    from repro.cases import cluster

    page = out or folders[0] / "report.html"
    with reading_arguments():
        if page.suffix != ".html" or page.stem in ("job", "unfinished-job"):
            raise ValueError(f"--out is {page}; expected a name such as report.html")
        found, second_page = search(folders), page.with_stem(f"{page.stem}-nodes")
        checkups, unread = cluster.load(found.documents)
        has_nodes, link = bool(checkups or unread), None
        for path in (each.with_suffix(".json") for each in (page, second_page)):
            if os.path.realpath(path) in map(os.path.realpath, (*checkups, *unread)):
                raise ValueError(f"{path} is or may be a node's checkup; expected another --out")
        if not (found.jobs or has_nodes):
            wanted = "no job of `repro run` and no JSON of `repro check`"
            stale = [f"{page} is from an earlier report, and is out of date."] if page.exists() else []
            where = ", ".join(map(str, folders))
            raise ValueError(" ".join([f"there is {wanted} under {where}.", *found.problems, *stale]))
        if has_nodes:
            nodes = cluster.compare(checkups, unread)
            _print_nodes(nodes)
            _write(second_page if found.jobs else page, cluster_page.render(nodes, found.problems), nodes)
            link = nodes.headline, quote(os.fsencode(second_page.name))
        if not (found.jobs and has_nodes):
            _remove_nodes_page(second_page)
        problems = found.problems
        if found.jobs:
            merged = reports.merge(found, checkups.values(), page.parent)
            problems = [problem.text for problem in merged.problems]
            console.print(merged.headline, style="bold")
            _write(page, report_page.render(merged, link), merged)
        for problem in problems:
            errors.print(problem, style="yellow")


def _remove_nodes_page(page: Path) -> None:
    """Remove the page on nodes that an earlier report left beside this one, since it is out of date."""
    from repro.cases.cluster import Cluster

    with contextlib.suppress(RecordError):
        records.load(Cluster, page.with_suffix(".json"))  # any other file of that name is the user's
        page.unlink(missing_ok=True)
        page.with_suffix(".json").unlink()


def _write(page: Path, html: str, record: object) -> None:
    records.write_atomically(page, html)
    console.print(f"{page}\n{records.save(record, page.with_suffix('.json'))}")


def _print_nodes(found: Cluster) -> None:
    from repro.batch.cluster_page import affected, differences, first_names, not_run, some

    console.print(found.headline, style="bold")
    for each in affected(found):
        head = f"{each.label}: {each.case.title}{advice.model_note(each.case)}"
        evidence = some(each.nodes), each.reasons[0].value
        print_entry("affected", STYLES[each.verdict], head, *evidence, *_what_to_do(each.case))
    for finding, nodes in ((each.finding, each.nodes) for each in found.findings):
        style = "bold red" if finding.severity == "fault" else "yellow"
        print_entry(
            finding.severity, style, finding.message, some(nodes), finding.fix and f"fix: {finding.fix}"
        )
    for doubt in found.doubts:
        print_entry("note", "yellow", doubt.text, some(doubt.nodes))
    for group in not_run(found):
        head = (
            f"{counted(len(group.cases), 'case')}{', for example' * (len(group.reasons) > 1)}: {group.reason}"
        )
        print_entry("not run", STYLES[Verdict.NOT_RUN], head, some(group.nodes))
    for groups, subjects in differences(found).items():
        lines = (f"{group.value} on {some(group.nodes)}" for group in groups)
        print_entry("differs", "yellow", first_names(subjects), *lines)
    if len(found.nodes) > 1 and not found.differences:
        console.print("The nodes that left a result do not differ.")
    for problem in found.problems:
        errors.print(f"not read: {problem}", style="yellow")


def _what_to_do(case: Case) -> tuple[str, str]:
    return f"fix: {advice.fix(case)}", case.source and f"report: {case.source}"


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
        name = result.case.name + backend_note(result.computed_by)
        verdict = f"{name}{where}: {result.verdict.value}{advice.model_note(result.case)}"
        if result.verdict is Verdict.AFFECTED:
            print_entry("", "", verdict, *_what_to_do(result.case))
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
