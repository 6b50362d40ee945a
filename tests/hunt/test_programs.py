"""``repro hunt --compiled``, and programs as cases."""

from dataclasses import replace
from unittest import mock

import pytest
from torch._inductor import decomposition

from repro import records
from repro.cases import catalogue, programs
from repro.cases.target import Target
from repro.hunt import reports, search
from repro.hunt.grouping import includes
from repro.hunt.guide import Guide
from repro.hunt.journal import Plan
from repro.hunt.sizing import Scope, aim
from repro.hunt.sketches import call_of, setup_of
from repro.ops.program import steps
from repro.records import Call, Case, Setup, Status, TensorSpec, Trial
from repro.records.functions import PROGRAM
from tests.commands import command
from tests.compiled.planting import aten, lowered, scaled
from tests.marks import slow

CPU = Scope("", False, 2**33, compiled=True)
SEED = 49  # its first program is an addition and one more step


def program(*texts):
    return Setup(Call.of(PROGRAM, x0=TensorSpec.dense((5, 7), "float32"), steps=texts))


def test_a_planted_fault_is_found_shrunk_and_replayed(tmp_path, monkeypatch):
    drawn = call_of(aim(SEED, 0, Guide(), CPU, False)[0]).args.steps
    assert len(drawn) == 2 and " add(" in drawn[0], "the draws have changed; choose another SEED"
    monkeypatch.setenv("REPRO_OPERATIONS", "tests.hunt.planted_lowering")
    plan = Plan(Target(), "cpu", SEED, compiled=True)
    [finding] = search.hunt(plan, search.Limits(200, calls=1), tmp_path, lambda *_: None).hunt.findings
    assert finding.confirmed and finding.shrunk and finding.group == "wrong in a program with add"
    assert finding.sketch.sizes == (1,) and "repro" not in (tmp_path / "finding-1.py").read_text()
    trigger = records.load(Case, tmp_path / "finding-1.json").trigger
    with scaled(aten.add.Tensor):
        assert programs.run(trigger, "cpu", Target()).status is Status.WRONG
        assert programs.run(trigger, "cpu", Target("guard")).status is Status.RIGHT


def test_a_wrong_decomposition_is_found_although_each_kernel_is_right():
    table = decomposition.select_decomp_table()
    no_caches = lowered(aten.neg.default, lambda right, x: right(x))
    with no_caches, mock.patch.dict(table, {aten.silu.default: lambda x: x * x.tanh()}):
        trial = programs.run(program("t1 = silu(x0)"), "cpu", Target())
    assert trial.status is Status.WRONG and trial.detail.startswith("result 0")


@pytest.mark.parametrize("index", [0, *map(slow, range(1, 12))])
def test_a_right_compiler_gives_no_finding(index):
    setup = setup_of(aim(0, index, Guide(), CPU, False)[0])
    assert programs.run(setup, "cpu", Target()).status is Status.RIGHT


def test_the_draws_reach_every_kind_of_step_and_their_scripts_are_python():
    sketches = [aim(0, index, Guide(), CPU, False)[0] for index in range(40)]
    calls = [call_of(each) for each in sketches]
    names = {steps.Step.parse(text).name for call in calls for text in call.args.steps}
    assert all(names & kind.keys() for kind in steps.KINDS.values())
    assert all(any(call.args.get(flag) for call in calls) for flag in ("backward", "dynamic", "below"))
    for sketch in sketches[:10]:
        for device in ("cpu", "cuda"):
            plan = Plan(Target("guard"), device, compiled=True)
            compile(reports.script(sketch, Trial(Status.WRONG), plan, 1), "script", "exec")


@pytest.mark.parametrize(
    "text",
    [
        "t1 = print(x0)",
        "t1 = add(x0, print(1))",
        "t1 = add(x0, x0.T)",
        "t1 = abs(x0)\nprint(1)",
        "t1 = add(x0)",
        1,
    ],
)
def test_a_stored_step_is_never_code(text):
    with pytest.raises(ValueError, match="step"):
        programs.run(program(text), "cpu", Target())


def test_a_shorter_program_s_group_includes_a_longer_one_s():
    short, long = "wrong in a program with add", "wrong in a program with add, cat"
    assert includes(short, long) and not includes(long, short) and not includes(short, "")
    assert not includes(short, long.replace("wrong", "crashed")) and not includes("wrong conv", "wrong conv2")


@pytest.mark.parametrize("case", catalogue.COMPILED, ids=lambda case: case.name)
def test_the_catalogue_s_programs_are_valid(case):
    for setup in (case.trigger, case.control):
        function = programs._Program(replace(setup, call=setup.call.but(backward=False)), "meta").function()
        assert function(*(records.signature.meta_tensor(x) for _, x in setup.call.tensors()))


@pytest.mark.slow
def test_the_commands_with_two_workers_under_the_guard(tmp_path):
    options = "--compiled --backend guard --device cpu --workers 2 --calls 4 --out found"
    assert (done := command(tmp_path, "hunt", *options.split())).returncode == 0, done.stdout + done.stderr
    assert len((tmp_path / "found/journal.jsonl").read_text().splitlines()) == 4
    names = [case.name for case in catalogue.COMPILED if case.any_device and "not mend" not in case.advice]
    done = command(tmp_path, "check", *names, "--device", "cpu", "--backend", "guard")
    assert done.returncode == 0, done.stdout
