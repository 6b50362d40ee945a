"""The same jobs as a Slurm array, through submitit. The folder must be one that the nodes share."""

from __future__ import annotations

import math
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from repro import records
from repro.batch import runner
from repro.batch.jobs import PAGE, RECORD, EndedJobs, PlannedJob
from repro.process.child import BOOTSTRAP


def executor(out: Path, timeout: float, gpus: int, options: Mapping[str, str]) -> Any:
    """A submitit executor for the jobs. ``options`` are sbatch's, without their dashes."""
    try:
        import submitit
    except ImportError:
        raise ValueError("--slurm needs submitit: pip install 'cuda-repro[slurm]'") from None
    if not shutil.which("sbatch"):
        raise ValueError("--slurm needs sbatch, which is not on PATH")
    slurm = submitit.SlurmExecutor(
        out.absolute() / "slurm" / "%j", python=shlex.join([sys.executable, BOOTSTRAP])
    )
    gres = {"gres": f"gpu:{gpus}"} if gpus else {}
    # The job's own limit comes first, so that it still writes its record.
    slurm.update_parameters(
        job_name="repro", time=math.ceil(timeout / 60) + 5, additional_parameters={**gres, **options}
    )
    return slurm


def run(slurm: Any, planned_jobs: Sequence[PlannedJob], timeout: float) -> EndedJobs:
    """Yield each job as it ends. Closing the generator cancels the rest."""
    from submitit.core.utils import FailedJobError, UncompletedJobError

    count = len(planned_jobs)
    try:
        submitted = slurm.map_array(runner.run, planned_jobs, [None] * count, [timeout] * count)
    except FailedJobError as error:
        raise ValueError(f"Slurm refused the jobs: {error}. See --gpus and --sbatch") from None
    waiting = list(zip(planned_jobs, submitted, strict=True))
    try:
        while waiting:
            time.sleep(1)
            for planned, task in [pair for pair in waiting if pair[1].done()]:
                waiting.remove((planned, task))
                try:
                    job = task.result()
                except UncompletedJobError as error:
                    job = planned.record("failed", str(error).strip())
                    if not planned.finished():  # an earlier run's result stays
                        records.save(job, planned.folder / RECORD)
                        (planned.folder / PAGE).unlink(missing_ok=True)  # of an earlier failure
                yield planned, job
    finally:
        for _, task in waiting:
            task.cancel(check=False)
