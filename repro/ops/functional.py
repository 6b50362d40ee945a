"""torch's functions, such as ``F.softmax``, for hunts of users' kernels and for cases written by hand.

The guard never sees these. It sees the operators that they are made of.
"""

from __future__ import annotations

import functools
from typing import Any

from repro.oracle import functions
from repro.records import Call, Sketch
from repro.records import functions as known
from repro.records.functions import ANY_FUNCTION, FUNCTIONS, function_call, function_name
from repro.runtime.draws import Draw, Draws
from repro.runtime.operation import Function, Operation, add

_INVALID = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ZeroDivisionError)
_YES_OR_NO = {False: 1, True: 1}
_LONG_ROWS = (511, 768, 1024, 1025, 2049, 4096, 4097, 8193, 16385, 50257)


def _options(name: str, draw: Draw) -> tuple[int, dict[str, Any]]:
    """How many sizes a call has, and what else decides it."""
    rng, chosen, takes = draw.rng, dict[str, Any](), FUNCTIONS[name]
    pools = "kernel_size" in takes or "output_size" in takes
    rank = int(name[-2]) + 2 if pools else draw.pick("rank", {3: 2, 4: 4, 5: 2})
    leaves = {known.tensor_names(name)[0]: 2.0}
    if name in known.POINTWISE:
        rank = draw.pick("rank", {1: 2, 2: 2, 3: 1, 4: 2, 5: 1})
        if name in known.ARITHMETIC:
            chosen["broadcast"] = draw.pick("broadcast", {"none": 3, "rows": 1, "columns": 1})
    elif "dim" in takes:
        rank = draw.pick("rank", {1: 1, 2: 4, 3: 2, 4: 2})
        chosen["dim"] = -1 if draw.pick("last", _YES_OR_NO) else rng.randrange(rank)
    elif "eps" in takes:
        rank = draw.pick("rank", {2: 3, 3: 3, 4: 1}) if "normalized_shape" in takes else rank
        chosen["affine"] = draw.pick("affine", {False: 1, True: 3})
        leaves["weight"] = 0.5 * chosen["affine"]
        if name == "group_norm":
            chosen["num_groups"] = draw.pick("groups", {1: 1, 2: 1, 3: 1, 8: 1, 32: 1})
    elif name == "interpolate":
        smooth = ("linear", "bilinear", "trilinear")[rank - 3]
        modes = {"nearest": 3, "nearest-exact": 1, smooth: 3, "bicubic": rank == 4}
        chosen["mode"] = draw.pick("mode", modes)
        chosen["align_corners"] = None if "nearest" in chosen["mode"] else draw.pick("corners", _YES_OR_NO)
        # These factors give positions that float32 and float64 agree on.
        chosen["scale_factor"] = draw.pick("factor", {2.0: 4, 0.5: 2, 4.0: 0.5})
        chosen["by_size"] = chosen["scale_factor"] > 1 and draw.pick("by size", {False: 2, True: 1})
    elif name == "grid_sample":
        rank = draw.pick("rank", {4: 3, 5: 1})
        chosen["padding_mode"] = draw.pick("outside", {"zeros": 2, "border": 1, "reflection": 1})
        chosen["align_corners"] = draw.pick("corners", _YES_OR_NO)
    elif name == "pad":
        chosen["mode"] = draw.pick("mode", {"constant": 2, "reflect": 2, "replicate": 2, "circular": 1})
        chosen["pad"] = tuple(rng.randrange(4) for _ in range(2 * rank - 4))
    elif "output_size" in takes:
        chosen["output_size"] = tuple(rng.choice((1, 2, 3, 7)) for _ in range(rank - 2))
    elif pools:
        size, stride = draw.pick("kernel", {2: 2, 3: 2, 1: 0.3}), draw.pick("stride", {1: 1, 2: 2})
        window = {"kernel_size": size, "stride": stride, "padding": rng.randint(0, size // 2)}
        chosen = {option: (value,) * (rank - 2) for option, value in window.items()}
        chosen["ceil_mode"] = draw.pick("ceil", {False: 4, True: 1})
    elif "query" in takes:
        rank, leaves = 4, dict.fromkeys(("query", "key", "value"), 0.7)
        chosen["width"] = draw.pick("head width", {16: 1, 32: 1, 64: 3, 128: 1})
        chosen["mask"] = draw.pick("mask", {"none": 3, "causal": 2, "boolean": 1})
    else:
        rank = draw.pick("rank", {2: 4, 3: 1, 4: 1})
    gradient = draw.pick("gradient", {"": 4.0, **leaves})
    return rank, chosen | ({"gradient": gradient} if gradient else {})


def _with_long_rows(name: str, sizes: tuple[int, ...], chosen: dict[str, Any], draw: Draw) -> tuple[int, ...]:
    """A kernel that holds a row in one block often fails on a longer one. Attention gets long sequences."""
    attention = "query" in FUNCTIONS.get(name, ())
    long = (2, 3) if attention else (chosen.get("dim", -1) % len(sizes),)
    lengths = _LONG_ROWS[:5] if attention else _LONG_ROWS
    return tuple(draw.rng.choice(lengths) if at in long else min(size, 3) for at, size in enumerate(sizes))


def _arguments(name: str, sketch: Sketch) -> dict[str, Any]:
    """The sizes are the first tensor's. A group norm's channels are per group; attention has B, H, L, S."""
    sizes, chosen = list(sketch.sizes), sketch.options
    args = {each: value for each, value in chosen.items() if each in (*FUNCTIONS[name], "gradient")}
    if "query" in FUNCTIONS[name]:
        *heads, queries, keys = sizes
        mask = sketch.tensor(queries, keys, dtype="bool") if chosen.mask == "boolean" else None
        query, key = (sketch.tensor(*heads, rows, chosen.width) for rows in (queries, keys))
        args |= {"query": sketch.laid_out(query), "key": key}
        return args | {"attn_mask": mask, "is_causal": chosen.mask == "causal"}
    if name == "group_norm":
        sizes[1] *= chosen.num_groups
    if chosen.get("affine"):
        scale = sketch.tensor(sizes[-1 if "normalized_shape" in FUNCTIONS[name] else 1])
        args |= {each: scale for each in ("weight", "bias") if each in FUNCTIONS[name]}
    if chosen.get("broadcast") in ("rows", "columns"):
        args["other"] = sketch.tensor(*(sizes[-1:] if chosen.broadcast == "rows" else (*sizes[:-1], 1)))
    elif "other" in FUNCTIONS[name]:
        args["other"] = sketch.tensor(*sizes)
    if chosen.get("by_size"):
        args |= {"size": tuple(int(size * chosen.scale_factor) for size in sizes[2:]), "scale_factor": None}
    return args | {"input": sketch.laid_out(sketch.tensor(*sizes))}


def _sketch(op: str, draw: Draw) -> Sketch:
    name, dtype = function_name(op), draw.dtype()
    layout = draw.pick("layout", {"contiguous": 6, "channels-last": 2, "gaps": 1, "odd offset": 1})
    any_ranks = {1: 1, 2: 4, 3: 2, 4: 1}
    rank, options = (draw.pick("rank", any_ranks), {}) if op == ANY_FUNCTION else _options(name, draw)
    sizes = draw.sizes(rank)
    if draw.pick("long rows", {False: 3, True: 1}):
        sizes = _with_long_rows(name, sizes, options, draw)
    return Sketch(op, dtype, sizes, layout).with_options(**options)


def _example(sketch: Sketch) -> Call:
    if sketch.op != ANY_FUNCTION:
        return function_call(name := function_name(sketch.op), _arguments(name, sketch))
    x = sketch.tensor(*sketch.sizes)
    others = {f"input{index + 1}": x for index in range(1, sketch.options.tensors)}
    return Call.of(ANY_FUNCTION, input=sketch.laid_out(x), **others)


def _result_size(call: Call) -> int | None:
    """None if torch refuses the call. On meta tensors, attention is slow."""
    if call.op == ANY_FUNCTION or "query" in call.args:
        return int(functions.first(call.args).numel)
    try:
        return functions.forward_on_meta(call).numel()
    except _INVALID:
        return None


def _aims(call: Call) -> dict[str, int]:
    first = functions.first(call.args).span
    return {"input": first, "result": max(first, _result_size(call) or 0)}


def _cost(call: Call, gpu: bool) -> float:
    """The gradient of a weight is a sum over the whole input, which the check must repeat."""
    args = call.args
    work = args.query.numel * max(args.key.shape[-2], 4) if "query" in args else call.stored.work
    return float(work * (1e4 if args.gradient in ("weight", "bias") and gpu else 1))


_FUNCTION = Function(
    lambda call: (known.module_of(call.op), function_name(call.op)),
    lambda call, like: (functions.arguments(call), {}),
    {name: " ".join(arguments) for name, arguments in FUNCTIONS.items()} | {"cat": "tensors dim"},
    lambda call: call.args.get("gradient"),
)
for _op in (*map(known.op_named, FUNCTIONS), ANY_FUNCTION):
    _draws = Draws(
        {} if _op == ANY_FUNCTION else {function_name(_op): _op},
        functools.partial(_sketch, _op),
        _example,
        share=0,
        accepts=lambda call: _result_size(call) is not None,
        aims=_aims,
        growing=lambda sketch, aim: functions.free_dimensions(_example(sketch)) or [0],
        cost=_cost,
    )
    add(Operation([_op], draws=_draws, function=_FUNCTION, by_torch=functions.run, hooked=False))
