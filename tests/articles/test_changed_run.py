"""Notebook 09, with its simulated fault."""

import pytest

from tests.articles.test_notebooks import run


@pytest.mark.slow
def test_it_names_the_call_and_the_side_and_gives_no_verdict(tmp_path):
    verdicts, text = run(tmp_path, "09_changed_run", device="cpu")
    assert verdicts == ["not run"]
    assert "With the simulated fault: they part in step 0, in Net.spatial (Conv3d)" in text
    assert "a is wrong" in text and "simulated fault | 1 |" in text and "torch as it is | 0 |" in text
