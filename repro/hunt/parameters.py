"""What a user's function is given, for each name that ``--like`` takes."""

from __future__ import annotations

import random

from repro.hunt.guide import Guide
from repro.hunt.sketches import operations_like
from repro.records import Args
from repro.records.functions import FUNCTIONS

_CONV = "input weight bias stride padding"
_FIXED = {
    **{f"conv{rank}d": f"{_CONV} dilation groups" for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": f"{_CONV} output_padding groups dilation" for rank in (1, 2, 3)},
    **dict.fromkeys(("matmul", "mm", "bmm"), "a b"),
    **{name: " ".join(arguments) for name, arguments in FUNCTIONS.items()},
    "linear": "input weight bias",
    "permute": "input dims",
    "transpose": "input dim0 dim1",
    "cat": "tensors dim",
}


def parameters(like: str) -> tuple[list[str], list[str]]:
    """The names of the positional arguments, and of the keywords, which are given unless they are None."""
    if like in _FIXED:
        return _FIXED[like].split(), []
    from repro.runtime import signature
    from repro.runtime.operation import Task

    [operation] = operations_like(like)
    sketch = operation.draw(Guide().draw(random.Random(0)), like, False)  # it knows which overload
    assert sketch is not None
    names = Args({name: name for name in signature.of(sketch.op).names})
    positional, keywords = operation.arguments_like(Task(sketch.op, names), like)
    return list(positional), list(keywords)
