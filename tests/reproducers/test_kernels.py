"""The scripts of compiled and fused kernels, and of our backends. ``triton_kernels.py`` has Triton's."""

import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import repro
from repro.process.command import Finished
from repro.reproducers import drafts
from tests.compiled.planting import aten, scaled
from tests.compiled.test_checks import FAULTS
from tests.fusion.conftest import _one_cache, fusing, ours  # noqa: F401
from tests.fusion.test_chains import simulated_fault  # noqa: F401
from tests.intercept.conftest import GPU
from tests.intercept.faults import faulty

pytestmark = pytest.mark.filterwarnings("ignore::repro.WrongResultWarning")


def status(file):
    """Of the script's test in this process, which has the simulated fault or not."""
    try:
        return int(not runpy.run_path(str(file), {"repro": repro})["is_right"](SimpleNamespace()))
    except SystemExit as stop:
        return stop.code


@pytest.fixture
def unrepeatable(monkeypatch):
    """A child has no simulated fault, so here a script's try shows it until this list is filled."""
    asked = []
    monkeypatch.setattr(drafts, "_shown", {})
    monkeypatch.setattr(drafts, "run_command", lambda *_, **__: Finished(125 if asked else 1, "", "", ""))
    return asked


def finding_of(folder, function, **options):
    with repro.audit(folder, **options) as audit:
        function()
    assert audit.findings[0].script_file, audit.findings[0].evidence
    return audit.findings[0]


def test_a_compiled_kernel(device, tmp_path, unrepeatable):
    x = torch.randn(8, 8, device=device).bfloat16()
    with scaled(aten.tanh.default):
        found = finding_of(tmp_path, lambda: torch.compile(lambda x: (x.T.float().tanh() + 1).to(x.dtype))(x))
        assert status(found.script_file) == 1
    assert status(found.script_file) == 0
    assert "repro" not in found.script.partition('"""\n\n')[2] and not list(tmp_path.glob("*.zip"))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_compiled_kernel_on_its_values(device, tmp_path, unrepeatable, name):
    (fault, function), x = FAULTS[name], torch.randn(16, 16, device=device)
    torch.compiler.reset()
    with fault():
        found = finding_of(tmp_path, lambda: torch.compile(function)(x), save_values=True)
        assert status(found.script_file) == 1, found.script
    assert status(found.script_file) == 0, found.script


@pytest.mark.slow
def test_a_real_fault_shows_in_a_process_of_its_own(device, tmp_path):
    """pytorch/pytorch#175966"""
    compiled = torch.compile(lambda: torch.arange(11, device=device) * torch.tensor([10**9], device=device))
    with repro.audit(tmp_path) as audit:
        compiled()
    if audit.ok:
        pytest.skip("this torch does not have the fault")
    [found] = audit.findings
    assert subprocess.run([sys.executable, found.script_file]).returncode == 1
    assert "cannot tell: the fault" not in found.script


@pytest.mark.native
def test_a_fused_chain(device, tmp_path, unrepeatable, request):
    def run(rows):
        (ours(torch.randn(rows, 16, device=device))[:-1] * 2).neg().data_ptr()

    with fusing(device):
        run(3)  # the self-tests come before the fault
        request.getfixturevalue("simulated_fault")
        found = finding_of(tmp_path, lambda: run(31), save_values=True)
        unrepeatable.append(True)
        unsure = finding_of(tmp_path, lambda: run(37))
    with repro.ops.override(**{"stack": GPU} if device == "cpu" else {}):
        assert status(found.script_file) == 1, found.script
    if device == "cpu":  # where nothing is fused any more, and so all is right
        assert (status(found.script_file), status(unsure.script_file)) == (0, 125)


def test_a_call_that_the_guard_has_split(tmp_path, unrepeatable):
    x, w = torch.randn(4, 2, 40), torch.randn(3, 2, 3)
    fault = faulty("convolution", lambda y, *_: y.numpy().__setitem__((0, 0, 0), 99))
    with repro.ops.override(stack=GPU, limit=200), fault, repro.guard():
        found = finding_of(tmp_path, lambda: torch.conv1d(x, w))
    assert "    repro.guard()\n" in found.script and status(found.script_file) == 0
