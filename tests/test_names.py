"""What `import repro` alone gives."""

import subprocess
import sys

import pytest

import repro
from tests.commands import environment


def test_the_manuals_dotted_names_need_no_other_import():
    names = "repro.ops.override, repro.records.load, repro.pencil.autotune"
    code = f"import repro, sys; assert 'torch' not in sys.modules; {names}"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)


@pytest.mark.parametrize("name", ["conv4d", "ops.conv3d", ""])
def test_other_names_are_missing(name):
    assert not hasattr(repro, name)
