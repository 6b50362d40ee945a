"""The rows that ``repro bench`` measures. Each stands for its kind of shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repro.records import FLOATS, Args, Call, TensorSpec, conv_call, permute_call
from repro.records.codec import suggestion
from repro.records.contractions import plain_product
from repro.records.functions import FUNCTIONS, function_call, function_name
from repro.records.validation import validated

Shape = Sequence[int]

PASSES = {
    "forward": "forward, NCDHW",
    "channels-last": "forward, channels-last",
    "backward": "both gradients, NCDHW",
}
LAYER_PASSES = ("forward", "backward")
FORMS = ("NN", "NT", "TN", "TT")  # which operands are stored transposed: "NT" is a @ b.T
# cuDNN is 20 times slower than a GEMM on this row, which lifts any mean, so means are also given without it.
OUTLIER = "patch"


def require_known(what: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {what} {name!r}; {suggestion(name, known)}")


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    calls: tuple[Call, ...]  # timed together, on the same tensors
    drawn: bool = False  # it is one of many random ones, so it gets a quicker check and shorter samples
    tf32: bool = True  # whether float32 may run as TF32

    def __post_init__(self) -> None:
        for call in self.calls:
            if validated(call.stored) and 0 in (*output_shape(call), *call.args.input.shape):
                raise ValueError(f"{call} is empty; expected sizes of 1 or more")

    def __str__(self) -> str:
        first = self.calls[0]
        if first.is_function:
            shown = {
                name: x for name, x in first.args.items() if x != FUNCTIONS[function_name(first.op)].get(name)
            }
            first = Call(first.op, Args(shown, weight=None, bias=None, grad_output=None, gradient=None))
        full = first.dtype == "float32" and multiply_adds(first) and not self.tf32
        text = str(first).removeprefix("input gradient of ") + ", TF32 off" * full
        return f"gradients of {text}" if self.calls[0].is_backward else text


def output_shape(call: Call) -> tuple[int, ...]:
    """Of the forward call, also for a gradient."""
    if not call.is_function:
        return call.stored.output_shape
    args, shape = call.args, list(call.args.input.shape)
    if "other" in args:
        shape[args.dim] += args.other.shape[args.dim]
    for at, amount in enumerate(args.get("pad", ())):
        shape[-1 - at // 2] += amount
    if "scale_factor" in args:
        shape[2:] = args.size or [int(side * args.scale_factor) for side in shape[2:]]
    return tuple(shape)


def multiply_adds(call: Call) -> int:
    return call.stored.work if not call.is_function and call.stored.weight else 0


_CONV: dict[str, tuple[Shape, Shape, dict[str, Any]]] = {
    "video": ((1, 16, 124, 1282, 722), (16, 16, 1, 3, 3), {}),
    "unet32": ((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), {"padding": 1}),
    "unet64": ((2, 64, 64, 64, 64), (64, 64, 3, 3, 3), {"padding": 1}),
    "unet-stem": ((2, 4, 128, 128, 128), (32, 4, 3, 3, 3), {"padding": 1}),
    "unet-down": ((2, 32, 128, 128, 128), (64, 32, 3, 3, 3), {"stride": 2, "padding": 1}),
    "vae96": ((1, 96, 6, 722, 1282), (96, 96, 3, 3, 3), {}),
    "vae192": ((1, 192, 6, 362, 642), (192, 192, 3, 3, 3), {}),
    "vae512": ((1, 512, 11, 92, 162), (512, 512, 3, 3, 3), {}),
    "vae-head": ((1, 96, 6, 722, 1282), (3, 96, 3, 3, 3), {}),
    "patch": ((16384, 3, 2, 16, 16), (1152, 3, 2, 16, 16), {"stride": (2, 16, 16)}),
    "past-int32": ((1, 128, 35, 722, 1282), (128, 128, 3, 3, 3), {}),
}
_UP = {"stride": 2, "transposed": True}
_OTHER_CONV: dict[str, tuple[Shape, Shape, str, dict[str, Any]]] = {
    "ct-stem": ((2, 1, 192, 192, 192), (32, 1, 3, 3, 3), "float16", {"padding": 1}),
    "unet-up": ((2, 64, 64, 64, 64), (64, 32, 2, 2, 2), "float16", _UP),
    "depthwise": ((2, 64, 96, 96, 96), (64, 1, 3, 3, 3), "bfloat16", {"padding": 1, "groups": 64}),
    "image-vae": ((1, 128, 4096, 4096), (128, 128, 3, 3), "float16", {"padding": 1}),
    "unet-tf32": ((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), "float32", {"padding": 1}),
    "vae96-tf32": ((1, 96, 6, 362, 642), (96, 96, 3, 3, 3), "float32", {}),
    "depthwise-5": ((1, 32, 128, 128, 128), (32, 1, 5, 5, 5), "bfloat16", {"padding": 2, "groups": 32}),
    "depthwise-up": ((1, 64, 64, 64, 64), (64, 1, 3, 3, 3), "bfloat16", {**_UP, "padding": 1, "groups": 64}),
}
_GEMM = (
    ("aligned", (8192, 6912, 16384), "float16", "TN"),
    ("aligned", (8192, 6912, 8192), "float32", "NT"),
    ("aligned", (8192, 8192, 8192), "float16", "NN"),
    ("aligned", (4096, 4096, 4096), "bfloat16", "NT"),
    ("aligned", (2048, 2048, 2048), "bfloat16", "NT"),
    ("aligned", (65536, 49152, 1024), "bfloat16", "NT"),
    ("odd", (8191, 6911, 8191), "bfloat16", "NN"),
    ("odd", (8192, 50257, 768), "bfloat16", "NT"),
)
_PERMUTE = {
    "square-bf16": ((32768, 32768), (1, 0), "bfloat16"),
    "square": ((16384, 16384), (1, 0), "float32"),
    "odd": ((16383, 16385), (1, 0), "float32"),
    "cube-120": ((1024, 1024, 1024), (1, 2, 0), "float32"),
    "cube-201": ((1024, 1024, 1024), (2, 0, 1), "float32"),
    "cube-102": ((1024, 1024, 1024), (1, 0, 2), "float32"),
    "cube-210": ((1400, 1400, 1400), (2, 1, 0), "float32"),
    "complex": ((768, 768, 768), (1, 2, 0), "complex128"),
    "to-last": ((1, 16, 124, 1282, 722), (0, 2, 3, 4, 1), "bfloat16"),
    "from-last": ((1, 124, 1282, 722, 16), (0, 4, 1, 2, 3), "bfloat16"),
    "rgb": ((256, 1024, 1024, 3), (0, 3, 1, 2), "uint8"),
    "bytes": ((70000, 70000), (1, 0), "uint8"),
    "short-rows": ((786431, 340), (1, 0), "float32"),
    "odd-half": ((701, 883, 1103), (2, 0, 1), "float16"),
    "short-runs": ((80, 90, 80, 90, 8), (1, 3, 4, 2, 0), "float32"),
}
_CAUSAL = (1, 1, 1, 1, 2, 0)
_LAYERS: dict[str, tuple[str, Shape, dict[str, Any]]] = {
    "group-image": ("group_norm", (1, 128, 2048, 2048), {"num_groups": 32}),
    "group-video": ("group_norm", (1, 256, 9, 240, 416), {"num_groups": 32}),
    "instance": ("instance_norm", (2, 32, 128, 128, 128), {}),
    "instance-small": ("instance_norm", (2, 256, 16, 16, 16), {}),
    "pad-constant": ("pad", (1, 96, 4, 720, 1280), {"pad": _CAUSAL, "mode": "constant"}),
    "pad-replicate": ("pad", (1, 128, 9, 480, 832), {"pad": _CAUSAL, "mode": "replicate"}),
    "nearest": ("interpolate", (1, 256, 5, 240, 416), {"scale_factor": 2, "mode": "nearest"}),
    "trilinear": ("interpolate", (1, 32, 96, 96, 96), {"scale_factor": 2, "mode": "trilinear"}),
    "cat": ("cat", (2, 32, 128, 128, 128), {"dim": 1}),
}


def conv(
    name: str, x: Shape, w: Shape, dtype: str, passes: Sequence[str], prefix: str = "", **args: Any
) -> Iterator[Workload]:
    if not 3 <= len(x) <= 5 or len(w) != len(x):
        raise ValueError(f"input is {x} and weight {w}; expected 3 to 5 dimensions, the same in both")
    require_known("pass", passes, PASSES)
    for which in passes:
        forward = conv_call(x, w, dtype, channels_last=which == "channels-last", **args)
        validated(forward.stored)
        gradients = (conv_call(x, w, dtype, gradient=name, **args) for name in ("input", "weight"))
        yield Workload(name, prefix + PASSES[which], tuple(gradients) if which == "backward" else (forward,))


def factors(batch: Shape, mnk: Shape, dtype: str, form: str) -> tuple[TensorSpec, TensorSpec]:
    (m, n, k), rows = mnk, len(batch)
    orders = {"N": None, "T": (*range(rows), rows + 1, rows)}
    a = TensorSpec.dense((*batch, m, k), dtype, orders[form[0]])
    return a, TensorSpec.dense((*batch, k, n), dtype, orders[form[1]])


def gemm(group: str, mnk: Shape, dtype: str, form: str) -> Workload:
    require_known("form", [form], FORMS)
    if len(mnk) != 3:
        raise ValueError(f"mnk is {mnk}; expected three sizes")
    call = Call(*plain_product(*factors((), mnk, dtype, form)))
    return Workload("x".join(map(str, mnk)), f"{group} GEMM", (call,))


def permute(name: str, shape: Shape, dims: Shape, dtype: str) -> Workload:
    return Workload(name, "permute", (permute_call(shape, dims, dtype),))


def layer_calls(
    function: str, shape: Shape, dtype: str, options: Mapping[str, Any], channels_last: bool, backward: bool
) -> tuple[Call, ...]:
    """One of torch's functions, or a call for each of its gradients. A norm has a weight and a bias."""
    spec = TensorSpec.channels_last if channels_last else TensorSpec.dense
    vectors = ("weight", "bias") if function.endswith("_norm") else ()
    tensors = {"input": spec(shape, dtype)} | dict.fromkeys(vectors, TensorSpec.dense(shape[1:2], dtype))
    forward = function_call(function, {**tensors, **options})
    grad = spec(output_shape(forward), dtype)
    return tuple(forward.but(gradient=name, grad_output=grad) for name in tensors) if backward else (forward,)


def conv_rows(passes: Sequence[str] = tuple(PASSES)) -> list[Workload]:
    rows: list[Workload] = []
    for name, (x, w, args) in _CONV.items():
        rows += conv(name, x, w, "bfloat16", passes, **args)
    for name, (x, w, dtype, args) in _OTHER_CONV.items():
        rows += conv(name, x, w, dtype, passes, "other: ", **args)
    return rows


def gemm_rows() -> list[Workload]:
    return [gemm(*row) for row in _GEMM]


def permute_rows() -> list[Workload]:
    return [permute(name, *row) for name, row in _PERMUTE.items()]


def layer_rows(
    passes: Sequence[str] = LAYER_PASSES, shape: Shape = (), dtype: str = "bfloat16"
) -> list[Workload]:
    """With a ``shape``, the rows of as many dimensions take that one. A cat's backward pass moves nothing."""
    require_known("pass", passes, LAYER_PASSES)
    require_known("dtype", [dtype], FLOATS)
    if shape and (len(shape) not in (4, 5) or min(shape) < 1 or math.prod(shape) >= 2**48):
        raise ValueError(f"input is {tuple(shape)}; expected 4 or 5 sizes above 0, and under 2^48 elements")
    rows = []
    for name, (function, own, options) in _LAYERS.items():
        if shape and "num_groups" in options:
            options = {"num_groups": math.gcd(options["num_groups"], shape[1])}
        for which, last in itertools.product(dict.fromkeys(passes), (False, True)):
            if len(shape or own) == len(own) and (function != "cat" or which == "forward"):
                calls = layer_calls(function, shape or own, dtype, options, last, which == "backward")
                rows.append(Workload(name, which + ", channels-last" * last, calls))
    return rows


def pick(rows: Sequence[Any], wanted: Sequence[str], skipped: Sequence[str]) -> list[Any]:
    """The wanted rows, or all, less the skipped ones. A row is anything with a ``name``."""
    require_known("row", [*wanted, *skipped], dict.fromkeys(row.name for row in rows))
    picked = [row for row in rows if (not wanted or row.name in wanted) and row.name not in skipped]
    if not picked:
        raise ValueError("every row is skipped; expected at least one")
    return picked
