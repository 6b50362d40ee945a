"""Which failing calls are the same fault: those with one family of kernel, or with the same steps."""

from __future__ import annotations

import re
from collections.abc import Sequence

from repro.hunt.sketches import call_of, draws_of
from repro.records import Sketch, Status, Trial
from repro.records.sketch import StoredSketch

_PROGRAM = " in a program with "
_HELPER = re.compile(r"nchwToNhwc|nhwcToNchw|AddPadding|tensorTransform|Mem(set|cpy)|elementwise_kernel")


def family(kernels: Sequence[str]) -> str:
    """The longest-running kernel that is no mere copy, less its tile sizes, types and arguments."""
    name = next((kernel for kernel in kernels if not _HELPER.search(kernel)), kernels[0] if kernels else "")
    # CUTLASS names its kernels by a template's argument.
    wrapped = re.search(r"Kernel2?<(?:\w+::)*(\w+)", name)
    name = wrapped[1] if wrapped else re.split(r"[<(]", name.replace("(anonymous namespace)::", ""))[0]
    name = re.split(r"_(?:tilesize)?\d+x\d+", name.removeprefix("void ").rpartition("::")[2])[0]
    return re.sub(r"_(?:b?f16|t?f32|f64)+(?=_|$)", "", name)


def includes(group: str, other: str) -> bool:
    """A program's group includes that of each longer program which has all its steps, and fails alike."""
    (status, _, steps), (its_status, _, its_steps) = group.partition(_PROGRAM), other.partition(_PROGRAM)
    return status == its_status and {*steps.split(", ")} <= {*its_steps.split(", ")}


def group_of(sketch: Sketch, trial: Trial, gpu: bool) -> str:
    """A call that died names no kernel, and neither does one on the CPU."""
    name = StoredSketch.of(sketch).op
    if steps := sorted({*draws_of(sketch).ingredients(call_of(sketch))}):
        return trial.status.value + _PROGRAM + ", ".join(steps)
    if gpu and trial.kernels:
        return f"{trial.status.value} in {family(trial.kernels)}"
    if trial.status is Status.WRONG:
        return f"wrong {name}"
    kind = name.partition("_grad_")[0]  # a gradient's forward pass runs too, and may be what dies
    if trial.status is Status.REFUSED:  # its message may hold the call's shapes
        return f"raised in {kind}: " + re.sub(r"\d+(, \d+)*", "N", trial.detail)[:100]
    cause = "" if trial.status is Status.TIMED_OUT else ": " + re.sub(r"\d{3,}", "N", trial.detail)[:100]
    return f"{trial.status.value} in {kind}{cause}"
