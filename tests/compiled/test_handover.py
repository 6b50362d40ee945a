"""Which graphs torch.compile leaves to fusion under fast=True."""

import pytest
import torch
from torch import nn

from repro.compiled import handover
from tests.fusion.conftest import fusing

pytestmark = pytest.mark.native


@pytest.fixture
def by_inductor(monkeypatch):
    """The graphs that Inductor gets. A stand-in runs them as they are, since only the choice is tested."""
    from torch._inductor import compile_fx

    graphs = []
    monkeypatch.setattr(
        compile_fx, "compile_fx", lambda graph, *_, **__: graphs.append(graph) or graph.forward
    )
    yield graphs
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3)

    def forward(self, x):
        x = self.conv(x).relu()
        torch._dynamo.graph_break()
        return x * 2 + 1


def test_a_graph_that_its_convolutions_bound_is_fused_while_the_guard_is_on(device, by_inductor, monkeypatch):
    monkeypatch.setattr(handover, "_HOST_SECONDS", 1e-9)
    net, x = Net().to(device), torch.randn(2, 8, 30, 30, device=device)
    compiled = torch.compile(net)
    with torch.no_grad():
        with fusing(device) as guard:
            got, _ = compiled(x), compiled(x)  # Dynamo asks for a tensor's memory as it traces
        assert not by_inductor and "relu, mul, add" in str(guard.summary())
        torch.testing.assert_close(got, compiled(x), rtol=1e-2, atol=1e-2)
    assert len(by_inductor) == 2


@pytest.mark.parametrize("cause", ["small", "training", "fuse=False"])
def test_other_graphs_go_to_inductor(device, by_inductor, monkeypatch, cause):
    if cause != "small":
        monkeypatch.setattr(handover, "_HOST_SECONDS", 1e-9)
    with torch.set_grad_enabled(cause == "training"), fusing(device, fuse=cause != "fuse=False"):
        torch.compile(Net().to(device))(torch.randn(2, 8, 30, 30, device=device))
    assert len(by_inductor) == 2
