"""An operator whose outputs are made from windows of its input, with its backward operator."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from repro.ops.spatial.formula import formula
from repro.ops.spatial.slabs import slabs
from repro.ops.spatial.windows import Windows
from repro.records import Args, Call, TensorSpec
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.operation import Draw, Task
from repro.runtime.operator import Operator, family_of, shrunk, small_sizes
from repro.runtime.split import Axes, Kernel, slab_bytes

_ONLY_PICK = ("max_", "_pad", "nearest")  # in the names of operators whose outputs are some of their inputs
_MAX_WORK = 8  # times that of the whole call; past it the formula is cheaper than slabs and their halos


def with_backward(*names: str) -> list[str]:
    return [f"aten::{name}{suffix}" for name in names for suffix in ("", "_backward")]


def rank_of(name: str) -> int:
    """How many spatial dimensions an operator has, by its name."""
    return int(re.findall(r"(\d)d", name)[0])


def input_shape(args: Args) -> Sequence[int]:
    """Of the forward call."""
    return args.input_size or args.input.shape  # type: ignore[no-any-return]


def is_backward(name: str) -> bool:
    return "_backward" in name


class Spatial(Operator):
    """A subclass gives ``windows``, and for hunts ``options``."""

    share = 0.7

    def windows(self, task: Task) -> Sequence[Windows]:
        raise NotImplementedError

    def options(self, draw: Draw, name: str, rank: int) -> dict[str, Any]:
        """Random arguments of the forward operator."""
        raise NotImplementedError

    def run(self, task: Task, slab: Args, kernel: Kernel, in_place: bool) -> Sequence[Any]:
        """torch's kernel on one slab."""
        return kernel.run(slab, in_place)

    def longest(self, task: Task) -> float:
        """Of one dimension of a slab."""
        return math.inf

    def needs_planes(self, task: Task) -> bool:
        """Whether torch's kernel gives each plane one block, so that a few planes leave the GPU idle."""
        return False

    def rounds_to_integers(self, task: Task) -> bool:
        """Whether it weighs integers. Only torch's kernel knows how it rounds them."""
        x = task.args.input
        weighs = not any(kind in task.name for kind in _ONLY_PICK)
        return weighs and x is not None and not (x.is_floating_point() or x.is_complex())

    def output_shape(self, task: Task) -> list[int]:
        """Of the forward call."""
        windows = self.windows(task)
        return [*input_shape(task.args)[: -len(windows)], *(each.outputs for each in windows)]

    def result_elements(self, task: Task) -> int:
        return math.prod(input_shape(task.args) if is_backward(task.name) else self.output_shape(task))

    def axes(self, task: Task) -> Axes | None:
        def run(slab: Args, kernel: Kernel, in_place: bool) -> Sequence[Any]:
            return self.run(task, slab, kernel, in_place)

        axes = slabs(
            task.args, self.windows(task), _results(task), run, self.longest(task), self.needs_planes(task)
        )
        budget = slab_bytes() / axes.dtype.itemsize
        tile = axes.tile(budget)
        elements, longest = axes.elements(tile)
        boxes = math.prod(math.ceil(axes.extents[axis] / size) for axis, size in tile.items())
        mostly_halo = boxes * elements > _MAX_WORK * axes.elements(axes.extents)[0]
        return None if (mostly_halo or longest > budget) and not self.rounds_to_integers(task) else axes

    def miniature(self, task: Task) -> Args:
        rank = rank_of(task.name)
        args = shrunk(task.args, rank)
        shape = (args.input if args.grad_output is None else args.grad_output).shape
        sizes = {
            "kernel_size": [1] * rank,
            "stride": [1] * rank,
            "output_size": [2] * rank,
            "input_size": shape,
        }
        sizes["padding"] = [0] * rank * (1 if "kernel_size" in args else 2)
        return args.but(**{name: sizes.get(name) for name in args if name in sizes or "scales" in name})

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        if self.rounds_to_integers(task):
            return None
        return formula(task.args, self.windows(task), _results(task))

    def terms(self, task: Task) -> float:
        """How many outputs' gradients are added to a typical input's."""
        return math.prod(max(each.outputs / max(each.inputs, 1), 1) for each in self.windows(task))

    def roundings(self, task: Task) -> float:
        """The backward kernels add in the gradient's own dtype."""
        if not is_backward(task.name) and any(kind in task.name for kind in _ONLY_PICK):
            return 0
        return 2 + is_backward(task.name) * min(self.terms(task), 256) * 2 ** rank_of(task.name)

    def backward_args(self, name: str, args: Args) -> Args:
        """The described arguments of the backward call, from those of the forward one."""
        x, shape = args.input, self.output_shape(Task(name, args))
        grad = TensorSpec.dense(shape, x.dtype, x.order if x.layout == "channels-last" else None)
        known = args.but(grad_output=grad, indices=TensorSpec(grad.shape, grad.strides, "int64"))
        if "adaptive_max_pool3d" in name:  # its forward pass always gives contiguous ones
            known["indices"] = TensorSpec.dense(shape, "int64")
        known["input_size"] = x.shape
        own = signature.of(f"aten.{family_of(Task(name, args))}_backward")
        return Args({key: known[key] for key in own.names if key in known})

    def gradient_calls(self, call: Call) -> Sequence[Call]:
        if is_backward(call.op) or not self.small_rules:
            return ()
        name = f"aten.{family_of(Task(call.op, call.args))}_backward"
        return [Call.of(name, **self.backward_args(call.op, call.args))]

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu)
        rank = rank_of(sketch.op)
        sizes = small_sizes(draw, rank + 2)
        return Sketch(sketch.op, sketch.dtype, sizes, sketch.layout).with_options(
            **self.options(draw, sketch.op, rank)
        )

    def forward_args(self, sketch: Sketch) -> Args:
        """The drawn options as the forward operator takes them."""
        return sketch.options

    def example(self, sketch: Sketch) -> Args:
        args = Args(input=sketch.tensor(*sketch.sizes), **self.forward_args(sketch))
        forward = sketch.op.replace("_backward", "")
        return self.backward_args(forward, args) if is_backward(sketch.op) else args

    def accepts(self, call: Call) -> bool:
        return min(self.output_shape(Task(call.op, call.args))) > 0 and super().accepts(call)

    def size_names(self, sketch: Sketch) -> Sequence[str]:
        return ["batch", "channels", *["depth", "height", "width"][2 - len(sketch.sizes) :]]

    def prepare(self, task: Task, seed: int) -> None:
        """A gradient's indices are those of the forward call."""
        if (indices := task.args.indices) is not None:
            forward = f"aten.{family_of(task).removesuffix('_backward')}"
            args = task.args.but(output_size=list(indices.shape[-rank_of(forward) :]))
            with torch.no_grad():
                indices.copy_(
                    self.split(Task(forward, Args({n: args[n] for n in signature.of(forward).names})))[1]
                )


def _results(task: Task) -> int:
    return len(signature.of(task.name).operator._schema.returns)
