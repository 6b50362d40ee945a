"""Softmax and log-softmax, and their gradients."""

from __future__ import annotations

import torch
from torch import Tensor

from repro.ops import lines
from repro.records import Args, Call, Cut, Sketch, signature
from repro.records.cut import all_but
from repro.runtime.draws import Draw, Draws, by_name, one_tensor
from repro.runtime.labels import labelled
from repro.runtime.operation import Operation, add
from repro.runtime.rows import Reduce, Result, rows
from repro.runtime.rules import size_rule
from repro.runtime.split import Axes, Kernel
from repro.runtime.splitter import Splitter

_OPERATORS = ("_softmax", "_softmax_backward_data", *lines.LOG_SOFTMAX)


def _tensors(call: Call) -> dict[str, Tensor]:
    return {name: call.args[name] for name in ("input", "grad_output", "output") if name in call.args}


def _cut(call: Call) -> Cut:
    labels = {name: all_but([call.args.dim], x.dim()) for name, x in _tensors(call).items()}
    return Cut(next(iter(labels.values())), **labels)


def _formula(call: Call, kernel: Kernel) -> Axes:
    tensors, log = [torch.atleast_1d(x) for x in _tensors(call).values()], call.family in lines.LOG_SOFTMAX
    if call.is_backward:
        statistics = [Reduce("sum", lambda grad, y: grad if log else grad * y)]
        result = Result(lambda grad, y, total: grad - y.exp() * total if log else y * (grad - total))
    else:
        statistics = [Reduce("amax", lambda x: x), Reduce("sum", lambda x, top: (x - top).exp())]
        result = Result(lambda x, top, total: x - top - total.log() if log else (x - top).exp() / total)
    return rows(kernel, tensors, [call.args.dim % tensors[0].dim()], statistics, [result])


def _sketch(draw: Draw) -> Sketch:
    rank = draw.pick("dimensions", {1: 0.3, 2: 3, 3: 1, 4: 2, 5: 1})
    return draw.sketch(rank).with_options(dim=draw.pick("dim", {-1: 1, 1 % rank: 1}))


def _example(sketch: Sketch) -> Args:
    known = one_tensor(sketch).but(input_dtype=sketch.dtype, half_to_float=False)
    return signature.taken_from(sketch.op, known.but(grad_output=known.input, output=known.input))


_DRAWS = Draws(by_name(*_OPERATORS), _sketch, _example, share=0.6)
add(Operation(_OPERATORS, [size_rule("softmax")], Splitter(labelled(_cut), _formula), lines.SOFTMAX, _DRAWS))
