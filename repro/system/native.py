"""Loads the compiled kernels. Under a torch other than the build's, it first rebuilds the binding."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import json
import platform
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from repro.system import native_build
from repro.system.folders import cache_dir
from repro.system.native_build import BINDING, KERNELS, MANIFEST

if TYPE_CHECKING:
    import torch

INSTALLED = Path(__file__).resolve().parent.parent / "_native"

BUILD_COMMAND = "repro build --download"

_HOW = f"With a C++ compiler installed, run `{BUILD_COMMAND}`. Other backends than 'native' need none."
lock = threading.RLock()  # held while the binding loads


class NativeUnavailable(RuntimeError):
    """The native kernels cannot run here. The message says why, and how to get them."""


def load(device: str | torch.device = "cpu") -> ModuleType:
    """Register `torch.ops.repro_native` and return the binding, if its kernels run on `device`."""
    if refusal := _refusal(str(device)):
        raise NativeUnavailable(refusal)
    binding = _binding()
    assert isinstance(binding, ModuleType)
    return binding


def available(device: str | torch.device = "cpu") -> bool:
    """Whether `load(device)` would succeed."""
    return _refusal(str(device)) is None


def is_ready() -> bool:
    """Whether `load()` would succeed without compiling anything."""
    return bool(_binding.cache_info().currsize or _is_built()) and available()


@functools.cache
def _is_built() -> bool:
    return (folder() / KERNELS).exists() and _binding_file(native_build.binding_tag()).exists()


def gpu_advice() -> str | None:
    """Why our kernels cannot run on this GPU, with the command that fixes it. None if the build is fine."""
    if not architectures():
        return f"repro has no GPU kernels, so fast=True has none to use. {_HOW}"
    import torch

    return _refusal("cuda") if torch.cuda.is_available() else None


def architectures() -> tuple[str, ...]:
    """The GPU targets of the build, such as "sm_90a" and "compute_80". It loads nothing."""
    return tuple(_manifest(folder()).get("architectures", ()))


def nvcc_version() -> str | None:
    """The version of CUDA that compiled the GPU kernels, such as "13.0"."""
    return _manifest(folder()).get("nvcc")


def build_id() -> str:
    """A digest of the kernels that are in use."""
    return _digest([folder() / KERNELS])


@functools.cache
def folder() -> Path:
    """The build in use: the installed one, or that of `repro build` if it is newer or alone has GPU code."""
    builds = [INSTALLED, _built_folder()] if (cache_dir() / "kernels").is_dir() else []
    with_gpu = [each for each in builds if _manifest(each).get("architectures")]
    return max(with_gpu, key=lambda each: (each / MANIFEST).stat().st_mtime, default=INSTALLED)


def build(nvcc: str) -> Path:
    """Compile the kernels into the cache, where later processes find them."""
    from filelock import FileLock

    cuda, target = native_build.configure_cuda(nvcc), _built_folder()
    if cuda is None:
        raise native_build.BuildError(f"{nvcc} cannot build the kernels for these GPUs; the reason is above")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        native_build.build(sources(), target.with_suffix(".work"), target, cuda=cuda)
    folder.cache_clear()
    return target


def sources() -> Path:
    """The folder csrc/: a checkout's own, or the installed copy."""
    checkout = INSTALLED.parent.parent / "csrc"
    return checkout if (checkout / "conv" / "params.h").exists() else INSTALLED / "csrc"


@functools.cache
def _refusal(device: str) -> str | None:
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda"):
        return f"the native kernels run on the CPU and on CUDA, not on {device}"
    with lock:
        binding = _binding()
    if isinstance(binding, str):
        return binding
    if kind == "cuda":
        import torch

        if not torch.cuda.is_available():
            return f"the native kernels cannot run on {device}: torch sees no GPU"
        try:
            torch.cuda.init()
            binding.best_tier(int(index) if index else torch.cuda.current_device())
        except RuntimeError as error:
            return (
                f"the native kernels cannot run on {device}: {str(error).splitlines()[0]}. "
                f"Run `{BUILD_COMMAND}` here, with this GPU in TORCH_CUDA_ARCH_LIST if that is set."
            )
    return None


@functools.cache
def _binding() -> ModuleType | str:
    """The binding, or why there is none. A failure is kept, as a build is too slow to try again."""
    if not (folder() / KERNELS).exists():
        return f"repro was installed without its native kernels. {_HOW}"
    try:
        tag = native_build.binding_tag()
        if (cached := _binding_file(tag)).exists():
            return _import(cached)
        if native_build.find_cxx() is None:
            return f"the native kernels need a binding for {tag}, and no compiler is here to build it. {_HOW}"
        print(f"repro: building the binding for {tag}, once; it takes a minute or two", file=sys.stderr)
        binding = native_build.build_binding(folder() / "csrc", folder(), cached.parent / "build")
        native_build.install_file(cached.parent / "build" / cached.name, cached)
        return binding
    except (ImportError, OSError, RuntimeError) as error:
        return f"the native kernels did not load: {error}\n{_HOW}"


def _binding_file(tag: str) -> Path:
    """The installed one, or else its place in the cache. It must match the kernels and their headers."""
    if (installed := folder() / tag / f"{BINDING}.so").exists():
        return installed
    digest = _digest([folder() / KERNELS, *(folder() / "csrc").rglob("*")])
    return cache_dir() / "binding" / digest / tag / f"{BINDING}.so"


def _manifest(build: Path) -> dict[str, Any]:
    return json.loads((build / MANIFEST).read_text()) if (build / MANIFEST).exists() else {}


def _built_folder() -> Path:
    """Where `repro build` puts the kernels for these sources and this kind of processor."""
    return cache_dir() / "kernels" / f"{platform.machine()}-{_digest(sources().rglob('*'))}"


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _import(path: Path) -> ModuleType:
    ctypes.CDLL(str(folder() / KERNELS))
    spec = importlib.util.spec_from_file_location(BINDING, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
