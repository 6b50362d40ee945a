"""A call as free sizes and options, which the search can vary without making it inconsistent."""

from __future__ import annotations

from dataclasses import dataclass, replace

from repro.records import (
    Call,
    Flags,
    Op,
    RecordError,
    Setup,
    TensorSpec,
    conv_call,
    matmul_call,
    permute_call,
)


@dataclass(frozen=True)
class Sketch:
    op: Op
    dtype: str
    # A convolution's batch, input and output channels in a group, and extents; a matmul's batch
    # if it has one, m, k and n; a permute's shape.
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

    def resized(self, axis: int, size: int) -> Sketch:
        return replace(self, sizes=(*self.sizes[:axis], size, *self.sizes[axis + 1 :]))

    def size_name(self, axis: int) -> str:
        if self.op is Op.PERMUTE:
            return f"dimension {axis}"
        if self.op is Op.MATMUL:
            return ("batch", "m", "k", "n")[axis - len(self.sizes)]
        each = " in a group" * (self.groups > 1)
        extents = ("depth", "height", "width")[-len(self.kernel) :]
        return ("batch", f"input channels{each}", f"output channels{each}", *extents)[axis]

    def setup(self, memory: int | None = None) -> Setup:
        return Setup(self.call(), Flags(benchmark=self.benchmark), seed=self.seed, memory=memory)

    def is_valid(self) -> bool:
        try:
            self.setup()
        except RecordError:
            return False
        return True

    def call(self) -> Call:
        call = self._dense_call()
        x = call.input
        if self.layout == "odd offset":
            return replace(call, input=replace(x, offset=1))
        if self.layout == "gaps":  # as when the last dimension is sliced
            wider = TensorSpec.dense((*x.shape[:-1], x.shape[-1] + 1), x.dtype)
            return replace(call, input=replace(x, strides=wider.strides))
        if self.layout in ("a transposed", "both transposed"):
            call = replace(call, input=_column_major(x))
        if self.layout in ("b transposed", "both transposed") and call.weight:
            call = replace(call, weight=_column_major(call.weight))
        return call

    def _dense_call(self) -> Call:
        if self.op is Op.PERMUTE:
            return permute_call(self.sizes, self.dims, self.dtype)
        if self.op is Op.MATMUL:
            *batch, m, k, n = self.sizes
            call = matmul_call((*batch, m, k), (*batch, k, n), self.dtype)
            return replace(call, bias=TensorSpec.dense((n,), self.dtype)) if self.bias else call
        batch_size, c, k, *extents = self.sizes
        channels = (c * self.groups, k) if self.transposed else (k * self.groups, c)
        return conv_call(
            (batch_size, c * self.groups, *extents),
            (*channels, *self.kernel),
            self.dtype,
            op=self.op,
            bias=self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            transposed=self.transposed,
            channels_last=self.layout == "channels-last",
        )


def _column_major(spec: TensorSpec) -> TensorSpec:
    rank = len(spec.shape)
    return TensorSpec.dense(spec.shape, spec.dtype, (*range(rank - 2), rank - 1, rank - 2))
