import warnings

import pytest
import torch

from repro import ops
from repro.intercept import backward, hooks
from repro.intercept.state import state
from repro.runtime import native
from repro.runtime.operation import operations
from repro.system.loaded import Stack
from repro.system.machines import stack

GPU = Stack(torch="2.11.0", cudnn="9.19.0", gpu="a pretend H100", capability=(9, 0))
LIMIT = 4096


@pytest.fixture(autouse=True)
def _nothing_left_on():
    torch.manual_seed(0)
    yield
    assert not state.watched
    state.warned.clear()
    backward.marks.clear()
    hooks.forget()


def pretending():
    """In this thread, the rules take this machine for a GPU on which 4096 bytes are too many."""
    return ops.override(limit=LIMIT, stack=GPU)


def large_from(least_bytes, monkeypatch):
    """In this thread, fast=True takes the layers of so many bytes, as it takes large ones on a GPU."""
    for operation in operations:
        if operation.native and operation.native.least_bytes:
            monkeypatch.setattr(operation.native, "least_bytes", least_bytes)
    return ops.override(stack=GPU)


@pytest.fixture
def small_limit():
    with pretending():
        yield


@pytest.fixture
def pretend_gpu():
    with ops.override(stack=stack(gpu="H100")):
        yield


@pytest.fixture(params=["as built", "python"])
def any_hooks(request, monkeypatch):
    """The hooks in C++, and those of an install with no compiler."""
    if request.param == "as built" or not native.binding.available():
        yield
        return
    backward.marks.clear()
    hooks.forget()  # the C++ hooks are idle from here on
    monkeypatch.setattr(hooks, "_installed", None)
    monkeypatch.setattr(native, "refusal", lambda device: "there is no native build")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield
    if hooks._installed:  # they stay while other threads exist, as under xdist
        hooks._installed.hooks.remove()
