"""The followers in C++, beside those in Python that a process without the native build has."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from repro.drift import folders
from repro.records import runs
from repro.trace import fingerprints, following, nans
from repro.trace.recorder import Recorder
from tests.commands import environment
from tests.drift.test_records import record, train
from tests.fusion.conftest import _one_cache, fusing, is_pending, ours  # noqa: F401

pytestmark = pytest.mark.native

DTYPES = [torch.float16, torch.bfloat16, torch.float32] * 3 + [torch.float64, torch.complex64]
DTYPES += [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(following, "QUEUES_ON_CPU", True)


def any_view(rng, dtype, device):
    """Of any alignment and order of axes, and at times with gaps."""
    shape = [rng.choice([1, 2, 3, 8, 17, 41]) for _ in range(rng.randint(0, 4))]
    if rng.random() < 0.1:
        shape = [rng.randrange(2**23 if device == "cuda" else 2**17) + 1]
    offset, scale = rng.randrange(9), rng.choice([1, 100, 1e-20, 1e20]) if dtype.itemsize > 2 else 9
    values = torch.randn(math.prod(shape) + offset, dtype=dtype if dtype.is_complex else None, device=device)
    x = (values * (scale if dtype.is_floating_point else 50)).to(dtype)[offset:].view(shape)
    x = x.permute(rng.sample(range(x.dim()), x.dim()))
    return x[tuple(slice(None, None, rng.choice([1, 1, 1, 2])) for _ in shape)]


def recorded(function, samples=runs.SAMPLES):
    parts = []
    recorder = Recorder(parts.append, samples)
    recorder.start()
    try:
        function()
    finally:
        recorder.stop()
    sites = [site for part in parts for site in part.notes.sites]
    return [(sites[row["site"]], row["values"]) for part in parts for row in part.rows]


@pytest.mark.parametrize("samples", [runs.SAMPLES, 1023])
def test_the_kernels_fingerprints(device, samples):
    rng = random.Random(samples)
    torch.manual_seed(0)
    views = [any_view(rng, rng.choice(DTYPES), device) for _ in range(150)]
    copies = []
    rows = recorded(lambda: [copies.append(x.clone()) for x in views], samples)
    assert [site.kind for site, _ in rows] == ["input", "result"] * len(views)
    for x, *both in zip(views, rows[::2], rows[1::2], strict=True):
        expected = np.float32(fingerprints.take(x, samples))
        for _, values in both:
            np.testing.assert_array_equal(values[1:], expected[1:])
            np.testing.assert_allclose(values[0], expected[0], rtol=3e-7)
    del copies[:], views[:]
    alike = [any_view(rng, torch.float32, device).contiguous() for _ in range(200)]
    _, values = recorded(lambda: torch._foreach_neg_(alike), samples)[-1]
    np.testing.assert_allclose(values, fingerprints.of_list(alike, samples), rtol=3e-7)


def origin_of(function):
    found = []
    follower = nans.FirstNan(found.append)
    follower.start()
    try:
        function()
    finally:
        follower.stop()
    return [(each.text, each.place, each.step) for each in found]


def test_one_flaw_is_found_wherever_it_lies(device):
    rng = random.Random(0)
    for _ in range(100):
        x = any_view(rng, rng.choice(DTYPES[:10]), device).fill_(1)
        place = rng.choice([0, x.numel() - 1, rng.randrange(x.numel())])
        assert not origin_of(x.log_)
        x.fill_(1)[np.unravel_index(place, x.shape)] = rng.choice([0, -1])
        assert origin_of(x.log_)[0][0].startswith("log_")


STEPS = [
    *[torch.sin, torch.neg, torch.relu, torch.relu_, torch.tanh, torch.sigmoid, torch.clone] * 2,
    *[torch.log, torch.sqrt_, torch.nan_to_num, torch.nan_to_num_, lambda x: (x * 40).exp()],
    lambda x: x.masked_fill(x < 0, -math.inf),
    lambda x: x.softmax(0),
    lambda x: x.repeat(2)[::2],
    lambda x: x.half().float(),
    lambda x: x.argmax() + torch.ones_like(x),
]


def test_measuring_late_or_not_at_all_finds_the_same(device, monkeypatch):
    def program():
        rng, values = random.Random(seed), [torch.linspace(-3, 3, 8, device=device)]
        for _ in range(12):
            x = rng.choice(values)
            values.append(x + rng.choice(values) if rng.random() < 0.2 else rng.choice(STEPS)(x))
            values = values[-rng.randint(1, 3) :]

    origins = []
    for seed in range(150):
        both = []
        for limits in (nans.Limits(calls=1), nans.Limits(calls=2 + seed % 16, skipped_bytes=0)):
            monkeypatch.setattr(nans, "LIMITS", limits)
            both.append(origin_of(program))
        assert both[0] == both[1], seed
        origins += both[0]
    assert 15 < len(origins) < 135


@pytest.mark.gpu
def test_a_second_stream_and_a_copy_to_the_host(tmp_path):
    def run():
        x, side = torch.ones(2**20, device="cuda") * 2, torch.cuda.Stream()
        for _ in range(20):
            y = x + 1
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y.zero_()
            torch.cuda.current_stream().wait_stream(side)
        host = x.to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        host.neg()

    firsts = [(site.operator, values[1]) for site, values in recorded(run)]
    assert firsts == [("ones", 1), ("mul", 2), *[("add", 3), ("zero", 0)] * 20, ("neg", 2), ("neg", -2)]


def test_recording_changes_no_fused_result(device):
    def run():
        torch.manual_seed(0)
        layers = nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 1)
        model, x = nn.Sequential(*layers).to(device), torch.randn(2, 4, 9, 11, device=device)
        with fusing(device) as guard:
            y = F.normalize(model(ours(x)) * 3, dim=1).neg()
            assert is_pending(y)
            results.append([y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))])
        chains.append(guard.fused)

    results, chains = [], []
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        run()
        rows = recorded(run)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert chains[0] == chains[1]
    values = next(values for site, values in rows if site.operator == "neg")
    np.testing.assert_allclose(values, fingerprints.take(results[0][0].detach(), runs.SAMPLES), atol=1e-5)
    assert "input" not in [site.kind for site, _ in rows if site.operator in ("neg", "div", "silu")]


WITHOUT = """
import sys
from pathlib import Path
from repro.system import native
native.INSTALLED = Path("nowhere")
from tests.trace.test_native import *
assert not following._cpp()
record(Path("python"), lambda: train(2, dtype=torch.bfloat16))
print(origin_of(root_of_zero))
"""


def root_of_zero():
    x = torch.zeros(3, requires_grad=True)
    (x + torch.tensor([0, -math.inf, 0])).softmax(0).clone().mul_(2).sum().backward()
    x.sqrt().sum().backward()


def test_without_the_native_build_python_finds_the_same(tmp_path):
    variables = environment(REPRO_CACHE=str(tmp_path), OMP_NUM_THREADS=str(torch.get_num_threads()))
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.stdout.strip() == str(origin_of(root_of_zero)) != "[]", done.stderr
    record(tmp_path / "cpp", lambda: train(2, dtype=torch.bfloat16))
    sides = []
    for name in ("python", "cpp"):
        _, *parts = runs.read(*(tmp_path / name).iterdir())
        sites = [
            (x.kind, x.operator, x.layer, x.phase, x.shape, x.eps) for part in parts for x in part.notes.sites
        ]
        rows = np.concatenate([part.rows for part in parts])
        sides.append((sites, rows))
    assert sides[0][0] == sides[1][0]
    for name in ("site", "call", "numbers", "sources"):
        np.testing.assert_array_equal(sides[0][1][name], sides[1][1][name])
    np.testing.assert_allclose(sides[0][1]["values"], sides[1][1]["values"], rtol=3e-7)
    assert folders.compare(tmp_path / "python", tmp_path / "cpp")[0].same


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::repro.CoverageWarning")
def test_a_capture_in_the_middle():
    def run():
        x, graph = torch.ones(8, device="cuda") + 1, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 5 + torch.ones(8, device="cuda")
        graph.replay()
        y.neg()

    assert [(site.kind, values[1]) for site, values in recorded(run)][-2:] == [("input", 11), ("result", -11)]
    assert not origin_of(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_that_are_mapped_from_a_file_may_begin_at_any_byte(dtype):
    x = torch.frombuffer(bytearray(20_000), dtype=dtype, count=4000, offset=1).uniform_(1, 2)
    (_, values), _ = recorded(x.neg)
    np.testing.assert_allclose(values, fingerprints.take(x.clone(), runs.SAMPLES), rtol=1e-6)
    x[1234] = -1
    assert origin_of(x.log_)[0][0].startswith("log_")
