"""``tril`` and ``triu``, which make the causal masks of long sequences. A slab has its own diagonal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repro.records import Args, Call, Cut, Sketch, signature
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import axes_of
from repro.runtime.operation import Operation, add
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Box, Kernel
from repro.runtime.splitter import Splitter


def _axes(call: Call) -> Axes:
    args, rank = call.args, call.args.input.dim()

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        slab = kernel.load(args.input[tuple(box[dim] for dim in range(rank))])
        diagonal = args.diagonal + box[rank - 2].start - box[rank - 1].start
        return kernel.run(args.but(input=slab, diagonal=diagonal), in_place=True)

    return axes_of(Cut(range(rank), input=range(rank)), args, compute=compute)


def _sketch(draw: Draw) -> Sketch:
    return draw.sketch(draw.pick("rank", {2: 2, 3: 1, 4: 1})).with_options(diagonal=draw.rng.randint(-2, 2))


_DRAWS = Draws(
    by_name("tril", "triu"),
    _sketch,
    lambda sketch: Args(input=sketch.tensor(*sketch.sizes), **sketch.options),
)
add(Operation(signature.forms("tril", "triu"), [size_rule("triangle")], Splitter(_axes), draws=_DRAWS))
