"""The audit tests launches of Triton kernels. A child runs them, and imports Triton after an audit began."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from repro.oracle import launches


def test_launches_get_their_verdicts(device):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    command = [sys.executable, "-m", "tests.intercept.triton_kernels", device]
    env = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    child = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout) == {}, child.stdout


SOURCES = {
    "y = torch.empty_like(x)\nk[grid](x, y)\nctx.save_for_backward(y)\nz = y.sum()": ["out"],
    "for _ in 'a':\n  y = x.new_empty(3)\n  k[grid](x,\n    out=y)": ["out"],
    "y = torch.zeros_like(x)\nk[grid](x, y)": [],
    "y = torch.empty_like(x)\nfor _ in 'a':\n  k[grid](x, y)": [],
    "y = torch.empty_like(x)\ny.zero_()\nk[grid](x, y)": [],
    "y = torch.empty_like(x)\nk[grid](x, y)\nz = y[:2]": [],
    "y = torch.empty_like(x)\nk[grid](x, y)\nctx.cache = y": [],
    "y = torch.empty_like(x)\nk[grid](x, y)\nk[grid](x, y)": [],
    "y = torch.empty_like(x)\nk[grid](*[x], y)": [],
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_tensor_is_fresh_only_if_nothing_else_may_write_it(source, tmp_path):
    def launch(*args, **kwargs):
        found.extend(launches.fresh_arguments(sys._getframe(1), ["x", "out"]))

    found, file = [], tmp_path / "launcher.py"
    file.write_text(source)
    runpy.run_path(
        str(file), {"torch": MagicMock(), "x": MagicMock(), "ctx": MagicMock(), "k": [launch], "grid": 0}
    )
    assert found == SOURCES[source]
