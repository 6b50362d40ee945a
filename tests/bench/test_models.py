"""repro bench model"""

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from repro import records
from repro.bench import steps
from repro.cli.main import app
from repro.records.benchmark import ModelBenchmark


def small(device):
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)), torch.randn(2, 3, 8, 8, device=device)


def no_input():
    return nn.ReLU()


def wrong_input():
    return nn.Linear(3, 3), torch.ones(4)


def bench(*args, device="cpu"):
    return CliRunner().invoke(app, ["bench", "model", *args, "--device", device, "--rounds", "1"])


def test_a_user_s_model_is_timed_compared_and_saved(device, tmp_path):
    options = ["--train", "--autocast", "bfloat16", "--float32", "--summary", "--way", "fast"]
    run = bench(f"{__name__}:small", *options, "--out", str(tmp_path / "m.json"), device=device)
    assert run.exit_code == 0, run.output
    (row,) = records.load(ModelBenchmark, tmp_path / "m.json").rows
    assert list(row.runs) == ["eager", "fast"] and row.speedup("fast") > 0
    eager, fast = row.runs.values()
    assert eager.difference == 0 and 1e-4 < fast.error < 0.1 and sum(fast.kernels.values()) > 0
    assert eager.summary is None and "left to torch: conv2d" in run.stdout


@pytest.mark.slow
def test_all_four_ways(tmp_path):
    assert bench(f"{__name__}:small", "--out", str(tmp_path / "m.json")).exit_code == 0
    (row,) = records.load(ModelBenchmark, tmp_path / "m.json").rows
    assert len(row.runs) == 4 and all(run.difference < 1e-5 for run in row.runs.values())


@pytest.mark.parametrize(
    ("args", "status", "words"),
    [
        (["wam"], 2, "wan"),
        (["wan", "--input", "1,3,1,4,4"], 2, "16 channels"),
        (["wan", "--way", "quick"], 2, "unknown way"),
        (["wan", "--train"], 2, "a step of its own"),
        (["no_such_module:build"], 2, "cannot import"),
        (["wan"], 3, "give it an --input"),
        ([f"{__name__}:no_input"], 3, "expected (model, input, ...)"),
        ([f"{__name__}:wrong_input"], 3, "cannot be multiplied"),
    ],
)
def test_what_cannot_run_says_why(args, status, words):
    run = bench(*args)
    assert run.exit_code == status and words in run.output


@pytest.mark.parametrize(("kinds", "expected"), [(0, 1), (3, 4), (100, 20)])
def test_a_model_is_warmed_up_until_nothing_is_left_to_tune(kinds, expected, monkeypatch):
    done = []  # each step stands for one that has time to tune one kind of call
    monkeypatch.setattr(steps.tuning, "measurements", lambda: min(len(done), kinds))
    steps.warm_up(lambda: done.append(None))
    assert len(done) == expected
