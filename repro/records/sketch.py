"""A call as free sizes and options, which a hunt can vary without making it inconsistent."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from repro.records.calls import Args, Argument, Op, TensorSpec
from repro.records.codec import OMIT_DEFAULT

SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257)  # around tiles' edges
GPU_DTYPES = {"bfloat16": 4, "float16": 4, "float32": 2, "float64": 0.3}  # how often a hunt draws each
CPU_DTYPES = {"bfloat16": 1, "float16": 1, "float32": 6, "float64": 2}


@dataclass(frozen=True)
class Sketch:
    op: Op | str
    dtype: str
    sizes: tuple[int, ...]  # what each stands for is the operation's to say
    layout: str = "contiguous"
    kernel: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    transposed: bool = False
    bias: bool = False
    dims: tuple[int, ...] = ()
    benchmark: bool = False
    seed: int = 0
    others: tuple[Argument, ...] = field(default=(), metadata=OMIT_DEFAULT)  # options with no field

    @property
    def options(self) -> Args:
        return Args({each.name: each.value for each in self.others})

    def with_options(self, **options: Any) -> Sketch:
        return replace(self, others=tuple(Argument(*each) for each in (self.options | options).items()))

    def resized(self, axis: int, size: int) -> Sketch:
        return replace(self, sizes=(*self.sizes[:axis], size, *self.sizes[axis + 1 :]))

    def tensor(self, *shape: int, dtype: str = "") -> TensorSpec:
        """Dense, and channels-last if the sketch is and the rank allows it."""
        last = self.layout == "channels-last" and len(shape) > 3
        return (TensorSpec.channels_last if last else TensorSpec.dense)(shape, dtype or self.dtype)

    def laid_out(self, spec: TensorSpec) -> TensorSpec:
        """The first tensor of the call, in the layouts that only it gets."""
        if self.layout == "gaps" and spec.shape:  # as when the last dimension is sliced
            wider = TensorSpec.dense((*spec.shape[:-1], spec.shape[-1] + 1), spec.dtype)
            return replace(spec, strides=wider.strides)
        return replace(spec, offset=1) if self.layout == "odd offset" else spec
