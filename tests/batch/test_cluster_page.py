"""The report on nodes. All nodes are simulated."""

import re
from dataclasses import replace

import pytest
import typer

from repro import records
from repro.batch import cluster_page
from repro.batch.jobs import Job
from repro.cases import catalogue
from repro.cases.checkup import Checkup, Report
from repro.cases.cluster import Cluster
from repro.cli.batch import report
from repro.records import Case, Result, Setup, Verdict, conv_call
from tests.batch.nodes import H100, checkup, compared, two_hundred

SMALL, LARGE = (Case("mine", "t", Setup(conv_call((1, 2, n), (2, 2, 3), "float32"))) for n in (8, 800))


def right(case, **fields):
    return Result(case, Verdict.NOT_AFFECTED, "exact", **fields)


def wrong(case):
    return Result(case, Verdict.AFFECTED, "41% wrong")


@pytest.mark.parametrize(
    "other",
    [LARGE, replace(SMALL, title="another"), replace(SMALL, trigger=replace(SMALL.trigger, seed=1))],
    ids=["call", "title", "seed"],
)
def test_two_cases_of_one_name_stay_apart(other):
    found = compared(a=checkup(wrong(other), right(SMALL)), b=checkup(right(other), right(SMALL)))
    [difference] = found.differences
    assert {group.value: group.nodes for group in difference.groups} == {
        "affected": ("a",),
        "not affected": ("b",),
    }
    assert len(compared(a=checkup(right(other)), b=checkup(right(SMALL))).differences) == 2


def test_a_verdict_under_the_guard_does_not_agree_with_plain_torch_s_but_other_advice_does():
    found = compared(a=checkup(right(SMALL)), b=checkup(right(SMALL, backend="guard")))
    assert [each.subject for each in found.differences] == ["case mine", "case mine under repro.guard()"]
    assert found.headline == "2 nodes: 2 not affected; 1 with no verdict on plain torch"
    assert not compared(a=checkup(right(SMALL)), b=checkup(right(replace(SMALL, advice="New.")))).differences


def test_healthy_nodes_get_no_alarm_colour_for_differing_or_for_a_model():
    usual = checkup(right(SMALL), wrong(catalogue.MODELS[0]))
    found = compared(a=usual, b=usual, c=checkup(right(SMALL), stack=replace(H100, driver="580.9")))
    assert found.headline == "3 nodes: 3 not affected"
    assert set(re.findall(r'class="verdict ?([\w-]*)"', cluster_page.render(found))) == {
        "",
        "model",
        "not-affected",
    }
    assert compared(a=checkup(right(catalogue.MODELS[0]))).headline == "1 node: 1 not run"


def test_200_nodes_are_three_groups_with_each_fix_once():
    found = two_hundred()
    assert [(each.verdict.value, len(each.nodes)) for each in found.alike] == [
        ("affected", 20),
        ("not run", 1),
        ("not affected", 177),
    ]
    assert found.alike[0].traits == {
        "cuDNN": "9.14.0",
        "diagnosis": "cudnn-downgrade",
        "case cudnn-conv3d": "affected",
    }
    page = cluster_page.render(found)
    assert page.count("is a downgrade from the 9.19.0") == page.count("nvidia-cudnn-cu13==9.19.0.56") == 1
    assert all(f">{n} values are wrong<" in page for n in range(1, 21))
    assert records.from_document(Cluster, records.to_document(found)) == found


def test_a_node_s_text_stays_text():
    case = Case("c", "<i>title", source="javascript:alert(1)", advice="<i>advice")
    results = (
        Result(case, Verdict.AFFECTED, "<i>why"),
        Result(replace(case, name="d"), Verdict.NOT_RUN, "<i>not"),
    )
    page = cluster_page.render(
        compared(["<i>dead"], **{"<i>a": checkup(*results, stack=replace(H100, gpu="<i>"))})
    )
    assert "<i>" not in page and 'href="javascript' not in page and "&lt;i&gt;dead" in page


def test_no_earlier_page_outlives_its_results(tmp_path, capsys):
    nodes = [records.save(checkup(right(SMALL)), tmp_path / f"{name}.json") for name in "ab"]
    job = records.save(Job("n", "{}", "done"), tmp_path / "n-1/job.json")
    report([tmp_path])
    assert 'href="./report-nodes.html">2 nodes: 2 not affected<' in (tmp_path / "report.html").read_text()

    job.unlink()
    for path in nodes:
        path.write_text("")
    report([tmp_path])
    page = (tmp_path / "report.html").read_text()
    assert "2 nodes: 2 dead or unreadable" in page and "not affected" not in page
    assert not list(tmp_path.glob("report-nodes.*"))

    for path in nodes:
        path.unlink()
    with pytest.raises(typer.Exit):
        report([tmp_path])
    assert "report.html is from an earlier report, and is out of date" in capsys.readouterr().err


def test_a_damaged_record_of_another_kind_is_no_dead_node(tmp_path):
    records.write_atomically(tmp_path / "n-1/job.json", "")
    records.write_atomically(tmp_path / "report.json", '{\n  "format": "repro.report",\n  "vers')
    report([tmp_path])
    assert [each.name for each in tmp_path.glob("*.html")] == ["report.html"]
    assert "1 job: 1 damaged" in (tmp_path / "report.html").read_text()


def test_a_node_that_left_out_the_usual_cases_is_not_healthy():
    usual, more = checkup(right(SMALL)), checkup(right(SMALL), right(LARGE))
    found = compared(a=more, b=more, c=usual)
    assert found.headline == "3 nodes: 2 not affected, 1 not run"
    assert "left out cases that most nodes have" in cluster_page.render(found)
    assert compared(a=usual, b=usual, c=more).headline == "3 nodes: 3 not affected"


def test_an_old_result_and_a_missing_gpu_reach_the_headline():
    def node(day, gpus, stack=H100):
        results = (right(SMALL, created=f"{day}T12:00:00+00:00"),)
        return Checkup(tuple(Report(f"cuda:{n}", stack, (), results) for n in range(gpus)))

    found = compared(
        a=node("2027-02-01", 2),
        b=node("2027-01-31", 2),
        down=node("2027-01-20", 2),
        short=node("2027-02-01", 1),
        other=node("no date", 1, replace(H100, gpu="L4")),
    )
    assert found.headline == "5 nodes: 5 not affected; 1 with an old result; 1 with fewer GPUs"
    assert [each.nodes for each in found.doubts] == [("down",), ("short",)]
    assert "Checked from 2027-01-20 to 2027-02-01." in cluster_page.render(found)
    assert records.from_document(Cluster, records.to_document(found)) == found


def test_busy_gpus_are_one_box_and_clear_no_node():
    def busy(free):
        return checkup(*(Result(x, Verdict.NOT_RUN, f"out of memory: {free} free") for x in catalogue.CORE))

    page = cluster_page.render(compared(a=busy("1.5 GiB"), b=busy("312 MiB"), c=busy("0 bytes")))
    assert page.count("<b>Not run,") == 1 and "312 MiB" in page and "0 bytes" in page
    assert "No case ran" in page and page.count("<td>not run</td>") == 1
    assert "Nothing that ran showed" in cluster_page.render(compared(a=checkup(right(SMALL)), b=busy(1)))
