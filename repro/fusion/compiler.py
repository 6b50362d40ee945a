"""Compiles and loads a fused kernel: for a GPU with torch's NVRTC, and in tests with a C++ compiler."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import weakref
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

import torch

from repro.fusion.bytecode import interpreter_source
from repro.fusion.source import Program, source_of
from repro.internals.threads import interrupt_safe
from repro.system.folders import cache_dir
from repro.system.native_build import BuildError, find_cxx

_compilers = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "repro-nvrtc")
_submitted = weakref.WeakSet[Future[bytes]]()


class Function:
    """A kernel. Unless it is on disk, another thread compiles it. Once loaded, it stays."""

    def __init__(self, source: str, name: str, gpu: int | None) -> None:
        self._name, self._gpu, self._address = name, gpu, 0
        options = [*_options(gpu), f"-DKERNEL={name}"]
        key = hashlib.sha256(repr((source, options, torch.__version__)).encode()).hexdigest()
        file, compile = cache_dir() / "fused" / key[:32], _compile_for_cpu if gpu is None else compile_for_gpu
        self._compile = lambda: _stored(file, compile(source, options))
        self._code, self._compiling = _from_disk(file), None
        if not self._code and gpu is not None:
            with contextlib.suppress(RuntimeError):  # Python starts no thread once the main one has ended
                self._compiling = _compilers.submit(self._compile)
                _submitted.add(self._compiling)

    @interrupt_safe
    def address(self) -> int:
        """0 while it is being compiled."""
        return 0 if self._compiling and not self._compiling.done() else self.wait()

    def wait(self) -> int:
        """The caller's thread loads it, since a call of the driver's may spoil another thread's capture."""
        if not self._address:
            code = self._code or (self._compiling.result() if self._compiling else self._compile())
            self._address = (_load_for_cpu if self._gpu is None else _load_for_gpu)(code, self._name)
        return self._address


def finish_compiling() -> None:
    """Wait for the kernels that have been met so far. Before that, a timing would be the interpreter's."""
    wait(list(_submitted))


@functools.cache
def function_for(program: Program, gpu: int | None) -> Function:
    return Function(source_of(program), f"repro_fused_{program.walk.value}", gpu)


@functools.cache
def interpreter(gpu: int | None) -> Function:
    return Function(interpreter_source(), "repro_fused_interpreter", gpu)


def _options(gpu: int | None) -> list[str]:
    """With no fused multiply-adds but those that a formula asks for, each step rounds as torch's does."""
    if gpu is None:
        return [
            *(find_cxx() or ["c++"]),
            "-O1",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-shared",
            "-fPIC",
        ]
    return [
        "--gpu-architecture=sm_{}{}".format(*torch.cuda.get_device_capability(gpu)),
        "--fmad=false",
        "--std=c++17",
    ]


def _from_disk(file: Path) -> bytes | None:
    """A file starts with the digest of its code, so that a damaged one is compiled again."""
    with contextlib.suppress(OSError):
        stored = file.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    return None


def _stored(file: Path, code: bytes) -> bytes:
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
