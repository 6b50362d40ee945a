"""``repro hunt`` on the CPU, against planted faults."""

import json
import subprocess
import sys

import pytest

from repro.hunt.guide import Guide
from repro.hunt.sizing import Scope, aim
from repro.hunt.sketches import setup_of
from tests.commands import command, environment
from tests.howto import follow
from tests.marks import slow


def hunt(folder, name, calls=80):
    options = "--like conv2d --device cpu --minutes 0.7 --out found --json"
    done = command(
        folder,
        "hunt",
        "--op",
        f"tests.hunt.planted:{name}",
        *options.split(),
        "--calls",
        calls,
        OMP_NUM_THREADS="1",
    )
    return done, json.loads(done.stdout or "null")


@pytest.mark.parametrize(
    ("name", "group"),
    [
        slow("wrapped_offset", "wrong conv"),
        slow("dropped_tile", "wrong conv"),
        slow("wrong_gradient", "wrong conv_grad_weight"),
        ("crash", "crashed in conv: killed by signal 11 (Segmentation fault)"),
    ],
)
def test_a_planted_fault_is_found_confirmed_and_shrunk(tmp_path, name, group):
    done, report = hunt(tmp_path, name)
    assert done.returncode == 1, done.stderr
    [finding] = [each for each in report["findings"] if each["group"] == group]
    assert finding["confirmed"] and finding["shrunk"]
    if name == "crash":
        assert finding["sketch"]["sizes"][-1] == 41
    if name == "dropped_tile":
        assert finding["neighbour"]
        stem = tmp_path / "found" / finding["name"]
        assert subprocess.run([sys.executable, stem.with_suffix(".py")], env=environment()).returncode == 1
        assert "## Stack" in stem.with_suffix(".md").read_text()
        for function, status in ((name, 1), ("right", 0)):
            replay = command(
                tmp_path, "check", stem.with_suffix(".json"), "--op", f"tests.hunt.planted:{function}"
            )
            assert replay.returncode == status, replay.stdout
        assert "never runs code" in command(tmp_path, "check", stem.with_suffix(".json")).stdout


def test_a_right_function_has_no_finding_and_the_hunt_resumes(tmp_path):
    for calls in (20, 40):
        done, report = hunt(tmp_path, "right", 20)
        assert (done.returncode, report["statuses"], report["findings"]) == (0, {"right": calls}, [])


@pytest.mark.parametrize(
    ("name", "status", "text"), [("absent", 2, "cannot import"), ("refuses", 3, "refused")]
)
def test_a_function_that_cannot_be_tested_never_passes(tmp_path, name, status, text):
    done, _ = hunt(tmp_path, name, 10)
    assert done.returncode == status
    assert text in done.stdout + done.stderr


def test_the_how_to_for_ones_own_kernel(tmp_path):
    right, rounding = follow("own-kernel.md", tmp_path)
    assert right.returncode == 0 and "2^31" in right.stdout, right.stdout + right.stderr
    assert rounding.returncode == 1 and "confirmed" in rounding.stdout, rounding.stdout + rounding.stderr
    assert {file.suffix for file in (tmp_path / "found").glob("finding-1.*")} == {".json", ".md", ".py"}


def test_an_exception_is_a_finding(tmp_path):
    done, report = hunt(tmp_path, "raises_on_odd_widths", 12)
    assert done.returncode == 1, done.stderr
    assert any(each["confirmed"] and "odd width" in each["group"] for each in report["findings"])


def test_some_inputs_are_expanded_overlapping_or_large():
    setups = [setup_of(aim(0, index, Guide(), Scope("", False, 2**33), False)[0]) for index in range(150)]
    first = [spec for each in setups for _, spec in list(each.call.tensors())[:1] if spec.span < spec.numel]
    assert any(0 in x.strides for x in first) and any(0 not in x.strides for x in first)
    assert {each.scale for each in setups} == {1, 64, 2**14}


def test_several_workers_share_one_journal(tmp_path):
    options = "--like softmax --device cpu --workers 2 --calls 12 --out found --json"
    done = command(tmp_path, "hunt", *options.split())
    assert (done.returncode, json.loads(done.stdout)["calls"]) == (0, 12), done.stderr
