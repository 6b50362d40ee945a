"""The child process, verdicts and ``repro check``."""

import json
import os
import signal
import time

import pytest
import torch

from repro import records
from repro.cases import catalogue, runner
from repro.process.child import Child, Ending
from repro.records import Case, Setup, Status, Trial, Verdict, conv_call
from tests.commands import command

SMALL = Setup(conv_call((1, 3, 9, 9), (4, 3, 3, 3), "float32"))


def test_a_dead_child_is_a_reply_and_the_next_job_runs():
    with Child() as child:
        assert child.call(os.abort, timeout=60).ending is Ending.CRASHED
        assert child.call(time.sleep, 60, timeout=0.2).ending is Ending.TIMED_OUT
        assert child.call(signal.raise_signal, signal.SIGKILL, timeout=60).ending is Ending.OUT_OF_MEMORY
        assert "ValueError" in child.call(int, "x", timeout=60).detail
        assert child.call(int, "7", timeout=60).value == 7


@pytest.mark.parametrize(
    ("trigger", "control", "verdict"),
    [
        (Status.WRONG, Status.RIGHT, Verdict.AFFECTED),
        (Status.RIGHT, Status.RIGHT, Verdict.NOT_AFFECTED),
        (Status.RIGHT, Status.WRONG, Verdict.AFFECTED),
        (Status.CRASHED, Status.RIGHT, Verdict.AFFECTED),
        (Status.REFUSED, Status.REFUSED, Verdict.NOT_RUN),
        (Status.OUT_OF_MEMORY, Status.RIGHT, Verdict.NOT_RUN),
    ],
)
def test_the_verdict(trigger, control, verdict):
    assert (
        runner.judge(Case("c", "t", SMALL, SMALL), Trial(trigger, stage="call"), Trial(control))[0] is verdict
    )


def test_check_runs_the_others_when_one_does_not_fit(tmp_path):
    huge = Setup(conv_call((1, 8, 2**20, 2**20), (8, 8, 1, 1), "float32"))
    files = [
        records.save(Case(name, "t", setup, device="cpu"), tmp_path / f"{name}.json")
        for name, setup in (("huge", huge), ("small", SMALL))
    ]
    done = command(tmp_path, "check", *files, "--json")
    results = json.loads(done.stdout)["reports"][0]["results"]
    assert [(each["verdict"], each["trigger"]["status"]) for each in results] == [
        ("not run", "out of memory"),
        ("not affected", "right"),
    ]
    assert done.returncode == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_no_gpu_does_not_look_healthy(tmp_path):
    done = command(tmp_path, "check", "--device", "all")
    assert done.returncode == 3
    assert done.stdout.count("needs a GPU") == len(catalogue.CORE)


def test_a_torch_that_does_not_import_is_diagnosed(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    done = command(tmp_path, "check")
    assert done.returncode == 1
    assert "libcudnn.so.9" in done.stdout and "fix: " in done.stdout


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["--cudnn", "no/such/folder"], "'no/such/folder' is neither a folder nor a version"),
        (["--backend", "fast"], "unknown backend 'fast'"),
        (["--device", "gpu"], "unknown device 'gpu'"),
        (["cudnn-conv3"], "did you mean 'cudnn-conv3d'"),
    ],
)
def test_wrong_usage(tmp_path, words, text):
    done = command(tmp_path, "check", *words)
    assert done.returncode == 2
    assert text in done.stderr
