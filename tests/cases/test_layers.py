"""The catalogue's layer faults, as far as a machine with no GPU can judge them."""

import pytest

import repro.ops  # noqa: F401 (it fills the table)
from repro import records
from repro.cases import layers
from repro.records import Case
from repro.runtime.operation import operation_for
from tests.cases.known import needs_its_operator

CASES = {case.name: case for case in (*layers.SILENT, *layers.OTHERS)}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def test_torch_accepts_both_calls_and_a_file_keeps_them(case, tmp_path):
    needs_its_operator(case.trigger.call)
    assert case.trigger != case.control and case.trigger.call.op == case.control.call.op
    for setup in (case.trigger, case.control):
        assert operation_for(setup.call.op).accepts(setup.call)
    assert records.load(Case, records.save(case, tmp_path / "case.json")) == case
