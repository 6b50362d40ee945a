import cProfile
import json
import pstats
import re
from dataclasses import replace

import pytest

from repro import records
from repro.batch import charts, folders, report, report_page
from repro.batch.jobs import Job
from repro.cases import catalogue, checkup, runner
from repro.cases.target import Target
from repro.records import Case, Measurement, Result, Verdict
from repro.system.loaded import Stack
from tests.commands import command


def save(folder, *results, parameters="{}", status="done", error=""):
    records.save(Job("n", parameters, status, error, seconds=18.0, results=results), folder / "job.json")
    (folder / "notebook.html").touch()


def page_of(folder):
    return report_page.render(report.gather([folder], folder))


def test_it_merges_machines_and_keeps_text_as_text(tmp_path):
    case = Case("conv", "<script>alert(1)</script>", source="javascript:alert(1)", advice="`<img src=y>`")
    for machine, cudnn, verdict, ms in (
        ("a", "9.14.0", Verdict.AFFECTED, 71.0),
        ("b #2", "9.9.0", Verdict.NOT_AFFECTED, 23.0),
    ):
        measurements = (Measurement("time", "<img src=x>", ms, "ms"), Measurement("time", "other", 1.0, "ms"))
        result = Result(case, verdict, "why", Stack(gpu="H100", cudnn=cudnn), measurements=measurements)
        save(tmp_path / machine / "n-1", result, parameters='{"label": "<img src=z>"}')
    records.write_atomically(tmp_path / "a/torn/job.json", '{"format": "repro.j')
    assert command(tmp_path, "report", "a", "b #2").returncode == 0
    page = (tmp_path / "a/report.html").read_text()
    data = json.loads((tmp_path / "a/report.json").read_text())
    assert "<script" not in page and "<img" not in page and "&lt;script&gt;" in page
    assert 'href="javascript' not in page
    assert 'href="./../b%20%232/n-1/notebook.html">not affected</a></b> in n<' in page
    assert data["changes"][0]["stack"] == ["cuDNN: 9.9.0 → 9.14.0"]
    assert data["changes"][0]["results"] == [
        "conv: not affected → affected",
        "conv, time, <img src=x>: 23 ms → 71 ms",
    ]
    assert "torn/job.json: is not valid JSON" in data["problems"][0]["text"]


def test_it_opens_with_what_is_affected_where_and_what_to_do(tmp_path):
    case = catalogue.find("cudnn-conv3d")
    for cudnn, verdict in (("9.7.0", Verdict.NOT_AFFECTED), ("9.14.0", Verdict.AFFECTED)):
        result = Result(case, verdict, "why", Stack(gpu="H100", cudnn=cudnn))
        save(tmp_path / cudnn, result, parameters=json.dumps({"cudnn": cudnn, "shape": [1, 16]}))
    opening, table = page_of(tmp_path).split("<table")
    expected = ("H100, cuDNN 9.14.0", case.title, "Load cuDNN 9.15", f'href="{case.source}"', "cuDNN 9.7.0")
    assert sorted(expected, key=opening.index) == list(expected)
    assert opening.count("not tested on this stack: conv2d-large-input") == 2
    assert "cudnn=9.14.0, shape=[1, 16]" in table


def test_failures_are_told_in_words(tmp_path):
    save(tmp_path / "a", parameters='{"fail": true}', status="failed", error="ValueError: a")
    save(tmp_path / "b", status="timed out", error="no end within 18 s")
    save(
        tmp_path / "c",
        Result(Case("c", "t", advice="Do this."), Verdict.NOT_RUN, "needs MPI"),
        parameters='{"a": 1}',
    )
    page = page_of(tmp_path)
    assert "n with fail=True failed after 18 s: ValueError: a." in page
    assert "n timed out: no end within 18 s. Give it longer with --timeout." in page
    assert "needs MPI" in page and page.count("Do this.") == 1


@pytest.mark.parametrize("stacks", [1, 2, 1000])
def test_the_work_is_linear_in_the_jobs(tmp_path, stacks):
    """Counted in function calls, which do not depend on the machine's load."""

    def calls(jobs):
        for index in range(jobs):
            stack = Stack(gpu="H100", cudnn=f"9.{index % stacks}")
            case = catalogue.cudnn_conv3d((1, 16, 2 + index // 2, 8, 8))
            save(
                tmp_path / str(index),
                Result(case, Verdict.AFFECTED, "why", stack),
                parameters=f'{{"n": {index}}}',
            )
        with cProfile.Profile() as profile:
            size = len(page_of(tmp_path))
        return pstats.Stats(profile).total_calls, size

    calls(1)
    few, more, most = (calls(jobs) for jobs in (10, 50, 90))
    for a, b, c in zip(few, more, most, strict=True):
        assert c - b < 1.05 * (b - a)


@pytest.mark.parametrize(
    ("gigabytes", "text"),
    [(0.000524, "524 kB"), (0.119, "119 MB"), (0.99996, "1 GB"), (22.0, "22 GB"), (0.0, "0 B")],
)
def test_memory_is_given_in_a_unit_that_suits_it(gigabytes, text):
    assert charts.quantity(gigabytes, "GB") == text


def test_a_chart_marks_wrong_results_and_needs_two_bars():
    chart = charts.html("time", {"torch (wrong)": 4.0, "repro": 1.0}, "ms")
    assert re.findall(r'class="bar (\w*)".*?;width:([\d.]+)%', chart) == [("wrong", "100.0"), ("", "25.0")]
    single = charts.html("time", {"torch": 4.0, "failed": float("nan")}, "ms")
    assert "<figure" not in single and "<b>time</b></div>torch: 4 ms" in single


def test_a_checkup_beside_the_jobs_counts_for_its_stack(tmp_path):
    stack, (first, second, *_) = Stack(gpu="H100", cudnn="9.19.0"), catalogue.CORE
    save(tmp_path / "n-1", Result(first, Verdict.NOT_AFFECTED, "right", stack))
    checked = checkup.Report("cuda", stack, (), (Result(second, Verdict.AFFECTED, "97% wrong", stack),))
    records.save(checkup.Checkup((checked,)), tmp_path / "node.json")
    (tmp_path / "other.json").write_text("[1]")
    page = page_of(tmp_path)
    assert "Verdicts: 1 affected, 1 not affected." in page and "affected</b> in repro check" in page
    assert second.name not in re.search("not tested on this stack: (.*)", page)[1]


def test_the_results_of_200_like_nodes_are_stored_once(tmp_path):
    stack = Stack(gpu="H100", cudnn="9.19.0")
    save(tmp_path / "n-1")
    results = tuple(Result(case, Verdict.NOT_AFFECTED, "exact", stack) for case in catalogue.ALL)
    nodes = [checkup.Checkup((checkup.Report("cuda", stack, (), results),), f"gpu{n}") for n in range(200)]
    file = records.save(report.merge(folders.search([tmp_path]), nodes, None), tmp_path / "report.json")
    [column] = (merged := records.load(report.Report, file)).columns
    assert [entry.times for entry in column.entries] == [200] * len(results)
    assert f"Verdicts: {200 * len(results)} not affected." in report_page.render(merged)


def test_a_verdict_on_somebody_s_function_is_not_one_on_torch(tmp_path):
    case = replace(catalogue.cudnn_conv3d((1, 2, 3, 8, 8), "float32"), control=None)
    with runner.torch_child() as child:
        result = runner.run_case(child, case, "cpu", Target(function="torch.nn.functional:conv3d"))
    save(tmp_path / "n-1", result, Result(case, Verdict.AFFECTED, "wrong", result.stack))
    assert result.verdict is Verdict.NOT_AFFECTED and result.function == "torch.nn.functional:conv3d"
    assert len(report.gather([tmp_path], None).columns[0].by_subject()) == 2
    assert "run with the function torch.nn.functional:conv3d" in page_of(tmp_path)
