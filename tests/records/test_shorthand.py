"""Cases that are written by hand."""

import json

import pytest

from repro import records
from repro.cases import trial
from repro.cases.target import Target
from repro.records import Status
from tests.howto import blocks

CASES = [
    json.loads(blocks("formats.md")[0][1]),
    {"op": "F.conv2d", "shapes": [[2, 4, 9, 9], [6, 2, 3, 3]], "groups": 2, "dtype": "torch.float32"},
    {"op": "matmul", "shapes": [[5, 7], [7, 3]], "dtype": "half"},
    {"op": "softmax", "shape": [3, 5, 4, 4], "dim": 1, "dtype": "BF16", "channels_last": True},
    {"op": "layer_norm", "input": [3, 16], "dtype": "float32"},
    {"op": "interpolate", "input": [1, 2, 5, 5], "scale_factor": 2, "dtype": "float32"},
    {"op": "aten.cumsum", "input": [4, 9], "dim": 1, "dtype": "float64"},
]


def load(folder, fields):
    (folder / "mine.json").write_text(json.dumps(fields))
    return records.load(records.Case, folder / "mine.json")


@pytest.mark.parametrize("fields", CASES, ids=lambda fields: fields["op"])
def test_it_runs_and_can_be_stored(tmp_path, fields):
    case = load(tmp_path, fields)
    assert trial.run(case.trigger, "cpu", Target()).status is Status.RIGHT
    assert records.load(records.Case, records.save(case, tmp_path / "stored.json")) == case


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"op": "conv3", "input": [1], "dtype": "half"}, "conv3d"),
        ({"op": "matmul", "shapes": [[5, 7], [7, 3]]}, "dtype"),
        ({"op": "conv2d", "input": [1, 2, 5, 5], "dtype": "half"}, "weight"),
        ({"op": "softmax", "input": [3, 5], "dimm": 1, "dtype": "half"}, "dimm"),
    ],
)
def test_a_slip_is_named(tmp_path, fields, text):
    with pytest.raises(ValueError, match=text):
        load(tmp_path, fields)
