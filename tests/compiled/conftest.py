import pytest
import torch

from tests.intercept.conftest import _nothing_left_on, pretend_gpu, small_limit  # noqa: F401


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    torch.compiler.reset()
