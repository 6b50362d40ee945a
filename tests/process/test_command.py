"""A command's output and status, and that none of its processes outlives it."""

import sys

import psutil

from repro.process.command import run_command


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_input_variables_output_and_status():
    done = run_command(["sh", "-c", r'cat; printf "a\n$WORD\377" >&2; exit 3'], {"WORD": "b"}, stdin="given")
    assert (done.ending, done.stdout, done.last_lines()) == ("exited with status 3", "given", "b\ufffd")


def test_the_time_limit_ends_a_process_that_left_the_session():
    done = run_command(["sh", "-c", "setsid sleep 60 & echo $!; sleep 60"], timeout=0.5)
    assert (done.status, done.ending) == (None, "no end within 0.5 s")
    assert is_gone(int(done.stdout))


def test_stopping_a_command_ends_the_commands_that_it_runs(tmp_path):
    file = tmp_path / "pid"
    inner = ["sh", "-c", f"echo $$ > {file}; exec sleep 60"]
    code = f"from repro.process.command import run_command; run_command({inner}, detached=True)"
    done = run_command([sys.executable, "-c", code], stop=lambda: file.exists() and bool(file.read_text()))
    assert done.ending == "stopped"
    assert is_gone(int(file.read_text()))
