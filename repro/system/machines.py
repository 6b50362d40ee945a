"""Machines that are described and not probed, for forecasts."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from repro.system import loaded
from repro.system.loaded import Stack, release
from repro.system.misuse import takes_no_model

if TYPE_CHECKING:
    from torch import device as Device

ASSUMED_GPU = "H100"


# For each compute capability, the cards with their memory in GiB. Where a card comes in several sizes and its
# name does not say which, it is the smallest. Server cards with GDDR memory keep a sixteenth of it for ECC.
_CARDS = {
    (7, 0): "V100 16, V100S 32, GV100 32, TITAN V 12",
    (7, 5): """T4 15, T4G 15, T400 2, T600 4, T1000 4, GTX 1650 4, GTX 1660 6, TITAN RTX 24, RTX 2060 6,
        RTX 2060 SUPER 8, RTX 2070 8, RTX 2080 8, RTX 2080 Ti 11, Quadro RTX 4000 8, Quadro RTX 5000 16,
        Quadro RTX 6000 24, Quadro RTX 8000 48""",
    (8, 0): "A100 40, A800 40, A30 24",
    (8, 6): """A2 15, A10 22.5, A10G 22.5, A16 15, A40 45, RTX 3050 6, RTX 3060 12, RTX 3060 Ti 8, RTX 3070 8,
        RTX 3080 10, RTX 3080 Ti 12, RTX 3090 24, RTX A400 4, RTX A1000 8, RTX A2000 6, RTX A4000 16,
        RTX A4500 20, RTX A5000 24, RTX A5500 24, RTX A6000 48""",
    (8, 9): """L2 22.5, L4 22.5, L20 45, L40 45, L40S 45, RTX 4050 6, RTX 4060 8, RTX 4070 12,
        RTX 4070 Ti SUPER 16, RTX 4080 16, RTX 4090 24, RTX 2000 Ada 16, RTX 4000 Ada 20, RTX 4500 Ada 24,
        RTX 5000 Ada 32, RTX 5880 Ada 48, RTX 6000 Ada 48""",
    (9, 0): "H100 79.6, H100 NVL 93.6, H200 140.4, H800 79.6, H20 95.6, H20-3e 140.4, GH200 95.6",
    (10, 0): "B100 179, B200 179, GB200 185",
    (10, 3): "B300 268, GB300 277",
    (
        12,
        0,
    ): """RTX 5050 8, RTX 5060 8, RTX 5070 12, RTX 5070 Ti 16, RTX 5080 16, RTX 5090 32, RTX PRO 2000 16,
        RTX PRO 4000 24, RTX PRO 4500 32, RTX PRO 5000 48, RTX PRO 6000 96""",
    (12, 1): "GB10 119",
}
# A laptop's GPU has the name of a larger card.
_LAPTOPS = """RTX 3050 4, RTX 3060 6, RTX 3080 8, RTX 3080 Ti 16, RTX 4070 8, RTX 4080 12, RTX 4090 16,
    RTX 5070 8, RTX 5070 Ti 12, RTX 5090 24, RTX A1000 4, RTX A2000 4, RTX A4000 8, RTX A4500 16,
    RTX A5000 16, RTX A5500 16, RTX 2000 Ada 8, RTX 4000 Ada 12, RTX 5000 Ada 16, RTX PRO 2000 8,
    RTX PRO 4000 16, RTX PRO 5000 24"""

# The cuDNN that pip installs with each torch from PyPI. A later torch is taken to have the last one.
_PINNED_CUDNN = {(2, 8): "9.10.2", (2, 11): "9.19.0", (2, 12): "9.20.0", (2, 14): "9.24.0"}
# The words of a product's name that change neither its compute capability nor its memory.
_TRIM = r"""\b(NVIDIA|GEFORCE|TESLA|GRID|LAPTOP|MOBILE|GPU|SXM\d?|PCIE|HBM\w+|SFF|GENERATION|BLACKWELL
    |WORKSTATION|SERVER|EDITION|WITH|MAX.Q|DESIGN|AC)\b|[\W_]"""
_VARIANT = r"(TI|SUPER|NVL|D|DV2)+$"  # where it is not listed, it is as the plain card
# "80GB", a MIG slice such as "MIG 3g.40gb", or a virtual GPU's profile such as "A10-24Q".
_SIZE = r"(?:\bMIG\W*)?(?:\b\d+C\.)?(?:\b\d+G\.)?\b(\d{1,4}) ?(?:GI?B(?:[+-](?:ME|GFX)\S*)?|[QC]$)(?!\w)"


def _sizes(cards: str) -> dict[str, float]:
    return {name: float(size) for name, size in (card.strip().rsplit(" ", 1) for card in cards.split(","))}


GPUS = {name: capability for capability, cards in _CARDS.items() for name in _sizes(cards)}
_MEMORY = _sizes(",".join(_CARDS.values()))


def _key(name: str) -> str:
    """A bare number is a card of the RTX series, and "A6000" is too."""
    return re.sub(_TRIM, "", name.upper(), flags=re.VERBOSE).removeprefix("RTX").removeprefix("GTX")


def _gpu_named(name: str) -> tuple[str, float]:
    """Our name of the card, and its memory in GiB."""
    if not isinstance(name, str):
        raise TypeError(f"gpu is {name!r}; expected a name such as 'A100'")
    text = re.sub(r"^GPU \d+:|\(UUID.*", "", name.upper().replace("_", " ")).strip()  # of nvidia-smi -L
    known, key = {_key(each): each for each in GPUS}, _key(re.sub(_SIZE, " ", text))
    card = known.get(key) or known.get(re.sub(_VARIANT, "", key))
    if card is None and not key and re.search(r"\dG\.", text):
        raise ValueError(f"{name[:80]!r} is a slice of which GPU? Expected a name such as 'A100 MIG 3g.20gb'")
    if card is None:
        raise ValueError(f"unknown GPU {name[:80]!r}; expected one of {', '.join(GPUS)}")
    size = _MEMORY[card]
    if re.search(r"LAPTOP|MOBILE", text):
        size = _sizes(_LAPTOPS).get(card, size)
    stated = [int(each) for each in re.findall(_SIZE, text)]
    if 0 in stated:
        raise ValueError(f"{name[:80]!r} has no memory; expected a size such as 80GB")
    is_hosts = card == "GH200" and stated[-1:] in ([120], [240], [480])  # that name gives the CPU's memory
    if stated and not is_hosts and not size <= stated[-1] <= size * 16 / 15:
        size = stated[-1]
    return card, size


def _version(library: str, given: str, example: str) -> str:
    if not isinstance(given, str):
        raise TypeError(f"{library} is {given!r}; expected text such as {example!r}, since 9.10 is not 9.1")
    if not re.fullmatch(r"\d{1,3}\.\d{1,3}([.+a-z].{0,40})?", given.strip()):
        raise ValueError(f"{library} is {given[:80]!r}; expected a version such as {example!r}")
    return given.strip()


@takes_no_model("It describes a machine; `with repro.forecast(stack):` tells how a model would run there")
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
        return Stack(
            torch=version, cudnn=cudnn, gpu=here.gpu, capability=here.capability, gpu_memory=here.gpu_memory
        )
    name, size = _gpu_named(ASSUMED_GPU if gpu is None else gpu)
    return Stack(torch=version, cudnn=cudnn, gpu=name, capability=GPUS[name], gpu_memory=int(size * 2**30))


def in_words(stack: Stack) -> str:
    return f"{stack.gpu} with torch {stack.torch} and cuDNN {stack.cudnn}"
