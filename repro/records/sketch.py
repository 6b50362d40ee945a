"""A call as free sizes and options, which a hunt can vary without making it inconsistent."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from repro.records import version1
from repro.records.arguments import Args, Argument, TensorSpec
from repro.records.codec import OMIT_DEFAULT, stored_as

SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257)  # around tiles' edges
GPU_DTYPES = {"bfloat16": 4, "float16": 4, "float32": 2, "float64": 0.3}  # how often a hunt draws each
CPU_DTYPES = {"bfloat16": 1, "float16": 1, "float32": 6, "float64": 2}
REPEATING = ("expanded", "overlapping")  # layouts whose elements share memory, so they can only be read
_SHARED = ("dtype", "sizes", "layout", "benchmark", "seed")  # the fields of both classes below
_OPTIONS = ("bias", "dims")  # the options that are stored in fields of their own
_CONV_OPTIONS = ("kernel", "stride", "padding", "dilation", "groups", "transposed", *_OPTIONS)


@dataclass(frozen=True)
class Sketch:
    op: str
    dtype: str
    sizes: tuple[int, ...]  # the operation says what each stands for
    layout: str = "contiguous"
    benchmark: bool = False  # cudnn.benchmark
    seed: int = 0
    options: Args = field(default_factory=Args)  # all else that the operation has drawn

    def with_options(self, **options: Any) -> Sketch:
        return replace(self, options=self.options.but(**options))

    def without(self, *names: str) -> Sketch:
        return replace(self, options=Args({name: x for name, x in self.options.items() if name not in names}))

    def flagged(self, **flags: bool) -> Sketch:
        """With these options if they are set, and without them if not."""
        return self.without(*flags).with_options(**{name: True for name in flags if flags[name]})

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
        dims = [dim for dim in spec.order if spec.shape[dim] > 1]
        if self.layout in REPEATING and dims and spec.is_dense:
            # Along one dimension it stays in place, or moves by one element as a sliding window does.
            dims, stride = (dims, 0) if self.layout == "expanded" else (dims[:-1] or dims, 1)
            dim = dims[self.seed % len(dims)]
            return replace(spec, strides=(*spec.strides[:dim], stride, *spec.strides[dim + 1 :]))
        return replace(spec, offset=1) if self.layout == "odd offset" else spec


@dataclass(frozen=True)
class StoredSketch:
    """As version 1 of the stored format has it, where some options have fields of their own."""

    op: str
    dtype: str
    sizes: tuple[int, ...]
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
    others: tuple[Argument, ...] = field(default=(), metadata=OMIT_DEFAULT)

    @classmethod
    def of(cls, sketch: Sketch) -> StoredSketch:
        options = dict(sketch.options)
        op = version1.stored_name(sketch.op, options.get("gradient"))
        if op in version1.GRADIENTS:
            del options["gradient"]
        fields = _CONV_OPTIONS if "kernel" in options else _OPTIONS
        own = {name: options.pop(name) for name in fields if name in options}
        shared = {name: getattr(sketch, name) for name in _SHARED}
        return cls(op, **shared, **own, others=version1.listed(options))

    def unpacked(self) -> Sketch:
        own = {name: x for name in (_CONV_OPTIONS if self.kernel else _OPTIONS) if (x := getattr(self, name))}
        own |= {"gradient": version1.GRADIENTS[self.op]} if self.op in version1.GRADIENTS else {}
        options = Args(own, **{each.name: each.value for each in self.others})
        shared = {name: getattr(self, name) for name in _SHARED}
        return Sketch(version1.OPERATORS.get(self.op, self.op), **shared, options=options)


stored_as(Sketch, StoredSketch, StoredSketch.of, StoredSketch.unpacked)
