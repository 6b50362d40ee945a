"""The catalogue's layer faults, as far as a machine with no GPU can judge them."""

import pytest

import repro.ops
from repro import records
from repro.cases import layers
from repro.records import Case, signature
from repro.runtime.operation import operation_for
from repro.runtime.planner import forbidding
from tests.cases.known import needs_its_operator

CASES = {case.name: case for case in (*layers.SILENT, *layers.OTHERS)}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def test_torch_accepts_both_calls_and_a_file_keeps_them(case, tmp_path):
    needs_its_operator(case.trigger.call)
    assert case.trigger != case.control and case.trigger.call.op == case.control.call.op
    for setup in (case.trigger, case.control):
        assert not (draws := operation_for(setup.call.op).draws) or draws.accepts(
            signature.completed(setup.call)
        )
    assert records.load(Case, records.save(case, tmp_path / "case.json")) == case


RULES = {
    "antialias-tall": "resample-grid",
    "attention-dropout": "attention-dropout",
    "attention-mask-gradient": "attention-mask-gradient",
    "attention-shared-keys": "attention-shared-keys",
    "attention-workspace": "attention-workspace",
    "batch-norm-bias-gradient": "batch-norm-half-sum",
    "flip-expanded": "flip-expanded",
    "max-pool2d-misaligned": "max-pool-alignment",
    "max-pool3d-tall": "pool-grid",
    "prod-half": "prod-half",
    "reflect-pad1d-gradient": "pad-grid",
    "solve-many-sides": "solve-many-sides",
    "sync-batch-norm-half-sum": "batch-norm-half-sum",
}


def test_a_rule_keeps_the_trigger_from_torch(case):
    needs_its_operator(case.trigger.call)
    rule = forbidding(case.trigger.call, repro.stack(gpu="H100", torch="2.11.0", cudnn="9.19.0"))
    assert rule and rule.name == RULES.get(case.name, rule.name)
