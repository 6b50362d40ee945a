"""A report accounts for every job, and shows no result that a later run has replaced."""

from dataclasses import replace

import nbformat
import pytest

from repro import records
from repro.batch import jobs, report, report_page
from repro.batch.jobs import Job
from repro.cases import catalogue
from repro.records import Result, Verdict
from tests.batch.nodes import DOWNGRADED, H100

CASE = catalogue.CORE[0]


def done(verdict, stack=H100, backend="torch", case=CASE):
    return Job("n", "{}", "done", results=(Result(case, Verdict(verdict), "why", stack, "cuda", backend),))


FAILED, UNFINISHED = Job("n", "{}", "failed", "ValueError: a"), Job("n", "{}", "unfinished")
WRONG, RIGHT, NOT_RUN = done("affected"), done("not affected"), done("not run")


def save(folder, job):
    records.save(job, folder / ("unfinished-job.json" if job.status == "unfinished" else "job.json"))


@pytest.mark.parametrize(
    ("earlier", "later", "later_out", "is_replaced"),
    [
        (FAILED, RIGHT, "out", True),
        (FAILED, FAILED, "out", True),
        (UNFINISHED, RIGHT, "out", True),
        (WRONG, RIGHT, "out", True),
        (RIGHT, WRONG, "out", True),
        (NOT_RUN, RIGHT, "out", True),
        (replace(FAILED, host="a"), replace(RIGHT, host="a"), "out2", True),
        (replace(WRONG, host="a"), replace(RIGHT, host="a"), "out2", True),
        (replace(done("affected", DOWNGRADED), host="a"), replace(RIGHT, host="a"), "out", True),
        (FAILED, replace(RIGHT, source="/a/n.ipynb"), "out", True),
        # Another stack, machine, notebook or set of parameters says nothing about the earlier run.
        (replace(done("affected", DOWNGRADED), host="a"), replace(RIGHT, host="a"), "out2", False),
        (replace(FAILED, host="a"), replace(RIGHT, host="b"), "out2", False),
        (WRONG, RIGHT, "out2", False),
        (replace(FAILED, source="/b/n.ipynb"), replace(RIGHT, source="/a/n.ipynb"), "out", False),
        (FAILED, replace(RIGHT, parameters='{"a": 1}'), "out", False),
        # Nor does a run that did not test the same thing.
        (WRONG, NOT_RUN, "out", False),
        (WRONG, done("not affected", backend="guard"), "out", False),
        (WRONG, done("not affected", case=catalogue.cudnn_conv3d((1, 16, 4, 8, 8))), "out", False),
        (RIGHT, FAILED, "out", False),
        (FAILED, UNFINISHED, "out", False),
    ],
)
def test_which_later_run_replaces_an_earlier_one(tmp_path, earlier, later, later_out, is_replaced):
    save(tmp_path / later_out / "n-a", replace(later, time="2027-01-02"))
    save(tmp_path / "out/n-b", replace(earlier, time="2027-01-01"))
    merged = report.gather([tmp_path], None)
    assert {job.time: job.state == "replaced" for job in merged.jobs} == {
        "2027-01-01": is_replaced,
        "2027-01-02": False,
    }
    standing = [later] if is_replaced else [earlier, later]
    assert len(merged.problems) == sum(job.status != "done" for job in standing)
    shown = {entry.result for column in merged.columns for entry in column.entries}
    assert shown == {result for job in standing for result in job.results}


def test_an_edited_notebook_s_run_replaces_the_failure(tmp_path):
    for source, status in (("1 / 0", "failed"), ("1", "done")):
        nbformat.write(
            nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), tmp_path / "n.ipynb"
        )
        [planned] = jobs.plan([str(tmp_path / "n.ipynb")], [], None, tmp_path / "out")
        save(planned.folder, planned.record(status, ""))
    assert report.gather([tmp_path], None).headline == "2 jobs: 1 gave no verdict, 1 replaced."


def test_every_job_is_accounted_for(tmp_path):
    out = tmp_path / "out"
    save(out / "quiet", Job("quiet", "{}", "done"))
    jobs.PlannedJob(tmp_path / "queued.ipynb", {"size": 3}, out / "queued").announce()
    records.write_atomically(out / "stopped-1/unfinished-notebook.ipynb", "{}")
    save(tmp_path / "elsewhere/n-1", WRONG)
    (tmp_path / "elsewhere/n-1/notebook.html").touch()
    save(tmp_path / "not-asked-for/n-1", FAILED)
    for name, target in (("a", "elsewhere"), ("b", "elsewhere"), ("loop", "out"), ("up", "."), ("gone", "x")):
        (out / name).symlink_to(tmp_path / target)
    merged = report.gather([out], out)
    assert merged.headline == "4 jobs: 2 unfinished, 1 gave no verdict, 1 done. Affected in 1 case."
    assert [problem.text for problem in merged.problems] == [
        f"The link {out}/gone leads to {tmp_path}/x, which is missing.",
        "queued with size=3 has not started.",
        "stopped-1 was interrupted, or is still running.",
    ]
    page = report_page.render(merged)
    assert "gave no verdict:</b> quiet" in page and 'href="./a/n-1/notebook.html">Affected' in page


def test_a_faulty_stack_is_shown_and_the_guard_s_verdict_does_not_clear_torch(tmp_path):
    save(tmp_path / "n-1", done("not affected", DOWNGRADED, "guard"))
    page = report_page.render(report.gather([tmp_path], None))
    assert "1 faulty stack." in page and "is a downgrade from" in page and DOWNGRADED.cudnn_pinned in page
    assert f"{CASE.title}, run under repro.guard()" in page
    assert f"not tested on this stack: {CASE.name}," in page


def test_the_headline_counts_the_cases_that_no_job_has_decided(tmp_path):
    save(tmp_path / "n-1", NOT_RUN)
    assert report.gather([tmp_path], None).headline == "1 job: 1 done. 1 case did not run."
    save(tmp_path / "other-1", replace(RIGHT, notebook="other"))
    assert report.gather([tmp_path], None).headline == "2 jobs: 2 done."


def test_an_interrupted_second_run_is_listed_among_the_problems(tmp_path):
    save(tmp_path / "n-1", RIGHT)
    save(tmp_path / "n-1", UNFINISHED)
    [problem] = report.gather([tmp_path], None).problems
    assert problem.text == "A later run of n did not finish, so its earlier result is shown."
