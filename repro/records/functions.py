"""torch's functions that a case or a hunt may name, with their arguments. It needs no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from repro.records.arguments import Args, TensorSpec
from repro.records.calls import Call

ANY_FUNCTION = "F.any"  # a user's function of tensors that are all alike
PROGRAM = "F.program"  # a few steps that run under torch.compile; see ops/program

ARITHMETIC = ("add", "sub", "mul", "div")
POINTWISE = (*ARITHMETIC, "clone", "relu", "gelu", "silu")

# The module of each function that is not in torch.nn.functional.
MODULES = {**dict.fromkeys((*ARITHMETIC, "clone", "cat"), "torch"), "vector_norm": "torch.linalg"}

_RANKS = (1, 2, 3)
_AFFINE = {"weight": None, "bias": None}
_STATISTICS = {"running_mean": None, "running_var": None}
_ATTENTION = "scaled_dot_product_attention"
_WINDOW = {"kernel_size": 2, "stride": None, "padding": 0}

# The positional arguments after the input, in torch's order, with what each is if a case leaves it out.
_AFTER_INPUT: dict[str, dict[str, Any]] = {
    **{name: {"dim": -1} for name in ("softmax", "log_softmax")},
    "layer_norm": {"normalized_shape": None, **_AFFINE, "eps": 1e-5},
    "rms_norm": {"normalized_shape": None, "weight": None, "eps": 1e-6},
    "group_norm": {"num_groups": None, **_AFFINE, "eps": 1e-5},
    "instance_norm": {**_STATISTICS, **_AFFINE, "use_input_stats": True, "momentum": 0.1, "eps": 1e-5},
    "batch_norm": {**_STATISTICS, **_AFFINE, "training": True, "momentum": 0.1, "eps": 1e-5},
    "interpolate": {"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None},
    "grid_sample": {"grid": None, "mode": "bilinear", "padding_mode": "zeros", "align_corners": False},
    "pad": {"pad": None, "mode": "constant", "value": None},
    **{f"max_pool{n}d": {**_WINDOW, "dilation": 1, "ceil_mode": False} for n in _RANKS},
    **{f"avg_pool{n}d": {**_WINDOW, "ceil_mode": False, "count_include_pad": True} for n in _RANKS},
    **{f"adaptive_{kind}_pool{n}d": {"output_size": 2} for kind in ("avg", "max") for n in _RANKS},
    **{name: {"target": None} for name in ("cross_entropy", "nll_loss")},
    _ATTENTION: {"key": None, "value": None, "attn_mask": None, "dropout_p": 0.0, "is_causal": False},
    **{name: {"other": None} if name in ARITHMETIC else {} for name in POINTWISE},
    "cat": {"other": None, "dim": 0},  # torch takes the two tensors as a list
    "vector_norm": {"ord": 2, "dim": -1, "keepdim": True},
}
FUNCTIONS = {name: {"query" if name == _ATTENTION else "input": None} | x for name, x in _AFTER_INPUT.items()}

# torch's functions whose operator has the same arguments.
OPERATORS: dict[str, dict[str, Any]] = {
    **{name: {"input": None, "dim": -1} for name in ("cumsum", "cumprod", "cummax", "cummin")},
    "sort": {"input": None, "dim": -1, "descending": False},
    "topk": {"input": None, "k": 1, "dim": -1, "largest": True},
    **{name: {"input": None, "diagonal": 0} for name in ("tril", "triu")},
    **{name: {"input": None, "dim": 0, "index": None} for name in ("gather", "index_select")},
}

_TENSORS = {"input", "other", "grid", "target", "index", "query", "key", "attn_mask", *_AFFINE, *_STATISTICS}


def op_named(name: str) -> str:
    """The ``op`` of its calls, such as "F.softmax", "torch.add" or "aten.cumsum"."""
    return f"{MODULES.get(name, 'F') if name in FUNCTIONS else 'aten'}.{name}"


def function_name(op: str) -> str:
    return op.rpartition(".")[2]


def module_of(op: str) -> str:
    return MODULES.get(function_name(op), "torch.nn.functional")


def tensor_names(name: str) -> list[str]:
    """In the order of the function's arguments."""
    names = (FUNCTIONS | OPERATORS)[name]
    return [each for each in names if each in _TENSORS or (each == "value" and "query" in names)]


def function_call(name: str, given: Mapping[str, Any]) -> Call:
    """With a usual value for each argument that torch needs and ``given`` lacks.

    ``gradient`` may name the argument whose gradient is wanted in place of the result.
    """
    args = Args((FUNCTIONS | OPERATORS)[name], **given)
    x = next(iter(args.values()))
    shape, spatial = x.shape, x.shape[2:]
    usual = {
        "normalized_shape": shape[-1:],
        "num_groups": math.gcd(32, *shape[1:2]),
        "scale_factor": None if args.get("size") else 2,
        "pad": (1, 1) * max(len(spatial), 1),
        "grid": TensorSpec.dense((*shape[:1], *spatial, len(spatial)), x.dtype),
        "target": TensorSpec.dense((*shape[:1], *spatial), "int64"),
        "index": TensorSpec.dense(shape if name == "gather" else shape[:1], "int64"),
        "key": x,
        "other": x,
        "value": (args.key or x) if "query" in args else None,
        "stride": args.get("kernel_size"),
    }
    args |= {each: value for each, value in usual.items() if each in args and args[each] is None}
    return Call.of(op_named(name), **args)
