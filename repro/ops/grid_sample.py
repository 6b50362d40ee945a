"""``grid_sample`` and its gradient. A slab is some channels, whole, and some places of the grid."""

from __future__ import annotations

from dataclasses import replace

from repro.ops.spatial.windows import rank_of
from repro.records import Args, Call, Cut, Sketch, signature
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import labelled
from repro.runtime.operation import Operation, add
from repro.runtime.rules import size_rule
from repro.runtime.splitter import Splitter

_OPERATORS = [f"grid_sampler_{rank}d{way}" for rank in (2, 3) for way in ("", "_backward")]


def _cut(call: Call) -> Cut:
    places = "dhw"[5 - len(call.args.input.shape) :]
    image, grid, output = "nc" + "." * len(places), f"n{places}.", f"nc{places}"
    results = (image, grid) if call.is_backward else (output,)
    return Cut(*results, input=image, grid=grid, grad_output=output)


def _results(call: Call) -> int:
    return _cut(call).result_elements(call.args)


def _sketch(draw: Draw) -> Sketch:
    sketch = draw.sketch(5)
    return replace(sketch, dtype="float32", sizes=sketch.sizes[: 2 + rank_of(sketch.op)]).with_options(
        padding_mode=draw.pick("padding", {0: 1, 1: 1, 2: 1}),
        align_corners=draw.pick("align corners", {False: 1, True: 1}),
    )


def _example(sketch: Sketch) -> Args:
    """The image is small: float32 holds the places in a large one too coarsely to judge."""
    batch, channels, *places = sketch.sizes
    args = Args(input=sketch.tensor(batch, channels, *(min(size, 65) for size in places)))
    args |= {"grid": sketch.tensor(batch, *places, len(places)), "interpolation_mode": 0, **sketch.options}
    backward = Args(grad_output=sketch.tensor(*sketch.sizes), output_mask=(True, True))
    return args.but(**signature.taken_from(sketch.op, backward))


def _cost(call: Call, gpu: bool) -> float:
    return 30.0 * max(call.extent, _results(call))


_DRAWS = Draws(by_name(*_OPERATORS), _sketch, _example, results=_results, cost=_cost)
_SPLITTER = Splitter(labelled(_cut, widens=True))
add(Operation(_OPERATORS, [size_rule("sampling", _results)], _SPLITTER, draws=_DRAWS))
