import pytest
import torch

from repro import ops
from repro.intercept import hooks
from repro.intercept.state import state
from repro.intercept.watcher import apply_state
from repro.system.loaded import Stack

GPU = Stack(torch="2.11.0", cudnn="9.19.0", gpu="a pretend H100", capability=(9, 0))
LIMIT = 4096


def remove_idle_hooks():
    """They stay after a guard while other threads exist, as under xdist."""
    if hooks._installed:
        hooks._installed.remove()
    hooks._installed = None


@pytest.fixture(autouse=True)
def _nothing_left_on():
    torch.manual_seed(0)
    yield
    assert not state.watched
    state.warned.clear()
    state.guarded_backward = ()
    apply_state()


@pytest.fixture
def small_limit():
    """The rules take this machine for a GPU on which 4096 bytes are too many."""
    with ops.override(limit=LIMIT, stack=GPU):
        yield
