import pytest
import torch

from repro import ops
from repro.intercept import compiling, dispatcher
from repro.intercept.watching import state
from repro.system.loaded import Stack

GPU = Stack(torch="2.11.0", cudnn="9.19.0", gpu="a pretend H100", capability=(9, 0))
LIMIT = 4096


@pytest.fixture(autouse=True)
def _nothing_left_on():
    torch.manual_seed(0)
    yield
    assert not state.watched
    for each in (state.owed, state.verified, state.warned, state.settled, state.glanced):
        each.clear()
    compiling.uninstall()
    dispatcher.uninstall()


@pytest.fixture
def small_limit():
    """The rules take this machine for a GPU on which 4096 bytes are too many."""
    with ops.override(limit=LIMIT, stack=GPU):
        yield
