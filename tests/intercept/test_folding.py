"""What a compiled graph folds into its convolutions under fast=True. Here all tensors count as large."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import repro
from repro import ops
from repro.ops.conv.operation import CONVOLUTION
from repro.ops.fused import folding
from repro.system import native
from tests.intercept.conftest import GPU

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("error::repro.WrongResultWarning")]


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    if not native.architectures():
        pytest.skip("built without CUDA")
    monkeypatch.setattr(folding, "LEAST_BYTES", 256)
    monkeypatch.setattr(CONVOLUTION.native, "faster_on", lambda *_: "any layer")
    with ops.override(stack=GPU), torch._inductor.config.patch(fx_graph_cache=False):
        yield
    torch.compiler.reset()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3) for _ in range(5))
        self.group, self.batch, self.instance = (
            nn.GroupNorm(2, 8),
            nn.BatchNorm2d(8),
            nn.InstanceNorm2d(8, affine=True),
        )
        for tensor in self.state_dict().values():
            tensor.copy_(tensor + torch.rand(tensor.shape) / 4)

    def forward(self, x, style):
        x = self.convs[0](F.pad(F.silu(self.group(x) * style), (2, 0, 1, 1)))
        x = self.convs[1](F.relu(self.batch(x)))
        x = self.convs[2](F.leaky_relu(self.instance(x), 0.2))
        seen = F.relu(self.batch(x))  # which is returned too, and so must be written
        return self.convs[3](seen), seen, self.convs[4](F.pad(x * x[:, :1], (1,) * 4, value=1.0))


def test_norms_activations_padding_and_biases_are_folded(device):
    net = Net().to(device, torch.float16).eval()
    x, style = torch.randn(2, 8, 14, 24, device=device).half(), torch.randn(2, 8, 1, 1, device=device).half()
    with torch.no_grad():
        compiled = torch.compile(net, fullgraph=True)
        with repro.guard(fast=True) as guard:
            got, (code,) = run_and_get_code(compiled, x, style)
            reroutes = guard.reroutes
            with repro.audit() as audit:
                audited = compiled(x, style)
        strides = [each.stride() for each in net(x, style)]
        exact = net.double()(x.double(), style.double())
    assert code.count("= torch.ops.repro.fused_convolution.default(") == 5
    assert sorted(each.reason.partition("with its ")[2] for each in reroutes if "conv" in each.call) == [
        "bias",
        "bias",
        "bias and norm and leaky_relu",
        "bias and norm and relu",
        "bias and padding and norm and silu",
    ]
    assert [each.stride() for each in got] == strides and audit.ok and audit.checked >= 4
    for mine, reference in zip((*got, *audited), exact * 2, strict=True):
        assert (mine - reference).norm() < 3e-3 * reference.norm()


def test_a_training_graph_keeps_its_convolutions(device):
    net = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3)).to(device)
    x = torch.randn(2, 8, 9, 20, device=device)
    with repro.guard(fast=True):
        _, (code,) = run_and_get_code(torch.compile(net, fullgraph=True), x)
    assert "repro.fused_convolution" not in code and code.count("extern_kernels.convolution(") == 2
