"""The binding under another torch than it was built for, as after most installs by pip."""

import subprocess
import sys

import pytest

from tests.commands import environment

UNDER_ANOTHER_TORCH = """
import torch, repro
from repro.system import native_build
native_build.binding_tag = lambda: "another-torch"
print(repro.conv1d(torch.ones(1, 3, 4), torch.ones(1, 3, 2), backend="native").tolist())
"""


@pytest.mark.native
@pytest.mark.slow
def test_it_is_built_on_first_use_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE", str(tmp_path))
    for builds in (True, False):
        command = [sys.executable, "-c", UNDER_ANOTHER_TORCH]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
        assert done.stdout.strip() == "[[[6.0, 6.0, 6.0]]]", done.stderr
        assert ("building the binding" in done.stderr) == builds
