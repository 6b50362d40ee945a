"""Compiled models on two ranks. A check that ran a collective again would hang, or change the weights."""

import subprocess
import sys

import pytest

from tests.commands import environment

SCRIPT = """
import sys, torch, repro
from torch import nn
from torch.distributed import _functional_collectives as collectives, fsdp, init_device_mesh
from tests.compiled.planting import aten, scaled

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()

class Model(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x).tanh()).sin())

def mean(y):
    return collectives.all_reduce(y.detach().tanh(), "sum", torch.distributed.group.WORLD) / 2

def trained(compile):
    torch.manual_seed(0)
    model = Model(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 600))
    if sys.argv[1] == "ddp":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    else:
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    forward, optimizer = compile(model), torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.randn(3, 2, 5, 8)[:, rank]:
        (y := forward(x)).square().mean().backward()
        optimizer.step()
    return compile(mean)(y) + 0, [getattr(p, "to_local", p.detach)() for p in model.parameters()]

expected = trained(lambda f: f)
with scaled(aten.tanh.default, 1.1 if rank else 1), repro.guard() as guard:  # a fault on one rank only
    torch.testing.assert_close(trained(torch.compile), expected)
assert len(guard.findings) == 2 * rank and not guard.unchecked, guard.summary()
"""


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_fault_on_one_rank_is_mended(wrapper, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        script,
        wrapper,
    ]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
