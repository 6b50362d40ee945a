"""Compiles and loads a fused kernel: for a GPU with torch's NVRTC, and in tests with a C++ compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from repro.fusion.source import Program, source_of
from repro.system.folders import cache_dir
from repro.system.native_build import BuildError, find_cxx


@functools.cache
def function_for(program: Program, gpu: int | None) -> int:
    """The address of the loaded kernel. It stays loaded."""
    source, name = source_of(program), f"repro_fused_{program.walk.value}"
    if gpu is None:
        options = [
            *(find_cxx() or ["c++"]),
            "-O1",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-shared",
            "-fPIC",
        ]
        return _load_for_cpu(_cached(_compile_for_cpu, source, [*options, f"-DKERNEL={name}"]), name)
    # With no fused multiply-adds but those that a formula asks for, each step rounds as torch's does.
    options = ["--gpu-architecture=sm_{}{}".format(*torch.cuda.get_device_capability(gpu)), "--fmad=false"]
    return _load_for_gpu(
        _cached(compile_for_gpu, source, [*options, "--std=c++17", f"-DKERNEL={name}"]), name
    )


def _cached(compile: Any, source: str, options: list[str]) -> bytes:
    """A file starts with the digest of its code, so that a damaged one is compiled again."""
    key = hashlib.sha256(repr((source, options, torch.__version__)).encode()).hexdigest()
    file = cache_dir() / "fused" / key[:32]
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code: bytes = compile(source, options)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(hashlib.sha256(code).digest() + code)
    return code


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    """torch has loaded it."""
    return ctypes.CDLL(f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}")


def compile_for_gpu(source: str, options: list[str]) -> bytes:
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def fetched(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"fused.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
        ):
            raise BuildError(f"NVRTC did not compile a fused kernel: {os.fsdecode(fetched('ProgramLog'))}")
        return fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _load_for_gpu(code: bytes, name: str) -> int:
    """A library of the driver's serves every GPU and context."""
    driver, library, kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    error = driver.cuLibraryLoadData(ctypes.byref(library), code, None, None, 0, None, None, 0)
    if error := error or driver.cuLibraryGetKernel(ctypes.byref(kernel), library, name.encode()):
        raise BuildError(f"the CUDA driver did not load a fused kernel: error {error}")
    return kernel.value or 0


def _compile_for_cpu(source: str, command: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, "-xc++", "-", "-o", f"{folder}/fused.so"],
            input=source,
            text=True,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            raise BuildError(f"{command[0]} did not compile a fused kernel: {done.stderr}")
        return Path(folder, "fused.so").read_bytes()


def _load_for_cpu(code: bytes, name: str) -> int:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        Path(file.name).write_bytes(code)
        return ctypes.cast(ctypes.CDLL(file.name)[name], ctypes.c_void_p).value or 0
