"""``repro record`` and ``repro compare``. Every fault here is simulated."""

import contextlib
import copy
import errno
import json
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import repro
from repro.batch import comparison_page
from repro.drift import folders
from repro.records import RecordError, runs
from repro.reproducers.findings import of_site
from repro.watch import recordings
from tests.commands import command
from tests.intercept.faults import faulty

pytestmark = pytest.mark.filterwarnings("ignore::repro.WrongResultWarning")


def train(steps=4, seed=0, lr=1e-3, act=nn.GELU, data=lambda step, x: x, device="cpu", dtype=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), act(), nn.Dropout(0.1), nn.Conv1d(8, 2, 1))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr, foreach=True)
    for step in range(steps):
        batch = [
            [[random.Random(step * 999 + n * 99 + c * 16 + i).random() for i in range(16)] for c in range(4)]
            for n in range(3)
        ]
        with torch.autocast(device, dtype, enabled=bool(dtype)):
            loss = model(data(step, torch.tensor(batch)).to(device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


def record(folder, function=train, **options):
    folder.mkdir(exist_ok=True)
    recording = recordings.Recording(str(folder), **options)
    try:
        return function()
    finally:
        recording.close()


@pytest.fixture
def compare(tmp_path):
    def both(b, a=train, **options):
        record(tmp_path / "a", a, **options)
        record(tmp_path / "b", b, **options)
        return folders.compare(tmp_path / "a", tmp_path / "b")[0]

    return both


def with_fault(name, spoil, from_call=0, **options):
    def run():
        calls = iter(range(10**6))
        with faulty(name, lambda result, *_: next(calls) >= from_call and spoil(result.numpy())):
            train(**options)

    return run


def off_by_one(y):
    y[2, 3, 4] += 1


def last_bits(y):
    y *= 1 + 2**-22


def test_the_same_run_twice(compare, tmp_path):
    found = compare(train)
    assert found.same and not found.gaps and found.headline == "Every fingerprint is the same."
    assert [each.step for each in found.processes[0].steps] == [0, 1, 2, 3]


@pytest.mark.parametrize("watcher", [contextlib.nullcontext, repro.guard])
def test_recording_changes_no_result(tmp_path, device, watcher):
    def run():
        with watcher(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
            return copy.deepcopy(
                train(device=device, dtype=torch.bfloat16).state_dict()
            ), torch.get_rng_state()

    torch.testing.assert_close(record(tmp_path, run), run(), rtol=0, atol=0)
    assert folders.compare(tmp_path, tmp_path)[0].processes[0].compared > 100


@pytest.mark.slow
def test_nor_does_it_under_torch_compile(tmp_path, device):
    def run():
        return train(act=lambda: torch.compile(nn.Sequential(nn.GELU(), nn.Dropout())), device=device)[
            -1
        ].weight

    assert torch.equal(record(tmp_path, run), run())
    _, *parts = runs.read(*tmp_path.iterdir())
    assert "a compiled graph" in {site.operator for part in parts for site in part.notes.sites}


def test_one_wrong_value_in_a_later_step(compare):
    first = compare(with_fault("gelu", off_by_one, 2)).first
    assert (first.step, first.layer, first.cause, first.wrong) == (2, "Sequential.2 (GELU)", "kernel", None)
    assert first.call.startswith("gelu float32") and first.line.startswith(__file__)


def test_an_audit_names_the_wrong_side(compare):
    first = compare(train, with_fault("gelu_backward", off_by_one), audit=True).first
    assert (first.step, first.layer, first.backward, first.wrong) == (0, "Sequential.2 (GELU)", True, "a")
    assert "b against float64: right" in first.evidence and first.script_file


@pytest.mark.parametrize(
    ("options", "step", "cause"),
    [
        ({"seed": 1}, 0, "random"),
        ({"data": lambda step, x: torch.from_numpy(x.numpy()[::-1].copy()) if step == 2 else x}, 2, "inputs"),
        ({"lr": 2e-3}, 0, "arguments"),
        ({"act": nn.SiLU}, 0, "calls"),
    ],
)
def test_the_causes(compare, options, step, cause):
    first = compare(lambda: train(**options)).first
    assert (first.step, first.cause, first.wrong) == (step, cause, None)


def test_other_calls_for_the_same_thing_are_lined_up_by_layer(compare):
    class ByHand(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(x)

    found = compare(lambda: train(1, act=ByHand), lambda: train(1, act=nn.SiLU))
    assert found.same and found.processes[0].unmatched and found.processes[0].compared > 30


def chaos(steps):
    layer, x = nn.Tanh(), torch.linspace(0.1, 0.9, 64)
    with torch.no_grad():
        for _ in range(steps):
            x = F.gelu(x + 9) - 9
            x = 3.9 * x * (1 - x) + 0 * layer(x)


@pytest.mark.parametrize(("steps", "other_stack"), [(2, False), (40, False), (40, True)])
def test_last_bits_that_grow(compare, steps, other_stack):
    def b():
        with (
            faulty("gelu", lambda y, *_: last_bits(y.numpy())),
            torch.backends.cudnn.flags(enabled=not other_stack),
        ):
            chaos(steps)

    found = compare(b, lambda: chaos(steps))
    assert found.processes[0].origin.call.startswith("gelu") and bool(found.differences) == other_stack
    if steps == 2:
        assert found.same and found.processes[0].origin.cause == "nondeterminism"
    else:
        assert found.first.step > 2 and found.first.cause == ("rounding" if other_stack else "nondeterminism")


def test_a_record_that_was_cut_off_opens_as_far_as_it_got(tmp_path):
    record(tmp_path / "a")
    [file] = (tmp_path / "a").iterdir()
    whole, steps = file.read_bytes(), set()
    (tmp_path / "b").mkdir()
    for end in range(0, len(whole), 499):
        for zeros in (0, 9999) if end > 20 else (0,):
            (tmp_path / "b" / file.name).write_bytes(whole[:end] + bytes(zeros))
            found = folders.compare(tmp_path / "a", tmp_path / "b")[0]
            assert found.same and "the record in b was cut off" in found.gaps
            steps.add(len(found.processes[0].steps))
    assert steps >= {0, 1, 2, 3}
    for content, problem in ((b"{}" * 99, "is no record"), (whole[:999] + b"?" + whole[1000:], "is damaged")):
        (tmp_path / "b" / file.name).write_bytes(content)
        with pytest.raises(RecordError, match=f"{file.name}: {problem}"):
            folders.compare(tmp_path / "a", tmp_path / "b")


def test_a_full_disk_ends_the_record_and_not_the_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    recording = recordings.Recording(str(tmp_path))
    train(
        data=lambda step, x: (step == 2 and monkeypatch.setattr(recordings, "open", full, raising=False)) or x
    )
    recording.close()
    assert "No space left" in recording.summary().unchecked[0].reason
    assert folders.compare(tmp_path, tmp_path)[0].processes[0].steps


def test_a_records_text_never_becomes_a_scripts_code(tmp_path):
    record(tmp_path)
    _, first, *_ = runs.read(*tmp_path.iterdir())
    site = next(each for each in first.notes.sites if each.operator == "gelu" and each.described)
    compile(of_site(replace(site, layer='"""\nraise \\N'), None), "script", "exec")
    for old, new in (("float32", "float32; print()"), ('"input"', '"x=print()"'), ("aten.gelu", "aten.a()")):
        assert of_site(replace(site, described=site.described.replace(old, new)), None) is None


def test_the_page_escapes_its_text(compare):
    act = type("<script>alert(1)</script>", (nn.SiLU,), {})
    page = comparison_page.render(compare(train, lambda: train(act=act)))
    assert "<script>" not in page and "&lt;script&gt;" in page and page.count("<img") == 2


SCRIPT = """
import os, sys, torch
from tests.intercept.faults import faulty
is_b = os.path.exists("ran") and os.path.getsize("ran") % 2
open("ran", "a").write("x")
model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Softmax(1))
with faulty("tanh", lambda y, x: y.numpy().__setitem__((x.numpy() > 5) & bool(is_b), 0)), torch.no_grad():
    for step in range(6):
        model(torch.linspace(0, 2 * step, 40).view(4, 10))
"""


def test_in_one_go_it_replays_the_call_and_names_the_wrong_side(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = command(tmp_path, "compare", "--json", "--save-values", "train.py")
    first = json.loads(done.stdout)["first"]
    assert (done.returncode, first["step"], first["layer"], first["wrong"]) == (
        1,
        3,
        "Sequential.0 (Tanh)",
        "b",
    )
    assert "values.zip" in first["script"] and (tmp_path / "repro-comparison" / "comparison.html").exists()
    with pytest.raises(RecordError, match="holds no record"):
        folders.compare(tmp_path / "repro-comparison" / "a", tmp_path)


RANKS = """
import os, torch, torch.distributed as dist
from tests.intercept.faults import faulty
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()))
optimizer, bad = torch.optim.SGD(model.parameters(), 0.1), os.environ["BAD"] == str(dist.get_rank())
with faulty("tanh", lambda y, x: bad and step == 1 and y.numpy().fill(0.5)):
    for step in range(3):
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ranks_are_compared_one_by_one(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    for out, bad in (("a", ""), ("b", "1")):
        launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "ranks.py"]
        done = command(tmp_path, "record", "--out", out, *launch, BAD=bad)
        assert done.returncode == 0, done.stderr
    found = json.loads(command(tmp_path, "compare", "--json", "a", "b").stdout)
    assert (found["first"]["rank"], found["first"]["step"], found["first"]["cause"]) == (1, 1, "kernel")
    assert "another rank" in found["processes"][0]["first"]["evidence"]
