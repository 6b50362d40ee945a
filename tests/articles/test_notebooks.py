"""Every notebook, through plain papermill from another folder."""

import importlib.util
import subprocess
import sys

import nbformat
import pytest
import torch

from repro import records
from repro.articles import parameters
from repro.batch import notebooks
from repro.pencil import launcher
from repro.records import Case, Setup, conv_call
from repro.records.files import RESULT_MIME_TYPE
from repro.system import native
from repro.versions import cache, disassembly
from tests.commands import environment
from tests.marks import slow

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="on a GPU these take minutes: use `repro run`"
)


def run(folder, name, **given):
    """The verdicts, and all text."""
    words = [word for pair in given.items() for word in ("-p", *map(str, pair))]
    command = [sys.executable, "-m", "papermill", notebooks.ours()[name], "out.ipynb", *words]
    done = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    outputs = [
        o.get("data", {})
        for cell in nbformat.read(folder / "out.ipynb", 4).cells
        for o in cell.get("outputs", ())
    ]
    return [o[RESULT_MIME_TYPE]["verdict"] for o in outputs if RESULT_MIME_TYPE in o], "\n".join(
        o.get("text/plain", "") for o in outputs
    )


def test_they_carry_no_outputs():
    assert len(notebooks.ours()) >= 7
    for path in notebooks.ours().values():
        assert not any(cell.get("outputs") for cell in nbformat.read(path, 4).cells)


def test_conv3d_shows_its_model_and_gives_no_verdict(tmp_path):
    verdicts, text = run(tmp_path, "01_cudnn_conv3d", shape="1,16,100,1282,722")
    assert verdicts == ["not run"]
    if native.available():
        assert "32 bits | wrong" in text and "the first, at (0, 0, 72," in text and "64 bits | right" in text


@pytest.mark.parametrize(
    "name", [slow("02_cudnn_upgrade"), slow("03_gpu_and_toolkit"), "04_compiler_speedup"]
)
def test_with_nothing_downloaded_they_name_the_parameter(tmp_path, monkeypatch, name):
    monkeypatch.setenv("REPRO_CACHE", str(tmp_path / "cache"))
    verdicts, text = run(tmp_path, name)
    assert verdicts == ["not run"]
    assert "download=True" in text
    if name.startswith("04") and cache.available("nvrtc") and disassembly.find_nvdisasm():
        assert text.count(" | 64 | ") == 5  # HMMA in each sm_80 main loop


@pytest.mark.slow
def test_int32_counts(tmp_path):
    if reason := launcher.missing_mpi():
        pytest.skip(reason)
    verdicts, text = run(tmp_path, "05_int32_counts", ranks=2, shape="3,2,1000", grid="1,2")
    assert verdicts == ["not run", "not run"] and "A small stand-in" in text
    assert "marked bytes are right" in text and "of torch.fft.fftn" in text


@pytest.mark.slow
def test_the_model_of_narrowed_counts_corrupts_rank_0():
    from repro.cases import catalogue, narrowed

    trial, wrong = narrowed.run(catalogue.MODELS[0].trigger, 300)
    if trial.wrong_fraction is None and trial.stage != "call":
        pytest.skip(trial.detail)
    assert {(0, 4), (1, 4)} <= set(wrong)


def test_real_models(tmp_path):
    verdicts, text = run(tmp_path, "06_real_models", size="small")
    assert verdicts == ["not run", "not run"] and "A small stand-in for these layers" in text
    assert text.count("Only a small stand-in") == sum(
        bool(importlib.util.find_spec(name)) for name in ("diffusers", "monai")
    )


def test_a_download_in_a_notebook_does_not_ask_for_ipywidgets(tmp_path):
    """rich is made to take this process for a notebook's."""
    code = """
import pathlib, sys, rich.console
import repro.articles
from repro.versions import packages
rich.console._is_jupyter, sys.modules["ipywidgets"] = lambda: True, None
packages._run("nothing", ["true"], {}, pathlib.Path())
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0 and "ipywidgets" not in done.stderr


@pytest.mark.slow
def test_a_case_file(tmp_path):
    setup = Setup(conv_call((2, 3, 9, 9), (4, 3, 3, 3), "float32", gradient="weight"))
    records.save(Case("mine", "<b>title</b>", setup, device="cpu"), tmp_path / "mine.json")
    verdicts, text = run(tmp_path, "07_case", case="mine.json")
    assert verdicts == ["not affected"]
    assert "repro.guard() | right" in text


def test_a_version_that_papermill_made_a_number():
    assert parameters.version("cudnn", 9.14) == "9.14"
    with pytest.raises(ValueError, match=r"may have been 9\.10"):
        parameters.version("cudnn", 9.10)
