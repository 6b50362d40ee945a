"""``repro guard`` and ``repro audit`` on real scripts."""

import os
import re
import sys

import pytest

from repro.launcher import outside
from tests.commands import command

PRELUDE = """
import sys
import torch
from repro import ops
from tests.intercept.conftest import GPU, LIMIT
torch.set_num_threads(1)  # OpenMP hangs in a fork
pretence = ops.override(limit=LIMIT, stack=GPU)
pretence.__enter__()
"""


def test_a_script_keeps_its_arguments_and_status_and_its_children_are_guarded(tmp_path):
    (tmp_path / "train.py").write_text(
        PRELUDE
        + """
import multiprocessing
def work():
    torch.nn.Conv1d(8, 8, 3)(torch.ones(1, 8, 400))
if __name__ == "__main__":
    work()
    for how in ("fork", "spawn"):
        process = multiprocessing.get_context(how).Process(target=work)
        process.start()
        process.join()
    print(sys.argv[1:])
    sys.exit(7)
"""
    )
    done = command(tmp_path, "guard", "train.py", "--fast", "a b", "--help")
    assert (done.returncode, done.stdout) == (7, "['--fast', 'a b', '--help']\n"), done.stderr
    assert "processes: 3, calls rerouted: 3" in done.stderr
    assert "by rule conv-size" in done.stderr


@pytest.mark.parametrize(("watcher", "call"), [("guard", "ones(LIMIT).unique()"), ("audit", "rand(3).sin()")])
def test_strict_exits_with_3_for_a_call_that_is_left_unjudged(tmp_path, watcher, call):
    (tmp_path / "train.py").write_text(f"{PRELUDE}torch.{call}\nprint('done')")
    done = command(tmp_path, watcher, "--strict", "train.py")
    assert (done.returncode, "done" in done.stdout) == (3, watcher == "audit"), done.stderr


@pytest.mark.slow
def test_two_ranks_of_ddp_under_torchrun(tmp_path):
    (tmp_path / "ddp.py").write_text(
        PRELUDE
        + """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv1d(8, 8, 3))
model(torch.full((1, 8, 400), 1.0 + 2 * torch.distributed.get_rank())).sum().backward()
assert model.module.weight.grad.eq(2 * 398).all()
torch.distributed.destroy_process_group()
"""
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = command(tmp_path, "guard", *torchrun, "ddp.py")
    assert done.returncode == 0, done.stderr
    assert "2 × weight gradient of conv1d" in done.stderr


def test_an_audit_of_a_module_that_imports_repro_first(tmp_path):
    (tmp_path / "job.py").write_text(
        "from repro import conv1d\nimport torch\ntorch.nn.Conv1d(8, 8, 3)(torch.ones(1, 8, 9))"
    )
    done = command(tmp_path, "audit", "-m", "job")
    assert done.returncode == 0, done.stderr
    assert re.search(r"kinds of call checked: [1-9]\d*, wrong: 0", done.stderr)


def test_a_shell_script_that_starts_a_command_on_the_path(tmp_path):
    (tool := tmp_path / "bin/train").parent.mkdir()
    tool.write_text(
        f"#!{sys.executable}{PRELUDE}torch.nn.Conv1d(8, 8, 3)(torch.ones(1, 8, 400))\nprint(sys.argv[1:])"
    )
    tool.chmod(0o755)
    (tmp_path / "job.sh").write_text('train "$@"\nexit 5')
    done = command(tmp_path, "guard", "job.sh", "a; b", "$HOME", PATH=f"{tool.parent}:{os.environ['PATH']}")
    assert (done.returncode, done.stdout) == (5, "['a; b', '$HOME']\n"), done.stderr
    assert "processes: 1, calls rerouted: 1" in done.stderr


@pytest.mark.parametrize(
    ("name", "text", "starter"),
    [
        ("job.py", "#!/bin/sh", [sys.executable]),
        ("job", "import torch", [sys.executable]),
        ("job", "#!/usr/bin/env -S bash -e", ["/usr/bin/env", "-S bash -e"]),
        ("job.sbatch", "srun train", ["bash"]),
    ],
)
def test_what_starts_a_file(tmp_path, name, text, starter):
    (tmp_path / name).write_text(text)
    assert outside.command_line([str(tmp_path / name), "-x"]) == [*starter, str(tmp_path / name), "-x"]


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["guard", "missing.py"], 2, "missing.py does not exist"),
        (["guard", "--fats", "x.py"], 2, "no such option: --fats"),
        (["guard", "."], 2, ". is a folder"),
        (["guard", "false"], 1, "no process imported torch"),
        (["guard", "-m"], 2, "needs the name of a module"),
        (["audit", "-m", "this"], 3, "no process imported torch"),
    ],
)
def test_what_cannot_be_watched(tmp_path, arguments, status, text):
    done = command(tmp_path, *arguments)
    assert done.returncode == status
    assert text in done.stderr


def test_a_script_may_be_called_repro(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/repro.py").write_text(
        PRELUDE + "torch.nn.Conv1d(8, 8, 3)(torch.ones(1, 8, 400)); print('ran')"
    )
    done = command(tmp_path, "guard", "job/repro.py")
    assert (done.returncode, done.stdout) == (0, "ran\n") and "calls rerouted: 1" in done.stderr, done.stderr
