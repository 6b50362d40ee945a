"""Every operator that has no module of its own: how a check cuts it, and whether it is safe at any size."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves
from repro.ops import safe
from repro.oracle import Check, inputs, randomness
from repro.records import Args
from repro.runtime import signature
from repro.runtime.labels import Cut, is_list, trailing
from repro.runtime.operation import ANY, Description, Task, register
from repro.runtime.operator import Operator, family_of, tensors_of


def _names(text: str) -> set[str]:
    return set(text.split())


_LOSSES = _names("mse_loss smooth_l1_loss huber_loss binary_cross_entropy")
_LONG_PRODUCT = 16  # factors, past which random ones would overflow or vanish
_MEAN = 1  # torch's number for that reduction of a loss
# These only move or pick values.
_EXACT = _names("flip roll masked_select masked_scatter im2col amax amin aminmax argmax argmin")
# These only call other operators, which the hooks see: always, or on a GPU.
_WRAPPERS = _names("_embedding_bag_backward")
_GPU_WRAPPERS = _names("pixel_shuffle pixel_unshuffle masked_select")
# These treat the slices along their other dimensions one by one.
_ALONG_DIM = _names("glu glu_backward _fft_c2c _fft_c2r _fft_r2c")
_WRITE_ONLY = _names("copy fill zero")
_NOT_UNIQUE = ("linalg_", "_linalg_", "geqrf", "_unique", "_to_sparse", "hash_tensor")
_FIRST_RESULT_ONLY = _names("log_sigmoid_forward _ctc_loss")  # the other is scratch
# These do the same to each item of their lists.
_ITEM_BY_ITEM = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
_ITEM_REDUCTIONS = {"_foreach_norm": "aten.linalg_vector_norm", "_foreach_max": "aten.max"}
_ALWAYS_FLOAT32 = _names("grad_scale found_inf inv_scale")  # a gradient scaler's arguments


@functools.cache
def is_elementwise(overload: str) -> bool:
    """torch leaves its tag off many of them."""
    name = family_of(Task(overload, Args()))
    return name in safe.ELEMENTWISE or torch.Tag.pointwise in signature.of(overload).operator.tags


def across(args: Args, dims: Sequence[int], results: int = 1, keepdim: bool = True) -> Cut:
    """Labels for the dimensions other than ``dims`` in which all tensors of the highest rank agree."""
    shapes = [x.shape for x in tree_leaves(list(args.values())) if hasattr(x, "shape")]
    rank = max(map(len, shapes))
    dims = [dim % max(rank, 1) for dim in dims]
    sizes = [{shape[dim] for shape in shapes if len(shape) == rank} for dim in range(rank)]
    labels: list[Hashable] = [None if dim in dims or len(sizes[dim]) > 1 else dim for dim in range(rank)]

    def of(x: Any) -> Any:
        if is_list(x):
            return [of(item) for item in x]
        return labels if len(getattr(x, "shape", ())) == rank else [None] * len(getattr(x, "shape", ()))

    result = [label for dim, label in enumerate(labels) if keepdim or dim not in dims]
    return Cut(*[result] * results, **{name: of(x) for name, x in args.items()})


def _item(task: Task, index: int) -> Task:
    """The call for one item of its lists."""
    items = {name: x[index : index + 1] for name, x in task.args.items() if is_list(x) or name == "scalars"}
    args = task.args.but(**items)
    if reduction := _ITEM_REDUCTIONS.get(family_of(task)):
        return Task(reduction, args.but(input=args.input[0]))
    return Task(task.name, args)


class Generic(Operator):
    """What can be said of an operator from its name and its schema alone."""

    def why_unchecked(self, task: Task) -> str | None:
        if not task.name.startswith("aten."):
            return "it is opaque: repro.register gives such an operator a reference"
        name = family_of(task)
        if name.startswith(_NOT_UNIQUE) and name not in ("linalg_vector_norm", "linalg_cross"):
            return "it has more than one right result"
        if name == "histc" and task.args.input.itemsize == 2:
            return "it rounds the edges of its bins to half precision"
        if "dist_backward" in task.name and task.args.p == float("inf"):
            return "it depends on how its forward pass was rounded"
        return super().why_unchecked(task)

    def cut(self, task: Task) -> Cut | None:
        name, args = family_of(task), task.args
        count = len(signature.of(task.name).operator._schema.returns)
        rank = max((x.dim() for x in tensors_of(args)), default=0)
        if is_elementwise(task.name):
            result: Sequence[Hashable] = [] if name in _LOSSES and args.reduction else range(rank)
            operands: dict[str, Any] = {
                key: trailing(x, rank) for key, x in args.items() if torch.is_tensor(x)
            }
            return Cut(*[result] * count, averaged=args.reduction == _MEAN, **operands)
        if name.startswith(_ITEM_BY_ITEM) and name != "_foreach_powsum":
            lists = {key: x for key, x in args.items() if is_list(x) and x and isinstance(x[0], Tensor)}
            count = len([key for key in self.updated(task) if key in lists]) or 1
            return Cut(*[range(rank)] * count, **{k: [trailing(x[0], rank)] for k, x in lists.items()})
        return across(args, args.dim if is_list(args.dim) else [args.dim]) if name in _ALONG_DIM else None

    def reference(self, task: Task) -> Any:
        narrow = _ALWAYS_FLOAT32 | ({"input"} if family_of(task) == "_amp_update_scale" else set())
        given = {name: x.float() for name, x in task.args.items() if name in narrow and x is not None}
        return super().reference(Task(task.name, task.args.but(**given)))

    def judged(self, task: Task) -> set[str]:
        """A cast is a copy too."""
        return {"copy", "_to_copy"} if family_of(task) == "copy" else super().judged(task)

    def roundings(self, task: Task) -> float:
        name, args = family_of(task), task.args
        if name in ("copy", "cat"):  # which may cast
            kinds = {getattr(x, "dtype", None) for x in args.tensors or (args.input, args.src)}
            return 2 * (len(kinds) > 1)
        return 0 if name in _EXACT or (name in ("max", "min") and "other" not in args) else 2

    def check(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        """Lists, as an optimizer has them, are checked item by item."""
        items = task.args.input
        if not family_of(task).startswith(_ITEM_BY_ITEM) or not is_list(items) or not items:
            return super().check(task, outputs, quick)
        for index in range(count := len(items)):
            check = super().check(_item(task, index), outputs[index::count], quick)
            if not check.ok:
                break
        return replace(check, output=check.output * count + index)

    def check_own_inputs(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        if self.is_random(task) and is_elementwise(task.name):
            return randomness.check_draws(outputs[-1 if "dropout" in task.name else 0])
        return super().check_own_inputs(task, outputs, quick)

    def prepare(self, task: Task, seed: int) -> None:
        """The result of a long reduction must depend on its last elements."""
        name, x = family_of(task), task.args.input
        if isinstance(task.args.scalars, Tensor):  # which torch wants on the CPU
            task.args["scalars"] = task.args.scalars.cpu()
        if name not in safe.REDUCTIONS or not x.is_floating_point() or x.numel() < 2:
            return
        stored = inputs.distinct(x)
        last = stored[(-1,) * (stored.dim() - 1)][-2:]
        if (
            name == "prod"
            and (x.numel() if task.args.dim is None else x.shape[task.args.dim]) > _LONG_PRODUCT
        ):
            stored.sign_()
        if name == "any":
            stored.zero_()
        last.copy_(x.new_tensor([-3, 0 if name == "all" else 3][: len(last)]))

    def updated(self, task: Task) -> Sequence[str]:
        return () if family_of(task) in _WRITE_ONLY else super().updated(task)

    def proves_nothing(self, task: Task, blank: set[str], blank_result: bool) -> bool:
        if family_of(task) in _WRITE_ONLY:
            return "src" in blank
        return super().proves_nothing(task, blank, blank_result)

    def comparable(self, task: Task, outputs: Sequence[Any]) -> Sequence[Any]:
        return outputs[:1] if family_of(task) in _FIRST_RESULT_ONLY else outputs


class AnyOperator(Generic):
    def __init__(self) -> None:
        self.names = (ANY,)

    def vouches_for(self, overload: str) -> bool:
        if not overload.startswith("aten::"):
            return False
        return family_of(Task(overload, Args())) in _WRAPPERS | _GPU_WRAPPERS or safe.is_safe(overload)

    def describe(self, overload: str, args: Args) -> Description | None:
        name = family_of(Task(overload, args))
        if name in _WRAPPERS or (name in _GPU_WRAPPERS and args.input.is_cuda):
            return Description([None])
        return super().describe(overload, args)


register(AnyOperator())
