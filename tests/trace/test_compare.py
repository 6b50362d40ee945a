"""``repro.compare``."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import repro
from repro.trace import recorder
from tests.intercept.faults import faulty
from tests.trace.test_nans import Apply


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.norm, self.middle = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), middle or nn.SiLU()
        self.last = nn.Conv2d(8, 4, 3)

    def forward(self, x):
        return self.last(self.middle(self.norm(self.first(x))))


def twins(middle, other=None, device="cpu"):
    a = Net(middle).to(device)
    b = copy.deepcopy(a)
    b.middle = other or b.middle
    return a, b, torch.randn(4, 3, 12, 12, device=device)


def test_rounding_is_no_difference_and_nothing_is_changed(device):
    a, b, x = twins(nn.SiLU(), Apply(lambda x: x * x.sigmoid()), device)
    before, random_state = copy.deepcopy(a.state_dict()), torch.get_rng_state()
    for other in (a, b, copy.deepcopy(a).bfloat16(), torch.autocast(device, torch.bfloat16)(lambda x: b(x))):
        comparison = repro.compare(a, other, x)
        assert comparison.same and comparison.first is None and not comparison.gaps, comparison
    torch.testing.assert_close(a.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and a.first.weight.grad is None


def test_a_port_with_another_formula_has_no_wrong_side(device):
    first = repro.compare(*twins(nn.SiLU(), Apply(lambda x: x * (1.7 * x).sigmoid()), device)).first
    assert first.layer.startswith("Net.middle") and (first.cause, first.wrong) == ("calls", None)


def test_another_argument_and_another_weight():
    first = repro.compare(*twins(nn.LeakyReLU(0.1), nn.LeakyReLU(0.2))).first
    assert (first.layer, first.cause, first.wrong) == ("Net.middle (LeakyReLU)", "arguments", None)
    assert first.call.startswith("leaky_relu") and "torch.ops.aten.leaky_relu" in first.script
    a, b, x = twins(None)
    b.last.weight.data = b.last.weight.data.flip(-1)
    first = repro.compare(a, b, x).first
    assert (first.layer, first.cause) == ("Net.last (Conv2d)", "inputs")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_layer_that_loses_the_precision(device, order):
    a, b, x = twins(Apply(lambda x: x + 300 - 300), None, device)
    models = {"a": a, "b": b.bfloat16()}
    first = repro.compare(*(models[name] for name in order), x).first
    assert (first.layer, first.cause, first.wrong) == (
        "Net.middle (Apply)",
        "rounding",
        "ab"[order.index("b")],
    )


def test_a_simulated_fault_of_a_gradient():
    def spoil(result, *_):
        result.numpy()[0] *= 2

    a, b, x = twins(Apply(lambda x: 2 * (2 * x).sigmoid() - 1), nn.Tanh())
    with faulty("tanh_backward", spoil):
        first = repro.compare(a, b, x).first
    assert (first.layer, first.backward, first.cause, first.wrong) == (
        "Net.middle (Tanh)",
        True,
        "kernel",
        "b",
    )
    assert first.call.startswith("tanh_backward") and "import torch" in first.script


def test_functions_with_any_results():
    x = torch.randn(5, 7)
    assert repro.compare(
        lambda x, dim: {"y": x.softmax(dim)}, lambda x, dim: F.softmax(x, dim), x, dim=1
    ).same
    assert not repro.compare(lambda x: x * 2, lambda x: x + x.detach(), x).same
    assert "in form" in repro.compare(torch.exp, lambda x: x.exp().T, x).first.evidence
    assert repro.compare(lambda x: x.relu_().argmax(1), lambda x: x.relu().argmax(1), x).same
    with pytest.raises(TypeError, match="b is Tensor"):
        repro.compare(torch.exp, x)
    with pytest.raises(ValueError, match="nothing to compare"):
        repro.compare(lambda: None, lambda: None)


@pytest.mark.slow
def test_a_compiled_model(device):
    a, b, x = twins(Apply(lambda x: x + 300 - 300), None, device)
    assert repro.compare(a, torch.compile(a), x).same
    a, b, x = twins(
        Apply(lambda x: (x + 300).to(x.dtype).bfloat16().to(x.dtype) - 300), nn.Identity(), device
    )
    first = repro.compare(torch.compile(b), a, x).first
    assert (first.layer, first.wrong) == ("Net.middle (Apply)", "b")
    a.middle = nn.Dropout()
    first = repro.compare(a, torch.compile(a), x).first
    assert (first.cause, first.wrong) == ("random", None)


class Memory:
    def __init__(self):
        self.rows = torch.ones(1, 4)


class Remembering(nn.Linear):
    def forward(self, x, memory):
        memory.rows = torch.cat([memory.rows, super().forward(x)])
        return memory.rows


def test_an_object_that_the_model_changes_is_copied_for_each_run():
    model, memory = Remembering(4, 4), Memory()
    assert repro.compare(model, copy.deepcopy(model).double(), torch.randn(2, 4), memory=memory).same
    assert memory.rows.shape == (1, 4)


def test_a_reentrant_checkpoint():
    a, b, x = twins(nn.Conv2d(8, 8, 1))
    b.middle.forward = lambda x: checkpoint(nn.Conv2d.forward, b.middle, x, use_reentrant=True)
    b.last.weight.grad = kept = torch.ones_like(b.last.weight)
    assert repro.compare(a, b, x).same
    assert b.last.weight.grad is kept and kept.eq(1).all() and b.middle.weight.grad is None


def test_the_random_state_of_numpy_and_python():
    def masked(x):
        return x * np.random.rand() * random.random()

    before = random.getstate()
    assert repro.compare(masked, masked, torch.ones(3)).same and random.getstate() == before


def test_a_side_that_does_not_repeat_itself_is_not_called_wrong():
    generator = torch.Generator()
    first = repro.compare(torch.neg, lambda x: torch.rand(3, generator=generator) - x, torch.ones(3)).first
    assert (first.cause, first.wrong) == ("random", None) and "b does not repeat" in first.evidence


def test_sides_that_are_closer_to_each_other_than_to_float64():
    x = torch.randn(999, generator=torch.Generator().manual_seed(0))
    assert repro.compare(lambda x: x + 3e4 - 3e4, lambda x: x + 3.1e4 - 3.1e4 + (x + 3e3 - 3e3 - x), x).same
    assert repro.compare(lambda x: x + 3e4 - 3e4, lambda x: x + 3 - 3, x).first.wrong == "a"


def test_an_overflow_is_named_before_a_loss_of_precision():
    model = nn.Sequential(Apply(lambda x: x + 99 - 99), Apply(lambda x: (x + 20).exp()), nn.Linear(8, 2))
    first = repro.compare(model, copy.deepcopy(model).half(), torch.randn(4, 8)).first
    assert (first.layer, first.call.split()[0], first.wrong) == ("Sequential.1 (Apply)", "exp", "b")
    assert "by a NaN or an infinity" in first.evidence


def test_calls_that_could_not_be_followed_are_a_gap(monkeypatch):
    monkeypatch.setattr(recorder, "_site", lambda *_: 1 / 0)
    comparison = repro.compare(torch.exp, torch.exp, torch.ones(3))
    assert "ZeroDivisionError" in comparison.gaps[0] and "Every fingerprint" not in comparison.headline


def test_a_port_that_declares_its_layers_in_another_order():
    class Port(nn.Module):
        def __init__(self, original):
            super().__init__()
            self.second, self.first = copy.deepcopy(original[1]), copy.deepcopy(original[0])

        def forward(self, x):
            return self.second(self.first(x))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    comparison = repro.compare(model, Port(model).bfloat16(), torch.randn(4, 8))
    assert comparison.same and not comparison.gaps
