"""An operator whose outputs are made from windows of its input, with its backward operator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from repro.ops.spatial.formula import Formula
from repro.ops.spatial.slabs import slabs
from repro.ops.spatial.windows import Windows, rank_of
from repro.records import Args, Call, Sketch, signature
from repro.records.calls import family
from repro.runtime import layouts
from repro.runtime.draws import Draw, Draws, by_name, passes_meta
from repro.runtime.native import Native
from repro.runtime.operation import Operation
from repro.runtime.rules import Rule, size_rule
from repro.runtime.split import Axes, Kernel, slab_bytes
from repro.runtime.splitter import Splitter, shrunk

_MAX_WORK = 8  # times that of the whole call; past it the formula is cheaper than slabs and their halos

Run = Callable[[Call, Args, Kernel, bool], Sequence[Any]]


def with_backward(*names: str) -> list[str]:
    return [f"{name}{suffix}" for name in names for suffix in ("", "_backward")]


def input_shape(args: Args) -> Sequence[int]:
    """Of the forward call."""
    return args.get("input_size") or args.input.shape  # type: ignore[no-any-return]


def _results(call: Call) -> int:
    return len(signature.of(call.op).schema.returns)


def _forward_op(op: str) -> str:
    return f"aten.{family(op).removesuffix('_backward')}"


def _miniature(call: Call) -> Args:
    rank = rank_of(call.op)
    args = shrunk(call.args, rank)
    shape = args.get("grad_output", args.get("input")).shape
    sizes = {"kernel_size": [1] * rank, "stride": [1] * rank, "output_size": [2] * rank, "input_size": shape}
    sizes["padding"] = [0] * rank * (1 if "kernel_size" in args else 2)
    return args.but(**{name: sizes.get(name) for name in args if name in sizes or name.startswith("scales")})


def _size_names(sketch: Sketch) -> list[str]:
    return ["batch", "channels", *["depth", "height", "width"][2 - len(sketch.sizes) :]]


@dataclass(frozen=True)
class Spatial:
    """Makes the parts of an operation from its windows."""

    windows: Callable[[Call], Sequence[Windows]]
    options: Callable[[Draw, str], dict[str, Any]]  # random options for a hunt, given the operator
    forward_args: Callable[[Sketch], Args] = lambda sketch: sketch.options  # as the forward operator has them
    # torch's kernel on one slab. The last argument says whether it may write the result in place.
    run: Run = lambda call, slab, kernel, in_place: kernel.run(slab, in_place)
    longest: Callable[[Call], float] = lambda call: math.inf  # of one dimension of a slab
    # Whether torch's kernel gives each plane one block, so that a few planes leave the GPU idle.
    needs_planes: Callable[[Call], bool] = lambda call: False
    weighs: Callable[[Call], bool] = lambda call: False  # or else its outputs are some of its inputs

    def operation(
        self, name: str, forward: list[str], rules: Sequence[Rule], native: Native | None, share: float = 0.7
    ) -> Operation:
        """Of these forward operators, and their backward ones."""
        operators, results = with_backward(*forward), self._result_elements
        draws = Draws(by_name(*operators), self._sketch, self._example, share, self._accepts, _size_names)
        draws = replace(draws, results=results, strided_sizes=self.output_shape)
        rules = [*rules, size_rule(name, results)]
        return Operation(operators, rules, self.splitter(), native, draws, self._gradients, self._prepare)

    def splitter(self) -> Splitter:
        return Splitter(self.axes, self._formula, _miniature)

    def rounds_to_integers(self, call: Call) -> bool:
        """Whether it weighs integers. Only torch's kernel knows how it rounds them."""
        x = call.args.get("input")
        return self.weighs(call) and x is not None and not (x.is_floating_point() or x.is_complex())

    def output_shape(self, call: Call) -> list[int]:
        """Of the forward call."""
        windows = self.windows(call)
        return [*input_shape(call.args)[: -len(windows)], *(each.outputs for each in windows)]

    def _result_elements(self, call: Call) -> int:
        return math.prod(input_shape(call.args) if call.is_backward else self.output_shape(call))

    def axes(self, call: Call) -> Axes | None:
        run, longest = functools.partial(self.run, call), self.longest(call)
        axes = slabs(call.args, self.windows(call), _results(call), run, longest, self.needs_planes(call))
        budget = slab_bytes() / axes.dtype.itemsize
        tile = axes.tile(budget)
        elements, longest = axes.elements(tile)
        boxes = math.prod(math.ceil(axes.extents[axis] / size) for axis, size in tile.items())
        mostly_halo = boxes * elements > _MAX_WORK * axes.elements(axes.extents)[0]
        return None if (mostly_halo or longest > budget) and not self.rounds_to_integers(call) else axes

    def _formula(self, call: Call, kernel: Kernel) -> Axes | None:
        if self.rounds_to_integers(call):
            return None
        return Formula(call.args, self.windows(call), _results(call)).axes()

    def _backward_call(self, call: Call) -> Call:
        """The described gradient call of a described forward call."""
        x, shape, op = call.args.input, self.output_shape(call), f"aten.{call.family}_backward"
        last = x.layout == "channels-last"
        # The forward pass of adaptive_max_pool3d always gives contiguous indices.
        indices = layouts.dense(shape, "int64", last and call.family != "adaptive_max_pool3d")
        known = Args(grad_output=layouts.dense(shape, x.dtype, last), indices=indices, input_size=x.shape)
        return Call(op, signature.taken_from(op, call.args.but(**known)))

    def _gradients(self, call: Call) -> Sequence[Call]:
        return () if call.is_backward else [self._backward_call(call)]

    def _sketch(self, draw: Draw) -> Sketch:
        sketch = draw.sketch()
        sizes = draw.sizes(rank_of(sketch.op) + 2)
        return replace(sketch, sizes=sizes).with_options(**self.options(draw, sketch.op))

    def _example(self, sketch: Sketch) -> Args:
        x = sketch.tensor(*sketch.sizes)
        forward = Call.of(_forward_op(sketch.op), input=x, **self.forward_args(sketch))
        return (forward if forward.op == sketch.op else self._backward_call(forward)).args

    def _accepts(self, call: Call) -> bool:
        return all(each.is_valid for each in self.windows(call)) and passes_meta(call)

    def _prepare(self, call: Call, seed: int) -> None:
        """A gradient's indices are those of the forward call."""
        if call.is_backward and (indices := call.args.get("indices")) is not None:
            op, sizes = _forward_op(call.op), list(indices.shape[-rank_of(call.op) :])
            forward = Call(op, signature.taken_from(op, call.args.but(output_size=sizes)))
            with torch.no_grad():
                indices.copy_(self.splitter()(forward)[1])
