"""Times random calls with each constant of csrc/common/constants.h at half and at twice its value.

python -m tools.constants              # what tools/data/constants.csv says
python -m tools.constants --calls 120  # measure it anew on this GPU, with so many calls for each planner

A constant should move where a column shows a gain of more than the noise, which is about 1%.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch

from repro.system import native, timing
from tools import layers, survey
from tools.layers import Row

FACTORS = {"halved": 0.5, "doubled": 2.0}
Drawn = tuple[str, Callable[[], object]]  # a call's description, and the call


@contextlib.contextmanager
def scaled(**factors: float) -> Iterator[None]:
    native.load().scale_constants(factors)
    try:
        yield
    finally:
        native.load().scale_constants({})


def _size(rng: random.Random, least: int, most: int) -> int:
    """Evenly spread in its logarithm, and more often than not a round number."""
    size = round(math.exp(rng.uniform(math.log(least), math.log(most))))
    return size - size % rng.choice((1, 8, 64)) or size


def _gemm(rng: random.Random) -> Drawn | None:
    m, n, k = _size(rng, 64, 2**14), _size(rng, 1, 2**14), _size(rng, 64, 2**17)
    dtype, tier = rng.choice(
        [(torch.bfloat16, 2)] * 2 + [(torch.bfloat16, 1), (torch.float32, 2), (torch.float32, 0)]
    )
    if not (m * n * k < 1e12 / dtype.itemsize**3 and 1e6 < (m + n) * k < 1e8):
        return None
    a, b, out = (torch.randn(shape, dtype=dtype, device=survey.GPU) for shape in ((m, k), (n, k), (m, n)))
    run = functools.partial(torch.ops.repro_native.gemm, a, b.T, None, out, False, tier)
    return f"{m}x{n}x{k} {str(dtype).removeprefix('torch.')} tier {tier}", run


def _copy(rng: random.Random) -> Drawn | None:
    shape = [_size(rng, 2, 2**13) for _ in range(rng.randint(2, 6))]
    dims = rng.sample(range(len(shape)), len(shape))
    dtype = rng.choice((torch.uint8, torch.int16, torch.int16, torch.int32, torch.int64))
    if dims == sorted(dims) or not 4e6 < math.prod(shape) * dtype.itemsize < 1e9:
        return None
    source = torch.ones(shape, dtype=dtype, device=survey.GPU).permute(dims)
    run = functools.partial(torch.ops.repro_native.copy, source, source.new_empty(source.shape))
    return f"{'x'.join(map(str, shape))} to {''.join(map(str, dims))} of {dtype.itemsize} bytes", run


def _convolution(kernel: str, rng: random.Random) -> Drawn | None:
    row = layers.draw(rng, depthwise=kernel == "depthwise")
    if layers.planner_of(row | {"tier": -1, "shared_bytes": 0}).plan(0)[0] != kernel:
        return None
    call = layers.call_of(row)
    return " ".join(map(str, row.values())), survey.launch(call, survey.operands(call), 0)


PLANNERS: dict[str, Callable[[random.Random], Drawn | None]] = {
    "gemm": _gemm,
    "copy": _copy,
    "depthwise": functools.partial(_convolution, "depthwise"),
    "stem": functools.partial(_convolution, "stem"),
}


def _time(run: Callable[[], object], **factors: float) -> float:
    with scaled(**factors):
        run()
        return round(min(timing.sample(run, survey.GPU) for _ in range(2)), 4)


def measure(planners: Iterable[str], calls: int, rng: random.Random) -> Iterator[Row]:
    for planner in planners:
        names = [name for name in native.load().scale_constants({}) if name.startswith(planner)]
        for _ in range(calls):
            call, run = next(filter(None, iter(functools.partial(PLANNERS[planner], rng), False)))
            for name in names:
                times = {column: _time(run, **{name: factor}) for column, factor in FACTORS.items()}
                yield {"call": call, "constant": name, "ms": _time(run), **times}


def ratios(rows: Iterable[Row]) -> dict[tuple[str, str], list[float]]:
    """For each constant and column of FACTORS, each call's time over its present one."""
    found = defaultdict(list)
    for row in rows:
        for column in FACTORS:
            found[row["constant"], column].append(float(row[column]) / float(row["ms"]))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calls", type=int)
    parser.add_argument("--planner", choices=PLANNERS, action="append", help="measure only this one")
    options = parser.parse_args()
    if options.calls:
        planners = tuple(options.planner or PLANNERS)
        kept = [row for row in layers.read("constants.csv") if not row["constant"].startswith(planners)]
        rows = itertools.chain(kept, measure(planners, options.calls, random.Random(0)))
        list(layers.written(layers.DATA / "constants.csv", rows))
    print("time over the present one: geometric mean (least, most)")
    for (name, column), each in ratios(layers.read("constants.csv")).items():
        print(
            f"{name:20} {column:8} {statistics.geometric_mean(each):.3f} ({min(each):.2f}, {max(each):.2f})"
        )


if __name__ == "__main__":
    main()
