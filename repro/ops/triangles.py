"""``tril`` and ``triu``, which make the causal masks of long sequences. A slab has its own diagonal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repro.records import Call, Cut, Sketch
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import axes_of, sliced
from repro.runtime.operation import Operation, add
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Box, Kernel
from repro.runtime.splitter import Splitter


def _axes(call: Call) -> Axes:
    args, rank = call.args, call.args.input.dim()

    def compute(box: Box, kernel: Kernel) -> Sequence[Any]:
        slab = kernel.load(sliced(args.input, range(rank), box))
        diagonal = args.diagonal + box[rank - 2].start - box[rank - 1].start
        return kernel.run(args.but(input=slab, diagonal=diagonal), in_place=True)

    return axes_of(Cut(range(rank), input=range(rank)), args, compute=compute)


def _sketch(draw: Draw) -> Sketch:
    return draw.sketch(draw.pick("rank", {2: 2, 3: 1, 4: 1})).with_options(diagonal=draw.rng.randint(-2, 2))


_DRAWS = Draws(by_name("tril", "triu"), _sketch)
add(Operation(["tril", "triu"], [size_rule("triangle")], Splitter(_axes), draws=_DRAWS))
