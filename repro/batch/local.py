"""The queue on this machine: each GPU takes one job at a time."""

from __future__ import annotations

import itertools
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from repro.batch import running
from repro.batch.jobs import Job, Order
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
    return list(
        dict.fromkeys(itertools.takewhile(lambda e: e.isdecimal() or e.startswith(("GPU-", "MIG-")), entries))
    )


def run(orders: Sequence[Order], timeout: float) -> Iterator[tuple[Order, Job]]:
    """Gives each job as it ends. Closing it stops those that are running."""
    idle: queue.SimpleQueue[str | None] = queue.SimpleQueue()
    places: Sequence[str | None] = gpus() or [None]
    for place in places:
        idle.put(place)
    stop = threading.Event()

    def work(order: Order) -> Job | None:
        gpu = idle.get()
        try:
            return running.run(order, gpu, timeout, stop)
        finally:
            idle.put(gpu)

    pool = ThreadPoolExecutor(len(places))
    try:
        futures = {pool.submit(work, order): order for order in orders}
        for future in as_completed(futures):
            if job := future.result():
                yield futures[future], job
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()
