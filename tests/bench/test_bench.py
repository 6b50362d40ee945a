import json

import pytest
import torch
from typer.testing import CliRunner

import repro
from repro import ops, records
from repro.bench import floors, layers, workloads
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
    monkeypatch.setattr(repro, "pad", lambda *args, pad_=repro.pad, **kwargs: pad_(*args, **kwargs).roll(1))
    assert bench(*args, "--row", "pad-constant", device=device).exit_code == 1


def test_a_norm_s_floor_reads_its_input_twice():
    moved = {(row.name, row.group): row.moved_bytes() for row in layers.rows()}
    assert moved["group-image", "forward"] == 3 * 2**30 and moved["group-image", "backward"] == 5 * 2**30
    assert moved["trilinear", "backward"] == 9 * 2 * 32 * 96**3 and moved["cat", "forward"] == 2**30


def test_variants_take_turns_and_slow_ones_get_fewer_samples():
    order = []
    samplers = {
        name: lambda n, ms=ms: order.append(ms) or ms for name, ms in {"a": 1, "b": 2, "slow": 5000}.items()
    }
    timings = timing.compare(samplers, rounds=4)
    assert order[3:7] == [1, 2, 2, 1]
    assert [(each.median, each.samples) for each in timings.values()] == [(1, 4), (2, 4), (5000, 1)]


@pytest.mark.gpu
def test_a_row_on_the_default_gpu_names_its_kernel():
    from repro.bench import measure, workloads

    rows = [workloads.gemm("small", (256, 256, 256), "float16", "NT")]
    *_, result = measure.benchmark(rows, measure.Options(torch.device("cuda"), rounds=1))
    assert (result.rows[0].problem, result.rows[0].kernel[:4]) == ("", "gemm")
