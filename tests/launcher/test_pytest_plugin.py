"""``pytest --repro-audit``, against a simulated fault."""

import subprocess
import sys

import pytest
import torch

from tests.commands import environment

TESTS = """
import torch
from tests.intercept.faults import faulty

def test_right():
    torch.randn(4, 8).softmax(1)

def test_wrong():
    with faulty("_softmax", lambda result, *_: result.numpy().fill(1)):
        torch.randn(4, 8).softmax(1)
"""


@pytest.mark.skipif(torch.__version__ < "2.9", reason="planting a fault needs torch.library.get_kernel")
def test_only_the_test_with_a_wrong_result_fails(tmp_path):
    (tmp_path / "test_mine.py").write_text(TESTS)
    words = [sys.executable, "-m", "pytest", "--repro-audit", "--repro-out", "kept"]
    done = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert "FAILED test_mine.py::test_wrong" in done.stdout and "1 failed, 1 passed" in done.stdout, (
        done.stdout
    )
    assert len(list((tmp_path / "kept").glob("*.json"))) == 1
