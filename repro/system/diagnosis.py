"""What is wrong with a Stack, and the command that fixes it. A pure function: it runs nothing."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from repro.system import compatibility as tables
from repro.system.loaded import BY_REPRO, Stack, release
from repro.system.native import BUILD_COMMAND
from repro.system.native_build import OLDEST_ARCH


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["fault", "warning", "unknown"]  # a fault is something that fails on this stack
    message: str
    fix: str | None = None  # a shell command


def diagnose(stack: Stack, native: Sequence[str] | None = None, nvcc: str | None = None) -> list[Finding]:
    """The findings, faults first. ``native`` is the GPU code of repro's kernels, and ``nvcc`` compiled it."""
    findings = [*_torch(stack), *_cudnn(stack), *_driver(stack)]
    if stack.capability:
        findings += _toolkit(stack, stack.capability)
    if stack.cuda:
        findings += _code(stack, "torch", stack.architectures, stack.cuda, _install_torch(stack))
    if native is not None:
        findings += _extension(stack, tuple(native), nvcc)
    return sorted(findings, key=lambda finding: finding.severity != "fault")


def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _pip(stack: Stack, *arguments: str) -> str:
    return shlex.join([stack.executable or "python", "-m", "pip", "install", *arguments])


def _torch(stack: Stack) -> Iterator[Finding]:
    if stack.torch_error:
        message = f"torch does not import: {stack.torch_error}"
        names_cudnn = "cudnn" in stack.torch_error.lower() or f"{stack.cudnn_path}/" in stack.torch_error
        if stack.cudnn_source == BY_REPRO and names_cudnn:
            message += f" It was tried with the cuDNN that you chose, in {stack.cudnn_path}; choose another."
            yield Finding("torch-import", "fault", message)
        else:
            yield Finding("torch-import", "fault", message, _repair_import(stack, stack.torch_error))
    elif stack.torch and stack.cuda is None and stack.gpu:
        message = f"torch {stack.torch} was built without CUDA, so it cannot use the {stack.gpu}."
        yield Finding("torch-without-cuda", "warning", message, _install_torch(stack))


def _repair_import(stack: Stack, error: str) -> str | None:
    libraries = re.findall(r"/\S+/lib(?:cu|nv|nccl)\S*\.so", error)
    if any("-packages/" not in path for path in libraries):  # another copy shadows torch's own
        return "unset LD_LIBRARY_PATH LD_PRELOAD"
    if "cudnn" in error.lower() and stack.cudnn_pinned:
        return _reinstall_cudnn(stack)
    if stack.torch is None:
        return _install_torch(stack)
    version, _, build = stack.torch.partition("+")
    if re.fullmatch(r"cpu|cu\d+", build):
        return _uv(stack, f"torch=={version}", build)
    return _pip(stack, "--force-reinstall", f"torch=={version}")


def _uv(stack: Stack, requirement: str, build: str) -> str:
    """The command that installs a build such as "cu126". uv knows its index, which pip would need."""
    python = stack.executable or "python"
    install = [python, "-m", "uv", "pip", "install", "--reinstall", "--torch-backend", build, requirement]
    return f"{_pip(stack, 'uv')} && {shlex.join(install)}"


def _install_torch(stack: Stack) -> str | None:
    """Install a torch with cubins for the GPU: one that the driver runs, or else a driver as well."""
    builds = list(tables.AARCH64_TORCH_BUILDS if stack.processor == "aarch64" else tables.TORCH_BUILDS)
    if gpu := stack.capability:
        builds = [build for build in builds if tables.code_for(build.architectures, gpu) == "cubin"]
        builds = [build for build in builds if tables.toolkit_fit(build.cuda, gpu) == "fits"]
    if not builds:
        return None
    supported = _driver_cuda(stack)
    runnable = [each for each in builds if not supported or supported >= tables.least_driver_cuda(each.cuda)]
    build = (runnable or builds)[0]
    if build.default:
        command = _pip(stack, "--force-reinstall", build.requirement)
    else:
        command = _uv(stack, build.requirement, "cu{}{}".format(*build.cuda))
    return command if runnable else f"{command} && {_install_driver(stack, build.cuda)}"


def _install_driver(stack: Stack, cuda: tuple[int, ...]) -> str | None:
    # Every series up to 580 is superseded by it, and it still supports Maxwell.
    series = tables.DRIVERS.get(cuda[:2])
    # Grace and Blackwell run only with the open kernel modules.
    flavour = "-open" if stack.processor == "aarch64" or (stack.capability or (0, 0)) >= (10, 0) else ""
    return f"sudo apt-get install nvidia-driver-{max(series, 580)}{flavour}  # on Ubuntu" if series else None


def _reinstall_cudnn(stack: Stack) -> str | None:
    if stack.cudnn_source in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
        return f"unset {stack.cudnn_source}"
    if stack.cudnn_pinned:  # forced, since the cu12 and cu13 wheels overwrite each other's files
        return _pip(stack, "--force-reinstall", "--no-deps", stack.cudnn_pinned)
    if not (stack.cudnn_compiled and stack.cuda):
        return None
    major, minor = release(stack.cudnn_compiled)[:2]
    if stack.cudnn_source == "conda":
        return f"conda install -c conda-forge 'cudnn>={major}.{minor},<{major + 1}'"
    if stack.cudnn_source == "pip":
        return _pip(stack, f"nvidia-cudnn-cu{release(stack.cuda)[0]}>={major}.{minor},<{major + 1}")
    return f"sudo apt-get install libcudnn{major}-cuda-{release(stack.cuda)[0]}  # on Ubuntu"


def _cudnn(stack: Stack) -> Iterator[Finding]:
    if stack.cudnn is None:
        return
    loaded, compiled = release(stack.cudnn), release(stack.cudnn_compiled or stack.cudnn)
    pinned = stack.cudnn_pinned.partition("==")[2] if stack.cudnn_pinned else None
    origin = f" It came from {stack.cudnn_path} ({stack.cudnn_source})." if stack.cudnn_path else ""
    chosen = stack.cudnn_source == BY_REPRO  # for this run only, so the machine needs no repair
    if loaded[0] != compiled[0] or loaded[:2] < compiled[:2]:
        if chosen:
            message = (
                f"cuDNN {stack.cudnn} is loaded for this run, as you asked. "
                f"torch was built with {stack.cudnn_compiled}, and would refuse it in normal use."
            )
            yield Finding("cudnn-chosen", "warning", message)
            return
        relation = "a downgrade from" if loaded < compiled else "of another major version than"
        effect = (
            'torch raises "cuDNN version incompatibility"'
            if stack.cudnn_error
            else "With torch's own check skipped, convolutions can be silently wrong"
        )
        message = (
            f"The loaded cuDNN {stack.cudnn} is {relation} the {stack.cudnn_compiled} that torch was "
            f"built with.{origin} {effect}."
        )
        code = "cudnn-downgrade" if loaded < compiled else "cudnn-major"
        yield Finding(code, "fault", message, _reinstall_cudnn(stack))
        return
    if pinned and not chosen and release(pinned)[: len(loaded)] != loaded:
        message = f"The loaded cuDNN {stack.cudnn} is not the {pinned} that torch pins.{origin}"
        yield Finding("cudnn-not-pinned", "warning", message, _reinstall_cudnn(stack))
    if stack.capability and stack.capability < (7, 5) and loaded >= tables.CUDNN_NEEDS_TURING:
        message = f"cuDNN {stack.cudnn} has no code for GPUs before Turing, such as the {stack.gpu}."
        yield Finding("cudnn-too-new", "fault", message, None if chosen else _install_torch(stack))
    elif stack.cudnn_error and stack.gpu_error is None:
        yield Finding("cudnn-refused", "fault", f"torch refuses cuDNN: {stack.cudnn_error}")


def _driver_cuda(stack: Stack) -> tuple[int, ...] | None:
    if stack.driver_cuda:
        return release(stack.driver_cuda)
    return tables.driver_cuda(release(stack.driver)[0]) if stack.driver else None


def _reads_ptx(stack: Stack, cuda: str | None) -> bool:
    """False only if the driver is known to be older than the toolkit."""
    supported = _driver_cuda(stack)
    return not (supported and cuda) or supported >= release(cuda)[:2]


def _driver(stack: Stack) -> Iterator[Finding]:
    supported = _driver_cuda(stack)
    if stack.driver is None and supported is None:
        return
    driver = f"Driver {stack.driver}" if stack.driver else "The driver"
    if supported is None:
        yield Finding("driver-unknown", "unknown", f"{driver} is unknown to repro.")
    elif stack.cuda and not _reads_ptx(stack, stack.cuda):
        cuda = release(stack.cuda)
        gap = f"{driver} supports CUDA up to {_dotted(supported)}, and torch was built with {stack.cuda}"
        if supported < tables.least_driver_cuda(cuda):
            fix = _install_torch(stack) if supported >= (12, 0) else _install_driver(stack, cuda)
            yield Finding("driver-too-old", "fault", f"{gap}, which needs a newer driver.", fix)
            return
        effect = 'Cubins run, but anything that this toolkit left as PTX fails with "unsupported toolchain"'
        yield Finding("driver-too-old-for-ptx", "warning", f"{gap}. {effect}.", _install_driver(stack, cuda))
    if stack.gpu_error and (stack.capability is None or stack.cuda):
        message = f"An NVIDIA driver is installed, but there is no GPU to use: {stack.gpu_error}"
        yield Finding("gpu-unavailable", "warning", message, 'nvidia-smi; echo "$CUDA_VISIBLE_DEVICES"')


def _toolkit(stack: Stack, capability: tables.Capability) -> Iterator[Finding]:
    generation = tables.GENERATIONS.get(capability)
    if generation is None:
        message = f"Compute capability {_dotted(capability)} is unknown to repro, so is the toolkit it needs."
        yield Finding("gpu-unknown", "unknown", message)
        return
    if stack.cuda is None:
        return
    cuda = release(stack.cuda)
    fit = tables.toolkit_fit(cuda, capability)
    gpu = f"The {stack.gpu or 'GPU'} ({generation.name}, {_dotted(capability)})"
    built = f"torch was built with {stack.cuda}"
    if fit == "too old":
        message = f"{gpu} needs CUDA {_dotted(generation.first)} or later, and {built}."
        # Within a major release an older cubin serves, as sm_86 does on Ada. Across one, as with
        # Turing on CUDA 9, torch's kernels start, and then cuDNN and cuBLAS fail.
        if cuda[0] == generation.first[0] and tables.code_for(stack.architectures, capability) == "cubin":
            message += " An older GPU's cubins run, but kernels compiled at run time may not."
            yield Finding("toolkit-too-old", "warning", message, _install_torch(stack))
        else:
            yield Finding("toolkit-too-old", "fault", message, _install_torch(stack))
    elif fit == "too new" and generation.last:
        message = f"{gpu} was dropped after CUDA {_dotted(generation.last)}, and {built}."
        yield Finding("toolkit-too-new", "fault", message, _install_torch(stack))
    elif fit == "unknown":
        message = f"CUDA {stack.cuda} is unknown to repro, so are its GPUs."
        yield Finding("toolkit-unknown", "unknown", message)


def _extension(stack: Stack, architectures: tuple[str, ...], nvcc: str | None) -> Iterator[Finding]:
    capability, supported = stack.capability, _driver_cuda(stack)
    if capability and 10 * capability[0] + capability[1] < OLDEST_ARCH:
        yield Finding("extension-gpu-too-old", "warning", f"repro's kernels do not support the {stack.gpu}.")
    elif not architectures:
        if (stack.gpu or stack.gpu_error) and not stack.torch_error:  # a GPU was asked about
            message = "repro has no GPU kernels. The guard works without them, but fast=True gains nothing."
            yield Finding("extension-missing", "warning", message, BUILD_COMMAND)
    elif capability:
        fix = f"TORCH_CUDA_ARCH_LIST={_dotted(capability)} {BUILD_COMMAND}"
        if nvcc and supported and supported < tables.least_driver_cuda(release(nvcc)):
            message = (
                f"repro's kernels were built with CUDA {nvcc}; the driver supports {_dotted(supported)}."
            )
            yield Finding("extension-driver-too-old", "fault", message, fix)
        else:
            yield from _code(stack, "extension", architectures, nvcc, fix)


def _code(
    stack: Stack, owner: str, architectures: tuple[str, ...], cuda: str | None, fix: str | None
) -> Iterator[Finding]:
    """Whether GPU code that this version of CUDA compiled runs here."""
    if not (capability := stack.capability):
        return
    who = "torch" if owner == "torch" else "repro's extension"
    gpu = f"the {stack.gpu or 'GPU'} ({_dotted(capability)})"
    has = f"it has {', '.join(architectures) or 'no list of its code'}"
    code = tables.code_for(architectures, capability)
    if code == "unknown":
        yield Finding(f"{owner}-code-unknown", "unknown", f"Whether {who} runs on {gpu} is unknown: {has}.")
    elif code == "none":
        message = f'{who} has no code for {gpu}: {has}. Its kernels fail with "no kernel image is available".'
        yield Finding(f"{owner}-no-code", "fault", message, fix)
    elif code == "ptx" and not _reads_ptx(stack, cuda):
        message = f'{who} has only PTX for {gpu}, which this driver refuses with "unsupported toolchain".'
        fix = _install_driver(stack, release(cuda or "0")) if owner == "torch" else fix
        yield Finding(f"{owner}-ptx-too-new", "fault", message, fix)
    elif code == "ptx":
        message = f"{who} has only PTX for {gpu}: {has}. The driver compiles each kernel on first use."
        yield Finding(f"{owner}-ptx-only", "warning", message, fix)
