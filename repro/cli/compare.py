"""``repro record`` and ``repro compare``."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from repro.cli.common import Exit, console, errors, finish, not_run, print_json, reading_arguments
from repro.cli.launching import Command, launch, output_to_stderr
from repro.cli.options import Download
from repro.cli.watch import SaveValues
from repro.drift import folders
from repro.drift.causes import Reader
from repro.process.child import Environment
from repro.records import runs, save, write_atomically
from repro.records.comparison import Comparison
from repro.records.summary import Summary
from repro.versions.environments import with_cudnn

Steps = Annotated[int | None, typer.Option(min=1, help="End the script after so many steps.")]
_MARKER = ".repro-compare"  # in a folder whose records a later comparison may replace
_ADVICE = "To learn which side is wrong, record both with --audit, or run both with `repro compare SCRIPT`."


def record(
    command: Command,
    out: Annotated[Path, typer.Option(file_okay=False, help="A new folder for the record.")],
    audit: Annotated[
        bool, typer.Option("--audit", help="Also judge the first call of each kind against float64.")
    ] = False,
    save_values: SaveValues = False,
    steps: Steps = None,
) -> None:
    """Run a script or a command, and keep a small fingerprint of every call's result, for `repro compare`.

    The exit status is the script's if that is not 0, and 3 if the record is empty or incomplete.
    """
    with reading_arguments():
        if save_values and not audit:
            raise ValueError("--save-values keeps the inputs of a wrong call; expected --audit as well")
        if any(out.glob(f"*{runs.SUFFIX}")):
            raise ValueError(f"{out} holds a record already; expected a new folder")
    status, is_whole = _record(command, out, Environment(), audit=audit, save_values=save_values, steps=steps)
    raise typer.Exit(status or (Exit.OK if is_whole else Exit.INCOMPLETE))


def _record(command: Sequence[str], out: Path, environment: Environment, **options: Any) -> tuple[int, bool]:
    with reading_arguments():
        out.mkdir(parents=True, exist_ok=True)
    python, variables = environment.executable, environment.variables
    options["out"] = str(out.absolute())
    status, summaries = launch(command, "record", options, Summary, python=python, variables=variables)
    files, problems = list(out.glob(f"*{runs.SUFFIX}")), Summary.merged(summaries).unchecked
    size = sum(file.stat().st_size for file in files) / 1e6
    text = f"processes: {len(files)}, {size:.3g} MB in {out}" if files else "no process made a call of torch"
    errors.print("\n  ".join([f"repro record: {text}", *(each.reason for each in problems)]))
    return status, bool(files) and not problems


def compare(
    command: Annotated[
        list[str],
        typer.Argument(
            help="Two folders of `repro record`, or a script and its arguments.",
            metavar="A B | COMMAND [ARGS]...",
        ),
    ],
    pythons: Annotated[
        list[str] | None, typer.Option("--python", help="Each side's interpreter. Give it twice.")
    ] = None,
    cudnns: Annotated[
        list[str] | None,
        typer.Option("--cudnn", help="Each side's cuDNN, a version or a folder. Give it twice."),
    ] = None,
    download: Download = False,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for the page and the scripts.")
    ] = Path("repro-comparison"),
    save_values: SaveValues = False,
    steps: Steps = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the comparison as JSON, and the script's output to stderr.")
    ] = False,
) -> None:
    """Find the first call at which two runs part by more than rounding, and why.

    Given a script, it runs both sides, by default the same run twice, and says which side is wrong.
    The exit status is 1 if they part, and 3 if they do not but something could not be compared.
    """
    with reading_arguments():
        if is_recorded := Path(command[0]).is_dir() and not Path(command[0], "__main__.py").exists():
            if len(command) != 2:
                raise ValueError("expected two folders of `repro record`, with any options before them")
            if pythons or cudnns or steps or save_values:
                raise ValueError(
                    "--python, --cudnn, --steps and --save-values are for a script; got two folders"
                )
            comparison, readers = folders.compare(Path(command[0]), Path(command[1]))
        else:
            _refuse_files(command, has_sides=bool(pythons or cudnns))
            sides = _environments(pythons or [], cudnns or [], download)
    if not is_recorded:
        with output_to_stderr() if as_json else contextlib.nullcontext():
            comparison, readers = _in_one_go(command, sides, out, save_values=save_values, steps=steps)
    with reading_arguments():
        comparison = _write(comparison, readers, out)
    if as_json:
        print_json(comparison)
    else:
        console.print(f"repro compare: {comparison}\n  the page: {out / 'comparison.html'}")
        if (
            is_recorded
            and comparison.first
            and comparison.first.cause == "kernel"
            and not comparison.first.wrong
        ):
            console.print(_ADVICE)
    finish(fault=not comparison.same, incomplete=bool(comparison.gaps))


def _refuse_files(command: Sequence[str], has_sides: bool) -> None:
    """Two files would run as a script and its argument, which agrees with itself."""
    if Path(command[0]).suffix == runs.SUFFIX:
        raise ValueError(f"{command[0]} is one file of a record; expected two folders of `repro record`")
    if len(command) == 2 and not has_sides and all(x.endswith(".py") and Path(x).is_file() for x in command):
        a, b = command
        raise ValueError(
            f"expected one script, or two folders. To compare two scripts: `repro record --out a {a}`, "
            f"`repro record --out b {b}`, `repro compare a b`. "
            f"If {b} is an argument: `repro compare python {a} {b}`"
        )


def _environments(pythons: Sequence[str], cudnns: Sequence[str], download: bool) -> list[Environment]:
    for name, given in (("--python", pythons), ("--cudnn", cudnns)):
        if len(given) not in (0, 2):
            raise ValueError(f"expected {name} twice, once for each side; got {len(given)}")
    sides = [Environment(each) for each in pythons] or [Environment()] * 2
    return (
        [with_cudnn(side, each, download) for side, each in zip(sides, cudnns, strict=True)]
        if cudnns
        else sides
    )


def _in_one_go(
    command: Sequence[str], sides: Sequence[Environment], out: Path, **options: Any
) -> tuple[Comparison, list[Reader]]:
    """Both sides run under an audit. If that leaves a suspect unjudged, they run again, up to its step."""
    places, failures = [out / "a", out / "b"], []
    for place, side in zip(places, sides, strict=True):
        status, _ = _record(command, _emptied(place), side, audit=True, **options)
        if not any(place.glob(f"*{runs.SUFFIX}")):
            not_run(f"side {place.name} made no call of torch, and ended with status {status}")
        failures += [f"side {place.name} ended with status {status}"] * bool(status)
    with reading_arguments():
        comparison, readers = folders.compare(places[0], places[1])
    if questions := [spot for reader in readers for spot in reader.open_questions()]:
        options["steps"] = max(x.step for x in (*questions, *filter(None, (r.first() for r in readers)))) + 1
        errors.print(
            f"repro compare: both run again, to judge the suspects up to step {options['steps'] - 1}"
        )
        again = [place / "replay" for place in places]
        for at, (place, side) in enumerate(zip(again, sides, strict=True)):
            _record(
                command, place, side, audit=True, replay=sorted({x.calls[at] for x in questions}), **options
            )
        with contextlib.suppress(ValueError):  # the first runs' answer stands
            comparison, readers = folders.compare(places[0], places[1], judged_in=(again[0], again[1]))
    return replace(comparison, gaps=(*comparison.gaps, *failures)), readers


def _emptied(folder: Path) -> Path:
    with reading_arguments():
        if (folder / _MARKER).exists():
            shutil.rmtree(folder)
        elif folder.exists() and any(folder.iterdir()):
            raise ValueError(f"{folder} holds files that no comparison wrote; name another folder with --out")
        write_atomically(folder / _MARKER, "")
    return folder


def _write(comparison: Comparison, readers: Sequence[Reader], out: Path) -> Comparison:
    from repro.batch import comparison_page  # it imports matplotlib

    if (first := comparison.first) and not first.script_file:
        reader = next(each for each, x in zip(readers, comparison.processes, strict=True) if x.first == first)
        script = None
        if (spot := reader.first()) and first.cause in ("kernel", "nondeterminism", "rounding"):
            from repro.reproducers.findings import of_site  # it imports torch

            script = of_site(spot.sites[first.wrong != "a"], reader.setting)  # never a record's own text
        file = script and str(write_atomically(out / "parting.py", script))
        own = replace(first, script=script, script_file=file)
        processes = tuple(replace(x, first=own) if x.first == first else x for x in comparison.processes)
        comparison = replace(comparison, first=own, processes=processes)
    save(comparison, out / "comparison.json")
    write_atomically(out / "comparison.html", comparison_page.render(comparison))
    return comparison
