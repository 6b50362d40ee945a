"""The interpreter stands in for a kernel that is being compiled, and must give its bits."""

import contextlib
import threading

import pytest
import torch
from torch.nn import functional as F

from repro.fusion import bytecode, compiler
from tests.fusion import programs
from tests.fusion.conftest import fusing, ours
from tests.fusion.test_programs import COUNT

pytestmark = pytest.mark.native


@contextlib.contextmanager
def kernels(*, ready):
    """Yields the kernels that were asked for. A plan asks until it has its own."""
    asked, waited, wait = [], set(), compiler.Function.wait

    def address(function):
        asked.append(function)
        return wait(function) if ready or function in waited else 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler.Function, "address", address)
        patch.setattr(compiler.Function, "wait", lambda function: waited.add(function) or wait(function))
        yield asked


def both_ways(device, run):
    """Returns how many kernels were interpreted first, and then ran compiled."""
    results = []
    for ready in (False, True):
        with kernels(ready=ready) as asked, fusing(device):
            results.append([x.detach().cpu() for x in run()])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    return len(asked)


@pytest.mark.parametrize("first", range(0, COUNT, 8))
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_a_random_program_has_the_same_bits_either_way(device, trains, first):
    def run(seed):
        most = 2**19 if device == "cuda" and seed % 3 == 0 else 2**14
        return lambda: programs.Program(10**6 + 2 * seed + trains, device, False, trains, most, True).run()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert sum(both_ways(device, run(seed)) for seed in range(first, first + 4)) > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_norms_and_their_gradients_have_the_same_bits_either_way(device, dtype, layout):
    x = torch.randn(3, 24, 44, 52, device=device).to(dtype, memory_format=layout).requires_grad_()
    weight = torch.randn(24, device=device, dtype=dtype, requires_grad=True)

    def run():
        running = [torch.ones(24, device=device, dtype=dtype) for _ in range(2)]
        y = F.gelu(F.batch_norm(ours(x), *running, weight, weight, True), approximate="tanh")
        y = F.normalize(F.silu(y), dim=1)
        return [y, *running, *torch.autograd.grad((y * x).sum(), (x, weight))]

    assert both_ways(device, run) > 0


def test_a_kernel_that_is_too_long_for_the_interpreter_is_compiled_at_once(device, monkeypatch):
    monkeypatch.setattr(bytecode, "code_of", lambda _: None)
    x = torch.randn(7, 37, device=device)
    with kernels(ready=False) as asked, fusing(device):
        y = (ours(x) * 3 - x.abs()).cpu()
    assert asked and torch.equal(y, (x * 3 - x.abs()).cpu())


@pytest.mark.gpu
def test_a_call_does_not_wait_for_the_compiler(monkeypatch, tmp_path):
    x, may_end, compile = torch.randn(11, 39, device="cuda"), threading.Event(), compiler.compile_for_gpu
    compiler.interpreter(x.device.index).wait()
    monkeypatch.setenv("REPRO_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "compile_for_gpu", lambda *args: may_end.wait(60) and compile(*args))
    with fusing("cuda"):
        y = ours(x).neg().neg().neg().abs().neg().cpu()
    was_compiled = (tmp_path / "fused").exists()
    may_end.set()
    assert not was_compiled and torch.equal(y, -x.abs().cpu())
