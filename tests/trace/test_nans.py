"""``repro.audit(nan=True)``."""

import json
import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import repro
from repro.trace import following, nans
from tests.commands import command
from tests.intercept.faults import faulty


@pytest.fixture(params=["at once", "in batches"])
def watch(request, tmp_path, monkeypatch):
    """The findings of a function. A GPU hands the ranges over in batches, so the CPU does that too."""
    if request.param == "in batches":
        monkeypatch.setattr(following, "QUEUES_ON_CPU", True)
        monkeypatch.setattr(nans, "LIMITS", nans.Limits(calls=16, skipped_bytes=0))

    def findings(function, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", repro.WrongResultWarning)
            warnings.simplefilter("error", repro.CoverageWarning)
            with repro.audit(tmp_path, nan=True, **options) as audit:
                audit.ledger.is_due = lambda *_: False  # the other checks have their own tests
                function()
        return audit.findings

    return findings


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def model_with(function, device="cpu"):
    return nn.Sequential(nn.Linear(8, 8), Apply(function), nn.Linear(8, 2)).to(device)


def train(model, steps=4, scaler=None, optimizer=None, each=lambda step: None, dtype=None):
    device = next(model.parameters()).device
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), foreach=True)
    scaler = scaler or torch.amp.GradScaler(device.type, enabled=False)
    for step in range(steps):
        each(step)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = model(torch.randn(4, 8, device=device).to(model[0].weight.dtype)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def test_the_step_layer_call_and_line(watch, device):
    shift = [9.0]
    model = model_with(lambda x: (x + shift[0]).log(), device)
    [found] = watch(lambda: train(model, each=lambda step: shift.__setitem__(0, 9.0 if step < 2 else -9.0)))
    assert (found.step, found.layer, found.backward) == (2, "Sequential.1 (Apply)", False)
    assert found.call.startswith("log float32") and found.blame == "mathematics"
    assert found.line == f"{__file__}:{model[1].function.__code__.co_firstlineno}"
    assert "input is from -" in found.evidence


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x: checkpoint(f, x, use_reentrant=False)])
def test_a_gradient_names_the_forward_line(watch, device, wrap):
    def root(x):
        return (x * 0).sqrt()

    [found] = watch(lambda: train(model_with(wrap(root), device)))
    assert (found.step, found.layer, found.backward) == (0, "Sequential.1 (Apply)", True)
    assert found.line.endswith(f":{root.__code__.co_firstlineno + 1}") and found.blame == "mathematics"


@pytest.mark.parametrize(
    ("function", "call", "blame"),
    [
        (lambda x: (x.half() + 20).exp(), "exp", "range"),
        (lambda x: (x + 2000).exp(), "exp", "range"),
        (lambda x: (x + 1e6).half(), "_to_copy", "range"),
        (lambda x: (x + 300).half() @ (x + 300).half().T, "matmul", "range"),
        (lambda x: x / (x - x), "div", "mathematics"),
        (lambda x: x.abs().neg().sqrt_(), "sqrt_", "mathematics"),
        (lambda x: x.masked_fill(x < 99, -math.inf).softmax(1), "_softmax", "mathematics"),
        (lambda x: (x * 0).log() * 0, "log", "mathematics"),
    ],
)
def test_the_blame(watch, device, function, call, blame):
    x = torch.randn(4, 8, device=device)
    [found] = watch(lambda: function(x))
    assert (found.call.split()[0].partition(".")[0], found.blame) == (call, blame)


def test_a_simulated_fault_of_a_kernel(watch):
    with faulty("_softmax", lambda result, *_: result.numpy().__setitem__((0, 0), math.nan)):
        [found] = watch(lambda: train(model_with(lambda x: x.softmax(1))))
    assert found.blame == "kernel" and found.call.startswith("_softmax")


def test_one_that_came_with_the_data(watch):
    x = torch.randn(4, 8)
    x[1, 1] = math.nan
    [found] = watch(lambda: model_with(F.relu)(x).sum().backward())
    assert (found.blame, found.layer) == ("input", "Sequential.0 (Linear)")


def test_one_that_the_optimizer_makes(watch, device):
    model = model_with(lambda x: x * 0, device).half()  # eps is 0 in float16
    [found] = watch(lambda: train(model))
    assert (found.step, found.layer, found.blame) == (0, "AdamW.step", "mathematics")


MASK = torch.full((4, 8), -math.inf).triu(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + MASK.to(x.device)).softmax(1),
        lambda x: x.masked_fill(MASK.to(x.device) < 0, -math.inf).log_softmax(1).exp(),
        lambda x: (x + (MASK == 0).float().log().to(x.device)).softmax(1),
        lambda x: x + torch.where(x > 0, x.detach().log(), 0),
        lambda x: x * (x.detach() / 0).nan_to_num(0, 1, 1),
        lambda x: (x.log(), x)[1],
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, MASK[:, :4].to(x.device))[0, 0],
    ],
)
def test_what_does_no_harm(watch, device, function):
    assert watch(lambda: train(model_with(function, device), steps=3)) == []


def test_a_harmless_one_does_not_hide_the_next(watch):
    [found] = watch(lambda: train(model_with(lambda x: (x + x.detach().log().nan_to_num(0) - 99).sqrt())))
    assert found.call.startswith("sqrt")


@pytest.mark.parametrize("fused", [False, True])
def test_steps_that_a_scaler_skips(watch, device, fused):
    model, scaler = model_with(F.relu, device), torch.amp.GradScaler(device, init_scale=2.0**24)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    assert watch(lambda: train(model, 10, scaler, optimizer, dtype=torch.float16)) == []
    assert scaler.get_scale() < 2**22


def test_a_scaler_mends_neither_a_loss_nor_the_mathematics(watch):
    def late(x):
        return (x - 99 * (now[0] == 3)).add(9).log()

    now, scaler = [0], torch.amp.GradScaler("cpu", init_scale=2.0**24)
    [found] = watch(
        lambda: train(model_with(late), 5, scaler, None, lambda n: now.insert(0, n), torch.float16)
    )
    assert (found.step, found.backward) == (3, False)
    [found] = watch(lambda: train(model_with(lambda x: (x * 0).sqrt()), 21, torch.amp.GradScaler("cpu")))
    assert found.backward and found.blame == "mathematics"


def test_with_no_optimizer_each_run_of_the_model_is_a_step(watch):
    model = model_with(lambda x: (x + 50).sqrt())

    @torch.inference_mode()
    def serve():
        for step in range(5):
            model(torch.randn(4, 8) * (1e4 if step == 3 else 1))

    assert [each.step for each in watch(serve)] == [3]


def test_an_evaluation_before_training_is_part_of_step_0(watch):
    shift = [9.0]
    model = model_with(lambda x: (x + shift[0]).log())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def run():
        with torch.no_grad():
            for _ in range(3):
                model(torch.randn(4, 8))
        train(model, optimizer=optimizer, each=lambda step: shift.insert(0, -9.0 if step == 2 else 9.0))

    assert [each.step for each in watch(run)] == [2]


@pytest.mark.parametrize("kind", [torch.optim.Adam, partial(torch.optim.LBFGS, max_iter=2)])
def test_a_closure_is_part_of_its_optimizers_step(watch, kind):
    model = model_with(F.relu)
    optimizer = kind(model.parameters(), lr=1e-3)

    def closure(step):
        optimizer.zero_grad(set_to_none=False)
        loss = (model(torch.ones(4, 8)) + (-9 if step == 2 else 9)).log().sum()
        with torch.no_grad():
            loss.abs()  # as Lightning logs it
        loss.backward()
        return loss

    [found] = watch(lambda: [optimizer.step(partial(closure, step)) for step in range(3)])
    assert found.step == 2


def test_neither_a_transform_nor_a_parametrization_is_the_model(watch):
    @torch.no_grad()
    def serve():
        transform, model = nn.Tanh(), model_with(lambda x: (x + 50).sqrt())
        weight_norm(model[0])
        for step in range(4):
            rows = [transform(torch.randn(8)) for _ in range(4 if step else 1)]
            model(torch.stack(rows) * (1e4 if step == 2 else 1))

    assert [each.step for each in watch(serve)] == [2]


class Buckets(nn.Module):
    """As T5 has them for its positions."""

    def forward(self, distances, returns_logs=False):
        logs = distances.float().log()
        buckets = torch.where(distances < 2, distances, logs.long())
        return logs if returns_logs else buckets * 0.5


def test_an_infinity_that_a_model_turns_into_integers(watch):
    model, kept = Buckets(), []
    with torch.no_grad():
        assert watch(lambda: [model(torch.arange(8)) for _ in range(4)]) == []
        assert len(watch(lambda: kept.extend(model(torch.arange(8), True) for _ in range(4)))) == 1
        assert len(watch(lambda: model(torch.arange(8) - 1))) == 1


def test_a_search_that_had_to_give_up_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(nans.FirstNan, "_take", lambda *_: 1 / 0)
    with pytest.warns(repro.CoverageWarning), repro.audit(tmp_path, nan=True) as audit:
        audit.ledger.is_due = lambda *_: False
        torch.zeros(1).log()
    assert any("ZeroDivisionError" in each.reason for each in audit.unchecked)


def test_it_changes_no_result(watch, device):
    def run():
        torch.manual_seed(1)
        layer = nn.TransformerEncoderLayer(8, 2, 16)
        models.append(model_with(lambda x: layer(x).cumprod(1) / 3, device))
        layer.to(device)
        train(models[-1], dtype=torch.bfloat16)

    models = []
    run()
    assert watch(run) == []
    torch.testing.assert_close(*(each.state_dict() for each in models), rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_names_it_although_the_script_dies(tmp_path):
    (tmp_path / "train.py").write_text("import torch\nassert (torch.ones(3) - 2).sqrt().isfinite().all()")
    done = command(tmp_path, "audit", "--nan", "--json", "train.py")
    [found] = json.loads(done.stdout)["findings"]
    assert done.returncode == 1 and found["blame"] == "mathematics" and found["line"].endswith("train.py:2")


@pytest.mark.gpu
def test_no_call_waits_for_the_gpu(watch):
    model, x = model_with(F.gelu, "cuda"), torch.randn(4, 8, device="cuda")

    def steps():
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(100):
                model(x).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert watch(steps) == []


@pytest.mark.native
def test_the_calls_that_a_dispatch_mode_makes(watch):
    def run():
        with FlopCounterMode(display=False):
            train(model_with(lambda x: (x - 99).sqrt()), steps=1)

    [found] = watch(run)
    assert (found.layer, found.call.split()[0]) == ("Sequential.1 (Apply)", "sqrt")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_encoder_that_nests_its_padded_rows(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    with repro.audit(tmp_path, nan=True) as audit, torch.no_grad():
        encoder(torch.randn(2, 3, 8), src_key_padding_mask=torch.tensor([[0, 0, 1], [0, 1, 1]]).bool())
    assert audit.ok and "its result is a nested tensor" in {each.reason for each in audit.unchecked}
