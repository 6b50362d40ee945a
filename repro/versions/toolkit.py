"""Which nvcc builds our kernels for the installed torch."""

from __future__ import annotations

from repro.system import native_build
from repro.system.loaded import Stack, release
from repro.versions import cache, packages
from repro.versions.library import VersionError


def fitting_version(stack: Stack, has_conda: bool) -> str:
    """torch's own version of CUDA, or the nearest that can be fetched and that the driver runs."""
    driver = release(stack.driver_cuda) if stack.driver_cuda else None
    cuda = release(stack.cuda)[:2] if stack.cuda else (13, 0) if not driver or driver >= (13,) else (12, 8)
    if cuda >= packages.FIRST_WHEEL["nvcc"]:
        return "{}.{}".format(*cuda)
    # The kernels carry their own CUDA runtime, so only the driver limits the version.
    if not has_conda and driver and driver >= (13,):
        return "13.0"
    return "{}.{}".format(*max(cuda, native_build.OLDEST_HOPPER_NVCC))


def find_nvcc(stack: Stack, download: bool) -> str | None:
    """With ``download``, the cache's nvcc that fits. Otherwise the system's comes first."""
    if not download and (installed := native_build.find_nvcc()):
        return installed
    version = fitting_version(stack, packages.find_conda() is not None)
    try:
        return str(cache.resolve("nvcc", version, download=download).folder / "bin/nvcc")
    except VersionError:
        if download:
            raise
    return next((str(each.folder / "bin/nvcc") for each in reversed(cache.available("nvcc"))), None)
