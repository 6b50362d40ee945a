"""Random programs under fusion, beside plain torch. REPRO_FUSED_PROGRAMS=N runs N of each kind."""

import os

import pytest

from tests.fusion import programs
from tests.fusion.conftest import fusing

pytestmark = pytest.mark.native
COUNT = int(os.environ.get("REPRO_FUSED_PROGRAMS", 8))


@pytest.mark.parametrize("first", range(0, COUNT, 8))
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("exact", [True, False], ids=["pointwise", "sums"])
def test_a_program_gives_torchs_results(device, exact, trains, first):
    seeds = (4 * seed + 2 * exact + trains for seed in range(first, first + 8))
    sizes = (2**19 if device == "cuda" and seed % 3 == 0 else 2**14 for seed in range(8))
    assert (
        sum(
            programs.check(seed, device, exact, trains, fusing, most)
            for seed, most in zip(seeds, sizes, strict=True)
        )
        > 0
    )
