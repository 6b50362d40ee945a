"""Every operator that has no module of its own: how a check slices it, and whether it is safe at any size."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from repro.oracle import Check
from repro.records import Args
from repro.runtime import signature, slices
from repro.runtime.labels import Cut, formula, is_list, trailing
from repro.runtime.operation import ANY, Description, Task, register
from repro.runtime.operator import Operator, family_of, tensors_of
from repro.runtime.settings import overrides
from repro.runtime.split import Axes, Box, Kernel, split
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
# A reduction as a function of each element, and the way that two of its results are joined.
_FOLDS: dict[str, tuple[Any, Any]] = {
    "sum": (lambda x: x if x.is_floating_point() else x.long(), torch.add),
    "nansum": (lambda x: x.masked_fill(x.isnan(), 0) if x.is_floating_point() else x.long(), torch.add),
    "count_nonzero": (lambda x: (x != 0).long(), torch.add),
    "any": (lambda x: x != 0, torch.logical_or),
    "all": (lambda x: x != 0, torch.logical_and),
    **dict.fromkeys(("amax", "max"), (lambda x: x, torch.maximum)),
    **dict.fromkeys(("amin", "min"), (lambda x: x, torch.minimum)),
}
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
_FIRST_RESULT_ONLY = _names("log_sigmoid_forward _ctc_loss")  # the other is scratch
# These do the same to each item of their lists.
_ITEM_BY_ITEM = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
_RANDOM_ITEMS = 3
_ALWAYS_FLOAT32 = _names("grad_scale found_inf inv_scale")  # a gradient scaler's arguments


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


def _folded(kernel: Kernel, function: Any, join: Any, *tensors: Tensor, over: Sequence[int]) -> Tensor:
    """A reduction that joins one half of a row with the other until one value is left."""

    def fold(*slabs: Tensor) -> Tensor:
        x = function(*slabs)
        for dim in over:
            odd = []
            while (size := x.shape[dim]) > 1:
                odd += [x.narrow(dim, size - 1, 1)] * (size % 2)
                x = join(x.narrow(dim, 0, size // 2), x.narrow(dim, size // 2, size // 2))
            x = functools.reduce(join, odd, x)
        return x

    axes = formula(fold, *tensors)
    axes.results, axes.combine = [[None if dim in over else dim for dim in range(tensors[0].dim())]], join
    return split(axes, kernel)[0]


def _long_reduction(name: str, args: Args, dims: Sequence[int], kernel: Kernel) -> list[Tensor]:
    """Its results, or none if it has no formula."""
    x, count = args.input, math.prod(args.input.shape[dim] for dim in dims)

    def fold(function: Any, join: Any = torch.add, *others: Tensor) -> Tensor:
        return _folded(kernel, function, join, x, *others, over=dims)

    if name in _FOLDS:
        return [fold(*_FOLDS[name])]
    if name == "aminmax":
        return [fold(*_FOLDS["amin"]), fold(*_FOLDS["amax"])]
    if name == "linalg_vector_norm" and args.ord == math.inf:
        return [fold(torch.abs, torch.maximum)]
    if name == "linalg_vector_norm" and args.ord > 0:
        return [fold(lambda x: x.abs() ** args.ord) ** (1 / args.ord)]
    if name not in _names("mean var std var_mean std_mean"):
        return []
    mean = fold(lambda x: x.double()) / count
    if name == "mean":
        return [mean]
    squares = fold(lambda x, mean: (x - mean) ** 2, torch.add, mean)
    variance = squares / (count - (1 if args.correction is None else args.correction))
    return [variance.sqrt() if "std" in name else variance, mean][: 1 + name.endswith("_mean")]


def _item(task: Task, index: int) -> Task:
    """The call for one item of its lists."""
    args = Args(
        {
            name: x[index : index + 1] if is_list(x) or name == "scalars" else x
            for name, x in task.args.items()
        }
    )
    if family_of(task) == "_foreach_norm":
        return Task("aten.linalg_vector_norm", args.but(input=args.input[0], dim=None, keepdim=False))
    return Task(task.name, args)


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
        if "dist_backward" in task.name and task.args.p == math.inf:
            return "it depends on how its forward pass was rounded"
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
        if name.startswith(_ITEM_BY_ITEM) and name not in _NOT_READ:
            lists = {key: x for key, x in args.items() if is_list(x) and x and isinstance(x[0], Tensor)}
            if all(len(x) == 1 for x in lists.values()):
                count = len([key for key in self.updated(task) if key in lists]) or 1
                return Cut(*[range(rank)] * count, **{k: [trailing(x[0], rank)] for k, x in lists.items()})
        if name in _FOLDS and count == 1:
            dims = dimensions(args, rank)
            result = [None if dim in dims else dim for dim in range(rank) if args.keepdim or dim not in dims]
            return Cut(
                result, combine=torch.add if name == "count_nonzero" else _FOLDS[name][1], input=range(rank)
            )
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
        """For the usual reductions of long rows, which are then computed on their own device."""
        name, args = family_of(task), task.args
        if name not in _REDUCTIONS or is_elementwise(task.name) or (name in ("max", "min") and "dim" in args):
            return None
        x, dims = args.input, dimensions(args, args.input.dim())
        casts = args.dtype is not None and not (args.dtype.is_floating_point and x.is_floating_point())
        if (
            x.is_complex()
            or casts
            or not x.numel()
            or math.prod(x.shape[dim] for dim in dims) <= slices.SMALL
        ):
            return None
        if not (results := _long_reduction(name, args, dims, kernel)):
            return None
        axes = formula(lambda x: x, results[0])
        axes.results, axes.known = [None] * len(results), dict(enumerate(results))
        return axes

    def reference(self, task: Task) -> Any:
        narrow = _ALWAYS_FLOAT32 | ({"input"} if family_of(task) == "_amp_update_scale" else set())
        given = {name: x.float() for name, x in task.args.items() if name in narrow and x is not None}
        return super().reference(Task(task.name, task.args.but(**given)))

    def check(self, task: Task, outputs: Sequence[Any]) -> Check:
        """Of long lists, as an optimizer has, the first, the last, the largest and a few other items."""
        items = task.args.input
        if not family_of(task).startswith(_ITEM_BY_ITEM) or not is_list(items) or self.why_unchecked(task):
            return super().check(task, outputs)
        sizes, count = [x.numel() for x in items], len(items)
        if sum(sizes) <= slices.SMALL // 8:
            return super().check(task, outputs)
        chosen = {
            0,
            count - 1,
            sizes.index(max(sizes)),
            *random.Random(0).choices(range(count), k=_RANDOM_ITEMS),
        }
        chosen |= {
            index for index, size in enumerate(sizes) if size * items[index].itemsize >= overrides().limit
        }
        for index in sorted(chosen):
            check = super().check(_item(task, index), outputs[index::count])
            if not check.ok:
                return replace(check, output=check.output * count + index)
        return replace(check, output=count - 1)

    def updated(self, task: Task) -> Sequence[str]:
        return () if family_of(task) in _WRITE_ONLY else super().updated(task)

    def proves_nothing(self, task: Task, blank: set[str], blank_result: bool) -> bool:
        return (
            "src" in blank
            if family_of(task) in _WRITE_ONLY
            else super().proves_nothing(task, blank, blank_result)
        )

    def comparable(self, task: Task, outputs: Sequence[Any]) -> Sequence[Any]:
        return outputs[:1] if family_of(task) in _FIRST_RESULT_ONLY else outputs


register(AnyOperator())
