"""Starts ranks on this machine, for the notebook, the benchmark and the tests."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import pkgutil
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from repro.pencil.environment import launched_ranks, own_rank
from repro.process.child import BOOTSTRAP
from repro.process.command import run_command

MAX_RANKS = 64
# Open MPI refuses root and more ranks than cores, unless told. Other MPIs ignore these.
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def _mpirun() -> str | None:
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    return shutil.which("mpirun", path=path)


@functools.cache
def missing_mpi() -> str | None:
    """Why MPI ranks cannot be started here, or None if they can."""
    if _mpirun() is None:
        return "needs an MPI, such as Debian's openmpi-bin or conda-forge's openmpi"
    if not importlib.util.find_spec("mpi4py"):
        return "needs mpi4py: pip install 'cuda-repro[mpi]'"
    probe = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
    done = run_command([sys.executable, "-c", probe])
    return None if done.ok else f"needs an MPI library that mpi4py can load: {done.last_lines()}"


def launch(function: str, ranks: int, *args: Any, mpi: bool, timeout: float = 600) -> list[Any]:
    """Calls "module:function" on each rank, and gives each one's value. Arguments and values are JSON."""
    if not isinstance(ranks, int) or not 1 <= ranks <= MAX_RANKS:
        raise ValueError(f"ranks is {ranks!r}; expected 1 to {MAX_RANKS}")
    if mpi:
        if reason := missing_mpi():
            raise ChildProcessError(reason)
        starter = [_mpirun(), "-n", ranks, sys.executable, "-m", "mpi4py"]
    else:
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        starter = [sys.executable, "-m", "torch.distributed.run", *options]
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    defaults = {**_OPEN_MPI, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*starter, BOOTSTRAP, "-m", __name__, function, json.dumps(args), folder]
        done = run_command(command, {**defaults, **os.environ, "PYTHONPATH": path}, timeout=timeout)
        if not done.ok:
            errors = [file.read_text() for file in sorted(Path(folder).glob("*.error"))]
            # The rank that failed comes before those that only lost contact with it.
            cause = min(errors, key=lambda text: text.startswith("LostRank"), default="")
            output = (done.stdout + done.stderr)[-4000:]
            raise ChildProcessError(f"the ranks failed ({done.ending}): {cause}\n{output}")
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(ranks)]


def take_gpu() -> str:
    """This rank's device. NCCL lets ranks share one only if each seems to be on a host of its own."""
    import torch

    count = torch.cuda.device_count()
    if count == 0:
        raise RuntimeError("needs a GPU")
    if (launched_ranks() or MAX_RANKS) > count:
        os.environ.update(NCCL_HOSTID=f"repro-rank-{own_rank()}", NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(own_rank() % count)
    return f"cuda:{own_rank() % count}"


def _main(function: str, arguments: str, folder: str) -> None:
    rank = own_rank()
    try:
        value = pkgutil.resolve_name(function)(*json.loads(arguments))
    except Exception as error:
        Path(folder, f"{rank}.error").write_text(f"{type(error).__name__}: {error}")
        raise
    Path(folder, f"{rank}.json").write_text(json.dumps(value))
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
