"""Loading compiled code through the CUDA driver, and timing the kernels of versions/kernels.

These functions run in a notebook's child process.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from repro.records import Flags
from repro.system import driver, timing

_SHARED_BYTES = 3 * (128 + 256) * 64
_MAX_DYNAMIC_SHARED = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_WIDTH = 256  # of the convolution's image


@dataclass(frozen=True)
class Tile:
    macro: str  # in tiles.cu
    mnk: tuple[int, int, int]
    published: str = ""  # CUDA 11.3's speed on an A100, and its gain over 11.2


TILES = {
    "FP16 GEMM": Tile("FP16", (8192, 6912, 16384), "298 TFLOP/s, +14%"),
    "TF32 GEMM": Tile("TF32_TILE", (8192, 6912, 8192), "143 TFLOP/s, +39%"),
    "FP16 convolution": Tile("CONVOLUTION", (1024 * _WIDTH, 256, 9 * 256)),
}


def load(image: bytes, device: str) -> ctypes.c_void_p:
    """The kernel in a cubin, or in PTX, which the driver then compiles."""
    torch.cuda.set_device(torch.device(device).index or 0)
    torch.cuda.synchronize()  # makes torch's context the current one
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuModuleLoadData", ctypes.byref(module), image + b"\0")
    driver.call("cuModuleGetFunction", ctypes.byref(kernel), module, b"kernel")
    driver.call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED, _SHARED_BYTES)
    return kernel


def _operands(tile: Tile, device: str) -> tuple[torch.Tensor, torch.Tensor, Callable[[], torch.Tensor]]:
    """The two operands, and the same product through cuBLAS or cuDNN."""
    m, n, k = tile.mnk
    if tile.macro == "TF32_TILE":
        a, b = torch.empty(m, k, device=device), torch.empty(n, k, device=device)
        return a, b, lambda: a @ b.T
    half = functools.partial(torch.empty, device=device, dtype=torch.float16)
    if tile.macro == "FP16":
        a, b = half(k, m), half(k, n)
        return a, b, lambda: a.T @ b
    a, b = half(1, m // _WIDTH + 3, _WIDTH, k // 9), half(n, 3, 3, k // 9)
    image, weight = a[:, :-1].permute(0, 3, 1, 2), b.permute(0, 3, 1, 2)
    return a, b, lambda: torch.conv2d(image, weight)[0].permute(1, 2, 0)


def _launch(kernel: ctypes.c_void_p, tile: Tile, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    m, n, k = tile.mnk
    out, (rows, columns) = a.new_empty(m, n), (256, 128) if tile.macro == "TF32_TILE" else (128, 256)
    pointers = a.data_ptr(), b.data_ptr(), out.data_ptr(), 0  # the last is the bias
    values = [ctypes.c_int64(value) for value in (*pointers, m, n, k, _WIDTH)]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    grid, block = (m // rows, n // columns, 1), (256, 1, 1)
    driver.call("cuLaunchKernel", kernel, *grid, *block, _SHARED_BYTES, stream, arguments, None)
    return out.view(-1, _WIDTH, n)[:, :-2] if tile.macro == "CONVOLUTION" else out


def measure(name: str, images: Mapping[str, bytes], device: str) -> dict[str, float]:
    """TFLOP/s for each image and for the vendor's library. An image that is not exact on integers raises."""
    tile = TILES[name]
    kernels = {label: load(image, device) for label, image in images.items()}
    a, b, library = _operands(tile, device)
    calls: dict[str, Any] = {label: functools.partial(_launch, k, tile, a, b) for label, k in kernels.items()}
    with Flags(matmul_tf32=True).applied():
        a.random_(-1, 2), b.random_(-1, 2)
        for label, call in calls.items():
            if not torch.equal(call(), library()):
                raise ArithmeticError(f"the kernel from {label} gives wrong values")
        a.normal_(), b.normal_()
        calls["cuDNN" if tile.macro == "CONVOLUTION" else "cuBLAS"] = library
        samplers = {label: functools.partial(timing.sample, call, a.device) for label, call in calls.items()}
        times = timing.compare(samplers, 15)
    m, n, k = tile.mnk
    return {label: 2e-9 * m * n * k / each.median for label, each in times.items()}


def start_up(image: bytes, device: str) -> float:
    """The milliseconds that loading takes. The kernel is then run, and must be exact."""
    torch.zeros(1, device=device)
    with timing.stopwatch() as milliseconds:
        kernel = load(image, device)
    tile = Tile("FP16", (256, 256, 256))
    a, b, library = _operands(tile, device)
    if not torch.equal(_launch(kernel, tile, a.random_(-1, 2), b.random_(-1, 2)), library()):
        raise ArithmeticError("the kernel gives wrong values")
    return milliseconds()
