"""Ctrl-C at any moment leaves torch as it was. A tracer raises it, at lines and calls that a seed picks."""

import os
import random
import sys
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F

import repro
from repro.intercept import hooks
from repro.intercept.state import state
from tests.intercept.snapshot import thread_state
from tests.intercept.test_guard import integers

POINTS = int(os.environ.get("REPRO_TEST_INTERRUPTS", 12))  # for each test; raise it for a thorough run
# One that lands in a finalizer is dropped by Python.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def traced(function, interrupt_at=None):
    """The places that it passes, in order. ``interrupt_at`` is a place, and which visit of it."""
    visits = defaultdict(int)

    def tracer(frame, event, _):
        if frame.f_code.co_filename == __file__ or event not in ("call", "line"):
            return tracer
        # No function can catch what comes before its first instruction, so that is for its caller to do.
        if event == "call" and frame.f_back.f_code.co_filename == __file__:
            return tracer
        place = frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno, event
        visits[place] += 1
        if (place, visits[place]) == interrupt_at:
            raise KeyboardInterrupt
        return tracer

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return visits


def interrupt_everywhere(function, check=lambda: None):
    """Half of the places are where a context is entered or left, since those are the likely leaks."""
    function()  # so that all is imported
    visits, rng, before, raised = traced(function), random.Random(0), thread_state(), 0
    edges = [place for place in visits if place[1] in ("__enter__", "__exit__") or "watcher" in place[0]]
    for places in (edges, list(visits)):
        for place in rng.sample(places, min(POINTS // 2, len(places))):
            at = place, rng.randint(1, visits[place])
            try:
                traced(function, at)
            except KeyboardInterrupt:
                raised += 1
                assert thread_state() == before, at  # while the traceback holds its frames
            assert thread_state() == before, at
            check()
    assert raised >= min(POINTS, len(visits)) // 3


@pytest.mark.parametrize(
    ("any_hooks", "watching"),
    [*(("as built", each) for each in ("audit", "verify", "guard", "fast")), ("python", "verify")],
    indirect=["any_hooks"],
)
def test_a_call_that_is_interrupted(small_limit, any_hooks, tmp_path, watching):
    x, w = integers(1, 2, 600).requires_grad_(), integers(2, 2, 3)
    right = F.conv1d(x, w)

    def step():
        for ledger in state.ledgers:
            ledger.done.clear()
        hooks.forget()  # so that no kind of call is settled
        F.conv1d(x, w)[..., :8].softmax(-1).sum().backward()

    options = {"verify": watching == "verify", "fast": watching == "fast"}
    with repro.audit(tmp_path) if watching == "audit" else repro.guard(**options):
        interrupt_everywhere(step)
        assert torch.equal(F.conv1d(x, w), right)


def test_repro_verify_that_is_interrupted_inside_the_user_s_own_modes():
    x = torch.randn(4, 6)
    y = x.softmax(1).sin()
    with torch.device("cpu"), torch.no_grad():
        interrupt_everywhere(lambda: repro.verify(lambda x: x.softmax(1).sin(), y, x))


@pytest.mark.native
@pytest.mark.parametrize("watching", ["audit", "guard"])
def test_entering_and_leaving_that_are_interrupted(small_limit, tmp_path, watching):
    x, w = integers(1, 2, 600), integers(2, 2, 3)

    def enter_and_leave():
        with repro.audit(tmp_path) if watching == "audit" else repro.guard(fast=True):
            pass

    def check():
        assert not state.watched
        with repro.guard() as guard:
            F.conv1d(x, w)
        assert guard.reroutes

    interrupt_everywhere(enter_and_leave, check)
