"""The steps that a program may have, and its Python source.

A program is a call whose tensors are x0, x1 and so on. Its ``steps`` are texts such as "t1 = softmax(x0, 1)":
a name from the table below, and a word for each field of that name's template. Source is made only of these
templates and of words that match ``_WORD``, so a file cannot bring code. Stored files use the names: add new
ones, and change none.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from repro.records import FLOATS, Call
from repro.records.codec import suggestion
from repro.records.validation import require

INTEGERS = ("int64", "int32", "int16", "int8", "uint8")


def _each(template: str, names: str) -> dict[str, str]:
    return {name: template.replace("NAME", name) for name in names.split()}


# By kind. {x} is the step's main operand, and draws.py says what each other field is.
KINDS = {
    "arithmetic": {
        **_each("torch.NAME({x}, {y})", "add sub mul"),
        **_each("torch.NAME({x}, {tensor})", "maximum minimum"),
        "affine": "{x} * (1 + {tensor}) + {y}",
    },
    "pointwise": {
        **_each("torch.NAME({x})", "abs neg sign relu sigmoid tanh sin erf exp floor round square"),
        **_each("torch.NAME({x}, {number})", "div floor_divide remainder fmod clamp_min"),
        **_each("torch.NAME({x}, {y})", "gt eq bitwise_and bitwise_xor"),
        **_each("F.NAME({x})", "gelu silu softplus hardswish"),
        **_each("torch.NAME({x}.abs() + 1)", "log rsqrt reciprocal"),
        "pow": "{x} ** {n}",
        "shift": "{x} >> {n}",
        "where": "torch.where({tensor} > 0, {x}, {y})",
    },
    "cast": {
        "cast": "{x}.to({floating})",
        "wrap": "({x} | 0).to({integer})",
        "truncate": "{x}.nan_to_num().clamp(0, 100).to({integer})",  # out of range, it is undefined
    },
    "view": {
        **_each("{x}.NAME({dim})", "flatten unsqueeze flip"),
        "transpose": "{x}.transpose({dim}, -1)",
        "slice": "{x}[..., {n} :: {size}]",
        "select": "{x}.select({dim}, -1)",
        "expand": "{x}.expand({n}, *{x}.shape)",
        "reshape": "{x}.reshape({x}.shape[::-1])",
        "unfold": "{x}.unfold({dim}, 3, {n}).clone()",
        "roll": "{x}.roll({size}, {dim})",
        "tril": "{x}.tril({n})",
    },
    "join": {
        **_each("torch.NAME([{x}, {same}], {dim})", "cat stack"),
        "repeat_interleave": "{x}.repeat_interleave({n}, {dim})",
        "pad": "F.pad({x}, ({n}, {size}), value=1)",
        **_each("F.pad({x}, ({n}, 1, 0, 2), 'NAME')", "reflect replicate circular"),
    },
    "reduction": {
        **_each("{x}.NAME({dim}, keepdim={flag})", "sum mean amax amin argmax any var logsumexp"),
        **{f"{name}_samples": f"{{x}}.flatten(1).{name}(1)" for name in ("sum", "mean", "amax")},
        "total": "{x}.sum()",
    },
    "scan": {
        **_each("{x}.NAME({dim})", "cumsum logcumsumexp"),
        "cummax": "{x}.cummax({dim})[0]",
        "sort": "{x}.sort(dim={dim}, descending={flag}, stable=True)[0]",
    },
    "window": {
        **_each("F.NAME({x}, 3, {n}, 1, ceil_mode={flag})", "max_pool2d avg_pool2d"),
        **_each("F.NAME({x}, {size})", "adaptive_avg_pool2d adaptive_max_pool2d"),
        **_each("F.interpolate({x}, scale_factor={factor}, mode='NAME')", "nearest linear bilinear bicubic"),
    },
    "norm": {
        **_each("{x}.NAME({dim})", "softmax log_softmax"),
        **_each("F.NAME({x}, {x}.shape[-1:])", "layer_norm rms_norm"),
        "group_norm": "F.group_norm({x}, {n})",
        "batch_norm": "F.batch_norm({x}, None, None, training=True)",
    },
    # Indices repeat, so each of these gives the same in any order of writing.
    "lookup": {
        "embedding": "F.embedding({index}, {x})",
        "index": "{x}[{index}]",
        "index_select": "{x}.index_select({dim}, {index})",
        "gather": "{x}.gather({dim}, {places})",
        "index_add": "{x}.index_add({dim}, {line}, {same})",
        "index_put": "{x}.index_put(({line},), {same}, accumulate=True)",
        "scatter": "{x}.scatter({dim}, {places}, 1)",
        "scatter_add": "{x}.scatter_add({dim}, {places}, {same})",
        "scatter_max": "{x}.scatter_reduce({dim}, {places}, {same}, 'amax', include_self={flag})",
    },
    "write": {
        **_each("{x}.NAME({new})", "add_ mul_ copy_"),
        "fill_slice_": "({x}[..., {n} :: {size}].fill_(1), {x})[1]",
        "add_row_": "({x}.select({dim}, 0).add_({n}), {x})[1]",
        "index_add_": "{x}.index_add_({dim}, {line}, torch.ones_like({x}))",
    },
    "source": {
        "arange": "torch.arange({x}.size(-1), dtype={integer}, device={x}.device)",
        "constant": "torch.tensor([{number}], device={x}.device)",
        "chunk": "{table}.chunk(4, -2)",
    },
}
TEMPLATES = {name: template for kind in KINDS.values() for name, template in kind.items()}
_DTYPES = (*FLOATS, *INTEGERS)
_WORD = re.compile(rf"[xt]\d+(\[\d\])?|-?\d+(\.\d+)?|True|False|{'|'.join(_DTYPES)}", re.ASCII)


def fields(name: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"{(\w+)}", TEMPLATES[name])))


class Step(NamedTuple):
    result: str
    name: str
    words: Sequence[str]

    @classmethod
    def parse(cls, text: object) -> Step:
        if not (found := re.fullmatch(r"(t\d+) = (\w+)\((.*)\)", str(text), re.ASCII)):
            raise ValueError(f"{text!r} is no step; expected one like 't1 = softmax(x0, 1)'")
        require(found[2] in TEMPLATES, "steps", f"unknown {found[2]!r}; {suggestion(found[2], TEMPLATES)}")
        return cls(found[1], found[2], found[3].split(", "))

    def __str__(self) -> str:
        return f"{self.result} = {self.name}({', '.join(self.words)})"

    def expression(self, wide: str = "") -> str:
        """With ``wide`` in the place of every floating-point dtype, if it is given."""
        fits = len(self.words) == len(own := fields(self.name)) and all(map(_WORD.fullmatch, self.words))
        require(fits, "steps", f"{self} should give a value, a number or a dtype for each of {own}")
        words = [wide if wide and word in FLOATS else word for word in self.words]
        words = [f"torch.{word}" if word in _DTYPES else word for word in words]
        return TEMPLATES[self.name].format_map(dict(zip(own, words, strict=True)))


def inputs(call: Call) -> list[str]:
    return [f"x{number}" for number in range(len(call.args)) if f"x{number}" in call.args]


def source(call: Call, wide: str = "") -> str:
    """A function ``program``. It returns each value that no step reads, and x0 if a step writes in place."""
    steps = [Step.parse(text) for text in call.args.steps]
    read = {word.partition("[")[0] for step in steps for word in step.words}
    results = [step.result for step in steps if step.result not in read and step.name != "chunk"]
    results += ["x0"] * any(step.name in KINDS["write"] for step in steps)
    lines = [f"{step.result} = {step.expression(wide)}" for step in steps]
    return "\n    ".join(
        [f"def program({', '.join(inputs(call))}):", *lines, f"return [{', '.join(results)}]"]
    )
