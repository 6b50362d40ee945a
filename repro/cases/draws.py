"""Random arguments for the functions in ``FUNCTIONS``."""

from __future__ import annotations

from typing import Any

from repro.records.functions import ARITHMETIC, FUNCTIONS, POINTWISE, tensor_names
from repro.records.sketch import Sketch
from repro.runtime.operation import Draw

_YES_OR_NO = {False: 1, True: 1}
_LONG_ROWS = (511, 768, 1024, 1025, 2049, 4096, 4097, 8193, 16385, 50257)


def options(name: str, draw: Draw) -> tuple[int, dict[str, Any]]:
    """How many sizes a call has, and what else decides it."""
    rng, chosen = draw.rng, dict[str, Any]()
    rank = int(name[-2]) + 2 if "pool" in name else draw.pick("rank", {3: 2, 4: 4, 5: 2})
    leaves = {tensor_names(name)[0]: 2.0}
    if name in POINTWISE:
        rank = draw.pick("rank", {1: 2, 2: 2, 3: 1, 4: 2, 5: 1})
        if name in ARITHMETIC:
            chosen["broadcast"] = draw.pick("broadcast", {"none": 3, "rows": 1, "columns": 1})
    elif "softmax" in name or name in ("cat", "vector_norm"):
        rank = draw.pick("rank", {1: 1, 2: 4, 3: 2, 4: 2})
        chosen["dim"] = -1 if draw.pick("last", _YES_OR_NO) else rng.randrange(rank)
    elif name.endswith("_norm"):
        rank = draw.pick("rank", {2: 3, 3: 3, 4: 1}) if "normalized_shape" in FUNCTIONS[name] else rank
        chosen["affine"] = draw.pick("affine", {False: 1, True: 3})
        leaves["weight"] = 0.5 * chosen["affine"]
        if name == "group_norm":
            chosen["num_groups"] = draw.pick("groups", {1: 1, 2: 1, 3: 1, 8: 1, 32: 1})
    elif name == "interpolate":
        smooth = ("linear", "bilinear", "trilinear")[rank - 3]
        chosen["mode"] = draw.pick(
            "mode", {"nearest": 3, "nearest-exact": 1, smooth: 3, "bicubic": rank == 4}
        )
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
    elif "adaptive" in name:
        chosen["output_size"] = tuple(rng.choice((1, 2, 3, 7)) for _ in range(rank - 2))
    elif "pool" in name:
        size, stride = draw.pick("kernel", {2: 2, 3: 2, 1: 0.3}), draw.pick("stride", {1: 1, 2: 2})
        window = {"kernel_size": size, "stride": stride, "padding": rng.randint(0, size // 2)}
        chosen = {option: (value,) * (rank - 2) for option, value in window.items()}
        chosen["ceil_mode"] = draw.pick("ceil", {False: 4, True: 1})
    elif "attention" in name:
        rank, leaves = 4, dict.fromkeys(("query", "key", "value"), 0.7)
        chosen["width"] = draw.pick("head width", {16: 1, 32: 1, 64: 3, 128: 1})
        chosen["mask"] = draw.pick("mask", {"none": 3, "causal": 2, "boolean": 1})
    else:
        rank = draw.pick("rank", {2: 4, 3: 1, 4: 1})
    gradient = draw.pick("gradient", {"": 4.0, **leaves})
    return rank, chosen | ({"gradient": gradient} if gradient else {})


def with_long_rows(name: str, sizes: tuple[int, ...], chosen: dict[str, Any], draw: Draw) -> tuple[int, ...]:
    """A kernel that holds a row in one block often fails on a longer one. Attention gets long sequences."""
    attention = "attention" in name
    long = (2, 3) if attention else (chosen.get("dim", -1) % len(sizes),)
    lengths = _LONG_ROWS[:5] if attention else _LONG_ROWS
    return tuple(draw.rng.choice(lengths) if at in long else min(size, 3) for at, size in enumerate(sizes))


def arguments(name: str, sketch: Sketch) -> dict[str, Any]:
    """The sizes are the first tensor's. A group norm's channels are per group; attention has B, H, L, S."""
    sizes, chosen = list(sketch.sizes), sketch.options
    args = {each: value for each, value in chosen.items() if each in (*FUNCTIONS[name], "gradient")}
    if "attention" in name:
        *heads, queries, keys = sizes
        mask = sketch.tensor(queries, keys, dtype="bool") if chosen.mask == "boolean" else None
        query, key = (sketch.tensor(*heads, rows, chosen.width) for rows in (queries, keys))
        return args | {
            "query": sketch.laid_out(query),
            "key": key,
            "attn_mask": mask,
            "is_causal": chosen.mask == "causal",
        }
    if name == "group_norm":
        sizes[1] *= chosen.num_groups
    if chosen.affine:
        scale = sketch.tensor(sizes[-1 if "normalized_shape" in FUNCTIONS[name] else 1])
        args |= {each: scale for each in ("weight", "bias") if each in FUNCTIONS[name]}
    if chosen.broadcast in ("rows", "columns"):
        args["other"] = sketch.tensor(*(sizes[-1:] if chosen.broadcast == "rows" else (*sizes[:-1], 1)))
    elif "other" in FUNCTIONS[name]:
        args["other"] = sketch.tensor(*sizes)
    if chosen.by_size:
        args |= {"size": tuple(int(size * chosen.scale_factor) for size in sizes[2:]), "scale_factor": None}
    return args | {"input": sketch.laid_out(sketch.tensor(*sizes))}
