"""How results look as the last value of a cell, and what a slip in calling a public function says."""

import sys
import warnings
from dataclasses import replace

import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from torch import nn

import repro
from repro.cases import catalogue
from repro.display import GREEN, ORANGE, table
from repro.records import Result, Verdict
from repro.records.summary import Summary, Unchecked
from tests.results import HOSTILE, results


def shown(value):
    return DisplayFormatter().format(value)[0]


def test_each_result_opens_with_its_verdict_and_escapes_what_users_wrote(tmp_path):
    for verdict, value in results(tmp_path).items():
        forms = shown(value)
        assert forms["text/html"].partition("<b>")[2].startswith(verdict)
        assert HOSTILE not in forms["text/html"] and forms["text/plain"] == str(value)
        assert (HOSTILE in str(value)) <= ("&lt;img" in forms["text/html"])


@pytest.mark.parametrize(
    ("summary", "verdict", "is_green"),
    [
        (Summary(checked=3), "No fault. 3 kinds of call checked.", True),
        (Summary(checked=0), "Nothing was checked.", False),
        (
            Summary(checked=3, unchecked=(Unchecked("a", "b", "c", True),)),
            "No fault in what was checked.",
            False,
        ),
        (Summary(), "0 calls rerouted.", False),
    ],
)
def test_green_means_that_all_was_checked(summary, verdict, is_green):
    html = shown(summary)["text/html"]
    assert verdict in html and (GREEN in html) == is_green


def test_an_empty_check_or_a_model_of_a_fault_is_neither_green_nor_an_alarm():
    empty = torch.empty(0)
    models = [Result(catalogue.MODELS[0], verdict, "why") for verdict in Verdict]
    for value in (repro.verify(torch.neg, empty, empty), repro.compare(*[lambda x: x] * 2, empty), *models):
        html = shown(value)["text/html"]
        assert GREEN not in html and ORANGE not in html


def test_a_forecast_of_real_tensors_promises_no_memory():
    layer = nn.Conv1d(2, 2, 1)
    with repro.forecast() as forecast:
        layer(torch.ones(1, 2, 4))
    assert forecast.calls and forecast.fits is None
    assert all("fits" not in form and "not known" in form for form in shown(forecast).values())


def test_a_gpu_that_torch_cannot_use_is_named():
    html = shown(replace(repro.stack("cpu"), gpu="H100", gpu_error="the driver is too old"))["text/html"]
    assert "<b>H100, which torch cannot use" in html and ORANGE in html


def test_a_table_of_short_words_becomes_a_list_where_they_do_not_fit_a_phone():
    columns = ("layer", "pass", "difference", "rounding")
    assert "wide" in table(columns, [("Sequential.0 (Conv2d)", "backward", "0", "0.0001")])
    assert "wide" not in table(columns[:2], [("Sequential.0 (Conv2d)", "backward")])


def test_a_guard_names_the_options_that_were_changed():
    with repro.guard(verify=True, fuse=False) as guard:
        assert str(guard).startswith("repro.guard(verify=True, fuse=False) is on since ")


def test_a_check_draws_where_it_is_wrong():
    x = torch.ones(4, 10)
    result = x.neg()
    result[3] = 7
    html = shown(repro.verify(torch.neg, result, x))["text/html"]
    rows, columns = html.split("wrong values along dimension ")[1:]
    assert f"{ORANGE}00 50.00% 75.00%,{ORANGE}ff 75.00% 100.00%" in rows and f"{ORANGE}00" not in columns


@pytest.mark.parametrize("name", ["guard", "audit"])
def test_a_cell_that_runs_twice_says_so_and_can_be_undone(name, monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    cell, names = compile(f"it = repro.{name}()", "cell", "exec"), {"__name__": "__main__", "repro": repro}
    try:
        exec(cell, names)
        with pytest.warns(UserWarning, match=r"stays on beside this one.*active\(\).remove") as caught:
            exec(cell, names)
        assert caught[0].filename == "cell"
        names["it"].remove()
        assert "is off. Others that are on: 1" in shown(names["it"])["text/html"]
        assert [each.call for each in repro.active()] == [f"repro.{name}()"]
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # it has been mentioned
            exec(cell, names)
    finally:
        repro.active().remove()
    assert not repro.active() and "No guard or audit is on" in shown(repro.active())["text/html"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda net, x: repro.audit(net),
            r"takes no model or function, but got Sequential.*with repro.audit",
        ),
        (lambda net, x: repro.audit(net, x), "takes no model"),
        (lambda net, x: repro.audit(model=net), "takes no model"),
        (lambda net, x: repro.audit(x), "out is Tensor"),
        (lambda net, x: repro.guard(net.forward), "takes no model or function, but got forward"),
        (lambda net, x: repro.forecast(net, x), "with repro.forecast"),
        (lambda net, x: repro.stack(net), "describes a machine"),
        (lambda net, x: repro.explain(net, x), "Sequential has layers of its own.*forecast"),
        (lambda net, x: repro.explain(x), "op is Tensor"),
        (lambda net, x: repro.explain(torch.conv2d, x), r"^conv2d\(\) missing .* 'weight'"),
        (lambda net, x: repro.verify(torch.matmul, x, x), r"matmul\(\) missing"),
        (lambda net, x: repro.verify(net, net(x), x), "Sequential has layers of its own.*audit"),
    ],
)
def test_a_model_in_the_wrong_place_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1)), torch.ones(1, 2, 4))
    assert not repro.active()


def test_a_function_of_two_convolutions_is_explained():
    w = torch.ones(2, 2, 1)
    assert (
        repro.explain(lambda x: torch.conv1d(torch.conv1d(x, w), w), torch.ones(1, 2, 4)).backend == "torch"
    )


@pytest.mark.parametrize("wrap", [torch.nn.utils.parametrizations.weight_norm, torch.compile])
def test_a_wrapped_layer_is_still_one_layer(wrap):
    layer, x = torch.nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), torch.randn(1, 2, 8, 8)
    right = layer(x)
    assert repro.explain(wrapped := wrap(layer), x).backend == "torch"
    assert repro.verify(wrapped, right, x).ok and not repro.verify(wrapped, right + 0.1, x).ok
