"""The scripts and the values of an audit's findings. Every fault here is simulated."""

import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import repro
from repro import records
from repro.cases import runner, trial
from repro.cases.target import Target
from repro.records import Case, Status, Verdict
from repro.reproducers import values
from tests.commands import environment
from tests.intercept.faults import faulty, wrong_past
from tests.intercept.test_opaque import far_end, no_tail, operator

pytestmark = pytest.mark.filterwarnings("ignore::repro.WrongResultWarning")


def status(finding):
    """Of the script, in a fork of this process, which has the simulated fault or not."""
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(finding.script_file, run_name="__main__")
    return stop.value.code


def replayed(finding):
    case = records.load(Case, finding.case)
    return runner.judge(case, trial.run(case.trigger, "cpu", Target()), None)


def found(folder, function, **options):
    with repro.audit(folder, **options) as audit:
        function()
    [finding] = audit.findings
    assert finding.script_file, finding.evidence
    assert finding.script == Path(finding.script_file).read_text() and "import repro" not in finding.script
    return finding


@pytest.fixture(autouse=True)
def _one_thread():
    """A fork has none of OpenMP's threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def above_1000(result, x, *_):
    result.numpy()[x.numpy(force=True) > 1000] = 0.5


def with_an_outlier():
    x = torch.randn(64, 48)
    x[37, 5] = 1234.5
    return x


def spoil_last(result, *_):
    next(x for x in reversed(result) if x is not None).numpy().flat[-1] += 1


def conv_gradient():
    weight = torch.randn(4, 3, 3, requires_grad=True)
    F.conv1d(torch.randn(2, 3, 20), weight).backward(torch.randn(2, 4, 18))


@pytest.mark.parametrize(
    ("name", "spoil", "function"),
    [
        ("_convolution", wrong_past(100), lambda: F.conv2d(torch.randn(2, 3, 9, 9), torch.randn(4, 3, 3, 3))),
        ("convolution_backward", spoil_last, conv_gradient),
        ("cumsum", lambda y, *_: spoil_last([y]), lambda: torch.randn(5, 7).T.cumsum(1, dtype=torch.float64)),
        ("cat", lambda y, *_: spoil_last([y]), lambda: torch.cat([torch.randn(3), torch.randn(4)])),
        ("tanh_", lambda y, *_: spoil_last([y]), lambda: torch.randn(9).tanh_()),
    ],
)
def test_a_fault_of_a_shape_needs_no_values(tmp_path, name, spoil, function):
    with faulty(name, spoil):
        finding = found(tmp_path, function)
        assert status(finding) == 1
    assert status(finding) == 0 and replayed(finding)[0] is Verdict.NOT_AFFECTED
    assert {each.suffix for each in tmp_path.iterdir()} == {".json", ".py"}


def test_a_replay_that_lacks_the_values_says_so(tmp_path, capfd):
    with faulty("tanh", above_1000):
        finding = found(tmp_path, with_an_outlier().tanh)
        assert status(finding) == 125 and "--save-values" in capfd.readouterr().out
        verdict, reason = replayed(finding)
    assert verdict is Verdict.NOT_RUN and "--save-values" in reason
    assert not any("1234" in each.read_text() for each in tmp_path.iterdir())


def test_saved_values_are_cut_down_and_move_with_their_folder(tmp_path):
    first = tmp_path / 'a """ \\N folder'
    with faulty("tanh", above_1000):
        finding = found(first, with_an_outlier().tanh, save_values=True)
        moved = first.rename(tmp_path / "moved")
        files = {key: str(moved / Path(getattr(finding, key)).name) for key in ("case", "script_file")}
        finding = type(finding)(**vars(finding) | files)
        assert status(finding) == 1 and replayed(finding)[0] is Verdict.AFFECTED
    assert status(finding) == 0 and replayed(finding)[0] is Verdict.NOT_AFFECTED
    [file] = moved.glob("*.values.zip")
    assert torch.frombuffer(bytearray(zipfile.ZipFile(file).read("input")), dtype=torch.float32) == 1234.5
    file.write_bytes(b"damaged")
    with pytest.raises(ValueError, match="cannot be read"):
        replayed(finding)
    file.unlink()
    assert status(finding) == 125


@pytest.mark.parametrize("kernel", [far_end, no_tail])
def test_another_librarys_operator_has_one(tmp_path, kernel):
    now = [kernel]
    function = operator(lambda x: now[0](x))
    finding = found(tmp_path, lambda: function(torch.randn(128, 64)))
    assert status(finding) == 1
    now[0] = lambda x: x * 2
    assert status(finding) == 0


def test_values_past_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "MOST_BYTES", 2)
    with faulty("tanh", above_1000):
        finding = found(tmp_path, with_an_outlier().tanh, save_values=True)
    assert "values were not saved" in finding.evidence and not list(tmp_path.glob("*.zip"))


def test_indices_are_saved_whole(tmp_path):
    x, index = with_an_outlier(), torch.tensor([37, 63])
    with faulty("index_select", lambda y, *_: above_1000(y, y)):
        finding = found(tmp_path, lambda: x.index_select(0, index), save_values=True)
        case = records.load(Case, finding.case)
        assert status(finding) == 1 and trial.run(case.trigger, "cpu", Target()).status is Status.WRONG


@pytest.mark.parametrize(("save_values", "expected"), [(True, 1), (False, 125)])
def test_the_first_nan_has_one(tmp_path, save_values, expected):
    finding = found(tmp_path, with_an_outlier().exp, nan=True, save_values=save_values)
    assert status(finding) == expected


def test_it_runs_with_no_repro_and_cannot_tell_with_no_torch(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(32)
    finding = found(tmp_path, x.log, nan=True)
    for missing, expected in (("repro", 1), ("torch", 125)):
        (folder := tmp_path / missing).mkdir()
        (folder / f"{missing}.py").write_text("raise ImportError")
        done = subprocess.run([sys.executable, finding.script_file], env=environment(PYTHONPATH=str(folder)))
        assert done.returncode == expected


def test_the_infinities_in_a_kernels_scratch_memory_are_no_fault(tmp_path):
    def impossible():
        F.ctc_loss(torch.randn(4, 1, 5).log_softmax(2), torch.ones(1, 3, dtype=torch.long), [4], [3])

    finding = found(tmp_path, impossible, nan=True, save_values=True)
    assert status(finding) == 1
    with faulty("_ctc_loss", lambda results, *_: results[0].numpy().fill(1)):
        assert status(finding) == 0


def test_a_call_with_out_gets_a_script(tmp_path):
    with faulty("atan2.out", lambda result, *_: result.numpy().fill(9)):
        finding = found(tmp_path, lambda: torch.atan2(torch.rand(50), torch.rand(50), out=torch.empty(50)))
        assert status(finding) == 1
    assert status(finding) == 0
