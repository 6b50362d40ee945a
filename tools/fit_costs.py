"""Fits the planners' coefficients to tools/data/tilings.csv. It needs the kernels' build, but no GPU.

python -m tools.fit_costs            # how well the present coefficients choose
python -m tools.fit_costs --write    # fit them, and rewrite csrc/conv/halo/coefficients.h

A fit starts from the present values, and stays near them where the data says little.
"""

from __future__ import annotations

import argparse
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tools import layers

HEADER = Path(__file__).parents[1] / "csrc/conv/halo/coefficients.h"
_ENTRY = re.compile(r"X\((\w+), ([\d.e+-]+)\)")
_CYCLES_PER_MS, _LAUNCH_MS = 1.7e6, 0.008
_STEP = 0.02  # of a coefficient's logarithm, for the derivatives
_PULL = 0.15  # toward the present values, which keeps those that the data says little about


class Layer:
    """The timed tilings of one call."""

    def __init__(self, rows: Sequence[layers.Row]) -> None:
        self.planner = layers.planner_of(rows[0])
        self.times = {row["tiling"]: float(row["ms"]) for row in rows}

    def log_times(self, coefficients: Any) -> tuple[Any, Any]:
        """As measured, and as estimated with each row of coefficients. A tiling that is gone is left out."""
        cycles = self.planner.estimates(list(self.times), coefficients.tolist())
        estimated = np.array(list(cycles.values())) / _CYCLES_PER_MS + _LAUNCH_MS
        return np.log([self.times[name] for name in cycles]), np.log(estimated)

    def errors(self, coefficients: Any) -> Any:
        """What counts is the order within a layer, above all among its fast tilings."""
        measured, estimated = self.log_times(coefficients)
        errors, weights = estimated - measured[:, None], np.exp(2 * (measured.min() - measured))
        return (errors - 0.8 * np.average(errors, 0, weights)) * np.sqrt(weights)[:, None]


def read_layers() -> list[Layer]:
    groups = itertools.groupby(layers.read("tilings.csv"), lambda row: list(row.values())[:-2])
    return [Layer(list(rows)) for _, rows in groups]


def present() -> Any:
    return np.array([float(value) for _, value in _ENTRY.findall(HEADER.read_text())])


def losses(timed: Sequence[Layer], coefficients: Any, tried: int = 1) -> Any:
    """For each layer, the time of the best of the tilings that look fastest, over that of the fastest."""
    pairs = (layer.log_times(coefficients[None]) for layer in timed)
    return np.exp(
        [
            measured[np.argsort(estimated[:, 0])[:tried]].min() - measured.min()
            for measured, estimated in pairs
        ]
    )


def fit(timed: Sequence[Layer], start: Any, rounds: int = 10) -> Any:
    """Damped Gauss-Newton steps on the logarithms, with less weight for outliers."""
    logs, identity = np.log(start), np.eye(len(start))
    for _ in range(rounds):
        errors = np.concatenate(
            [layer.errors(np.exp(logs + _STEP * np.vstack([0 * logs, identity]))) for layer in timed]
        )
        weights = 1 / np.sqrt(1 + np.abs(errors[:, :1]) / 0.05)
        slopes = np.vstack([(errors[:, 1:] - errors[:, :1]) / _STEP * weights, _PULL * identity])
        left = np.concatenate([(errors[:, :1] * weights)[:, 0], _PULL * (logs - np.log(start))])
        logs -= np.clip(0.7 * np.linalg.lstsq(slopes, left, rcond=None)[0], -0.4, 0.4)
    return np.exp(logs)


def report(label: str, timed: Sequence[Layer], coefficients: Any) -> None:
    first, five = losses(timed, coefficients), losses(timed, coefficients, 5)
    print(
        f"{label}: on {len(timed)} layers the first choice takes {first.mean():.3f} times the best time "
        f"(worst {first.max():.2f}), and the best of five {five.mean():.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--write", action="store_true")
    timed, write = read_layers(), parser.parse_args().write
    report("present", timed, present())
    if write:
        report("fitted to half of the layers, on the others", timed[1::2], fit(timed[::2], present()))
        fitted = fit(timed, present())
        report("fitted to all", timed, fitted)
        values = iter(fitted)
        HEADER.write_text(
            _ENTRY.sub(lambda entry: f"X({entry[1]}, {float(f'{next(values):.3g}'):g})", HEADER.read_text())
        )


if __name__ == "__main__":
    main()
