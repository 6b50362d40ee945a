"""``repro run`` and ``repro report``, with real kernels."""

import itertools
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest

from repro import records
from repro.batch import report
from repro.batch.jobs import Job, plan
from repro.process.child import BOOTSTRAP
from repro.process.command import MARK
from repro.records import Case, Result, Verdict
from tests.commands import REPRO, command, environment

BODY = """
import json, os, pathlib, signal, subprocess, sys, time
start = time.time()
if act == "hang" or os.path.exists("hang-now"):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    pathlib.Path("hanging").write_text(os.environ["REPRO_JOB"])
    time.sleep(600)
if act == "killed" and not os.path.exists("mended"):
    os.kill(os.getpid(), signal.SIGKILL)
if act == "exit":
    sys.exit(0)
time.sleep(0.5)
with open("log", "a") as log:
    print(json.dumps([act, os.environ.get("CUDA_VISIBLE_DEVICES"), start, time.time()]), file=log)
"""


@pytest.fixture
def folder(tmp_path):
    new = nbformat.v4.new_code_cell
    cells = [
        new('act = "work"', metadata={"tags": ["parameters"]}),
        new("print('begun')"),
        new(BODY),
        new("1"),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "mine.ipynb")
    return tmp_path


def log(folder):
    return [json.loads(line) for line in (folder / "log").read_text().splitlines()]


def jobs(folder):
    found = [records.load(Job, path) for path in folder.glob("out/*/job.json")]
    return {json.loads(job.parameters)["act"]: job for job in found}


def survivors(folder):
    mark = (folder / "hanging").read_text()
    return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get(MARK) == mark]


def interrupted(folder, number, *words):
    """The exit status of a run that gets this signal once its job hangs."""
    process = subprocess.Popen(
        [*REPRO, "run", "mine.ipynb", *words],
        cwd=folder,
        env=environment(),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not ((folder / "hanging").exists() and (folder / "hanging").read_text()):
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(number)
    return process.wait()


@pytest.mark.slow
def test_pretend_gpus_a_killed_job_and_a_resumed_run(folder):
    (folder / "grid.csv").write_text('act\na\nkilled\nb\n"\'); raise #"\n')
    words, gpus = ["run", "mine.ipynb", "--grid", "grid.csv", "--out", "out"], "3,GPU-8932f937,-1,5"
    first = command(folder, *words, CUDA_VISIBLE_DEVICES=gpus)
    assert first.returncode == 1, first.stderr
    assert {act: job.status for act, job in jobs(folder).items()} == {
        "a": "done",
        "killed": "failed",
        "b": "done",
        "'); raise #": "done",
    }
    assert {job.gpu for job in jobs(folder).values()} == {"3", "GPU-8932f937"}
    for a, b in itertools.combinations(log(folder), 2):
        assert a[1] != b[1] or a[3] <= b[2]
    assert all("begun" in path.read_text() for path in folder.glob("out/*/notebook.html"))

    (folder / "mended").touch()
    assert command(folder, *words, CUDA_VISIBLE_DEVICES=gpus).returncode == 0
    assert [entry[0] for entry in log(folder)[3:]] == ["killed"]


@pytest.mark.slow
def test_a_time_limit_and_an_early_exit_are_failures(folder):
    (folder / "grid.yaml").write_text("act: [hang, exit]")
    done = command(
        folder, "run", "mine.ipynb", "--grid", "grid.yaml", "--timeout", "12", CUDA_VISIBLE_DEVICES="0,1"
    )
    assert done.returncode == 1
    assert {act: job.status for act, job in jobs(folder).items()} == {"hang": "timed out", "exit": "failed"}
    pages = "".join(path.read_text() for path in folder.glob("out/*/notebook.html"))
    assert "This job timed out: no end within 12 s." in pages and pages.count('id="stopped"') == 2
    assert not survivors(folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_interruption_leaves_no_process_and_no_result(folder, number):
    assert interrupted(folder, number, "-p", "act", "hang") == (130 if number == signal.SIGINT else -9)
    psutil.wait_procs(survivors(folder), timeout=0 if number == signal.SIGINT else 5)
    assert not survivors(folder) and not jobs(folder)
    [problem] = report.gather([folder / "out"], None).problems
    assert problem.text == "mine with act=hang was interrupted, or is still running."
    [partial] = folder.glob("out/*/*.ipynb")
    assert nbformat.read(partial, 4).cells[2].outputs[0].text == "begun\n"


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["mine.ipynb", "-p", "atc", "1"], "did you mean 'act'"),
        (["mine.ipynb", "-p", "act"], "needs a name and a value"),
        (["01_cudnn_conv"], "did you mean '01_cudnn_conv3d'"),
        (["01_cudnn_conv3d", "-p", "download", "2"], "expected true or false"),
    ],
)
def test_wrong_usage_starts_nothing(folder, words, text):
    done = command(folder, "run", *words)
    assert (done.returncode, (folder / "out").exists()) == (2, False)
    assert text in done.stderr


def test_slurm(folder):
    if not shutil.which("sinfo") or not os.environ.get("REPRO_TEST_SLURM"):
        pytest.skip("submits real jobs: set REPRO_TEST_SLURM=1 on a machine with a running Slurm")
    (folder / "grid.yaml").write_text("act: [a, killed]")
    done = command(
        folder, "run", "mine.ipynb", "--grid", "grid.yaml", "--slurm", "--gpus", "0", "--sbatch", "mem=1G"
    )
    assert done.returncode == 1, done.stderr
    assert {act: job.status for act, job in jobs(folder).items()} == {"a": "done", "killed": "failed"}


def test_an_interrupted_rerun_keeps_the_finished_result(folder):
    assert command(folder, "run", "mine.ipynb", "-p", "act", "work").returncode == 0
    before = {path: path.read_bytes() for path in folder.glob("out/*/*")}
    (folder / "hang-now").touch()
    assert interrupted(folder, signal.SIGINT, "-p", "act", "work", "--again") == 130
    assert len(before) == 3 and {path: path.read_bytes() for path in before} == before


def test_a_file_that_cannot_be_written_is_named_and_is_not_wrong_usage(folder):
    """A limit on the size of files stands in for a full disk: the job's page is larger."""
    done = subprocess.run(
        [*REPRO, "run", "mine.ipynb"],
        cwd=folder,
        env=environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert re.search(r"cannot write /\S+/out/mine-\S+notebook.html: File too large", done.stderr)
    assert not jobs(folder)


@pytest.mark.parametrize(
    ("verdict", "model", "status"),
    [(Verdict.NOT_RUN, True, 3), (Verdict.AFFECTED, True, 0), (Verdict.AFFECTED, False, 1)],
)
def test_the_exit_status_follows_the_verdicts(folder, verdict, model, status):
    [order] = plan([str(folder / "mine.ipynb")], [], None, folder / "out")
    result = Result(Case("c", "title", model=model, advice="Do this."), verdict, "why")
    records.save(Job("mine", "{}", "done", results=(result,)), order.folder / "job.json")
    (order.folder / "notebook.html").touch()
    done = command(folder, "run", "mine.ipynb")
    assert done.returncode == status
    assert ("fix: Do this." in done.stdout) == (verdict is Verdict.AFFECTED)


def test_a_user_s_own_repro_py_hides_nothing_from_a_job(tmp_path):
    (tmp_path / "repro.py").write_text("raise SystemExit('the wrong repro')")
    (tmp_path / "mine.py").write_text("def rank(): return 7")
    cell = "from repro.pencil.launcher import *\nassert launch('mine:rank', 1, mpi=not missing_mpi()) == [7]"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)]), tmp_path / "a.ipynb")
    words = [sys.executable, BOOTSTRAP, "-m", "repro", "run", "a.ipynb"]  # as the installed command starts
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
