"""Changes to a script that must not be taken for a wrong kernel, and some that are no difference at all."""

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from repro.cli.main import app
from repro.drift import folders
from repro.records import runs
from tests.drift.test_records import compare, record  # noqa: F401
from tests.intercept.faults import faulty


class Tagger(nn.Module):
    def __init__(self, approximate="none", fill=-1e9, skips=True):
        super().__init__()
        self.table, self.mix, self.act = nn.Embedding(4000, 8), nn.Linear(8, 8), nn.GELU(approximate)
        self.fill, self.skips = fill, skips

    def forward(self, tokens):
        x = self.table(tokens)
        y = self.act(self.mix(x))
        mask = torch.full((tokens.shape[1], 8), self.fill).triu(4)
        return (y + (x if self.skips else y) + mask).softmax(-1)


def train(
    model=Tagger,
    tokens=lambda step: torch.from_numpy(np.arange(15).reshape(3, 5)),
    steps=3,
    passes=1,
    amp=False,
    before=lambda model: None,
    update=lambda step, model, optimizer: None,
    after=lambda step, loss: None,
    **options,
):
    torch.manual_seed(0)
    net = model()
    before(net)
    optimizer = torch.optim.AdamW(net.parameters(), **{"fused": True, "lr": 1e-3} | options)
    for step in range(steps):
        for _ in range(passes):
            with torch.autocast("cpu", enabled=amp):
                loss = net(tokens(step)).float().square().sum()
            loss.backward()
        update(step, net, optimizer)
        optimizer.step()
        optimizer.zero_grad()
        after(step, loss.detach())


@pytest.fixture
def changed(compare):  # noqa: F811
    return lambda **options: compare(lambda: train(**options), train)


def clip(step, model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3, foreach=True)


@pytest.mark.parametrize(
    ("options", "layer", "cause", "evidence"),
    [
        ({"lr": 2e-3}, "AdamW.step", "arguments", "lr is 0.001 in a, and 0.002 in b"),
        ({"weight_decay": 0.02}, "AdamW.step", "arguments", "weight_decay is 0.01 in a, and 0.02 in b"),
        (
            {"model": lambda: Tagger("tanh")},
            "Tagger.act",
            "arguments",
            "approximate is none in a, and tanh in b",
        ),
        ({"model": lambda: Tagger(skips=False)}, "Tagger", "calls", ""),
        ({"update": clip}, __file__, "calls", ""),
        ({"passes": 2}, "Tagger", "calls", "backward passes in this step: 1 in a, and 2 in b"),
        (
            {"tokens": lambda step: torch.from_numpy(np.arange(12).reshape(3, 4))},
            "Tagger.table",
            "inputs",
            "its shape is (3,5) in a, and (3,4) in b",
        ),
    ],
)
def test_a_change_of_the_script(changed, options, layer, cause, evidence):
    first = changed(**options).first
    assert (first.step, first.cause) == (0, cause) and first.layer.startswith(layer), first
    assert evidence in first.evidence


def test_a_call_is_not_shown_with_the_numbers_of_an_earlier_step(compare):  # noqa: F811
    def schedule(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = 1e-3 + (step == 1)

    first = compare(train, lambda: train(update=schedule)).first
    assert (first.step, first.cause) == (1, "arguments") and "0.001" not in str(first)


def test_data_that_only_one_side_takes_from_numpy(compare):  # noqa: F811
    def run(through):
        torch.manual_seed(0)
        nn.Linear(8, 8)(through(torch.randn(4, 8)))

    first = compare(
        lambda: run(lambda x: torch.from_numpy(x.numpy()[::-1].copy())), lambda: run(lambda x: x)
    ).first
    assert first.cause == "inputs" and "(4,8)" in first.call


@pytest.mark.parametrize(
    "options",
    [
        {"amp": True},
        {"model": lambda: Tagger(fill=-65504.0)},
        {"after": lambda step, loss: loss * 2},
    ],
)
def test_what_is_no_difference(changed, options):
    found = changed(**options)
    assert found.same and not found.gaps, found


def test_an_overflow_to_minus_infinity_is_no_mask(compare):  # noqa: F811
    x = torch.linspace(-2e5, -1e5, 8)
    assert not compare(x.half, x.double).same


def test_other_data_is_named_although_one_side_casts_its_weights(compare):  # noqa: F811
    tables = nn.Embedding(99, 8), nn.Embedding(99, 8)
    tables[1].load_state_dict(tables[0].state_dict())
    tokens = torch.arange(6), torch.arange(6) + 50
    first = compare(lambda: tables[1].bfloat16()(tokens[1]), lambda: tables[0](tokens[0])).first
    assert first.cause == "inputs" and "int64" in first.call


def test_a_wrong_kernel_still_shows_under_autocast_on_one_side(changed):
    def spoiled(model):
        model.act.register_forward_pre_hook(lambda *_: is_b.append(True))

    is_b = []
    with faulty("gelu", lambda y, *_: is_b and y.untyped_storage().fill_(0)):
        first = changed(amp=True, before=spoiled).first
    assert (first.layer, first.cause) == ("Tagger.act (GELU)", "kernel")


def test_random_weights_that_a_checkpoint_replaces(compare):  # noqa: F811
    weights = Tagger().state_dict()

    def run(seed, **options):
        train(lambda: (torch.manual_seed(seed), Tagger())[1], **options)

    def load(model):
        model.load_state_dict(weights)

    found = compare(lambda: run(1, before=load), lambda: run(2, before=load))
    assert found.same and found.processes[0].origin.cause == "random"


def test_noise_that_is_drawn_before_the_model_and_added_after_it(compare):  # noqa: F811
    def run(seed):
        noise = torch.rand(8, generator=torch.Generator().manual_seed(seed))
        return nn.Tanh()(torch.ones(8)) + noise

    assert compare(lambda: run(1), lambda: run(2)).first.cause == "random"


def normalized():
    """The gradient of the keys' bias is only rounding, of which Adam makes a full step."""
    torch.manual_seed(0)
    model, x = nn.MultiheadAttention(16, 2), torch.randn(8, 4, 16)
    optimizer = torch.optim.Adam(model.parameters())
    model(x, x, x)[0].float().square().mean().backward()
    optimizer.step()


def test_adam_on_a_gradient_that_is_only_rounding_is_no_wrong_kernel(compare):  # noqa: F811
    def other_rounding():
        with torch.autocast("cpu"):
            normalized()

    found = compare(other_rounding, normalized)
    assert found.same or found.first.cause == "rounding", found


def test_another_formula_in_the_optimizer_is_no_rounding(compare):  # noqa: F811
    class Chaotic(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            [x] = self.param_groups[0]["params"]
            x.copy_(3.9 * x * (1 - x))
            if self.defaults["decays"]:
                x.mul_(1 - 1e-5)

    def run(decays):
        x = torch.linspace(0.1, 0.9, 64)
        optimizer = Chaotic([x], {"decays": decays})
        for _ in range(15):
            nn.Tanh()(x)
            optimizer.step()

    first = compare(lambda: run(True), lambda: run(False)).first
    assert (first.step, first.layer, first.cause) == (0, "Chaotic.step", "calls"), first


def test_the_switch_of_mkldnn_is_part_of_the_stack(compare, monkeypatch):  # noqa: F811
    def without():
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
        train(steps=1)

    assert [x.subject for x in compare(without, lambda: train(steps=1)).differences] == ["flag mkldnn"]


@pytest.mark.parametrize(
    "batch", [lambda data, n: data[n : n + 2], lambda data, n: torch.stack([data[n], data[7]])]
)
def test_another_slice_of_the_data(compare, batch):  # noqa: F811
    def run(start):
        torch.manual_seed(0)
        nn.Linear(4, 16)(batch(torch.randn(10, 4), start))

    assert compare(lambda: run(0), lambda: run(3)).first.cause == "inputs"


def test_a_wrong_kernel_comes_before_noise_in_an_earlier_layer(compare):  # noqa: F811
    def run(shift, scale):
        x = torch.linspace(1, 2, 64) * 1.0
        with faulty("sin", lambda y, *_: y.numpy().__imul__(shift)):
            x = x.sin()
        x = (x - 0.5).pow(3).pow(9)
        with faulty("cos", lambda y, *_: y.numpy().__imul__(scale)):
            nn.Sequential(*[nn.Tanh()] * 9)((x * 1e8).cos())

    first = compare(lambda: run(1 + 4e-6, 2), lambda: run(1, 1)).first
    assert first.cause == "kernel" and first.call.startswith("cos"), first


def test_a_shuffle_that_reaches_the_model_through_python(compare):  # noqa: F811
    def run(seed):
        generator = torch.Generator().manual_seed(seed)
        train(
            tokens=lambda step: torch.from_numpy(np.array([torch.randperm(9, generator=generator).tolist()]))
        )

    first = compare(lambda: run(1), lambda: run(2)).first
    assert first.cause == "random" and first.call.startswith("randperm") and "Tagger.table" in first.evidence


@pytest.mark.parametrize("lr", [1e-3, 1.0])
def test_what_is_only_logged_hides_no_later_difference(compare, lr):  # noqa: F811
    def update(step, model, optimizer):
        optimizer.param_groups[0]["lr"] = lr if step == 2 else 1e-3

    first = compare(
        lambda: train(after=lambda step, loss: loss * 2, update=update),
        lambda: train(after=lambda step, loss: loss * 3),
    ).first
    assert (first.layer == "AdamW.step") == (lr == 1) and ("outside the model" in first.evidence) == (lr != 1)


def test_a_shorter_run_that_logs_after_its_last_step(compare):  # noqa: F811
    def run(steps):
        train(steps=steps, after=lambda step, loss: loss * 2)

    found = compare(lambda: run(2), lambda: run(4))
    assert found.same and found.gaps == ("a has more steps: 2",)


def test_a_run_that_has_ended_inside_a_layer(compare):  # noqa: F811
    class Long(nn.Module):
        def forward(self, x, calls):
            for _ in range(calls):
                x = x.cos()

    assert compare(lambda: Long()(torch.ones(4), 2), lambda: Long()(torch.ones(4), 3)).same


def test_the_same_weights_at_another_address(compare):  # noqa: F811
    values = np.random.default_rng(0).standard_normal((20, 999), np.float32)

    def run(shift):
        for row in values:
            memory = np.zeros(1003, np.float32)
            memory[shift : shift + 999] = row
            torch.from_numpy(memory[shift : shift + 999]).neg()

    assert compare(lambda: run(1), lambda: run(0)).headline == "Every fingerprint is the same."


def test_one_process_is_compared_with_one_rank_and_hidden_files_are_left_alone(tmp_path, monkeypatch):
    record(tmp_path / "a", train)
    with monkeypatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: True)
        patch.setattr(torch.distributed, "get_rank", lambda: 0)
        record(tmp_path / "b", lambda: train(lr=0.1))
    (tmp_path / "b" / f"._copy{runs.SUFFIX}").write_text("a resource fork")
    found = folders.compare(tmp_path / "a", tmp_path / "b")[0]
    assert found.first.cause == "arguments" and not found.gaps


@pytest.mark.parametrize(
    ("names", "advice"), [("a.py b.py", "two scripts"), ("a.record b.record", "two folders")]
)
def test_two_files_are_not_run_as_a_script_and_its_argument(tmp_path, monkeypatch, names, advice):
    monkeypatch.chdir(tmp_path)
    for name in names.split():
        (tmp_path / name).touch()
    done = CliRunner().invoke(app, ["compare", *names.split()])
    assert done.exit_code == 2 and advice in " ".join(done.output.split())
