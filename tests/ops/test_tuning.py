"""Choosing by measurement. The calls really run, but the times that they are said to take are set here.

On a CPU the parts that ask CUDA are replaced, so that it stands for a GPU.
"""

import json

import pytest
import torch
import torch.nn.functional as F

import repro
from repro import ops
from repro.ops.conv.operation import CONVOLUTION
from repro.runtime import native, planner, settings, tuning
from repro.runtime.native import Target
from repro.system.loaded import Stack

pytestmark = pytest.mark.native

A100 = Stack(torch="2.11.0", cudnn="9.19.0", gpu="a pretend A100", capability=(8, 0))


class Clock:
    def __init__(self):
        self.torch_ms, self.timed = 9.0, []

    def sample(self, way, device):
        """Of our plans, the second looks fastest."""
        way()
        choice = way.args[2].choice if way.args[1] == "native" else None
        self.timed.append(choice)
        return self.torch_ms if choice is None else 3.0 if choice // 16 == 1 else 4.0


@pytest.fixture
def clock(device, monkeypatch, tmp_path):
    if not native.binding.architectures():
        pytest.skip("built without CUDA")
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_allowance", tuning._Allowance())
    monkeypatch.setattr(tuning.timing, "sample", (made := Clock()).sample)
    monkeypatch.setattr(CONVOLUTION.native, "is_worth_timing", lambda *_: True)
    if device == "cpu":
        is_on = tuning.is_on
        monkeypatch.setattr(tuning, "is_on", lambda _, flags: is_on(torch.device("cuda"), flags))
        monkeypatch.setattr(tuning, "_is_capturing", lambda _: False)
        monkeypatch.setattr(tuning, "free_gpu_bytes", lambda _: 2**40)
        monkeypatch.setattr(planner, "stack", lambda _: A100)
        monkeypatch.setattr(native, "target", lambda *_: Target(1, 0))
    as_a_new_process()
    yield made
    as_a_new_process()


def as_a_new_process():
    settings.announce_change()


@pytest.fixture
def layer(device):
    return [torch.randint(-2, 3, shape, device=device).float() for shape in ((1, 8, 20, 40), (8, 8, 3, 3))]


def test_the_first_call_is_timed_once_and_changes_nothing(clock, layer, device):
    random_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before, state = [x.clone() for x in layer], random_state()
    assert repro.explain(repro.conv2d, *layer).measured is False and not clock.timed
    assert torch.equal(repro.conv2d(*layer), F.conv2d(*layer))
    found = repro.explain(repro.conv2d, *layer)
    assert (found.backend, found.choice // 16, found.measured) == ("native", 1, True)
    assert "3.00 times as fast; measured on this GPU" in str(found)
    assert None in clock.timed and len(set(clock.timed)) == 1 + tuning.PLANS
    assert all(map(torch.equal, (*layer, state), (*before, random_state())))
    clock.timed.clear()
    as_a_new_process()
    with repro.guard(fast=True) as guard:
        F.conv2d(*layer)
    assert [each.backend for each in guard.reroutes] == ["native"] and not clock.timed


def test_torch_keeps_a_call_unless_ours_is_clearly_faster(clock, layer):
    clock.torch_ms = 3.05
    with repro.guard(fast=True) as guard:
        F.conv2d(*layer)
    assert not guard.reroutes and "it was timed" in str(guard.summary())


def test_each_gradient_is_timed_by_itself(clock, layer):
    x, w = layer[0], layer[1].requires_grad_()
    clock.torch_ms = 1.0
    assert "Convolution" not in repro.conv2d(x, w).grad_fn.name()
    repro.conv2d(x, w).backward(torch.ones_like(F.conv2d(x, w)))
    assert repro.conv2d(x, w).grad_fn.name() == "ConvolutionBackward0"  # now that torch is known to win both


@pytest.mark.parametrize("native_pass", range(3))
def test_settled_passes_run_from_cpp_whoever_wins_each(clock, layer, native_pass):
    leaves = [x.requires_grad_() for x in layer]
    grad = torch.ones_like(F.conv2d(*leaves))
    clock.torch_ms = 9.0 if native_pass == 0 else 1.0
    for which, leaf in enumerate(leaves, 1):
        y = repro.conv2d(*leaves)
        clock.torch_ms = 9.0 if native_pass == which else 1.0
        y = repro.conv2d(*(x if x is leaf else x.detach() for x in leaves))
        torch.autograd.grad(y, leaf, grad)
    got, expected = repro.conv2d(*leaves), F.conv2d(*leaves)
    assert "ReproBackward" in got.grad_fn.name() and torch.equal(got, expected)
    for given in (grad, grad[:, :1].expand_as(grad)):
        mine, theirs = (torch.autograd.grad(y, leaves, given, retain_graph=True) for y in (got, expected))
        assert all(map(torch.equal, mine, theirs))


def test_a_forbidden_call_is_never_given_to_torch(clock, layer):
    with ops.override(limit=4096):
        repro.conv2d(*layer)
        found = repro.explain(repro.conv2d, *layer)
    assert (found.rule, found.choice // 16) == ("conv-size", 1) and None not in clock.timed


def test_where_runs_must_repeat_the_prior_decides(clock, layer, monkeypatch):
    repro.conv2d(*layer, backend="native")
    with repro.guard():
        F.conv2d(*layer)
    assert not clock.timed
    repro.conv2d(*layer)
    with ops.override(autotune=False):
        assert repro.explain(repro.conv2d, *layer).measured is False
    torch.use_deterministic_algorithms(True)
    try:
        assert "by the prior" in str(repro.explain(repro.conv2d, *layer))
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setenv("REPRO_AUTOTUNE", "0")
    assert repro.explain(repro.conv2d, *layer).measured is False


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff{",
        b"[]",
        *(
            json.dumps({"ms": ms}).encode()
            for ms in ({}, [], {"-1": 1}, {"x": 1}, {"3": "1"}, {"torch": 1}, {"3": 0})
        ),
    ],
)
def test_a_damaged_file_is_measured_again(clock, layer, tmp_path, damage):
    repro.conv2d(*layer)
    (file,) = tmp_path.rglob("*.json")
    whole = file.read_bytes()
    file.write_bytes(damage)
    as_a_new_process()
    assert torch.equal(repro.conv2d(*layer), F.conv2d(*layer)) and file.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_time(clock, layer, tmp_path):
    (tmp_path / "tuning").write_text("not a folder")
    repro.conv2d(*layer)
    count = len(clock.timed)
    repro.conv2d(*layer)
    assert count == len(clock.timed) > 0 and repro.explain(repro.conv2d, *layer).measured


def test_nothing_is_timed_when_memory_is_short(clock, layer, monkeypatch):
    monkeypatch.setattr(tuning, "free_gpu_bytes", lambda _: 2**20)
    assert torch.equal(repro.conv2d(*layer), F.conv2d(*layer)) and not clock.timed


@pytest.mark.parametrize("cause", ["capture", "allowance"])
def test_a_call_that_cannot_be_timed_now_is_timed_later(clock, layer, monkeypatch, cause):
    with repro.guard(fast=True):
        with monkeypatch.context() as patch:
            patch.setattr(
                *{
                    "capture": (tuning, "_is_capturing", lambda _: True),
                    "allowance": (tuning._allowance, "_left", -9),
                }[cause]
            )
            F.conv2d(*layer)
        assert not clock.timed
        F.conv2d(*layer)
    assert clock.timed


@pytest.mark.gpu
def test_a_real_measurement_waits_for_the_end_of_a_graph_capture(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(tuning, "_allowance", tuning._Allowance())
    x, w = (
        torch.randint(-1, 2, shape, device="cuda").half()
        for shape in ((2, 16, 47, 96, 96), (16, 16, 3, 3, 3))
    )
    expected = F.conv3d(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = repro.conv3d(x, w)
    graph.replay()
    assert torch.equal(y, expected) and not repro.explain(repro.conv3d, x, w).measured
    assert torch.equal(repro.conv3d(x, w), expected) and repro.explain(repro.conv3d, x, w).measured
