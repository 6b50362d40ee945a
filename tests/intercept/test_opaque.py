"""The audit tests another library's operator by running it again, and never calls it right."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import repro
from repro.oracle.reruns import SLICES, TWICE, WRITTEN

pytestmark = pytest.mark.filterwarnings("ignore::repro.WrongResultWarning")
LIMIT = 4096  # stands for 2^31
_numbers = itertools.count()


def operator(function, schema="(Tensor x) -> Tensor", name="kernel", mutates=()):
    """It counts its runs in ``runs``."""
    runs = []

    def kernel(*args):
        runs.append(args)
        return function(*args)

    made = torch.library.custom_op(
        f"opaque{next(_numbers)}::{name}", kernel, mutates_args=mutates, schema=schema
    )
    made.runs = runs
    return made


class Layer(nn.Module):
    def forward(self, function, *args):
        return function(*args)


@pytest.fixture
def audited(tmp_path):
    """The call's findings, or else why it is unchecked."""

    def run(function, *args, **options):
        with repro.audit(tmp_path, **options) as audit:
            run.result = Layer()(function, *args)
        entries = [x for x in (*audit.findings, *audit.unchecked) if "kernel" in x.call or "all_" in x.call]
        assert [each.layer for each in entries] == ["Layer"], str(audit.summary())
        assert bool(audit.findings) != any(kind[0].startswith("opaque") for kind in audit.ledger.unchecked)
        return f"wrong: {entries[0].evidence}" if audit.findings else entries[0].reason

    return run


def far_end(x):
    y = (x * 2).contiguous()
    y.view(-1)[LIMIT:] = 0
    return y


def last_value(x):
    y = x.softmax(-1)
    y.view(-1)[-1] += x.numel() > LIMIT
    return y


def wraps_around(x):
    return x.flatten()[torch.arange(x.numel(), device=x.device) % LIMIT].view(x.shape)


def no_tail(x, dtype=None):
    y = torch.empty_like(x, dtype=dtype)
    y[:-1] = x[:-1]
    return y


def races(x):
    y = x * 2
    y.view(-1)[-1] += next(_numbers) % 5 * 9 * (x.numel() > LIMIT)
    return y


FAULTS = {
    "far end": (far_end, SLICES),
    "last value": (last_value, SLICES),
    "wraps around": (wraps_around, SLICES),
    "no tail": (no_tail, WRITTEN),
    "no tail of integers": (lambda x: no_tail(x, torch.int32), WRITTEN),
    "adds to fresh memory": (lambda x: x.new_empty(x.shape).add_(x), WRITTEN),
    "races": (races, TWICE),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_test(name, audited, device):
    function, test = FAULTS[name]
    for shape, dtype in (((300, 30), torch.float32), ((2, 1500, 3), torch.bfloat16)):
        x = torch.randn(shape, device=device, dtype=dtype)
        assert audited(operator(function), x).startswith(f'wrong: it fails the test "{test}"')


_order = np.random.default_rng(0)


def in_any_order(x):
    """As atomics would sum terms that cancel."""
    terms = (x - x.mean(0))[_order.permutation(len(x))]
    return terms.view(10, -1, x.shape[1]).sum(1).sum(0)


def whole_tiles(x):
    torch._check(len(x) % 128 == 0)
    return x[:, :1] * x.flip(1)


RIGHT = {  # with whether an axis can be cut
    "elementwise": (torch.sin, True),
    "rows": (lambda x: x.softmax(1), True),
    "columns": (lambda x: x.cumsum(0), True),
    "whole tiles": (whole_tiles, True),
    "transposes": (lambda x: x.T.contiguous(), True),
    "own scratch": (lambda x: torch.empty_like(x).copy_(x).t_().mul_(torch.tensor(1.0).add_(1)).t_(), True),
    "by the largest": (lambda x: x / x.abs().max(), False),
    "by the size": (lambda x: x / x.numel(), False),
    "by position": (lambda x: x * torch.arange(x.numel()).view(x.shape), False),
    "slightly by position": (lambda x: (x * (1 + torch.arange(len(x))[:, None] * 1e-4)).bfloat16(), True),
    "without outliers": (lambda x: x * (x.abs() < 3.5 * x.std()), None),
    "atomics": (in_any_order, None),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_operator_stays_unchecked_with_what_was_tested(name, audited):
    (function, has_axis), x = RIGHT[name], torch.randn(640, 12)
    given, state = x.clone(), torch.get_rng_state()
    reason = audited(operator(function), given)
    assert f"passed only these tests: {TWICE}, {WRITTEN}" in reason
    assert has_axis in (None, SLICES in reason)
    assert name == "atomics" or torch.equal(audited.result, function(x))
    assert torch.equal(given, x) and torch.equal(state, torch.get_rng_state())


def test_an_operator_in_place_changes_its_tensor_once(audited):
    def add(x, y):
        x.add_(y)[LIMIT:] = 0

    made = operator(add, "(Tensor(a!) x, Tensor y) -> ()", mutates=["x"])
    x, y = torch.ones(LIMIT), torch.randn(LIMIT)
    assert SLICES in audited(made, x, y) and torch.equal(x, y + 1)
    assert audited(made, torch.ones(2 * LIMIT), torch.randn(2 * LIMIT)).startswith("wrong")


def test_it_runs_again_under_the_models_autocast(audited):
    with torch.autocast("cpu"):
        assert "passed" in audited(
            operator(lambda x: (x @ x[:0].new_ones(30, 9)).float()), torch.randn(300, 30)
        )


def test_a_first_call_on_zeros_does_not_end_the_tests_and_every_repeats_them(audited):
    made, x = operator(far_end), torch.randn(300, 30)
    assert audited(lambda: (made(x * 0), made(x))).startswith("wrong")
    made = operator(lambda x: far_end(x) if x[0, 0] == 7 else x * 2)
    assert audited(lambda: (made(x), made(x.index_fill(0, torch.tensor(0), 7))), every=1).startswith("wrong")


def test_a_kernel_of_the_older_interface_is_tested_too(audited):
    library = torch.library.Library("opaque", "FRAGMENT")
    library.define("kernel(Tensor x) -> Tensor")
    library.impl("kernel", no_tail, "CPU")
    assert audited(torch.ops.opaque.kernel, torch.randn(50)).startswith("wrong")


def test_torchvision_raises_no_alarm(tmp_path, device):
    ops = pytest.importorskip("torchvision.ops")
    x, corners = (
        torch.randn(2, 4, 16, 16, device=device, requires_grad=True),
        torch.rand(40, 2, device=device) * 8,
    )
    boxes, weight = torch.cat([corners, corners + 5], 1), torch.randn(4, 4, 1, 1, device=device)
    with repro.audit(tmp_path) as audit:
        ops.nms(boxes, corners[:, 0], 0.5)
        for pool in (ops.roi_align, ops.roi_pool, ops.ps_roi_align, ops.ps_roi_pool):
            pool(x, [boxes, boxes], 2).sum().backward()
        ops.deform_conv2d(x, x[:, :2].detach(), weight).square().sum().backward()
    reasons = [each.reason for each in audit.unchecked if "torchvision" in each.call]
    assert audit.ok and len(reasons) > 8 and all("passed" in each for each in reasons), str(audit.summary())


NEVER_AGAIN = {
    "torch's generator": lambda: (operator(lambda x: x * torch.rand_like(x)),),
    "numpy's generator": lambda: (operator(lambda x: x * np.random.rand()),),
    "Python's generator": lambda: (operator(lambda x: x * random.random()),),
    "a seed": lambda: (operator(lambda x, seed: x * seed, "(Tensor x, int seed) -> Tensor"), 3),
    "an address": lambda: (
        operator(lambda x, at: x * 2, "(Tensor x, Tensor at) -> Tensor"),
        torch.tensor(2**46),
    ),
    "a collective": lambda: (operator(torch.sin, name="all_reduce"),),
}


@pytest.mark.parametrize("name", NEVER_AGAIN)
def test_what_may_have_side_effects_runs_once(name, audited):
    made, *args = NEVER_AGAIN[name]()
    assert "may" in audited(made, torch.randn(300, 30), *args) and len(made.runs) == 1


def test_nothing_runs_again_in_a_process_group_or_without_outputs(audited, monkeypatch, tmp_path):
    made = operator(lambda x: None, "(Tensor x) -> ()")
    with repro.audit(tmp_path):
        made(torch.ones(3))
    assert len(made.runs) == 1
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    made = operator(torch.sin)
    assert "collective" in audited(made, torch.ones(3)) and len(made.runs) == 1


def test_hidden_tensors_and_generators_move_once(audited):
    total, generator, x = torch.zeros(()), torch.Generator().manual_seed(0), torch.randn(300, 30)
    assert "changes a tensor" in audited(operator(lambda x: x * total.add_(1)), x) and total == 1
    assert "random" in audited(operator(lambda x: x * torch.rand((), generator=generator)), x)
    given = x.clone()
    assert "changes a tensor" in audited(
        operator(lambda x: torch.tensor(np.exp2(x.numpy(), out=x.numpy()))), given
    )
    torch.testing.assert_close(given, x.exp2())


@pytest.mark.parametrize("rate", [0.5, 0.002])
def test_an_unseen_generator_is_no_fault(rate, audited):
    numbers = np.random.default_rng(0)
    made = operator(lambda x: x * torch.from_numpy(numbers.random(x.shape) > rate))
    assert "may be random" in audited(made, torch.randn(300, 30))


def test_no_slice_is_given_beside_a_size_or_an_index(audited):
    x = torch.randn(300, 30)
    for kind, more in (("int", 300), ("Tensor", torch.arange(300))):
        made = operator(lambda x, _: x * 2, f"(Tensor x, {kind} n) -> Tensor")
        assert SLICES not in audited(made, x, more) and {args[0].shape for args in made.runs} == {x.shape}


def test_a_rerun_that_fails_leaves_the_call_unjudged(audited):
    def once(x):
        if len(made.runs) > 1:
            raise torch.OutOfMemoryError("simulated")
        return x * 2

    made = operator(once)
    assert "simulated" in audited(made, torch.ones(3))
    assert audited.result.tolist() == [2, 2, 2]
