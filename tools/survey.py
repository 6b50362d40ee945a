"""Times random convolutions on this GPU.

python -m tools.survey tilings 657    # many tilings of each layer, for tools/fit_costs.py
python -m tools.survey calls 300      # torch, "native" and "auto", for the prior in repro/ops/conv/native.py
"""

from __future__ import annotations

import argparse
import functools
import itertools
import pkgutil
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from repro import ops
from repro.bench.measure import random_operands
from repro.bench.ways import as_a_user_calls
from repro.ops.conv.native import KERNEL
from repro.records import Args, Call
from repro.runtime import tuning
from repro.runtime.plan import Plan
from repro.runtime.planner import decide
from repro.system import timing
from repro.system.loaded import stack
from tools import layers
from tools.layers import Row

GPU = torch.device("cuda")
SHORTEST_MS = 0.1  # of torch's, in the survey of calls
TILINGS = 20  # of each layer


def operands(call: Call) -> Args:
    return random_operands(call, GPU)


def launch(call: Call, args: Args, choice: int) -> Callable[[], object]:
    plan = Plan("native", None, "", choice=choice, call=call)
    return functools.partial(KERNEL.run, Call(call.op, args), plan)


def _timed_tilings(row: Row, rng: random.Random) -> list[Row]:
    """Those that look best, and as many of the others."""
    call, found = layers.call_of(row), layers.planner_of(row)
    family = "gradient" if row["op"] == "conv_grad_weight" else "stencil"
    kernel = f"{family}_sm90" if row["tier"] == 2 else f"{family}_sm80"
    choices = [choice for choice in found.choices(64) if found.plan(choice)[0] == kernel]
    best, others = choices[: TILINGS // 2], choices[TILINGS // 2 :]
    args, rows = operands(call), []
    with layers.flags_of(row).applied(), ops.override(tier=row["tier"], shared_bytes=row["shared_bytes"]):
        for choice in best + rng.sample(others, min(TILINGS // 2, len(others))):
            run = launch(call, args, choice)
            run()
            ms = min(timing.sample(run, GPU) for _ in range(2))
            time.sleep(3 * ms / 1000)  # or the later tilings would meet a card at its power limit
            rows.append(row | {"tiling": found.tiling(choice), "ms": round(ms, 4)})
    return rows


def tilings(rng: random.Random) -> Iterator[list[Row]]:
    """An input gradient is the same kernel as a forward pass. One layer in six is timed as on an RTX card.

    One in three has so much arithmetic that the tensor cores bound it.
    """
    while True:
        row = layers.draw(rng, 0, rng.choice([(0, 6e11), (0, 6e11), (2e11, 1.5e12)]))
        row["op"] = "conv" if row["op"] == "conv_grad_input" else row["op"]
        row |= rng.choice([{"tier": 2, "shared_bytes": 0}] * 5 + [{"tier": 1, "shared_bytes": 99 * 1024}])
        if not row["transposed"] and (rows := _timed_tilings(row, rng)):
            yield rows


def calls(rng: random.Random) -> Iterator[list[Row]]:
    """As a user makes them, and so a gradient through autograd."""
    while True:
        row = layers.draw(rng)
        call, flags = layers.call_of(row), layers.flags_of(row)
        args, ours = operands(call), getattr(ops, call.stored.function)
        ways = {"torch": pkgutil.resolve_name(f"torch.nn.functional:{call.stored.function}")}
        ways |= {backend: functools.partial(ours, backend=backend) for backend in ("native", "auto")}
        with flags.applied():
            by_torch = as_a_user_calls(ways["torch"], [call], args)
            if min(timing.sample(by_torch, GPU, 3) for _ in range(2)) < SHORTEST_MS:
                continue
            tuning.renew_allowance()
            as_a_user_calls(ways["auto"], [call], args)()  # the first meeting, at which it is tuned
            runs = {name: as_a_user_calls(function, [call], args) for name, function in ways.items()}
            runs["native"]()
            times = timing.compare(
                {name: functools.partial(timing.sample, run, GPU) for name, run in runs.items()}, 3, budget=10
            )
            plan = decide(call, GPU)
        if times["torch"].least < SHORTEST_MS:  # the first samples can include a wait for the host
            continue
        yield [
            row
            | {name: round(each.least, 4) for name, each in times.items()}
            | {"auto_takes": plan.backend, "measured": int(bool(plan.measured))}
        ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("survey", choices=("tilings", "calls"))
    parser.add_argument("layers", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="by default, the survey's file in tools/data")
    args = parser.parse_args()
    found = itertools.islice(
        (tilings if args.survey == "tilings" else calls)(random.Random(args.seed)), args.layers
    )
    rows = list(
        layers.written(args.out or layers.DATA / f"{args.survey}.csv", itertools.chain.from_iterable(found))
    )
    print(f"{len(rows)} rows on {stack(GPU).gpu}")
    for way in ("native", "auto") if args.survey == "calls" else ():
        gains = [row["torch"] / row[way] for row in rows]
        print(
            f"{way}: {statistics.geometric_mean(gains):.2f} times torch's speed, "
            f"worst {min(gains):.2f}, {sum(gain < 0.95 for gain in gains)} under 0.95"
        )


if __name__ == "__main__":
    main()
