"""Real ranks, over gloo and over a real MPI."""

import os
import subprocess
import sys

import psutil
import pytest

from repro.pencil import launcher
from repro.pencil.geometry import grids
from tests.commands import environment
from tests.marks import slow
from tests.pencil import ranks as each_rank

MPI_BACKENDS = ["auto", "mpi", "mpi-alltoall", "mpi-alltoallv"]


@pytest.fixture(params=[False, True], ids=["torchrun", "mpirun"])
def mpi(request):
    if request.param and (reason := launcher.missing_mpi()):
        (pytest.fail if os.environ.get("REPRO_REQUIRE_MPI") else pytest.skip)(reason)
    return request.param


def test_one_rank_with_no_launcher(monkeypatch):
    monkeypatch.setattr(each_rank.base, "PIECE_BYTES", each_rank.base.PIECE_BYTES)
    assert each_rank.everything(["auto"]) == 4


@pytest.mark.parametrize("ranks", [slow(1), slow(2), slow(3), 4])
def test_transposes_halos_gradients_and_bad_input(mpi, ranks):
    backends = [*MPI_BACKENDS, "gloo"] if mpi else ["auto"]
    checked = launcher.launch("tests.pencil.ranks:everything", ranks, backends, mpi=mpi, timeout=300)
    assert checked == [4 * len(backends) * len(grids(ranks))] * ranks


@pytest.mark.slow
def test_a_count_and_an_offset_past_2_to_the_31(mpi):
    if psutil.virtual_memory().available < 14 * 2**30:
        pytest.skip("needs 14 GiB of free memory")
    backends = ["auto", "mpi", "mpi-alltoallv"] if mpi else ["auto"]
    assert min(launcher.launch("tests.pencil.ranks:past_2_to_the_31", 2, backends, mpi=mpi)) > 2**31


def test_a_rank_that_stops_ends_the_others(mpi):
    with pytest.raises(ChildProcessError, match=r"noticed after [23] s: another rank"):
        launcher.launch("tests.pencil.ranks:one_rank_stops", 2, "stalls", mpi=mpi, timeout=120)


def test_the_rank_that_failed_is_named_before_one_that_missed_it():
    with pytest.raises(ChildProcessError, match=r"the ranks failed \(.*\): ValueError: the cause"):
        launcher.launch("tests.pencil.ranks:the_last_rank_fails", 2, mpi=False, timeout=120)


def test_no_gloo_thread_outlives_the_program():
    code = """
import atexit, os, torch, repro
torch.set_num_threads(1)
threads = lambda: set(os.listdir("/proc/self/task"))  # by id: torch 2.8 and 2.9 do not name them
atexit.register(lambda: print(len(ours), len(ours & threads())))
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
before = threads()
d = repro.pencil.Decomposition((4, 4, 4))
ours = threads() - before
torch.distributed.destroy_process_group()
"""
    done = subprocess.run([sys.executable, "-c", code], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    started, left = map(int, done.stdout.split()[-2:])  # older gloo prints a greeting first
    assert started > 0
    assert left == 0


@pytest.mark.gpu
@pytest.mark.parametrize("job", ["everything", "past_2_to_the_31"])
@pytest.mark.parametrize("backend", ["nccl", "nvshmem"])
def test_two_ranks_on_gpus(backend, job):
    if backend == "nvshmem":
        pytest.importorskip("nvshmem")
    assert all(launcher.launch(f"tests.pencil.ranks:{job}", 2, [backend], True, mpi=False, timeout=120))


@pytest.mark.gpu
def test_cuda_tensors_through_host_memory(mpi):
    backends = MPI_BACKENDS if mpi else ["gloo"]
    assert all(launcher.launch("tests.pencil.ranks:everything", 2, backends, True, mpi=mpi, timeout=120))
