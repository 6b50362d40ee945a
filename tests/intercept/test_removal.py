"""What stays after ``remove()``, for how long, and for which threads."""

import contextlib
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import repro
from repro import ops
from repro.intercept import routing
from repro.intercept.state import state
from repro.oracle.interpreter import Interpreter
from repro.records import Flags
from repro.runtime import plan
from tests.commands import environment
from tests.intercept.conftest import LIMIT, pretending
from tests.intercept.snapshot import changes_to_torch, thread_state
from tests.intercept.test_guard import integers


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(pretending()(function)).result()


def operands(device="cpu"):
    return (integers(*shape, device=device).requires_grad_() for shape in ((1, 8, 400), (8, 8, 3)))


def gradients_taken(guard):
    return sum(each.times for each in guard.reroutes if "gradient" in each.call)


@pytest.fixture(autouse=True)
def _no_earlier_graphs():
    """A compiled graph whose backward pass has never run keeps the graph pass."""
    if changes_to_torch():
        torch.compiler.reset()
        gc.collect()
        state.apply()


class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return F.conv1d(x.detach(), w.detach())

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return torch.nn.grad.conv1d_input(x.shape, w, grad), torch.nn.grad.conv1d_weight(x, w.shape, grad)


class WithSetup(WithContext):
    @staticmethod
    def forward(x, w):
        return F.conv1d(x.detach(), w.detach())

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


FORWARDS = {
    "leaves": F.conv1d,
    "inner": lambda x, w: F.conv1d(x * 2, w).relu(),
    "function": WithContext.apply,
    "function with setup": WithSetup.apply,
    "checkpoint": lambda x, w: checkpoint(lambda x: F.conv1d(x * 2, w), x, use_reentrant=True),
}


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("elsewhere", ["nothing", "forward", "remove", "backward"])
def test_a_graph_stays_guarded_for_as_long_as_it_lives(small_limit, device, forward, elsewhere):
    def run(step, function):
        return in_thread(function) if step == elsewhere else function()

    (x, w), guard = operands(device), repro.guard()
    y = run("forward", lambda: FORWARDS[forward](x, w))
    run("remove", guard.remove)
    run("backward", y.sum().backward)
    assert gradients_taken(guard) == 2
    del y
    assert not state.guarded_backward and not changes_to_torch()


@pytest.mark.parametrize("forward", ["leaves", "inner", "function", "checkpoint"])
def test_the_python_hooks_keep_a_graph_guarded_too(small_limit, any_hooks, forward):
    (x, w), guard = operands(), repro.guard()
    y = in_thread(lambda: FORWARDS[forward](x, w))
    guard.remove()
    y.sum().backward()
    assert gradients_taken(guard) == 2
    del y
    assert not state.guarded_backward


@pytest.mark.native
def test_the_graph_of_another_thread_with_the_same_numbers_is_left_alone(small_limit):
    (x, w), guard = operands(), repro.guard()
    guarded = in_thread(lambda: F.conv1d(x, w))
    guard.remove()
    other = in_thread(lambda: F.conv1d(x, w))
    assert other.grad_fn._sequence_nr() == guarded.grad_fn._sequence_nr()
    other.sum().backward()
    assert not gradients_taken(guard)
    guarded.sum().backward()
    assert gradients_taken(guard) == 2


def test_a_double_backward_stays_guarded_when_another_thread_has_removed_the_guard(small_limit, device):
    (x, w), guard = operands(device), repro.guard()
    y = F.conv1d(x, w)
    in_thread(guard.remove)
    [grad] = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
    del y
    before = sum(each.times for each in guard.reroutes)
    grad.square().sum().backward()
    assert sum(each.times for each in guard.reroutes) > before
    del grad
    assert not state.guarded_backward


def test_a_removed_verify_checks_only_its_own_graph(any_hooks):
    x = torch.randn(3, 9, requires_grad=True)
    with repro.guard(verify=True) as guard, repro.guard():
        y = x.softmax(1)
    checked = len(guard.ledger.checked)
    x.cos().sum().backward()
    assert len(guard.ledger.checked) == checked and not state.checking
    y.backward(torch.randn(3, 9))
    assert len(guard.ledger.checked) > checked
    del y
    assert not state.guarded_backward and not changes_to_torch()


ALONE = """
import threading, torch, repro
from tests.intercept.snapshot import changes_to_torch, is_hooked

x = torch.randn(3, 9, requires_grad=True)
with repro.guard(verify=True):
    y = x.softmax(1)
assert is_hooked()
y.sum().backward()
del y
assert not is_hooked() and not changes_to_torch()

guard = repro.guard()
thread = threading.Thread(target=guard.remove)
thread.start()
thread.join()
assert not is_hooked() and not changes_to_torch()

with repro.guard(verify=True):
    alive_at_exit = x.softmax(1)
threading.Thread(target=repro.ops.override(limit=64)(lambda: None)).start()  # it ends as Python does
"""


@pytest.mark.native
def test_the_hooks_leave_the_dispatcher():
    """In a process of its own, since they stay while other threads may be calling torch."""
    done = subprocess.run([sys.executable, "-c", ALONE], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.native
@pytest.mark.parametrize("inside_function", [False, True])
def test_a_rule_on_the_gradient_costs_training_no_planning(inside_function, monkeypatch):
    def forward(x):
        return checkpoint(norm, x, use_reentrant=True) if inside_function else norm(x)

    planned, on_call = [], routing.on_call
    monkeypatch.setattr(routing, "on_call", lambda *args: planned.append(args[0]) or on_call(*args))
    norm, x = torch.nn.BatchNorm2d(2).half(), torch.randn(1, 2, 256, 256).half().requires_grad_()
    with ops.override(stack=repro.stack(gpu="H100")):
        with repro.guard() as guard:
            for _ in range(3):
                forward(x * 2)
            y = forward(x * 2)
        assert planned.count("aten::native_batch_norm") == 1
        y.sum().backward()
    assert "batch-norm-half-sum" in {each.rule for each in guard.reroutes}


@pytest.mark.native
def test_a_call_that_a_rule_sends_to_a_native_kernel_takes_the_shortcut(small_limit, device, monkeypatch):
    planned, plan_for = [], plan.plan_for
    monkeypatch.setattr(routing, "plan_for", lambda *args, **kw: planned.append(1) or plan_for(*args, **kw))
    x = torch.randn(64, 80, device=device, requires_grad=True)
    expected = x.softmax(1)
    with repro.guard() as guard:
        x.softmax(1)
        y = x.softmax(1)
    assert len(planned) == 1 and [(each.backend, each.times) for each in guard.reroutes] == [("native", 2)]
    torch.testing.assert_close(y, expected)
    y.backward(expected.detach())
    assert any("softmax_backward" in each.call for each in guard.reroutes)


def overlapping(first, second, look):
    """Two threads enter, and leave in the same order. Gives what each sees while both are inside."""
    barrier, seen = threading.Barrier(2, timeout=30), {}

    def work(context, turn):
        with contextlib.ExitStack() as stack:
            for step in range(5):
                if step == turn:
                    stack.enter_context(context())
                elif step == 2:
                    seen[turn] = look()
                elif step == 3 + turn:
                    stack.close()
                barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (first, second), (0, 1)))
    return [seen[0], seen[1]]


def test_an_override_is_for_its_own_thread(any_hooks):
    x, w = integers(1, 8, 400), integers(8, 8, 3)
    before = ops.overrides()

    def look():
        for _ in range(2):
            F.conv1d(x, w)
        return ops.overrides().limit

    with repro.guard() as guard:
        assert overlapping(lambda: ops.override(limit=2**20), pretending, look) == [2**20, LIMIT]
        F.conv1d(x, w)
        with pretending(), ThreadPoolExecutor(1) as pool:
            assert pool.submit(look).result() == before.limit
            F.conv1d(x, w)  # a kind that the other thread has just left to torch
    assert ops.overrides() is before and [each.times for each in guard.reroutes] == [3]


def test_an_override_reaches_the_backward_passes_of_its_thread(device):
    x, seen = torch.ones(2, device=device, requires_grad=True), []
    x.register_hook(lambda _: seen.append(ops.overrides().limit))
    with pretending():
        x.sum().backward()
    x.sum().backward()
    assert seen == [LIMIT, ops.overrides().limit]


def test_flags_come_back_after_two_threads():
    before = Flags.current()
    overlapping(Flags(cudnn=False).applied, Flags(benchmark=True).applied, Flags.current)
    assert Flags.current() == before


def test_flags_come_back_exactly():
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("medium")
    try:
        with Flags().applied():
            assert not Flags.current().matmul_tf32
        assert torch.get_float32_matmul_precision() == "medium" and not torch.backends.cudnn.deterministic
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("context", [Interpreter, repro.forecast])
def test_two_threads_leave_nothing_on(context):
    before = thread_state()
    overlapping(context, context, lambda: None)
    assert thread_state() == before and not changes_to_torch()


def test_a_forecast_does_not_change_the_autocast_of_another_thread():
    with repro.forecast(), ThreadPoolExecutor(1) as pool:
        torch.autocast("meta")
        with pytest.raises(RuntimeError):
            pool.submit(torch.autocast, "meta").result()
