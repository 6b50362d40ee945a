"""The same jobs as a Slurm array, through submitit. The folder must be one that the nodes share."""

from __future__ import annotations

import json
import math
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from repro import records
from repro.batch import running
from repro.batch.jobs import RECORD, Job, Order


def executor(out: Path, timeout: float, gpus: int, options: Mapping[str, str]) -> Any:
    """``options`` are sbatch's, without their dashes."""
    try:
        import submitit
    except ImportError:
        raise ValueError("--slurm needs submitit: pip install 'cuda-repro[slurm]'") from None
    if not shutil.which("sbatch"):
        raise ValueError("--slurm needs sbatch, which is not on PATH")
    slurm = submitit.SlurmExecutor(out.absolute() / "slurm" / "%j")
    gres = {"gres": f"gpu:{gpus}"} if gpus else {}
    # The job's own limit comes first, so that it still writes its record.
    slurm.update_parameters(
        job_name="repro", time=math.ceil(timeout / 60) + 5, additional_parameters={**gres, **options}
    )
    return slurm


def run(slurm: Any, orders: Sequence[Order], timeout: float) -> Iterator[tuple[Order, Job]]:
    """Gives each job as it ends. Closing it cancels the rest."""
    from submitit.core.utils import FailedJobError, UncompletedJobError

    try:
        submitted = slurm.map_array(running.run, orders, [None] * len(orders), [timeout] * len(orders))
    except FailedJobError as error:
        raise ValueError(f"Slurm refused the jobs: {error}. See --gpus and --sbatch") from None
    waiting = list(zip(orders, submitted, strict=True))
    try:
        while waiting:
            time.sleep(1)
            for order, task in [pair for pair in waiting if pair[1].done()]:
                waiting.remove((order, task))
                try:
                    job = task.result()
                except UncompletedJobError as error:
                    job = Job(order.notebook.stem, json.dumps(order.parameters), "failed", str(error).strip())
                    if not order.finished():  # an earlier run's result stays
                        records.save(job, order.folder / RECORD)
                yield order, job
    finally:
        for _, task in waiting:
            task.cancel(check=False)
