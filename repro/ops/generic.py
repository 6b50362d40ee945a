"""Every operator that has no module of its own: how a check slices it, and whether it is safe at any size."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from repro.records import Args
from repro.runtime import signature, slices
from repro.runtime.labels import Cut, formula, is_list, reduced, trailing
from repro.runtime.operation import ANY, Description, Task, register
from repro.runtime.operator import Operator, family_of, tensors_of
from repro.runtime.split import Axes, Box, Kernel
from repro.system.loaded import release


def _names(text: str) -> set[str]:
    return set(text.split())


# These run on TensorIterator, as do all that torch tags as pointwise. It cuts a call into 32-bit pieces
# itself.
_LOSSES = _names("mse_loss smooth_l1_loss huber_loss binary_cross_entropy")
_ELEMENTWISE = {f"{name}_backward" for name in _LOSSES} | _names(
    "copy fill zero masked_fill complex polar rsub floor_divide __irshift__ __ilshift__ gelu elu leaky_relu "
    "hardswish hardsigmoid hardtanh hardshrink softshrink softplus mish threshold log_sigmoid_forward "
    "gelu_backward elu_backward leaky_relu_backward hardswish_backward hardsigmoid_backward "
    "hardshrink_backward softshrink_backward softplus_backward mish_backward log_sigmoid_backward "
    "hardtanh_backward _prelu_kernel _prelu_kernel_backward _masked_scale native_dropout "
    "native_dropout_backward normal uniform bernoulli random exponential geometric cauchy log_normal"
)
_REDUCTIONS = _names(
    "sum nansum mean prod std var std_mean var_mean norm linalg_vector_norm amax amin aminmax max min "
    "argmax argmin any all count_nonzero"
)
_COMBINE: dict[str, Any] = {
    "sum": torch.add,
    "nansum": torch.add,
    "amax": torch.maximum,
    "amin": torch.minimum,
}
_COMBINE |= {"any": torch.logical_or, "all": torch.logical_and}
_MEASURED = _names("cat flip roll")  # past 2^32 elements
# Their CUDA source computes offsets in 64 bits. docs/coverage.md has the evidence.
_READ = _names("glu glu_backward im2col col2im repeat_interleave masked_scatter")
_SINCE_2_11 = ("_foreach_", "_fused_adam", "_fused_adagrad")
_NOT_READ = ("_foreach_norm", "_foreach_max", "_foreach_powsum")
# These only call other operators, which the hooks see: always, or on a GPU.
_WRAPPERS = _names("_embedding_bag_backward")
_GPU_WRAPPERS = _names("pixel_shuffle pixel_unshuffle masked_select")
# These treat the slices along their other dimensions one by one.
_ALONG_DIM = _names("cat flip roll glu glu_backward _fft_c2c _fft_c2r _fft_r2c")
_WRITE_ONLY = _names("copy fill zero")
_NOT_UNIQUE = ("linalg_", "_linalg_", "geqrf", "_unique", "_to_sparse", "hash_tensor")


@functools.cache
def is_elementwise(overload: str) -> bool:
    """torch leaves the tag off some in-place and ``out=`` forms."""
    name = family_of(Task(overload, Args()))
    forms = [signature.of(overload)] if name in _REDUCTIONS else signature.forms_of(f"aten::{name}")
    return name in _ELEMENTWISE or any(torch.Tag.pointwise in form.operator.tags for form in forms)


def dimensions(args: Args, rank: int) -> list[int]:
    """The ones that ``dim`` or ``dims`` names. None or no dimension means all."""
    given = args.dims if "dims" in args else args.dim
    chosen = given if is_list(given) else [] if given is None else [given]
    return [dim % max(rank, 1) for dim in chosen] or list(range(rank))


def across(args: Args, dims: Sequence[int], results: int = 1, keepdim: bool = True) -> Cut:
    """Labels for the dimensions other than ``dims`` in which all tensors of the highest rank agree."""
    shapes = [x.shape for x in tree_leaves(list(args.values())) if hasattr(x, "shape")]
    rank = max(map(len, shapes))
    sizes = [{shape[dim] for shape in shapes if len(shape) == rank} for dim in range(rank)]
    labels: list[Hashable] = [None if dim in dims or len(sizes[dim]) > 1 else dim for dim in range(rank)]

    def of(x: Any) -> Any:
        return (
            [of(item) for item in x]
            if is_list(x)
            else labels
            if len(getattr(x, "shape", ())) == rank
            else [None] * len(getattr(x, "shape", ()))
        )

    result = [label for dim, label in enumerate(labels) if keepdim or dim not in dims]
    return Cut(*[result] * results, **{name: of(x) for name, x in args.items()})


class AnyOperator(Operator):
    def __init__(self) -> None:
        self.names = (ANY,)

    def vouches_for(self, overload: str) -> bool:
        if not overload.startswith("aten::"):
            return False
        name = family_of(Task(overload, Args()))
        if name.startswith(_SINCE_2_11):
            return name not in _NOT_READ and release(torch.__version__) >= (2, 11)
        known = _REDUCTIONS | _LOSSES | _MEASURED | _READ | _WRAPPERS | _GPU_WRAPPERS
        return name in known or is_elementwise(overload)

    def describe(self, overload: str, args: Args) -> Description | None:
        name = family_of(Task(overload, args))
        if name in _WRAPPERS or (name in _GPU_WRAPPERS and args.input.is_cuda):
            return Description([None])
        return super().describe(overload, args)

    def why_unchecked(self, task: Task) -> str | None:
        if not task.name.startswith("aten."):
            return "it is opaque: repro.register gives such an operator a reference"
        if family_of(task).startswith(_NOT_UNIQUE) and family_of(task) not in (
            "linalg_vector_norm",
            "linalg_cross",
        ):
            return "it has more than one right result"
        return super().why_unchecked(task)

    def cut(self, task: Task) -> Cut | None:
        name, args = family_of(task), task.args
        count = len(signature.of(task.name).operator._schema.returns)
        rank = max((x.dim() for x in tensors_of(args)), default=0)
        if name in _LOSSES or is_elementwise(task.name):
            result: Sequence[Hashable] = [] if name in _LOSSES and args.reduction else range(rank)
            operands: dict[str, Any] = {
                key: trailing(x, rank) for key, x in args.items() if isinstance(x, Tensor)
            }
            return Cut(*[result] * count, **operands)
        if name in _COMBINE:
            dims = dimensions(args, rank)
            result = [None if dim in dims else dim for dim in range(rank) if args.keepdim or dim not in dims]
            return Cut(result, combine=_COMBINE[name], input=range(rank))
        if name in _REDUCTIONS | _ALONG_DIM:
            return across(args, dimensions(args, rank), count, args.get("keepdim", name in _ALONG_DIM))
        return None

    def axes(self, task: Task) -> Axes | None:
        axes = super().axes(task)
        if axes and task.args.reduction == 1:  # a mean: each slab counts as much as it has elements
            compute, total = axes.compute, math.prod(axes.extents.values())

            def weighted(box: Box, kernel: Kernel) -> Sequence[Any]:
                share = math.prod(piece.stop - piece.start for piece in box.values()) / total
                return [part * share for part in compute(box, kernel)]

            axes.compute = weighted
        return axes

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        """For the usual reductions of a whole large tensor."""
        name, x = family_of(task), task.args.input
        order = task.args.ord if name == "linalg_vector_norm" else 1
        if (
            name not in ("mean", "linalg_vector_norm")
            or x.numel() <= slices.SMALL
            or x.is_complex()
            or not 0 < order < math.inf
        ):
            return None
        dims = dimensions(task.args, x.dim())
        if math.prod(x.shape[dim] for dim in dims) <= slices.SMALL:
            return None
        total = reduced(kernel, (lambda x: x) if name == "mean" else lambda x: x.abs() ** order, x, over=dims)
        axes = formula(lambda x: x, total)
        axes.known = {0: total * total.numel() / x.numel() if name == "mean" else total ** (1 / order)}
        return axes

    def updated(self, task: Task) -> Sequence[str]:
        return () if family_of(task) in _WRITE_ONLY else super().updated(task)

    def proves_nothing(self, task: Task, blank: set[str], blank_result: bool) -> bool:
        return (
            "src" in blank
            if family_of(task) in _WRITE_ONLY
            else super().proves_nothing(task, blank, blank_result)
        )

    def comparable(self, task: Task, outputs: Sequence[Any]) -> Sequence[Any]:
        return outputs[:1] if family_of(task) == "log_sigmoid_forward" else outputs  # the other is scratch


register(AnyOperator())
