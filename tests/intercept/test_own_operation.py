"""One class makes an operator known to the guard, the splitter, the audit, the hunt and the cases."""

import json

from tests.commands import command
from tests.howto import follow

SCRIPT = "import torch, scaling; scaling.scale_rows(torch.randn(90, 100), torch.randn(90))"


def test_the_manuals_operator_is_guarded_hunted_audited_and_saved(tmp_path):
    guarded, hunt = follow("own-operation.md", tmp_path)
    assert "tensor(9000.)" in guarded.stdout and "rule scalerows-size" in guarded.stdout, guarded.stderr
    assert hunt.returncode == 1 and "confirmed" in hunt.stdout, hunt.stdout + hunt.stderr
    rows, columns = json.loads((tmp_path / "found/finding-1.json").read_text())["trigger"]["call"]["input"][
        "shape"
    ]
    assert 4096 < rows * columns <= 4096 + 2 * max(rows, columns)

    (tmp_path / "script.py").write_text(SCRIPT)
    audit = command(tmp_path, "audit", "--out", "cases", "script.py", REPRO_OPERATIONS="scaling")
    assert audit.returncode == 1 and "Traceback" not in audit.stderr, audit.stderr
    assert "of 9,000 values are wrong" in audit.stdout + audit.stderr
    [case] = (tmp_path / "cases").glob("*.json")
    replay = command(tmp_path, "check", case, REPRO_OPERATIONS="scaling")
    assert replay.returncode == 1 and "of 9,000 values are wrong" in replay.stdout, replay.stdout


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
