"""The audit judges every form of torch's fused and foreach optimizers, and finds a fault in each."""

import sys

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.utils._pytree import tree_leaves

import repro
from repro.intercept import hooks
from tests.intercept.faults import faulty
from tests.marks import slow

pytestmark = pytest.mark.filterwarnings("ignore::repro.WrongResultWarning")

FORMS = {
    "adam": (Adam, {}),
    "adam with all options": (Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
    "adamw": (AdamW, {"amsgrad": True, "weight_decay": 0.1}),
    "adamw with a tensor lr": (AdamW, {"lr": torch.tensor(0.1)}),
    "sgd": (SGD, {"maximize": True, "weight_decay": 0.1}),
    "sgd with dampening": (SGD, {"momentum": 0.9, "dampening": 0.3}),
    "sgd with nesterov": (SGD, {"momentum": 0.9, "nesterov": True, "lr": torch.tensor(0.1)}),
    "adagrad": (Adagrad, {"lr_decay": 0.1, "maximize": True, "weight_decay": 0.1}),
}


def train(form, device="cpu", dtype=torch.float32, how="fused", scaled=False, steps=3, overflows=(), **more):
    kind, options = FORMS[form]
    torch.manual_seed(0)
    weights = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in ((7, 9), ())]
    optimizer = kind(weights, **{"lr": 0.1, how: True} | options | more)
    scaler = torch.amp.GradScaler(device, 64.0, enabled=scaled)
    scaler.scale(weights[1])
    for step in range(steps):
        for x in weights:
            x.grad = torch.randn_like(x) * (torch.inf if step in overflows else 64 if scaled else 1)
        scaler.step(optimizer)
        scaler.update()


def unjudged(audit):
    return [each.reason for each in audit.unchecked if "_fused" in each.call or "_foreach" in each.call]


def spoil(position):
    def add_one(result, *args):
        tree_leaves(args[position])[0].detach().view(-1)[-1] += 1

    return add_one


def kernel_of(form):
    kind, options = FORMS[form]
    return f"_fused_{kind.__name__.lower()}_" + ".tensor_lr" * ("lr" in options)


@pytest.mark.parametrize("form", FORMS)
def test_a_right_step_is_judged_right(form, device, tmp_path):
    if device == "cuda" and form == "adagrad" and torch.__version__ < "2.13":
        pytest.skip("this torch's Adagrad is fused only on the CPU")
    for variant in ({}, {"dtype": torch.bfloat16}, {"scaled": True}):
        if device == "cpu" and "sgd" in form and "dtype" in variant:
            continue  # see the next test
        with repro.audit(tmp_path) as audit:
            train(form, device, **variant)
        assert audit.ok and not unjudged(audit), (variant, str(audit.summary()))


def test_fused_sgd_in_bfloat16_on_a_cpu_gets_the_verdict_that_it_deserves(tmp_path):
    """torch 2.11 and 2.13 update only the elements that do not fill a vector register."""
    weight = torch.ones(35, dtype=torch.bfloat16)
    weight.grad = weight.clone()
    with repro.audit(tmp_path) as audit:
        SGD([weight], 0.5, fused=True).step()
    assert audit.ok == bool((weight == 0.5).all()) and not unjudged(audit)


@pytest.mark.parametrize("how", ["fused", "foreach"])
def test_a_capturable_step_is_judged_right(how, device, monkeypatch, tmp_path):
    monkeypatch.setattr(
        sys.modules[Adam.__module__], "_get_capturable_supported_devices", lambda **_: [device]
    )
    with repro.audit(tmp_path) as audit:
        train("adamw", device, how=how, capturable=True, lr=torch.tensor(0.1, device=device))
    assert audit.ok and not unjudged(audit), str(audit.summary())


@pytest.mark.parametrize(
    "form", [each if each in ("adamw", "sgd with nesterov", "adagrad") else slow(each) for each in FORMS]
)
def test_a_fault_in_a_fused_step_is_found(form, tmp_path):
    variants = [(0, {}), (0, {"dtype": torch.bfloat16}), (1, {"scaled": True}), (2, {})]
    for position, variant in variants[: 3 if form == "sgd" else 4]:
        with faulty(kernel_of(form), spoil(position)), repro.audit(tmp_path) as audit:
            train(form, steps=1, **variant)
        assert audit.findings and all("_fused" in each.call for each in audit.findings), variant


@pytest.mark.parametrize("position", [0, 1], ids=["gradient", "found_inf"])
def test_a_fault_in_unscaling_is_found(position, tmp_path):
    with (
        faulty("_amp_foreach_non_finite_check_and_unscale_", spoil(position)),
        repro.audit(tmp_path) as audit,
    ):
        train("sgd", how="foreach", scaled=True, steps=1)
    assert [each for each in audit.findings if "unscale" in each.call]


def test_neither_a_skipped_step_nor_the_first_ends_the_checks(tmp_path):
    with repro.audit(tmp_path) as audit:
        train("adam", scaled=True, steps=1, overflows=[0])
    assert "a gradient scaler made it skip its step" in unjudged(audit)

    def from_the_second_step(result, *args):
        if args[5][0] > 1:
            spoil(0)(result, *args)

    with faulty("_fused_adam_", from_the_second_step), repro.audit(tmp_path) as audit:
        train("adam", scaled=True, overflows=[0])
    assert len(audit.findings) == 1


@pytest.mark.parametrize(
    "form, kernel",
    [
        ("adam with all options", "_foreach_maximum_.List"),
        ("adamw", "_foreach_addcdiv_.ScalarList"),
        ("sgd with dampening", "_foreach_add_.List"),
        ("adagrad", "_foreach_addcmul_.Scalar"),
    ],
)
def test_a_foreach_step_is_judged(form, kernel, device, tmp_path):
    with repro.audit(tmp_path) as audit:
        train(form, device, how="foreach")
    assert audit.ok and not unjudged(audit), str(audit.summary())
    hooks._installed and hooks._installed.scans.clear()  # without CUDA, only the planted kernel gets a hook
    with faulty(kernel, spoil(0)), repro.audit(tmp_path) as audit:
        train(form, how="foreach")
    assert [each for each in audit.findings if kernel.partition(".")[0] in each.call]
