"""The queue on this machine: each GPU takes one job at a time."""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from repro.batch import runner
from repro.batch.jobs import EndedJobs, Job, PlannedJob
from repro.system import driver


def gpus() -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES. As in CUDA, an inherited list ends at its first invalid entry."""
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if inherited is None:
        try:
            return [str(index) for index in range(driver.count())]
        except driver.DriverError:
            return []
    entries = (entry.strip() for entry in inherited.split(","))
    valid = itertools.takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries)
    return list(dict.fromkeys(valid))


def run(planned_jobs: Sequence[PlannedJob], timeout: float) -> EndedJobs:
    """Yield each job as it ends. Closing the generator stops the jobs that are running."""
    idle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    slots: Sequence[str | None] = gpus() or [None]
    for slot in slots:
        idle.put(slot)
    stop = threading.Event()

    def work(planned: PlannedJob) -> Job | None:
        gpu = idle.get()
        try:
            return runner.run(planned, gpu, timeout, stop)
        finally:
            idle.put(gpu)

    pool = ThreadPoolExecutor(len(slots))
    try:
        futures = {pool.submit(work, planned): planned for planned in planned_jobs}
        for future in as_completed(futures):
            if job := future.result():
                yield futures[future], job
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()
