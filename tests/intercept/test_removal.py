"""What stays after ``remove()``, for how long, and for which threads."""

import contextlib
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import repro
from repro import ops
from repro.intercept import backward, hooks, routing
from repro.intercept.state import state
from repro.oracle.interpreter import Interpreter
from repro.records import Flags
from repro.runtime.settings import overrides
from tests.commands import environment
from tests.intercept.conftest import LIMIT, pretending
from tests.intercept.snapshot import thread_state
from tests.intercept.test_guard import integers


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(pretending()(function)).result()


def operands(device="cpu"):
    return (integers(*shape, device=device).requires_grad_() for shape in ((1, 8, 400), (8, 8, 3)))


def gradients_taken(guard):
    return sum(each.times for each in guard.reroutes if "gradient" in each.call)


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
    assert not backward.marks


@pytest.mark.parametrize("forward", ["leaves", "inner", "function", "checkpoint"])
def test_the_python_hooks_keep_a_graph_guarded_too(small_limit, any_hooks, forward):
    (x, w), guard = operands(), repro.guard()
    y = in_thread(lambda: FORWARDS[forward](x, w))
    guard.remove()
    y.sum().backward()
    assert gradients_taken(guard) == 2
    del y
    assert not backward.marks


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
    assert not backward.marks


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
    assert not backward.marks


@pytest.mark.native
def test_a_checkpoint_is_guarded_whichever_node_recomputes_it(small_limit, device):
    """The branch that runs first in the backward pass does not depend on the convolution."""
    (x, w), guard = operands(device), repro.guard()
    y, z = checkpoint(lambda x: (F.conv1d(x, w), x.sin()), x, use_reentrant=False)
    guard.remove()
    (y.sum() + z.sum()).backward()
    assert {each.times for each in guard.reroutes if each.call.startswith("conv1d")} == {2}


def test_a_call_in_place_on_a_view_stays_guarded(small_limit, any_hooks):
    a, b = integers(3, 5000).requires_grad_(), integers(5000, 4).requires_grad_()
    y = torch.zeros(2, 3, 4)
    with repro.guard() as guard:
        y[0].addmm_(a, b)
    before = len(guard.reroutes)
    y.sum().backward()
    assert len(guard.reroutes) == before + 2


def test_a_later_graph_on_the_same_inputs_is_left_alone(small_limit, any_hooks):
    x, w = operands()
    hidden = x * 2
    with repro.guard() as guard:
        guarded = F.conv1d(hidden, w)
    F.conv1d(hidden, w).sum().backward(retain_graph=True)
    assert not gradients_taken(guard)
    guarded.sum().backward()
    assert gradients_taken(guard) == 2


def test_a_parameter_s_node_does_not_keep_every_guard(small_limit, monkeypatch):
    monkeypatch.setattr(backward, "MAX_MARKS_ON_A_NODE", 3)
    x, w = operands()
    for _ in range(6):
        with repro.guard():
            y = F.conv1d(x, w)  # the last graph keeps the leaves' nodes alive for the next
    assert len(backward.marks) == 3
    del y
    assert not backward.marks


@pytest.mark.filterwarnings("error::repro.CoverageWarning")
@pytest.mark.parametrize("kernel_comes", ["before the guard", "under the guard", "after a guard"])
def test_an_operator_that_is_defined_later_is_hooked(small_limit, any_hooks, monkeypatch, kernel_comes):
    monkeypatch.setattr(hooks, "_RESCAN_SECONDS", 0)
    repro.guard().remove()
    library, name = torch.library.Library("late", "FRAGMENT"), f"double_{uuid.uuid4().hex}"
    library.define(f"{name}(Tensor x) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
    if kernel_comes == "after a guard":
        repro.guard().remove()
    if kernel_comes != "under the guard":
        library.impl(name, lambda x: x * 2, "CPU")
    with repro.guard():
        if kernel_comes == "under the guard":
            library.impl(name, lambda x: x * 2, "CPU")
            torch.ones(2, 2) @ torch.ones(2, 2)  # any hooked call finds it
        with pytest.raises(repro.CoverageWarning, match=name):
            getattr(torch.ops.late, name)(torch.ones(LIMIT))
    assert getattr(torch.ops.late, name)(torch.ones(LIMIT)).eq(2).all()


@pytest.mark.native
def test_idle_hooks_call_no_python():
    x, called = torch.randn(3, 9, requires_grad=True), []
    with repro.guard(verify=True):
        x.softmax(1)
    sys.setprofile(lambda frame, *_: called.append(frame.f_globals["__name__"]))
    try:
        (x.softmax(1) @ x.T).sum().backward()
    finally:
        sys.setprofile(None)
    assert called and not [name for name in called if name.startswith("repro")]


AT_EXIT = """
import threading, torch, repro

x = torch.randn(3, 9, requires_grad=True)
with repro.guard(verify=True):
    alive_at_exit = x.softmax(1)
threading.Thread(target=repro.ops.override(limit=64)(lambda: x @ x.T)).start()  # it ends as Python does
"""


def test_a_process_ends_cleanly_with_a_guarded_graph_and_a_thread():
    done = subprocess.run([sys.executable, "-c", AT_EXIT], env=environment(), capture_output=True, text=True)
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
    planned, plan_for = [], routing.plan_for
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
    before = overrides()

    def look():
        for _ in range(2):
            F.conv1d(x, w)
        return overrides().limit

    with repro.guard() as guard:
        assert overlapping(lambda: ops.override(limit=2**20), pretending, look) == [2**20, LIMIT]
        F.conv1d(x, w)
        with pretending(), ThreadPoolExecutor(1) as pool:
            assert pool.submit(look).result() == before.limit
            F.conv1d(x, w)  # a kind that the other thread has just left to torch
    assert overrides() is before and [each.times for each in guard.reroutes] == [3]


def test_an_override_reaches_the_backward_passes_of_its_thread(device):
    x, seen = torch.ones(2, device=device, requires_grad=True), []
    x.register_hook(lambda _: seen.append(overrides().limit))
    with pretending():
        x.sum().backward()
    x.sum().backward()
    assert seen == [LIMIT, overrides().limit]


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
    before = thread_state(), torch.autocast.__init__
    overlapping(context, context, lambda: None)
    assert (thread_state(), torch.autocast.__init__) == before


def test_a_forecast_does_not_change_the_autocast_of_another_thread():
    with repro.forecast(), ThreadPoolExecutor(1) as pool:
        torch.autocast("meta")
        with pytest.raises(RuntimeError):
            pool.submit(torch.autocast, "meta").result()
