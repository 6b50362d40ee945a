"""The planners' constants, which tools/constants.py scales."""

import random
import statistics

import pytest
import torch

from repro.system import native
from tests.csrc.convolutions import Tuned, check_all_passes, placed
from tools import constants, layers

pytestmark = pytest.mark.native


RATIOS = constants.ratios(layers.read("constants.csv"))


def test_each_has_data():
    assert {name for name, _ in RATIOS} == set(native.load().scale_constants({}))


@pytest.mark.parametrize(("name", "change"), RATIOS)
def test_neither_half_nor_twice_its_value_is_clearly_faster(name, change):
    assert statistics.geometric_mean(RATIOS[name, change]) >= 0.985


def test_scaling_changes_a_plan_until_it_ends():
    source = torch.empty(100, 120, dtype=torch.uint8, device="meta").T

    def kernel():
        return native.load().copy_kernel(source, source.new_empty(source.shape))

    with constants.scaled(copy_least=0.5):
        assert kernel() == "tiles"
    assert kernel() == "elements"


@pytest.mark.parametrize(
    ("factors", "message"), [({"copy_huge": 1}, "no constant 'copy_huge'"), ({"copy_large": 0}, "0.5 to 2")]
)
def test_a_bad_factor_is_refused(factors, message):
    with pytest.raises(ValueError, match=message):
        native.load().scale_constants(factors)


@pytest.mark.parametrize("seed", range(3))
def test_they_change_no_result(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with constants.scaled(**{name: rng.choice([0.5, 2]) for name in native.load().scale_constants({})}):
        conv = Tuned((2, 128, 3, 6, 20), (128, 1, 3, 3, 3), padding=(1, 1, 1), groups=128)
        check_all_passes(conv, torch.float32, device, placed("channels-last", torch.float32, device))
        source = torch.randint(99, (3, 700, 333), device=device, dtype=torch.int16).transpose(1, 2)
        out = source.new_empty(source.shape)
        (torch.ops.repro_native.copy if device == "cuda" else native.load().emulate_copy)(source, out)
    assert all(conv.taken) and torch.equal(out, source)
