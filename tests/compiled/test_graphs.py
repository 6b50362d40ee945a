"""Compiled graphs: what the guard changes in them, and which of them the compiler's caches hand out."""

import contextlib
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import repro
from tests.commands import environment
from tests.intercept.test_guard import integers
from tests.marks import slow

LONG = 2**22 + 64


def test_the_user_s_own_indices_keep_their_bits(pretend_gpu, device):
    def indexed(x, v):
        at = (torch.arange(1000, device=device).float() * 0.7).long()
        put = torch.zeros(LONG, device=device).index_put((at,), v, accumulate=True)
        return put, x[at], torch.ops.aten._unsafe_index(x, [at]), x.index_add(0, at, v)

    x, v = torch.arange(LONG, device=device).float(), integers(1000, device=device)
    with repro.guard():
        got = torch.compile(indexed)(x, v)
    torch.testing.assert_close(got, indexed(x, v), rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", slow("bicubic")])
def test_an_interpolation_is_mended_beside_the_same_arithmetic_of_the_user(pretend_gpu, device, mode):
    """The exact result repeats with a period of 5 outputs. Any backend gets the same decomposition."""
    inputs = 2**23 if "nearest" in mode else LONG
    inputs += -inputs % 6

    def both(x):
        places = torch.arange(inputs // 6 * 5, device=device).float()
        at = (places * 1.2 if mode == "nearest" else (places + 0.5) * 1.2).long().clamp(max=inputs - 1)
        return F.interpolate(x, (1, len(places)), mode=mode), x.detach()[..., at]

    x = (torch.arange(inputs, device=device) % 6).float().view(1, 1, 1, -1).requires_grad_()
    with repro.guard():
        y, own = torch.compile(both, backend="aot_eager")(x)
    [grad] = torch.autograd.grad(y, x, y.detach())
    assert torch.equal(own, both(x)[1])
    for values, period in ((y, 5), (grad, 6)):
        rows = values.detach().view(-1, period)[1:-1]
        assert (rows - rows[0]).abs().max() < 1e-4


MODES = {None: contextlib.nullcontext, "plain": repro.guard, "fast": lambda: repro.guard(fast=True)}


def product(a, b):
    return a @ b


def hides_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function()
    return result, "repro::dispatched" in {event.name for event in profile.events()}


def step(forward, backward):
    """As in a new process. Whether each pass was guarded, and whether it came from AOTAutograd's cache."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    a, b = torch.ones(100, 100, requires_grad=True), torch.ones(100, 100, requires_grad=True)
    with MODES[forward]():
        y, first = hides_calls(lambda: torch.compile(product)(a, b))
    with MODES[backward]():
        _, second = hides_calls(lambda: y.backward(torch.ones(100, 100)))
    assert (a.grad == 100).all()
    return first, second, counters["aot_autograd"]["autograd_cache_hit"] > hits


@pytest.fixture
def empty_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))


def test_each_mode_finds_only_its_own_graphs_in_the_caches(small_limit, empty_caches):
    assert step(None, "plain") == (False, True, False)
    assert step(None, None) == (False, False, False)
    assert step("plain", None) == (True, True, False)
    assert step("fast", "plain") == (True, True, False)
    assert step("plain", "plain") == (True, True, True)
    assert step("fast", None) == (True, True, True)
    assert step(None, None) == (False, False, True)


def test_an_unrelated_graph_is_torch_s_own_while_a_backward_pass_is_owed(small_limit, empty_caches):
    torch.compiler.reset()
    a = torch.ones(100, 100, requires_grad=True)
    with repro.guard():
        y = torch.compile(product)(a, a.detach())
    assert not hides_calls(lambda: torch.compile(lambda a: a @ a)(a.detach()))[1]
    assert hides_calls(lambda: y.backward(torch.ones(100, 100)))[1]


def test_a_graph_of_fast_is_not_used_under_the_plain_guard():
    compiled_in = []

    def backend(graph, _):
        compiled_in.append(mode)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    for mode in (None, "fast", "fast", "plain", "plain", "fast"):
        with MODES[mode]():
            compiled(torch.ones(2))
    assert compiled_in == [None, "fast", "plain"]


@pytest.mark.parametrize("mode", ["plain", "fast"])
def test_a_guard_for_each_step_compiles_nothing_again(mode):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    inside, outside = (
        torch.compile(lambda x: x + 1, backend=backend),
        torch.compile(torch.sin, backend=backend),
    )
    for _ in range(3):
        with MODES[mode]():
            y = inside(torch.ones(2))
        outside(y)
    assert len(graphs) == 2


IN_A_NEW_PROCESS = """
import sys, torch, repro
from tests.intercept.conftest import pretending
from tests.compiled.test_graphs import hides_calls, product

a, first = torch.ones(100, 100), sys.argv[1]
with pretending():
    if first == "compile":
        torch.compile(product)(a, a)
    with repro.guard():
        assert first == "compile" or "torch._inductor.compile_fx" not in sys.modules
        assert hides_calls(lambda: torch.compile(product)(a, a))[1]
"""


@pytest.mark.parametrize("first", ["guard", slow("compile")])
def test_the_first_guard_may_come_before_or_after_the_compiler(first):
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, first]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_compilation_keeps_its_mode_when_another_thread_removes_the_guard(small_limit, empty_caches):
    def remove(_):
        thread = threading.Thread(target=guard.remove)
        thread.start()
        thread.join()

    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Removes(CustomGraphPass):
        __call__, uuid = staticmethod(remove), staticmethod(lambda: "removes")

    guard, a = repro.guard(), torch.ones(100, 100)
    compiled = torch.compile(lambda a: a @ a.T, options={"post_grad_custom_pre_pass": Removes()})
    assert hides_calls(lambda: compiled(a))[1] and not guard.active


WITHOUT_REPRO = """
import torch

def product(a, b):
    return a @ b

a, b = torch.ones(100, 100, requires_grad=True), torch.ones(100, 100, requires_grad=True)
torch.compile(product)(a, b).backward(torch.ones(100, 100))
assert (a.grad == 100).all()
print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.slow
def test_a_process_without_repro_can_use_the_same_caches(small_limit, empty_caches):
    for forward, backward in ((None, "plain"), ("plain", None), ("fast", "fast")):
        step(forward, backward)
    done = subprocess.run([sys.executable, "-c", WITHOUT_REPRO], env=environment(), capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_after_remove_the_keys_of_the_caches_are_torch_s_own(empty_caches):
    guarded = "import repro, torch\nwith repro.guard(): torch.compile(torch.t)(torch.ones(2, 2))"
    hits = [
        subprocess.check_output([sys.executable, "-c", first + WITHOUT_REPRO], env=environment())
        for first in (guarded, "")
    ]
    assert list(map(int, hits)) == [0, 1]
