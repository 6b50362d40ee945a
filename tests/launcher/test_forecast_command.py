"""``repro forecast`` on scripts that were written for a GPU."""

import json
import re
import shlex
import sys

import pytest

from repro.launcher.forecast import landlock, steps
from repro.watch.peak_memory import PeakMemory
from tests import howto
from tests.commands import ROOT, command

TRAINING = """
import os, shutil, torch
from torch import nn
model = nn.Sequential(*[nn.Conv3d(16, 16, (1, 3, 3), padding=(0, 1, 1)) for _ in range(4)])
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
model.cuda()
shutil.rmtree("old")
try:
    while True:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(1, 16, 124, 1282, 722).to("cuda")).square().mean()
        assert loss < 1e6
        if loss.isnan():
            break
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
        print(f"loss {loss.item():.3f} on {loss.device}, state for {len(optimizer.state)}")
        torch.save(model.state_dict(), "new.pt")
        os.replace("new.pt", "last.pt")
finally:
    print("cleaning up")
"""


def files_in(folder):
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in folder.rglob("*")}


def test_an_endless_training_script_is_stopped_and_changes_no_file(tmp_path):
    (tmp_path / "old").mkdir()
    texts = {
        "train.py": TRAINING,
        "job.sh": f'"{sys.executable}" train.py; rm last.pt',
        "last.pt": "a week's work",
    }
    for name, text in {**texts, "old/1.pt": "more"}.items():
        (tmp_path / name).write_text(text)
    before = files_in(tmp_path)
    done = command(tmp_path, "forecast", "--gpu", "RTX 4090", "--cudnn", "9.14", "--show-output", "job.sh")
    assert done.returncode == 1 and files_in(tmp_path) == before, done.stderr
    assert "loss ? on cuda:0, state for 8" in done.stderr and "cleaning up" not in done.stderr
    for text in ("layers at risk: 4", "Sequential.0 (Conv3d) and 3 like it", "does not fit in 24.0 GiB"):
        assert text in done.stdout
    assert "3 steps of the optimizer brought nothing new" in done.stdout and "last.pt" in done.stdout


def test_what_scripts_do_with_devices_values_and_files(tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "link").symlink_to("kept/best.pt")
    for name in ("best.pt", "log.txt"):
        (tmp_path / "kept" / name).write_text("old")
    before, script = files_in(tmp_path), ROOT / "tests/launcher/forecast_script.py"
    done = command(
        tmp_path, "forecast", "--gpu", "T4", "--json", script, HAS_LANDLOCK=str(landlock.is_available())
    )
    report = json.loads(done.stdout)
    assert report.get("problem") is None and files_in(tmp_path) == before, done.stderr
    assert "3 calls of the model brought nothing new" in report["repeated"]
    assert (
        report["peak_bytes"] == pytest.approx(2**36, rel=0.01) and not report["fits"] and done.returncode == 1
    )


def test_a_loop_that_ends_is_followed_to_what_comes_after_it():
    watch = steps.Steps(None, PeakMemory())
    for _ in range(200):
        watch.see("denoise", (1, 4))
        assert watch.after_model("unet") is None
    stops = [watch.after_model("unet") for _ in range(steps.MODEL_CALLS)]
    assert "brought nothing new" in stops[-1]


def test_steps_whose_shapes_keep_changing_come_to_an_end():
    watch, reason = steps.Steps(2, PeakMemory()), None
    while reason is None:
        watch.see("attend", watch.taken)
        reason = watch.after_optimizer("adam")
    assert watch.taken == 21 and "a later one may need more memory" in reason


def test_it_waits_for_every_optimizer_and_names_memory_that_grows():
    watch = steps.Steps(None, memory := PeakMemory())
    watch.expect("generator")
    assert not any(watch.after_optimizer("critic") for _ in range(5))
    assert watch.after_optimizer("generator") is None
    memory.live += 5 * 2**20
    assert "the last kept 5 MiB more" in watch.after_optimizer("critic")


def test_the_manuals_script_gets_what_the_page_shows(tmp_path):
    (_, script), (_, line), (_, shown), *_ = howto.blocks("forecast.md")
    (tmp_path / "train.py").write_text(script)
    done = command(tmp_path, *shlex.split(line)[1:])
    assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), done.stdout), done.stdout + done.stderr


@pytest.mark.slow
def test_each_rank_of_ddp_holds_its_weights_gradients_and_buckets(tmp_path):
    (tmp_path / "ddp.py").write_text(
        """
import os, torch
torch.distributed.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2**14, 2**14).to(rank), [rank])
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.ones(2, 2**14)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
"""
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = command(tmp_path, "forecast", "--gpu", "H100", "--json", *torchrun, "ddp.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["peak_bytes"] == pytest.approx(3 * 2**30, rel=0.05)


def test_a_branch_on_values_is_named_with_what_was_found_before_it(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "loss = torch.nn.Linear(2**14, 2**14, bias=False, device='cuda').weight.sum().item()\n"
        "if loss / 2 < 0.1:\n"
        "    print('good')\n"
    )
    done = command(tmp_path, "forecast", "--gpu", "T4", "--json", "job.py")
    report = json.loads(done.stdout)
    assert done.returncode == 3 and "job.py:3: if loss / 2 < 0.1:" in report["problem"]
    assert report["peak_bytes"] == pytest.approx(2**30, rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--gpu", "Z80", "true"], 2, "unknown GPU 'Z80'"),
        (["--gpu", "T4", "missing.py"], 2, "missing.py does not exist"),
        (["--gpu", "T4", "--timeout", "0.2", "sleep", "60"], 3, "no end within 0.2 s"),
    ],
)
def test_what_cannot_be_forecast(tmp_path, arguments, status, text):
    done = command(tmp_path, "forecast", *arguments)
    assert done.returncode == status and text in done.stderr
