"""Files that release c7bc735 wrote, or that its users did, open with nothing lost."""

import json
from pathlib import Path

import pytest

from repro import records
from repro.batch import grids
from repro.batch.jobs import Job
from repro.batch.report import Report
from repro.cases.checkup import Checkup
from repro.hunt.journal import Attempt, Hunt
from repro.records import Case, Result
from repro.records.benchmark import Benchmark
from repro.versions.bisection import Bisection
from repro.versions.compiling import Compiled

RELEASE = Path(__file__).with_name("c7bc735")
KINDS = {
    "repro.attempt": Attempt,
    "repro.benchmark": Benchmark,
    "repro.bisection": Bisection,
    "repro.case": Case,
    "repro.checkup": Checkup,
    "repro.compiled": Compiled,
    "repro.hunt": Hunt,
    "repro.job": Job,
    "repro.report": Report,
    "repro.result": Result,
}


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


@pytest.mark.parametrize("path", sorted(RELEASE.glob("*.json")), ids=lambda path: path.name)
def test_a_file_opens_whole(path):
    stored = json.loads(path.read_text())
    assert not lost(stored, records.load(KINDS[stored["format"]], path))


def test_a_journal_opens_whole():
    lines = [json.loads(line) for line in (RELEASE / "journal.jsonl").read_text().splitlines()]
    assert [lost(line, records.from_document(Attempt, line)) for line in lines] == [set()] * 6


def test_a_csv_grid():
    names = ("label", "cudnn", "size", "rate", "shape", "download")
    assert grids.read(RELEASE / "grid.csv", {"shape"}) == [
        dict(zip(names, ("first run", "9.10", "4", "0.25", "1,16,64", "true"), strict=True)),
        dict(zip(names, ("second run", "9.14", "1200", "1.5", "2,8", "false"), strict=True)),
        {"label": "third", "size": "16"},
    ]


def test_a_yaml_grid():
    fixed = {"label": "first run", "rate": "0.25", "shape": ["1", "16", "64"], "download": "true"}
    assert grids.read(RELEASE / "grid.yaml", {"shape"}) == [
        {**fixed, "cudnn": cudnn, "size": size} for cudnn in ("9.10", "9.14") for size in ("4", "1200")
    ]
