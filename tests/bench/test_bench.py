import itertools
import json
import math

import pytest
import torch
from typer.testing import CliRunner

from repro import ops, records
from repro.bench import draws, floors, measure, workloads
from repro.cli.main import app
from repro.records.benchmark import Benchmark
from repro.system import timing

CONV = ["conv", "--input", "1,4,6,6,6", "--weight", "4,4,3,3,3", "--padding", "1"]


def bench(*args, device="cpu"):
    return CliRunner().invoke(
        app, ["bench", *args, "--device", device, "--rounds", "2", "--backend", "split"]
    )


@pytest.mark.parametrize(
    ("args", "rows"),
    [(CONV, 3), (["gemm", "--mnk", "33,17,9"], 1), (["permute", "--shape", "5,6,7", "--dims", "2,0,1"], 1)],
)
def test_own_shapes_are_checked_timed_and_saved(args, rows, device, tmp_path):
    run = bench(*args, "--dtype", "float32", "--json", "--out", str(tmp_path / "b.json"), device=device)
    assert run.exit_code == 0, run.output
    saved = records.load(Benchmark, tmp_path / "b.json")
    assert json.loads(run.stdout) == records.to_document(saved)
    assert len(saved.rows) == len(saved.means) == rows
    assert all(row.ours["split"].exact and row.speedup("split") > 0 and row.floor > 0 for row in saved.rows)


def test_a_wrong_result_fails_the_run_and_has_no_gain(monkeypatch):
    monkeypatch.setattr(ops, "matmul", lambda *args, run=ops.matmul, **kwargs: run(*args, **kwargs) + 1)
    run = bench("gemm", "--mnk", "8,8,8", "--dtype", "float32")
    assert run.exit_code == 1 and "WRONG" in run.stdout and "×" not in run.stdout


def test_a_row_that_is_too_large_is_refused_and_the_rest_run():
    run = bench("gemm", "--mnk", "9999999,9999999,8", "--mnk", "8,8,8", "--dtype", "float32")
    assert run.exit_code == 3 and "GiB" in run.stdout and "exact" in run.stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["conv", "--row", "vidoe"], "video"),
        (["conv", "--pass", "back"], "backward"),
        (["conv", "--input", "1,2,3"], "--weight"),
        ([*CONV, "--stride", "0"], "stride"),
        ([*CONV, "--tier", "sm70"], "unknown tier"),
        (["gemm", "--mnk", "1,2"], "three sizes"),
        (["gemm", "--mnk", "0,2,2"], "is empty"),
        (["permute", "--shape", "2,3", "--dims", "0,0"], "once"),
        (["layer", "--input", "2,3"], "4 or 5 sizes"),
        (["layer", "--pass", "back"], "backward"),
        (["layer", "--dtype", "int8"], "unknown dtype"),
        (["draw", "conv3d"], "conv"),
        (["draw", "--size", "huge"], "unknown size"),
    ],
)
def test_bad_arguments(args, words):
    run = bench(*args)
    assert run.exit_code == 2 and words in run.stderr


def test_floors_count_bytes_and_operations():
    rows = {row.name: row.calls for row in workloads.conv_rows(["forward"])}
    assert floors.moved_bytes(rows["video"]) / 3.02e9 == pytest.approx(2.43, rel=0.01)
    assert floors.operations(rows["past-int32"]) / 790e9 == pytest.approx(34.1, rel=0.01)
    assert floors.operations(rows["unet-up"]) == 2 * (2 * 64**3) * 64 * 32 * 8


@pytest.mark.native
def test_layers_are_checked_and_timed(device, monkeypatch):
    args = ["layer", "--input", "2,4,3,5,6", "--backend", "native", "--backend", "auto", "--json"]
    monkeypatch.setattr(timing, "_SAMPLE_MS", 0.01)
    run = bench(*args, "--skip", "instance-small", device=device)
    assert run.exit_code == 0, run.output
    rows = json.loads(run.stdout)["rows"]
    assert len(rows) == 26 and all(row["ours"]["auto"]["exact"] and row["floor"] > 0 for row in rows)
    monkeypatch.setattr(ops, "pad", lambda *args, pad_=ops.pad, **kwargs: pad_(*args, **kwargs).roll(1))
    assert bench(*args, "--row", "pad-constant", device=device).exit_code == 1


@pytest.mark.native
def test_a_draw_checks_and_times_each_family_in_each_way(device, monkeypatch, tmp_path):
    monkeypatch.setitem(draws.SIZES, "small", (2**11, 2**14))
    monkeypatch.setattr(measure, "_DRAWN_SAMPLE_MS", 0.01)
    args = ["bench", "draw", "--calls", "4", "--size", "small", "--rounds", "1", "--no-autotune"]
    run = CliRunner().invoke(app, [*args, "--device", device, "--out", str(tmp_path / "draw.json")])
    assert run.exit_code == 0, run.output
    saved = records.load(Benchmark, tmp_path / "draw.json")
    ways = itertools.product(draws.FAMILIES, ("native", "auto", "fast"))
    assert [(mean.group, mean.backend) for mean in saved.means] == [(f"{x}, small", way) for x, way in ways]
    assert all(row.first_calls.keys() == {"eager", *row.ours} for row in saved.rows)
    worst = min((row for row in saved.rows if row.group == "pad, small"), key=lambda row: row.speedup("auto"))
    assert f"{worst.name}: {worst.call}" in run.stdout


@pytest.mark.parametrize(
    ("family", "function"), [("gemm", "matmul"), ("permute", "permute"), ("resample", "interpolate")]
)
def test_a_draw_finds_one_wrong_element(family, function, monkeypatch):
    right = getattr(ops, function)

    def spoiled(*args, **kwargs):
        result = right(*args, **kwargs).contiguous()
        result.view(-1)[-1] += 50
        return result

    monkeypatch.setattr(ops, function, spoiled)
    monkeypatch.setitem(draws.SIZES, "small", (2**11, 2**14))
    row = next(
        x for x in draws.stream(family, "small", 0) if not x.calls[0].is_backward and "bias" not in str(x)
    )
    *_, result = measure.benchmark([row], measure.Options(torch.device("cpu"), ("auto", "fast"), rounds=1))
    assert [each.exact for each in result.rows[0].ours.values()] == [False, True]


@pytest.mark.parametrize("family", draws.FAMILIES)
def test_draws_repeat_and_keep_to_their_sizes(family):
    rows = draws.rows([family], ["large"], 40, seed=1)
    assert (
        rows[:5] == draws.rows([family], ["large"], 5, seed=1) != draws.rows([family], ["large"], 5, seed=2)
    )
    shapes = [workloads.output_shape(row.calls[0]) for row in rows]
    assert any(shape[-1] % 2 for shape in shapes) and any(shape[-1] % 8 == 0 for shape in shapes)
    for row, shape in zip(rows, shapes, strict=True):
        first = row.calls[0]
        assert 2**22 <= max(math.prod(shape), first.extent) * first.args.input.itemsize <= 2**29
    if family not in ("gemm", "permute"):
        kinds = {(row.calls[0].is_backward, row.calls[0].args.input.layout) for row in rows}
        assert kinds == set(itertools.product((False, True), ("contiguous", "channels-last")))


def test_a_norm_s_floor_reads_its_input_twice():
    moved = {(row.name, row.group): floors.moved_bytes(row.calls) for row in workloads.layer_rows()}
    assert moved["group-image", "forward"] == 3 * 2**30 and moved["group-image", "backward"] == 5 * 2**30
    assert moved["trilinear", "backward"] == 9 * 2 * 32 * 96**3 and moved["cat", "forward"] == 2**30


def test_variants_take_turns_and_slow_ones_get_fewer_samples():
    order = []
    samplers = {
        name: lambda n, ms=ms: order.append(ms) or ms for name, ms in {"a": 1, "b": 2, "slow": 5000}.items()
    }
    timings = timing.compare(samplers, rounds=4)
    assert order[5:9] == [1, 2, 2, 1]
    assert [(each.median, each.samples) for each in timings.values()] == [(1, 4), (2, 4), (5000, 1)]


@pytest.mark.gpu
def test_a_row_on_the_default_gpu_names_its_kernel():
    rows = [workloads.gemm("small", (256, 256, 256), "float16", "NT")]
    *_, result = measure.benchmark(rows, measure.Options(torch.device("cuda"), rounds=1))
    assert (result.rows[0].problem, result.rows[0].kernel[:4]) == ("", "gemm")
