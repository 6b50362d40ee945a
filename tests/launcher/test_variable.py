"""``REPRO_GUARD``."""

import os
import re
import subprocess
import sys

import pytest

from repro.process.child import Child
from tests.commands import ROOT, environment


@pytest.fixture
def python(tmp_path):
    """Runs code as if repro were installed, with the entry point that pyproject.toml declares."""
    [entry] = re.findall(r'"torch.backends"\]\n(.*)', (ROOT / "pyproject.toml").read_text())
    (info := tmp_path / "installed-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: installed\nVersion: 1")
    (info / "entry_points.txt").write_text("[torch.backends]\n" + entry.replace('"', ""))

    def run(code, value, folder=None):
        variables = environment(REPRO_GUARD=value)
        variables["PYTHONPATH"] += os.pathsep + str(tmp_path)
        return subprocess.run(
            [sys.executable, "-c", code], env=variables, cwd=folder, capture_output=True, text=True
        )

    return run


def test_it_guards_a_job_even_if_repro_is_what_imports_torch(python):
    code = """
from repro import ops
import torch
from tests.intercept.conftest import GPU, LIMIT
with ops.override(limit=LIMIT, stack=GPU):
    torch.nn.Conv1d(8, 8, 3)(torch.ones(1, 8, 400))
"""
    done = python(code, "1")
    assert done.returncode == 0 and "repro guard (REPRO_GUARD=1): calls rerouted: 1" in done.stderr, (
        done.stderr
    )


def test_off_it_loads_next_to_nothing_and_a_wrong_value_stops_the_job(python):
    code = """
import os, sys, torch
print(sorted(name for name in sys.modules if name.startswith("repro")))
os.environ["REPRO_GUARD"] = "yes"
sys.modules["repro_hooks"].torch_imported()
print("unguarded")
"""
    done = python(code, "")
    loaded = ["repro_hooks"]
    assert (done.returncode, done.stdout) == (1, f"{loaded}\n"), done.stderr
    assert "REPRO_GUARD is 'yes'; expected 1, fast or 0" in done.stderr


@pytest.mark.parametrize("value", ["", "1"])
def test_a_users_own_file_may_be_called_repro(python, tmp_path, value):
    (folder := tmp_path / "job").mkdir()
    (folder / "repro.py").write_text("import torch; print('ran')")
    done = python("import runpy; runpy.run_path('repro.py')", value, folder)
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr
    assert ("repro guard (REPRO_GUARD=1)" in done.stderr) == bool(value)


def test_a_job_that_imports_its_own_repro_is_told_why_it_cannot_be_guarded(python, tmp_path):
    (folder := tmp_path / "job").mkdir()
    (folder / "repro.py").write_text("import torch")
    done = python("import repro", "1", folder)
    assert done.returncode == 1 and "which hides the repro package; rename it" in done.stderr, done.stderr


def test_a_case_runs_unguarded_in_a_guarded_process(monkeypatch):
    monkeypatch.setenv("REPRO_GUARD", "1")
    with Child() as child:
        assert child.call(os.getenv, "REPRO_GUARD", timeout=60).value == "0"
