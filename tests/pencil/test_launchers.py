"""Which ranks a decomposition joins. srun is imitated by its environment variables."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

from repro.pencil import Decomposition, launcher
from tests.commands import environment

ONE_RANK = """
import repro
try:
    print(repro.pencil.Decomposition((4, 4, 4)).ranks)
except RuntimeError as error:
    print(error)
"""


def test_an_open_group_comes_before_pmi(tmp_path):
    variables = {"store": str(tmp_path / "store"), "PMI_SIZE": "2", "PMIX_RANK": "0"}
    found = launcher.launch("tests.pencil.ranks:in_the_programs_group", 2, variables, "auto", mpi=False)
    assert found == [["TorchWorld", 2]] * 2


def test_an_mpi_backend_takes_mpis_ranks_beside_an_open_group(tmp_path):
    if reason := launcher.missing_mpi():
        pytest.skip(reason)
    variables = {"store": str(tmp_path / "store")}
    found = launcher.launch("tests.pencil.ranks:in_the_programs_group", 2, variables, "mpi", mpi=True)
    assert found == [["MpiWorld", 2]] * 2


@pytest.mark.parametrize("library", ["", "/no/such/libmpi.so"], ids=["as installed", "no libmpi"])
def test_one_of_several_ranks_never_acts_alone(library):
    if library and not importlib.util.find_spec("mpi4py"):
        pytest.skip("needs mpi4py")
    variables = environment(PMI_SIZE="4", **({"MPI4PY_LIBMPI": library} if library else {}))
    done = subprocess.run([sys.executable, "-c", ONE_RANK], env=variables, capture_output=True, text=True)
    assert "one of 4 ranks, but cannot reach the others" in done.stdout, done.stderr


def test_the_tasks_of_a_step_count_and_those_of_a_batch_script_do_not(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    assert Decomposition((4, 4, 4)).ranks == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with pytest.raises(RuntimeError, match="one of 4 ranks"):
        Decomposition((4, 4, 4))


@pytest.mark.parametrize(("ranks", "shared"), [("2", False), ("3", True)])
def test_ranks_share_a_gpu_only_if_pmi_started_more_than_there_are(monkeypatch, ranks, shared):
    """The two GPUs are simulated."""
    monkeypatch.setattr(os, "environ", {"PMI_SIZE": ranks, "PMI_RANK": "1"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    assert launcher.take_gpu() == "cuda:1"
    assert ("NCCL_HOSTID" in os.environ) == shared
