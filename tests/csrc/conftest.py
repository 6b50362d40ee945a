"""A `tier` fixture, for each family of tensor-core kernels."""

import pytest

from repro.system import native


@pytest.fixture(params=[1, 2], ids=["sm80", "sm90"])
def tier(request, device):
    if device == "cuda" and native.load().best_tier(0) < request.param:
        pytest.skip("this GPU lacks the tier")
    return request.param
