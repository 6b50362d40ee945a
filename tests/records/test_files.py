import json

import pytest

from repro import records
from repro.cases import catalogue
from repro.records import Case, RecordError


@pytest.mark.parametrize("case", [*catalogue.ALL, *catalogue.MODELS], ids=lambda case: case.name)
def test_a_case_survives_its_file(tmp_path, case):
    assert records.load(Case, records.save(case, tmp_path / "case.json")) == case


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 2, "version.*newer than this release"),
        ("name", "../up", "name.*expected up to 100 letters"),
        ("titel", "t", "titel.*did you mean 'title'"),
        ("trigger.call.input.dtype", "__import__('os')", r"trigger\.call\.input\.dtype"),
        ("trigger.call.conv.stride", [1, 0, 1], r"trigger\.call\.conv\.stride"),
        ("trigger.call.input.shape", "wide", r"trigger\.call\.input\.shape"),
    ],
)
def test_a_malformed_case_names_its_field(tmp_path, path, value, message):
    document = place = records.to_document(catalogue.CORE[0])
    *outer, last = path.split(".")
    for key in outer:
        place = place[key]
    place[last] = value
    (tmp_path / "case.json").write_text(json.dumps(document))
    with pytest.raises(RecordError, match=message):
        records.load(Case, tmp_path / "case.json")
