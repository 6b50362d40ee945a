"""One file, toy.py, makes an operator known to the guard, the splitter, the audit, the hunt and the cases."""

import json
from pathlib import Path

from tests.commands import command

WITH_TOY = {"REPRO_OPERATIONS": "tests.intercept.toy", "OMP_NUM_THREADS": "1"}
SCRIPT = """
import torch, repro
from tests.intercept.toy import scale_rows

x, scale = torch.randn(90, 100), torch.randn(90)
with repro.ops.override(limit=4096, stack=repro.stack(gpu="H100")), repro.guard() as guard:
    assert torch.equal(scale_rows(x, scale), x * scale[:, None])
assert [(each.backend, each.rule) for each in guard.reroutes] == [("split", "scalerows-size")]
scale_rows(x, scale)
"""


def test_it_is_guarded_split_audited_and_saved(tmp_path):
    assert len(Path(__file__).with_name("toy.py").read_text().splitlines()) < 100
    (tmp_path / "script.py").write_text(SCRIPT)
    audit = command(tmp_path, "audit", "--out", "cases", "script.py", **WITH_TOY)
    assert audit.returncode == 1 and "Traceback" not in audit.stderr, audit.stderr
    assert "of 9,000 values are wrong" in audit.stdout + audit.stderr
    [case] = (tmp_path / "cases").glob("*.json")
    replay = command(tmp_path, "check", case, **WITH_TOY)
    assert replay.returncode == 1 and "of 9,000 values are wrong" in replay.stdout, replay.stdout


def test_it_is_hunted(tmp_path):
    options = ["--like", "toy.scale_rows", "--device", "cpu", "--calls", 10, "--minutes", 1, "--json"]
    hunt = command(tmp_path, "hunt", *options, **WITH_TOY)
    assert hunt.returncode == 1, hunt.stderr
    [finding] = json.loads(hunt.stdout)["findings"]
    rows, columns = finding["sketch"]["sizes"]
    assert finding["confirmed"] and 4096 < rows * columns <= 4096 + 2 * max(rows, columns)


OPTIONAL_LIST = """
import torch, repro

@torch.library.custom_op("mine::scale", mutates_args=())
def scale(input: torch.Tensor, factors: list[int] | None = None) -> torch.Tensor:
    return input * (2 if factors is None else sum(factors))

scale.register_fake(lambda input, factors=None: torch.empty_like(input))

class Scale(repro.Operator):
    operators = ("mine::scale",)

    def cut(self, task):
        return repro.Cut("rc", input="rc")

repro.register(Scale())
with repro.ops.override(limit=4096, stack=repro.stack(gpu="H100")), repro.guard() as guard:
    assert (torch.compile(lambda x: scale(x, None))(torch.ones(100, 100)) == 2).all()
assert [each.backend for each in guard.reroutes] == ["split"]
"""


def test_compiled_code_keeps_an_optional_list_optional(tmp_path):
    (tmp_path / "script.py").write_text(OPTIONAL_LIST)
    done = command(tmp_path, "guard", "script.py")
    assert done.returncode == 0, done.stderr
