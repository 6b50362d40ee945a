"""What decides with nothing measured, against the times of an H100 in tools/data."""

import statistics
from collections import defaultdict

import pytest
import torch

import repro
from repro.ops.conv.native import kind_that_wins
from tools import fit_costs, layers


@pytest.mark.native
@pytest.mark.parametrize(("lines", "backend"), [(8, "torch"), (64, "native")])
def test_torch_keeps_the_resampling_of_a_few_long_lines(lines, backend):
    x = torch.empty(1, lines, 2**24 // lines, device="meta")
    assert (
        repro.explain(repro.interpolate, x, scale_factor=2, stack=repro.stack(gpu="H100")).backend == backend
    )


def test_each_kind_of_the_prior_gains_and_few_of_its_calls_lose():
    h100, gains = repro.stack(gpu="H100"), defaultdict(list)
    for row in layers.read("calls.csv"):
        if kind := kind_that_wins(layers.call_of(row), h100, layers.flags_of(row)):
            gains[kind].append(float(row["torch"]) / float(row["native"]))
    assert len(gains) == 3 and all(statistics.geometric_mean(each) > 1.3 for each in gains.values())
    taken = [gain for each in gains.values() for gain in each]
    assert len(taken) > 100 and min(taken) > 0.8
    assert sum(gain < 0.95 for gain in taken) <= 0.03 * len(taken)


@pytest.mark.native
def test_the_planner_chooses_nearly_the_fastest_tiling():
    timed, coefficients = fit_costs.read_layers(), fit_costs.present()
    assert fit_costs.losses(timed, coefficients).mean() < 1.03
    assert fit_costs.losses(timed, coefficients, tried=5).mean() < 1.01
