"""Random convolutions of the sizes that models have, and their rows in the CSV files of tools/data."""

from __future__ import annotations

import csv
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from repro.ops.conv.native import planner
from repro.records import Call, Flags, conv_call
from repro.records.version1 import GRADIENTS
from repro.runtime.native import Target

DATA = Path(__file__).with_name("data")
Row = dict[str, Any]

_CHANNELS = (3, 4, 8, 16, 24, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 320, 512)


def draw(rng: random.Random, depthwise: float = 0.12, work: tuple[float, float] = (0, 6e11)) -> Row:
    """A layer whose largest tensor has 8 to 500 MB. ``work`` bounds its time, as 16-bit multiply-adds."""
    while True:
        rank, inputs = rng.choice((2, 3)), rng.choice(_CHANNELS)
        outputs = rng.choice((inputs, inputs, 2 * inputs, max(inputs // 2, 1), rng.choice(_CHANNELS)))
        groups, outputs = (inputs, inputs) if rng.random() < depthwise else (1, outputs)
        taps, stride = rng.choice([(3, 1)] * 8 + [(3, 2)] * 2 + [(1, 1), (2, 2), (5, 1)])
        sides = [
            rng.choice((rng.randint(3, 48) * 8, rng.randint(12, 400), 2 ** rng.randint(4, 9)))
            for _ in range(2)
        ]
        shape = [rng.choice((1, 1, 2, 4, 16, 64)), inputs, *[rng.randint(5, 96)] * (rank == 3), *sides]
        transposed = stride == 2 and rng.random() < 0.3
        dtype, tf32 = rng.choice(
            [("bfloat16", 1)] * 5 + [("float16", 1)] * 2 + [("float32", 1)] * 2 + [("float32", 0)]
        )
        pair = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        row = {
            "op": rng.choice(("conv", *GRADIENTS)),
            "dtype": dtype,
            "tf32": tf32,
            "channels_last": int(rng.random() < 0.4),
            "input": "x".join(map(str, shape)),
            "weight": "x".join(map(str, (*pair, *[taps] * rank))),
            "stride": stride,
            "padding": rng.choice((taps // 2, taps // 2, 0)) * (taps % 2),
            "groups": groups,
            "transposed": int(transposed),
        }
        call = call_of(row).stored
        largest = max(call.input.numel, math.prod(call.output_shape)) * call.input.itemsize
        slowness = 32 if groups > 1 else 1 if dtype != "float32" else 2 if tf32 else 8
        if 8e6 < largest < 5e8 and work[0] < call.work * slowness < work[1]:
            return row


def call_of(row: Mapping[str, Any]) -> Call:
    x, w = ([int(size) for size in row[name].split("x")] for name in ("input", "weight"))
    options: Row = {name: int(row[name]) for name in ("stride", "padding", "groups")}
    options |= {name: bool(int(row[name])) for name in ("channels_last", "transposed")}
    return conv_call(x, w, row["dtype"], gradient=GRADIENTS.get(row["op"]), **options)


def flags_of(row: Mapping[str, Any]) -> Flags:
    return Flags(conv_tf32=bool(int(row["tf32"])))


def planner_of(row: Mapping[str, Any]) -> Any:
    """For a row of the survey of tilings."""
    return planner(call_of(row), flags_of(row), Target(int(row["tier"]), int(row["shared_bytes"])))


def read(name: str) -> list[Row]:
    with open(DATA / name, newline="") as file:
        return list(csv.DictReader(file))


def written(path: Path, rows: Iterable[Row]) -> Iterator[Row]:
    """Each row is in the file as soon as it is made."""
    with open(path, "w", newline="", buffering=1) as file:
        writer = None
        for row in rows:
            if writer is None:
                writer = csv.DictWriter(file, list(row), lineterminator="\n")
                writer.writeheader()
            writer.writerow(row)
            yield row
