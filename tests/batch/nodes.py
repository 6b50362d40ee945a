"""Simulated nodes of a cluster."""

import functools
from dataclasses import replace
from pathlib import Path

from repro.cases import catalogue, cluster
from repro.cases.checkup import Checkup, Report
from repro.records import Result, Verdict
from repro.system.diagnosis import diagnose
from repro.system.loaded import Stack

H100 = Stack(
    torch="2.11.0",
    cuda="13.0",
    architectures=("sm_90",),
    cudnn="9.19.0",
    cudnn_compiled="9.19.0",
    gpu="H100",
    capability=(9, 0),
)
DOWNGRADED = replace(H100, cudnn="9.14.0", cudnn_pinned="nvidia-cudnn-cu13==9.19.0.56")


def checkup(*results, stack=H100):
    return Checkup((Report("cuda:0", stack, tuple(diagnose(stack)), results),))


def compared(dead=(), **checkups):
    alive = {Path(f"{name}.json"): each for name, each in checkups.items()}
    return cluster.compare(alive, {Path(f"{name}.json"): f"{name}.json: is empty" for name in dead})


@functools.cache
def two_hundred():
    """20 have an old cuDNN and its fault, one has lost its GPU, and two are dead."""
    right = [Result(case, Verdict.NOT_AFFECTED, "exact") for case in catalogue.CORE]
    nodes = {f"gpu{n}": checkup(*right) for n in range(21, 198)}
    for n in range(1, 21):
        wrong = Result(catalogue.CORE[0], Verdict.AFFECTED, f"{n} values are wrong")
        nodes[f"gpu{n}"] = checkup(wrong, *right[1:], stack=DOWNGRADED)
    skipped = (Result(case, Verdict.NOT_RUN, "needs a GPU") for case in catalogue.CORE)
    return compared(["gpu199", "gpu200"], **nodes, gpu198=checkup(*skipped, stack=Stack(torch="2.11.0")))
