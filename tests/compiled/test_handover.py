"""Which graphs torch.compile leaves to fusion under fast=True."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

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


def test_such_a_graph_trains_as_in_eager_mode(device, by_inductor, monkeypatch):
    monkeypatch.setattr(handover, "_HOST_SECONDS", 1e-9)
    first, norm = nn.Conv2d(8, 8, 3).to(device), nn.BatchNorm2d(8).to(device)
    x, results = torch.randn(2, 8, 30, 30, device=device), []

    def net(x):
        with torch.autocast(device, torch.bfloat16):
            return nn.functional.dropout(norm(first(x)).relu()).float().square().mean()

    compiled = torch.compile(net)
    with fusing(device), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for function in (compiled, compiled, net):
            torch.manual_seed(0)
            results.append(torch.autograd.grad(function(x), [first.weight, norm.weight]))
    assert not by_inductor
    torch.testing.assert_close(results[1], results[2], rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("cause", ["small", "a memory budget", "fuse=False"])
def test_other_graphs_go_to_inductor(device, by_inductor, monkeypatch, cause):
    if cause != "small":
        monkeypatch.setattr(handover, "_HOST_SECONDS", 1e-9)
    budget = torch._functorch.config.patch(activation_memory_budget=0.5 if "budget" in cause else 1)
    with budget, fusing(device, fuse=cause != "fuse=False"):
        torch.compile(Net().to(device))(torch.randn(2, 8, 30, 30, device=device))
    assert len(by_inductor) == 2


def test_a_graph_with_a_checkpoint_goes_to_inductor(device, by_inductor, monkeypatch):
    monkeypatch.setattr(handover, "_HOST_SECONDS", 1e-9)
    conv, x = nn.Conv2d(8, 8, 3).to(device), torch.randn(2, 8, 30, 30, device=device)
    with fusing(device):
        torch.compile(lambda x: checkpoint(torch.sin, conv(x), use_reentrant=False))(x)
    assert len(by_inductor) == 1
