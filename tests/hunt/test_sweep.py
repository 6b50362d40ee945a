"""``repro hunt --sweep`` on the CPU, with 2^16 in the place of 2^31."""

import math

import pytest
import torch

import repro
from repro import ops, records
from repro.cases.target import Target
from repro.hunt.journal import Plan
from repro.hunt.search import Limits
from repro.hunt.sweep import running
from repro.hunt.sweep.probes import LAYOUTS, probes
from repro.ops.safe import families as safe
from repro.records import Case, Status
from tests.commands import command, environment


def sweep(folder, backend, *names, seconds=math.inf):
    with ops.override(limit=2**16, stack=repro.stack(gpu="H100")):
        return running.sweep(Plan(Target(backend), "cpu"), names, Limits(seconds), folder, lambda *_: None)


def test_a_planted_fault_is_found_and_saved_and_the_guard_mends_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("REPRO_OPERATIONS", "tests.hunt.planted_flip")
    found = sweep(tmp_path, "torch", "flip")
    faults = [row for row in found.rows if row.is_fault]
    assert faults and all("expanded" in row.probe for row in faults)
    assert {(row.trial.status, row.rule) for row in faults} == {(Status.WRONG, "flip-expanded")}
    assert records.load(Case, faults[0].case).trigger.call.op == "aten.flip"
    assert records.load(running.Sweep, tmp_path / "sweep.json") == found
    assert all(row.trial.status is Status.RIGHT for row in sweep(tmp_path, "guard", "flip").rows)


def test_right_kernels_of_every_family_pass(tmp_path):
    names = "silu_backward", "uniform", "_foreach_neg", "argmax", "gather", "index_add", "roll", "tril"
    rows = sweep(tmp_path, "guard", *names).rows
    assert not [row for row in rows if row.is_fault or row.is_gap]
    assert all(any(row.probe.startswith(name) and row.right for row in rows) for name in names)


def test_what_had_no_turn_is_a_gap(tmp_path):
    rows = sweep(tmp_path, "torch", "neg", seconds=0).rows
    assert rows and all(row.is_gap for row in rows)


@pytest.mark.gpu
def test_every_operator_that_is_called_safe_is_swept():
    swept = {probe.operator for probe in probes(gpu=True, limit=2**31) if probe.required}
    assert not {name for name in safe.FAMILIES - swept if hasattr(torch.ops.aten, name)}


def test_the_probes_pass_both_limits_in_elements_and_in_bytes():
    own = probes(gpu=False, limit=2**31, names=["silu"])
    assert {probe.name.split()[-1] for probe in own} == set(LAYOUTS)
    for probe in own:
        _, large = probe.choices[0]
        sizes = [max(each.call.args.input.numel, each.call.args.input.span) for each in large]
        for edge in (2**30, 2**31, 2**32):  # of two bytes each
            assert any(edge < size < 1.1 * edge for size in sizes), probe.name


@pytest.mark.parametrize(
    ("words", "text"),
    [("--like flpi --device cpu", "flip"), ("--calls 5", "fixed calls"), ("--backend split", "fixed calls")],
)
def test_wrong_usage(tmp_path, words, text):
    done = command(tmp_path, "hunt", "--sweep", *words.split())
    assert done.returncode == 2 and text in done.stderr
