import pytest
import torch

from repro.intercept.state import state


@pytest.fixture(autouse=True)
def _nothing_left_on():
    torch.manual_seed(0)
    yield
    assert not state.watched
    state.warned.clear()
