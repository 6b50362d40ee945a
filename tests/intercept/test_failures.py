"""The guard's own code fails. Each failure here is simulated."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import repro
from repro import CoverageWarning
from repro.intercept import routing
from repro.ops.conv.operation import CONVOLUTION
from tests.intercept.conftest import GPU
from tests.intercept.faults import faulty
from tests.intercept.test_guard import integers

PLACES = {
    "parts": (CONVOLUTION, "parts"),
    "validate": (CONVOLUTION, "validate"),
    "fit": (CONVOLUTION.native, "fit"),
    "plan": (routing, "plan_for"),
}


def plant(monkeypatch, place, error=RuntimeError):
    def fail(*_, **__):
        raise error("a simulated bug")

    monkeypatch.setattr(*PLACES[place], fail)


@pytest.mark.native
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("error", [RuntimeError, ValueError, KeyError])
def test_a_call_at_risk_raises(small_limit, monkeypatch, place, error):
    plant(monkeypatch, place, error)
    ran = []
    with faulty("_convolution", lambda *_: ran.append(1)), repro.guard():
        for x, w in (
            ((1, 8, 400), (8, 8, 3)),
            ((1, 1, 100), (64, 1, 1)),
        ):  # only the second's result is large
            with pytest.raises(RuntimeError, match=r"may compute this call .*a simulated bug") as raised:
                F.conv1d(integers(*x), integers(*w))
            assert isinstance(raised.value.__cause__, error)
    assert bool(ran) == (place == "validate" and error is ValueError)  # that says the call is invalid


def test_a_small_call_that_a_rule_forbids_raises(monkeypatch, any_hooks):
    plant(monkeypatch, "plan")
    stack = repro.stack(gpu="RTX 5090", cudnn="9.23.1", torch="2.13.0")
    with repro.ops.override(stack=stack), repro.guard(), pytest.raises(RuntimeError, match="simulated bug"):
        F.conv1d(integers(1, 2, 9), integers(2, 2, 3))


@pytest.mark.parametrize("place", ["parts", "validate", "plan"])
def test_a_small_call_goes_on_and_counts_as_unchecked(small_limit, monkeypatch, tmp_path, place):
    x, w = integers(1, 2, 9), integers(2, 2, 3)
    right = F.conv1d(x, w)
    plant(monkeypatch, place, KeyError)
    with repro.guard(), repro.audit(tmp_path) as audit, pytest.warns(CoverageWarning, match="simulated bug"):
        got = F.conv1d(x, w)
    assert torch.equal(got, right) and "simulated bug" in audit.unchecked[0].reason


def test_an_audit_alone_stops_no_call(small_limit, monkeypatch, tmp_path):
    plant(monkeypatch, "plan")
    x, w = integers(1, 8, 400), integers(8, 8, 3)
    with repro.audit(tmp_path) as audit, pytest.warns(CoverageWarning):
        F.conv1d(x, w)
    assert [each.large for each in audit.unchecked] == [False]


INVALID = {
    "channels": lambda x: F.conv2d(x, integers(4, 5, 3, 3)),
    "dtypes": lambda x: F.conv2d(x, integers(4, 3, 3, 3).double()),
    "bias": lambda x: F.conv2d(x, integers(4, 3, 3, 3), integers(5)),
    "stride": lambda x: F.conv2d(x, integers(4, 3, 3, 3), stride=0),
    "strides": lambda x: F.conv2d(x, integers(4, 3, 3, 3), stride=(1, 1, 1)),
    "padding": lambda x: F.conv2d(x, integers(4, 3, 3, 3), padding=-1),
    "product": lambda x: x.view(3, -1) @ x.new_empty(8100, 2, dtype=torch.float64),
    "softmax": lambda x: x.softmax(7),
    "scan": lambda x: x.cumsum(7),
    "pool": lambda x: F.max_pool2d(x, 2, padding=5),
}


@pytest.mark.parametrize("planted", [False, True])
def test_an_invalid_call_is_refused_by_torch(small_limit, any_hooks, monkeypatch, planted):
    def refusal(call):
        with pytest.raises((RuntimeError, IndexError)) as raised:
            call(x)
        return type(raised.value), str(raised.value)

    x = integers(1, 3, 90, 90)
    expected = {name: refusal(call) for name, call in INVALID.items()}
    if planted:
        plant(monkeypatch, "plan")
    with repro.guard(), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert {name: refusal(call) for name, call in INVALID.items()} == expected


def test_a_forecast_fails_only_where_the_guard_would(small_limit, monkeypatch):
    plant(monkeypatch, "parts")
    with torch.device("meta"), repro.forecast(GPU):
        with pytest.warns(CoverageWarning, match="simulated bug"):
            F.conv1d(torch.empty(1, 2, 9), torch.empty(2, 2, 3))
        with pytest.raises(RuntimeError, match="may compute this call"):
            F.conv1d(torch.empty(1, 8, 400), torch.empty(8, 8, 3))


def test_the_graph_pass_leaves_a_call_that_it_cannot_judge_to_the_hook(small_limit, monkeypatch):
    plant(monkeypatch, "parts")
    w = integers(8, 8, 3)
    small, large = integers(1, 8, 9), integers(1, 8, 400)
    compiled = torch.compile(F.conv1d, dynamic=False, options={"fx_graph_cache": False})
    with repro.guard():
        with pytest.warns(CoverageWarning, match="simulated bug"):
            got = compiled(small, w)
        with pytest.raises(RuntimeError, match="may compute this call"):
            compiled(large, w)
    assert torch.equal(got, F.conv1d(small, w))
