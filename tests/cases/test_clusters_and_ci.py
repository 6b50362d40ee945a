"""Scripts as cases, JUnit, the comparison of nodes, and the commands of the two how-tos."""

import json
import re
import shutil
import socket
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

from repro import records
from repro.cases import cluster, junit, script
from repro.cases.checkup import Checkup, Report
from repro.process.child import Environment
from repro.records import Case, Result, Verdict
from repro.system.diagnosis import Finding
from repro.system.loaded import Stack
from tests.commands import ROOT, command
from tests.howto import follow

RELEASE = ROOT / "tests/release/c7bc735"
H100 = Stack(torch="2.11.0", cudnn="9.19.0", driver="580.1", gpu="H100", capability=(9, 0))


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the verdicts depend on the stack")
def test_the_health_check_how_to(tmp_path):
    checked, reported = follow("health-check.md", tmp_path)
    assert (checked.returncode, reported.returncode) == (3, 0)
    stored = json.loads((tmp_path / f"health/{socket.gethostname()}.json").read_text())
    assert (stored["host"], stored["verdict"]) == (socket.gethostname(), "not run")
    assert reported.stdout.startswith("1 node: 1 not run")
    assert socket.gethostname() in (tmp_path / "health/report.html").read_text()


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the verdicts depend on the stack")
def test_the_ci_how_to(tmp_path):
    assert [done.returncode for done in follow("ci.md", tmp_path)] == [3, 0, 0, 0]
    assert any("conv2d" in case.name for case in (tmp_path / "calls").iterdir())
    known, mine = (
        ElementTree.parse(tmp_path / f"reports/{name}.xml").getroot()[0] for name in ("repro", "mine")
    )
    assert known.get("tests") == known.get("skipped") != "0"
    assert all("needs a GPU" in each.get("message") for each in known.iter("skipped"))
    assert [mine.get(count) for count in ("tests", "failures", "skipped")] == ["1", "0", "0"]


@pytest.mark.parametrize(
    ("name", "text", "verdict", "reason"),
    [
        ("ok.py", "print('fine')", Verdict.NOT_AFFECTED, "status 0"),
        ("_my script.py", "assert 1 == 2, 'wrong sum'", Verdict.AFFECTED, "AssertionError: wrong sum"),
        ("a.py", "import os; os.abort()", Verdict.AFFECTED, "signal 6"),
        ("a.py", "raise SystemExit(125)", Verdict.NOT_RUN, "status 125"),
        ("a.py", "import no_such_module", Verdict.NOT_RUN, "ModuleNotFoundError"),
        ("a.py", "def (", Verdict.NOT_RUN, "SyntaxError"),
        ("a.py", "import os; os.kill(os.getpid(), 9)", Verdict.NOT_RUN, "out of memory"),
        ("a.sh", 'echo "$LIBRARY on $CUDA_VISIBLE_DEVICES"; exit 2', Verdict.AFFECTED, "2: chosen on 5"),
        ("a.sh", "python -c 'import sys; sys.exit(sys.prefix)'", Verdict.AFFECTED, sys.prefix),
        ("plain", "#!/bin/sh\nexit 0", Verdict.NOT_RUN, "Permission denied"),
    ],
)
def test_a_scripts_verdict(tmp_path, monkeypatch, name, text, verdict, reason):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    (tmp_path / name).write_text(text)
    found = script.find(str(tmp_path / name))
    result = script.run(found, Environment(variables={"LIBRARY": "chosen"}), H100, "cuda:1", 60)
    assert result.verdict is verdict and reason in result.reason
    assert records.from_document(Result, records.to_document(result)) == result


def test_a_script_that_hangs_or_lacks_its_gpu_gives_no_verdict(tmp_path):
    (tmp_path / "a.sh").write_text("sleep 60")
    found = script.find(str(tmp_path / "a.sh"))
    for stack, reason in ((H100, "no end within 0.2 s"), (Stack(), "needs a GPU")):
        result = script.run(found, Environment(), stack, "cuda", 0.2)
        assert result.verdict is Verdict.NOT_RUN and reason in result.reason


def test_bisect_takes_a_script(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).write_text(f'#!/bin/sh\nWHICH={name} exec "{sys.executable}" "$@"\n')
        (tmp_path / name).chmod(0o755)
    (tmp_path / "fault.py").write_text("import os; assert os.environ['WHICH'] == 'old'")
    pythons = ("--python", "./old", "--python", "./new")
    done = command(tmp_path, "bisect", "fault.py", *pythons, REPRO_CACHE=str(tmp_path))
    assert done.returncode == 1
    assert "First bad: ./new, after ./old." in done.stdout


@pytest.mark.slow
def test_bisect_takes_the_function_of_a_hunts_case(tmp_path):
    (tmp_path / "myops.py").write_text("def mm(a, b):\n    return a @ b + 1")
    pythons = ("--python", sys.executable) * 2
    words = ("bisect", RELEASE / "case-hunt.json", "--op", "myops:mm", "--json", *pythons)
    done = command(tmp_path, *words, REPRO_CACHE=str(tmp_path))
    assert [step["result"]["verdict"] for step in json.loads(done.stdout)["steps"]] == ["affected"] * 2


def report(device="cuda:0", verdict=Verdict.NOT_AFFECTED, findings=(), **stack):
    result = Result(Case("conv", "A title", advice="Upgrade."), verdict, "<b>\x1b[0m 41% wrong")
    return Report(device, replace(H100, **stack), findings, (result,))


def test_junit_has_a_failure_for_a_case_and_for_the_stack():
    findings = (
        Finding("cudnn-downgrade", "fault", "Too old.", "pip install"),
        Finding("x", "warning", "Hm."),
    )
    reports = (
        report(verdict=Verdict.AFFECTED),
        report("cuda:1", Verdict.NOT_RUN, findings),
        report("cuda:2"),
    )
    root = ElementTree.fromstring(junit.render(Checkup(reports, "node1")))
    counts = [[each.get(name) for name in ("tests", "failures", "skipped")] for each in root]
    assert counts == [["1", "1", "0"], ["2", "1", "1"], ["1", "0", "0"]]
    assert root.find(".//failure").text == "<b>?[0m 41% wrong\nA title\nfix: Upgrade."


# What both junit-10.xsd of Jenkins' xUnit plugin and Windy Road's JUnit.xsd accept. For each element: a
# pattern for its children's tags, and one for each attribute. All but "skipped" and "message" are required.
TEXT, COUNT, SECONDS = r"(?s).*\S.*", r"\d+", r"\d+\.\d{3}"
JUNIT = {
    "testsuites": ("(testsuite )*", {}),
    "testsuite": (
        "properties (testcase )*system-out system-err ",
        dict.fromkeys(("name", "package", "hostname"), TEXT)
        | dict.fromkeys(("id", "tests", "failures", "errors", "skipped"), COUNT)
        | {"time": SECONDS, "timestamp": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d"},
    ),
    "properties": ("(property )*", {}),
    "property": ("", {"name": TEXT, "value": TEXT}),
    "testcase": ("(skipped |failure )?", {"name": TEXT, "classname": TEXT, "time": SECONDS}),
    "failure": ("", {"type": TEXT, "message": TEXT}),
    "skipped": ("", {"message": TEXT}),
    "system-out": ("", {}),
    "system-err": ("", {}),
}


def test_junit_follows_its_schemas():
    findings = Finding("cudnn-downgrade", "fault", "Too old."), Finding("x", "warning", "Hm.")
    reports = [replace(report(verdict=each, findings=findings), seconds=(1234.5,)) for each in Verdict]
    stored = records.load(Checkup, RELEASE / "checkup-affected.json").reports
    root = ElementTree.fromstring(junit.render(Checkup((*reports, *stored, Report("cpu", H100, (), ())))))
    assert {element.tag for element in root.iter()} == JUNIT.keys()
    for element in root.iter():
        children, attributes = JUNIT[element.tag]
        assert re.fullmatch(children, "".join(f"{child.tag} " for child in element))
        assert element.attrib.keys() == attributes.keys()
        assert all(re.fullmatch(attributes[name], value) for name, value in element.items())
    assert [suite.get("id") for suite in root] == [str(number) for number in range(len(root))]
    assert root[1].get("time") == root[1].find("testcase[@name='conv']").get("time") == "1234.500"
    assert "41% wrong" in root[1].findtext("system-out")


def test_the_report_names_the_nodes_that_differ_and_in_what(tmp_path):
    """The nodes are simulated."""
    nodes = {
        "a": (report(), report("cuda:1")),
        "b": (report(), report("cuda:1")),
        "bad-gpu": (report(), report("cuda:1", Verdict.AFFECTED)),
        "old": (report(cudnn="9.14.0"),),
    }
    for host, reports in nodes.items():
        records.save(Checkup(reports, host), tmp_path / host / "check.json")
    (tmp_path / "dead.json").touch()
    shutil.copy(RELEASE / "case-hunt.json", tmp_path)
    for _ in range(2):  # the second time, its own JSON lies there too
        done = command(tmp_path, "report", ".")
        found = records.load(cluster.Cluster, tmp_path / "report.json")
        assert {d.subject: {g.value: g.nodes for g in d.groups} for d in found.differences} == {
            "cuDNN": {"9.19.0": ("a", "b", "bad-gpu"), "9.14.0": ("old",)},
            "GPUs checked": {"2": ("a", "b", "bad-gpu"), "1": ("old",)},
            "case conv": {
                "not affected": ("a", "b", "bad-gpu (cuda:0)", "old"),
                "affected": ("bad-gpu (cuda:1)",),
            },
        }
        assert len(found.problems) == 1 and "dead.json" in done.stderr
    assert "5 nodes: 1 dead or unreadable, 1 affected, 3 not affected" in done.stdout
    assert "9.14.0 on 1 node: old" in done.stdout
    assert "&lt;b&gt;" in (tmp_path / "report.html").read_text()


def test_files_with_no_host_or_the_same_one_are_named_for_their_files(tmp_path):
    for name in ("checkup.json", "checkup-affected.json"):
        shutil.copy(RELEASE / name, tmp_path)
    for name in ("x", "y"):
        records.save(Checkup((report(),), "container"), tmp_path / f"{name}.json")
    nodes = cluster.compare(*cluster.load(list(tmp_path.iterdir()))).nodes
    assert {node.name: node.verdict.value for node in nodes} == {
        "checkup": "not affected",
        "checkup-affected": "affected",
        "x": "not affected",
        "y": "not affected",
    }


def test_a_report_keeps_both_jobs_and_nodes_and_overwrites_no_checkup(tmp_path):
    for name in ("checkup.json", "job.json"):
        shutil.copy(RELEASE / name, tmp_path)
    assert command(tmp_path, "report", ".").returncode == 0
    assert {each.name for each in tmp_path.glob("*.html")} == {"report.html", "report-nodes.html"}
    assert command(tmp_path, "report", ".", "--out", "checkup.html").returncode == 2
    assert (tmp_path / "checkup.json").read_bytes() == (RELEASE / "checkup.json").read_bytes()
