"""The files that each release wrote, or that its users did, open with nothing lost.

Each folder here is named after a release. The tests compare documents, and never the fields of a record.
"""

import json
import shutil
from pathlib import Path

import pytest
from markupsafe import escape

from repro import records
from repro.batch import grids, report, report_page
from repro.batch.jobs import Job
from repro.cases import catalogue
from repro.cases.checkup import Checkup
from repro.cases.cluster import Cluster
from repro.hunt.journal import Attempt, Hunt, Journal
from repro.records import Case, Result
from repro.records.benchmark import Benchmark, ModelBenchmark
from repro.records.summary import Summary
from repro.versions.bisection import Bisection
from repro.versions.compiling import Compiled

RELEASES = Path(__file__).parent
KINDS = {
    "repro.attempt": Attempt,
    "repro.benchmark": Benchmark,
    "repro.bisection": Bisection,
    "repro.case": Case,
    "repro.checkup": Checkup,
    "repro.cluster": Cluster,
    "repro.compiled": Compiled,
    "repro.hunt": Hunt,
    "repro.job": Job,
    "repro.model-benchmark": ModelBenchmark,
    "repro.report": report.Report,
    "repro.result": Result,
    "repro.summary": Summary,
}


def each_stored(pattern):
    paths = sorted(RELEASES.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(RELEASES)))


def leaves(value, path=()):
    """Every value of a JSON document with its path and type. Empty lists and objects hold none."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, item in items for leaf in leaves(item, (*path, key))}
    return {(path, type(value), value)}


def lost(stored, record):
    return leaves(stored) - leaves(records.to_document(record))


@pytest.mark.parametrize("name", KINDS)
def test_a_format_is_stated_and_so_survives_a_rename(name):
    assert name == KINDS[name].FORMAT


@each_stored("*.json")
def test_a_file_opens_whole(path):
    stored = json.loads(path.read_text())
    assert not lost(stored, records.load(KINDS[stored["format"]], path))


@each_stored("case-*.json")
def test_a_case_opens_whole_by_its_path_and_again_once_saved(path, tmp_path):
    case = catalogue.find(path)
    assert not lost(json.loads(path.read_text()), case)
    assert catalogue.find(records.save(case, tmp_path / path.name)) == case


@each_stored("journal.jsonl")
def test_a_hunt_resumes_with_its_whole_journal(path, tmp_path):
    for name in ("journal.jsonl", "hunt.json"):
        shutil.copy(path.with_name(name), tmp_path)
    hunt = records.load(Hunt, tmp_path / "hunt.json")
    journal = Journal(tmp_path, hunt.plan, hunt.stack)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert lines and not any(lost(*pair) for pair in zip(lines, journal.attempts, strict=True))
    assert records.load(Hunt, tmp_path / "hunt.json").findings == hunt.findings


@each_stored("job.json")
def test_a_report_shows_every_result_of_a_job(path, tmp_path):
    shutil.copy(path, tmp_path)
    gathered = report.gather([tmp_path], None)
    results = [entry.result for column in gathered.columns for entry in column.entries]
    stored = json.loads(path.read_text())["results"]
    assert stored and not any(lost(*pair) for pair in zip(stored, results, strict=True))
    page = report_page.render(gathered)
    assert all(escape(each["reason"]) in page for each in stored)


GRID_PARAMETERS = {"label": str, "cudnn": str, "size": int, "rate": float, "shape": list, "download": bool}


def test_a_csv_grid():
    names = list(GRID_PARAMETERS)
    assert grids.read(RELEASES / "c7bc735/grid.csv", GRID_PARAMETERS) == [
        dict(zip(names, ("first run", "9.10", "4", "0.25", "1,16,64", "true"), strict=True)),
        dict(zip(names, ("second run", "9.14", "1200", "1.5", "2,8", "false"), strict=True)),
        {"label": "third", "size": "16"},
    ]


def test_a_yaml_grid():
    fixed = {"label": "first run", "rate": "0.25", "shape": ["1", "16", "64"], "download": "true"}
    assert grids.read(RELEASES / "c7bc735/grid.yaml", GRID_PARAMETERS) == [
        {**fixed, "cudnn": cudnn, "size": size} for cudnn in ("9.10", "9.14") for size in ("4", "1200")
    ]
