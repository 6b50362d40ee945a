"""A simulated fault: ``python -m repro.articles.wrapped_offsets SCRIPT`` runs a script with it on the CPU.

A plain conv3d then reads its input through offsets of 16 bits, as cuDNN 9.14 does through offsets of 32.
"""

from __future__ import annotations

import runpy
import sys
import warnings
from typing import Any

import torch
from torch import Tensor


def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *_: Any
) -> Tensor:
    offsets = torch.arange(input.numel()) % (2**16 // input.itemsize)
    wrapped = input.flatten()[offsets].view(input.shape)
    return torch.ops.aten.slow_conv3d(wrapped, weight, weight.shape[2:], bias, stride, padding)  # type: ignore[no-any-return]


if __name__ == "__main__":
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        library.impl("_convolution", convolution, "CPU")
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
