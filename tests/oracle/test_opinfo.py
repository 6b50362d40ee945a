"""Right results of torch raise no alarm."""

import pytest

import repro
from repro.oracle import judging
from tests import opinfo

SHARES = 8


def alarms(infos, device, folder, most):
    found, checked = [], 0
    for info in infos:
        samples = list(opinfo.samples(info, device, most))
        with repro.audit(folder) as audit:
            for sample in samples:
                opinfo.run(info, sample)
        found += [f"{info.full_name}: {each.call}: {each.evidence}" for each in audit.findings]
        checked += audit.checked
    return found, checked


@pytest.mark.parametrize("share", opinfo.in_shares(SHARES), ids=range(SHARES))
def test_an_audit_of_torchs_samples_finds_nothing(share, device, tmp_path, monkeypatch):
    if device == "cuda":  # as a large call is checked
        monkeypatch.setattr(judging, "ON_HOST", 0)
    found, checked = alarms(share(), device, tmp_path, most=1)
    assert not found and checked > 50
