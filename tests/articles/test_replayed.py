"""What the notebooks say on a GPU, from recorded answers, and what they say when they cannot run."""

import base64
import functools
import re
import runpy
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import nbformat
import psutil
import pytest
import torch
from torch.utils._pytree import tree_leaves

from repro import records
from repro.articles import conv3d, faults, pencils, slabs, video
from repro.articles.by_hand import SlicedLayers
from repro.batch.jobs import Job
from repro.cases import catalogue, layers
from repro.display import GREEN
from repro.pencil import launcher
from repro.process.child import Ending, Reply
from repro.records.summary import Finding, Summary, Unchecked
from tests.articles.replay import H100, NO_GPU, OLD_CUDNN, RecordedChild, replay
from tests.cases.known import needs_its_operator
from tests.commands import ROOT


@pytest.fixture
def run(monkeypatch, tmp_path):
    return lambda *args, **parameters: replay(monkeypatch, tmp_path, *args, **parameters)


def test_01_gives_the_fix_the_report_and_the_workarounds(run):
    done = run("01_cudnn_conv3d", OLD_CUDNN)
    assert done.verdicts == ["affected"]
    assert "Fix: Load cuDNN 9.15 or later" in done.text
    assert '<a href="https://github.com/pytorch/pytorch/issues/163539">' in done.html
    assert "Wrong outputs: 40.7%" in done.text
    assert "torch | 40.7% wrong | 71.8 ms | 22 GB" in done.text
    assert "channels-last | right | 15 ms | 524 kB" in done.text
    assert "cuDNN off | out of memory" in done.text
    assert done.html.count('class="bar wrong"') == 1
    assert done.html.count("<figure") == 2  # the video decoder's layer has one time, and so no chart
    times = {m.label: m.value for m in done.results[0].measurements if m.group == "one call: time"}
    assert (times["torch (wrong)"], times["conv2d on each frame"], len(times)) == (71.8, 35.6, 9)

    x, w = torch.randn(2, 3, 4, 7, 6), torch.randn(3, 3, 1, 3, 3)
    torch.testing.assert_close(done.names["frame_by_frame"](x, w), done.names["convolve"](x, w))


@pytest.mark.parametrize(
    ("parameters", "verdict", "sentence"),
    [
        (
            {},
            "not affected",
            "can trigger the fault: its input of shape (1, 16, 124, 1282, 722) takes 3.67 GB",
        ),
        (
            {"shape": "1x16x72x1282x722"},
            "not run",
            "cannot trigger the fault: its input of shape (1, 16, 72,",
        ),
        ({"dtype": "float32"}, "not run", "cannot trigger the fault: it is in float32"),
    ],
)
def test_01_clears_a_stack_only_with_a_call_that_can_trigger_the_fault(run, parameters, verdict, sentence):
    done = run("01_cudnn_conv3d", H100, **parameters)
    assert done.verdicts == [verdict] and sentence in done.text


def test_the_manual_s_picture_comes_from_an_affected_run_of_01(run, tmp_path):
    error_map = runpy.run_path(ROOT / "docs/rebuild_recorded.py")["error_map"]
    done, job = run("01_cudnn_conv3d", OLD_CUDNN), tmp_path / "01_cudnn_conv3d-1"
    records.write_atomically(job / "notebook.ipynb", nbformat.writes(done.notebook))
    records.save(Job("01_cudnn_conv3d", "{}", "done"), job / "job.json")
    assert error_map(tmp_path) is None
    records.save(Job("01_cudnn_conv3d", "{}", "done", results=done.results), job / "job.json")
    assert [error_map(tmp_path)] == [base64.b64decode(each) for each in done.outputs("image/png")]


def test_01_without_a_gpu_shows_the_shape(run, monkeypatch):
    monkeypatch.setattr(conv3d.native, "available", lambda: False)
    done = run("01_cudnn_conv3d", NO_GPU, shape=(1, 16, 4, 12, 12))
    assert done.verdicts == ["not run"]
    assert "cannot trigger the fault: its input of shape (1, 16, 4, 12, 12) takes 18.4 kB" in done.text


def test_02_gives_a_verdict_for_each_cudnn(run):
    done = run("02_cudnn_upgrade", H100)
    assert done.verdicts == ["affected", "not affected"]
    assert "Affected with cuDNN 9.14.0: 744,252,181 of" in done.text
    assert "Not affected with cuDNN 9.19.0: all" in done.text
    assert "cuDNN version incompatibility" in done.text and "9.14.0, check skipped: 744" in done.text
    assert [result.measurements[0].label for result in done.results] == ["torch (wrong)", "torch"]


def test_02_without_a_gpu_has_a_sentence_for_a_table(run):
    done = run("02_cudnn_upgrade", NO_GPU)
    assert "No cuDNN was found" in done.text and done.html.count("<table") == 1  # the stack


def test_03_loads_code_three_ways(run):
    done = run("03_gpu_and_toolkit", H100)
    assert done.verdicts == ["not affected"]
    assert "machine code for sm_80 | no kernel image" in done.text
    assert "PTX for compute_80: 280 ms" in done.text


def test_04_compares_compilers(run):
    done = run("04_compiler_speedup", H100)
    assert done.verdicts == ["not run"] and "from PTX, as a stand-in" in done.text
    assert run("04_compiler_speedup", replace(H100, capability=(8, 0))).verdicts == ["not affected"]
    assert "FP16 GEMM | 399 TFLOP/s, +3.4% | 298 TFLOP/s, +14%" in done.text
    assert "NVRTC 13.0 reaches 97%" in done.results[0].reason


@pytest.mark.parametrize("transport", ["nccl", "nvshmem"])
def test_05_says_why_a_transport_cannot_run(run, monkeypatch, transport):
    monkeypatch.setattr(pencils, "stack", lambda: NO_GPU)
    monkeypatch.setattr(launcher, "missing_mpi", functools.cache(lambda: "needs an MPI"))
    done = run("05_int32_counts", NO_GPU, transport=transport)
    assert done.verdicts == ["not run", "not run"]
    assert f"Not run: the transport {transport} needs a GPU: there is no NVIDIA driver" in done.text
    assert "Not run: needs an MPI" in done.text and done.results[0].reason == "needs an MPI"
    assert done.text.count("Upstream report: https://github.com/NVIDIA/cuDecomp/pull/105") == 1


@pytest.fixture
def simulated_ranks(monkeypatch):
    """An MPI on which all arrives right, and room for any array."""
    answers = {
        "wrapped_transpose": [],
        "refusals": {},
        "transpose_on_rank": (0, 9, 1.0, 0),
        "fft_on_rank": 0.0,
    }
    monkeypatch.setattr(launcher, "missing_mpi", functools.cache(lambda: None))
    monkeypatch.setattr(
        launcher, "launch", lambda name, ranks, *_, **__: [answers[name.split(":")[1]]] * ranks
    )
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**40))
    monkeypatch.setattr(pencils, "_draw", lambda *_: None)


@pytest.mark.parametrize(
    ("shape", "verdicts"),
    [
        ((3, 2, 1000), ["not run", "not run"]),
        ((4, 5, 2**28 - 1), ["not run", "not affected"]),  # its offsets fit 32 bits, and its pencils do not
        ((4, 5, 2**28), ["not affected", "not affected"]),
    ],
)
def test_05_is_green_only_for_a_shape_past_32_bits(run, simulated_ranks, shape, verdicts):
    done = run("05_int32_counts", NO_GPU, shape=shape)
    assert done.verdicts == verdicts
    assert ("A small stand-in" in done.text) == (verdicts[0] == "not run")


def test_05_notices_an_mpi_that_was_installed_meanwhile(run, simulated_ranks, monkeypatch):
    missing = ["needs an MPI"]
    monkeypatch.setattr(launcher, "missing_mpi", functools.cache(lambda: next(iter(missing), None)))
    assert run("05_int32_counts", NO_GPU, transport="mpi").verdicts == ["not run", "not run"]
    missing.clear()
    assert run("05_int32_counts", NO_GPU, transport="mpi").verdicts == ["not affected", "not affected"]


@pytest.mark.parametrize("ranks", [0, -1, 65, "two", 2.5])
def test_05_names_a_wrong_number_of_ranks(run, ranks):
    with pytest.raises(ValueError, match=f"^ranks is {ranks!r}; expected"):
        run("05_int32_counts", NO_GPU, ranks=ranks)


def test_06_times_both_models(run):
    done = run("06_real_models", H100)
    assert done.verdicts == ["not affected", "not affected"]
    assert "repro.guard(fast=True) | 369 | " in done.text and "includes the fused chain" in done.text


@pytest.mark.parametrize(("stack", "size"), [(NO_GPU, "auto"), (H100, "small")], ids=["no GPU", "small"])
def test_06_names_its_stand_ins_and_neither_plots_them_nor_turns_green(run, stack, size):
    done = run("06_real_models", stack, size=size)
    assert done.verdicts == ["not run", "not run"] and not any(each.measurements for each in done.results)
    assert (
        "<h3>A small stand-in for DynUNet</h3>" in done.html
        and "Only a small stand-in for DynUNet" in done.text
    )
    assert "<figure" not in done.html and GREEN not in done.html
    assert done.text.count("Fix, if affected: Call repro.guard(") == 1


def test_06_at_full_size_on_a_cpu_clears_no_gpu(run):
    assert run("06_real_models", NO_GPU, size="full").verdicts == ["not run", "not run"]


def test_06_shows_both_benchmarks(run):
    text = run("06_real_models", H100, compile="true").text
    assert "both | a kernel | 7" in text and "pad | forward | 90% | 2.0×" in text


def test_07_draws_a_fault_and_compares_workarounds(run):
    done = run("07_case", OLD_CUDNN, case="cudnn-conv3d")
    assert done.verdicts == ["affected"]
    assert "Wrong outputs: 40.7%" in done.text and "repro.guard() | right | 3.64 ms | 529 kB" in done.text
    assert f"Upstream report: {catalogue.find('cudnn-conv3d').source}" in done.text


def test_07_can_skip_the_workarounds(run):
    [result] = run("07_case", OLD_CUDNN, case="cudnn-conv3d", workarounds="false").results
    assert (result.verdict.value, result.measurements) == ("affected", ())


def test_07_without_a_gpu_gives_the_true_reason_in_every_section(run):
    done = run("07_case", NO_GPU)
    assert done.text.count("Not run: ") == done.text.count("Not run: needs a GPU: there is no NVIDIA") == 4


def test_a_case_that_did_not_run_still_gives_the_fix_and_the_report_once(run):
    text = run("07_case", NO_GPU, case="cudnn-conv3d").text
    assert text.count("Fix, if affected: Load cuDNN 9.15") == text.count("pytorch/issues/163539") == 1


@pytest.mark.parametrize("case", layers.SILENT + layers.OTHERS, ids=lambda case: case.name)
def test_07_shows_a_layer_s_call_as_pytorch_that_runs(case, capsys):
    needs_its_operator(case.trigger.call)
    if "batch_norm_backward_reduce" in case.trigger.call.op:
        pytest.skip("this operator has neither a meta kernel nor one for the CPU")
    faults.show_as_torch(case)
    exec(capsys.readouterr().out.replace("'cuda'", "'meta'"), names := {"torch": torch})
    assert tree_leaves(names["y"])[0].is_meta


def test_08_gives_the_errors_the_layer_and_the_cost(run):
    done = run("08_large_layers", H100)
    assert done.verdicts == ["affected"]
    assert done.results[0].reason == (
        "With plain torch the video is wrong: its relative error is 0.88. The audit names decoder.upsampler. "
        "Under repro.guard() the video is right: its relative error is 0.01."
    )
    assert "repro.guard() | 0.01 | 2,000 ms | 50 GB" in done.text and "Fix: Call repro.guard()" in done.text
    assert done.html.count('class="bar wrong"') == 1 and len(done.outputs("image/png")) == 3
    assert "a.json" not in done.text and "a.py" not in done.text  # the audit's folder is gone


@pytest.mark.parametrize(
    ("latent", "answer", "verdict", "words"),
    [
        ("6,90,160", None, "not affected", "the video is right"),
        ("5,90,160", None, "not run", "says nothing about this stack"),
        ("6,90,160", Reply(Ending.RAISED, detail="INT_MAX"), "affected", "gave no video (raised: INT_MAX)"),
        ("6,90,160", Reply(Ending.OUT_OF_MEMORY, detail="9 GiB"), "not run", "(out of memory: 9 GiB)"),
    ],
)
def test_08_clears_a_stack_only_with_a_large_right_video(run, monkeypatch, latent, answer, verdict, words):
    def decode(self, build, device, way, reference, recorded=RecordedChild.decode):
        return (way == "torch" and answer) or recorded(self, build, device, "a right one", reference)

    monkeypatch.setattr(RecordedChild, "decode", decode)
    monkeypatch.setattr(RecordedChild, "audit", lambda *_: Summary(checked=9))
    monkeypatch.setattr(slabs, "show", lambda *_, **__: None)
    monkeypatch.setattr(video, "draw", lambda _: None)
    done = run("08_large_layers", H100, latent=latent)
    [result] = done.results
    assert (f"solid {GREEN}" in done.html) == (verdict == "not affected")
    assert result.verdict.value == verdict and words in result.reason


def own_model():
    """Its reference can slice the upsampling and the norm, but not the convolution or the padding."""
    layers = [
        torch.nn.Conv3d(2, 12, 3, padding=1),
        torch.nn.GroupNorm(3, 12, affine=False),
        torch.nn.Upsample(scale_factor=2),
    ]
    net = torch.nn.Sequential(*layers)
    return (
        lambda x, shift: {"y": torch.nn.functional.pad(net(x), (1, 1) * 4), "z": x.sum() + shift},
        torch.randn(1, 2, 3, 4, 5),
        2.0,
    )


@pytest.fixture
def really(monkeypatch):
    """The model of notebook 08 really runs, on the CPU, whatever the stack is said to be."""
    monkeypatch.setattr(
        RecordedChild, "decode", lambda _, build, device, *rest: video._decode(build, "cpu", *rest)
    )
    monkeypatch.setattr(
        RecordedChild, "audit", lambda _, build, device, folder: video._audit(build, "cpu", folder)
    )
    monkeypatch.setattr(slabs, "show", lambda *_, **__: None)
    monkeypatch.setattr(video, "draw", lambda _: None)


OWN_MODEL = "tests.articles.test_replayed:own_model"


def test_08_takes_the_reader_s_model_and_runs_again_after_the_verdict(run, really):
    done = run("08_large_layers", NO_GPU, model=OWN_MODEL)
    [result], study = done.results, done.names["study"]
    assert done.verdicts == ["not run"] and "The model ran on the CPU" in result.reason
    assert result.case.title == f"torch computes a call of {OWN_MODEL} wrongly" and "Hunyuan" not in done.text
    assert (
        float(
            re.search(
                r"torch the output agrees with the reference: its relative error is (\S+)\.", result.reason
            )[1]
        )
        < 1e-5
    )
    study.run_guarded()
    study.audit()
    assert study.result().reason == result.reason


@pytest.mark.parametrize(
    ("error", "audited", "verdict"),
    [
        (0.01, Summary(checked=9), "not affected"),
        (0.9, Summary(checked=9), "not run"),
        (0.01, Summary(checked=0), "not run"),
        (0.01, Summary(checked=9, unchecked=(Unchecked("layer", "call", "why", large=True),)), "not run"),
        (0.01, Summary(checked=9, findings=(Finding("layer", "call", "wrong", None),)), "affected"),
    ],
)
def test_08_judges_the_reader_s_model_by_the_audit(run, really, monkeypatch, error, audited, verdict):
    def decode(self, build, device, way, reference):
        return video.Run(error if way == "torch" else 0.0, 1.0, None, {}, Summary())

    monkeypatch.setattr(RecordedChild, "decode", decode)
    monkeypatch.setattr(RecordedChild, "audit", lambda *_: audited)
    done = run("08_large_layers", H100, model=own_model)
    assert done.verdicts == [verdict]
    # A reference that shares the fault must not vouch for torch, or for the guard.
    assert ("agrees with" in done.results[0].reason) == (verdict != "affected")


@pytest.mark.parametrize("model", ["resnet", torch.nn.ReLU(), 3])
def test_08_names_a_wrong_model(run, model):
    with pytest.raises(ValueError, match=r"^model is .*; expected a function that returns \(model, input\)"):
        run("08_large_layers", NO_GPU, model=model)


def test_08_without_a_gpu_splits_a_small_decoder_and_says_so(run):
    done = run("08_large_layers", NO_GPU)
    assert (
        done.verdicts == ["not run"] and "Not run: the decoder needs a GPU: there is no NVIDIA" in done.text
    )
    assert "with a limit of 65,536 in place of 2³¹" in done.text
    assert re.search(r"Conv3d \| 41,472 \| torch, on \d+ × \(1, ", done.text)
    assert float(re.search(r"unsplit result is (\S+)", done.text)[1]) < 1e-5


def test_08_s_reference_slices_every_kind_of_layer_and_keeps_the_result():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.GroupNorm(4, 16),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.ReplicationPad3d(1),
        torch.nn.Conv3d(16, 3, 3),
    )
    for parameter in model[0].parameters():
        torch.nn.init.normal_(parameter)
    x = torch.randn(2, 16, 3, 4, 5)
    with torch.no_grad(), torch.autograd.profiler.profile() as profiler, SlicedLayers():
        sliced = model(x)
    calls = Counter(event.name.removeprefix("aten::") for event in profiler.function_events)
    assert [calls[name] for name in ("group_norm", "replication_pad3d", "conv3d")] == [0, 2, 6]
    assert calls["upsample_nearest3d"] >= 2 and calls["cat"] == 3
    torch.testing.assert_close(sliced, model(x), atol=1e-4, rtol=1e-4)
