"""Machines that are described and not probed, for forecasts."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from repro.system import loaded
from repro.system.loaded import Stack, release

if TYPE_CHECKING:
    from torch import device as Device

ASSUMED_GPU = "H100"


def _geforce(series: int, models: str) -> list[str]:
    return [f"RTX {series}{model}" for model in models.split()]


_CARDS = {
    (7, 0): ["V100"],
    (7, 5): ["T4", *_geforce(20, "60 70 80")],
    (8, 0): ["A100", "A800", "A30"],
    (8, 6): ["A2", "A10", "A10G", "A16", "A40", *_geforce(30, "50 60 70 80 90"), "RTX A5000", "RTX A6000"],
    (8, 9): ["L4", "L20", "L40", "L40S", *_geforce(40, "50 60 70 80 90"), "RTX 6000 Ada"],
    (9, 0): ["H100", "H200", "H800", "H20", "GH200"],
    (10, 0): ["B100", "B200", "GB200"],
    (10, 3): ["B300", "GB300"],
    (12, 0): [*_geforce(50, "50 60 70 80 90"), "RTX PRO 6000"],
}
GPUS = {name: capability for capability, names in _CARDS.items() for name in names}

# The cuDNN that pip installs with each torch from PyPI. A later torch is taken to have the last one.
_PINNED_CUDNN = {(2, 8): "9.10.2", (2, 11): "9.19.0", (2, 12): "9.20.0", (2, 14): "9.24.0"}
# The words of a product's name that do not change its compute capability.
_TRIM = r"\b(NVIDIA|GEFORCE|TESLA|TI|SUPER|LAPTOP|GPU|SXM\d?|PCIE|NVL|\d+ ?GB|HBM\w+)\b|(?<=\d)TI\b|[\W_]"


def _key(name: str) -> str:
    return re.sub(_TRIM, "", name.upper().replace("_", " ")).removeprefix("RTX")


def _gpu_named(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"gpu is {name!r}; expected a name such as 'A100'")
    known = {_key(each): each for each in GPUS}
    if _key(name) not in known:
        raise ValueError(f"unknown GPU {name[:80]!r}; expected one of {', '.join(GPUS)}")
    return known[_key(name)]


def _version(library: str, given: str, example: str) -> str:
    if not isinstance(given, str):
        raise TypeError(f"{library} is {given!r}; expected text such as {example!r}, since 9.10 is not 9.1")
    if not re.fullmatch(r"\d{1,3}\.\d{1,3}([.+a-z].{0,40})?", given.strip()):
        raise ValueError(f"{library} is {given[:80]!r}; expected a version such as {example!r}")
    return given.strip()


def stack(
    device: int | str | Device | None = None,
    *,
    gpu: str | None = None,
    cudnn: str | None = None,
    torch: str | None = None,
) -> Stack:
    """What this process has loaded, with the GPU ``device`` (by default torch's current one).

    With ``gpu``, ``cudnn`` or ``torch`` it describes another machine, for ``forecast`` and ``explain``.
    """
    here = loaded.stack(device)
    return here if (gpu, cudnn, torch) == (None, None, None) else describe(here, gpu, cudnn, torch)


def describe(
    here: Stack, gpu: str | None = None, cudnn: str | None = None, torch: str | None = None
) -> Stack:
    """``here`` with the given parts replaced. The default GPU is an H100, the default cuDNN torch's own."""
    version = here.torch if torch is None else _version("torch", torch, "2.9.1")
    if cudnn is not None:
        cudnn = _version("cudnn", cudnn, "9.14")
    elif torch is None and here.cudnn:
        cudnn = here.cudnn
    elif pins := [pin for first, pin in _PINNED_CUDNN.items() if first <= release(version or "0")]:
        cudnn = pins[-1]
    else:
        raise ValueError(f"the cuDNN of torch {version} is not known; expected cudnn= as well")
    if gpu is None and here.has_gpu:
        return Stack(torch=version, cudnn=cudnn, gpu=here.gpu, capability=here.capability)
    name = _gpu_named(ASSUMED_GPU if gpu is None else gpu)
    return Stack(torch=version, cudnn=cudnn, gpu=name, capability=GPUS[name])


def in_words(stack: Stack) -> str:
    return f"{stack.gpu} with torch {stack.torch} and cuDNN {stack.cudnn}"
