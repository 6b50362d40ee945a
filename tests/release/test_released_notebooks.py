"""Users' copies of the notebooks of release c7bc735 keep running."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch

from repro.batch import notebooks
from repro.pencil import launcher
from repro.records.files import RESULT_MIME_TYPE
from tests.commands import environment

RELEASE = Path(__file__).with_name("c7bc735")
RELEASED = {path.stem: path for path in sorted((RELEASE / "notebooks").glob("*.ipynb"))}

# The smallest parameters, and the verdicts that they may give with no GPU.
RUNS = {
    "01_cudnn_conv3d": ({"shape": "1,16,4,12,12"}, {"not run"}),
    "02_cudnn_upgrade": ({}, {"not run"}),
    "03_gpu_and_toolkit": ({}, {"not run"}),
    "04_compiler_speedup": ({}, {"not run"}),
    "05_int32_counts": ({"ranks": 2, "shape": "3,2,1000", "grid": "1,2"}, {"not affected"}),
    "06_real_models": ({}, {"not affected", "not run"}),
    "07_case": ({"case": RELEASE / "case-handwritten.json"}, {"not affected"}),
}
# These two are quick, and between them use the child process, the records and the page.
QUICK = ("02_cudnn_upgrade", "07_case")


def code(path):
    return "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


def run(path, folder, parameters):
    """The verdicts that a notebook publishes under plain papermill."""
    words = [word for pair in parameters.items() for word in ("-p", *map(str, pair))]
    command = [sys.executable, "-m", "papermill", path, "out.ipynb", *words]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    cells = nbformat.read(folder / "out.ipynb", 4).cells
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", ())]
    return [each[RESULT_MIME_TYPE]["verdict"] for each in outputs if RESULT_MIME_TYPE in each]


def dotted_name(node):
    if isinstance(node, ast.Attribute):
        return [*dotted_name(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else None]


@pytest.mark.parametrize("name", RELEASED)
def test_what_it_imports_exists_and_takes_its_arguments(name):
    """This also covers the branches that only a GPU takes."""
    tree, imported = ast.parse(code(RELEASED[name])), {}
    for statement in tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom) and "repro" in ast.unparse(statement):
            exec(ast.unparse(statement), imported)

    def resolve(node):
        first, *attributes = dotted_name(node)
        found = imported.get(first)
        for attribute in attributes if found else ():
            found = getattr(found, attribute)
        return found

    calls = 0
    for node in ast.walk(tree):
        resolve(node)
        if isinstance(node, ast.Call) and (function := resolve(node.func)):
            inspect.signature(function).bind(*node.args, **{each.arg: each for each in node.keywords})
            calls += 1
    assert calls


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU these take minutes: use `repro run`")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in RELEASED]
)
def test_it_runs(tmp_path, monkeypatch, name):
    if name in QUICK and code(RELEASED[name]) == code(notebooks.ours()[name]):
        pytest.skip("its code is that of today's notebook, which tests/articles runs")
    if name == "05_int32_counts" and (reason := launcher.missing_mpi()):
        pytest.skip(reason)
    monkeypatch.setenv("REPRO_CACHE", str(tmp_path / "cache"))
    parameters, expected = RUNS[name]
    verdicts = run(RELEASED[name], tmp_path, parameters)
    assert verdicts and set(verdicts) <= expected
