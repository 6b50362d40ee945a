import gc
import math
import warnings
import weakref

import pytest
import torch
from torch import nn

import repro
from repro import WrongResultWarning, records
from tests.intercept.faults import faulty, wrong_past

pytestmark = pytest.mark.filterwarnings("ignore:.*eager matmuls are not covered")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 3))
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.body(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_right_model_has_no_findings_even_with_nan_in_its_input(tmp_path, device, dtype):
    model, x = Net().to(device, dtype), torch.randn(2, 3, 12, 12, device=device, dtype=dtype)
    x[0, 0, 0, 0] = math.nan
    expected = model(x)
    with repro.audit(tmp_path) as audit:
        for _ in range(2):
            got = model(x)
            got.sum().backward()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert audit.ok and not list(tmp_path.iterdir())
    ops = [kind[0] for kind in audit.ledger.checked]
    assert (
        sum(op.startswith(("aten.convolution", "aten.addmm", "aten.mm")) for op in ops) == 8 < audit.checked
    )


def test_a_wrong_layer_is_named_saved_and_left_wrong(tmp_path):
    model, x = Net(), torch.randn(2, 3, 12, 12)
    right = model(x)
    with (
        faulty("_convolution", wrong_past(1000)),
        repro.audit(tmp_path) as audit,
        pytest.warns(WrongResultWarning),
    ):
        assert not torch.equal(model(x), right)
    [finding] = audit.findings
    assert finding.layer == "Net.body.1 (Conv2d)"
    assert "1 of 512 values are wrong" in finding.evidence
    assert records.load(records.Case, finding.case).trigger.call.args.input.shape == (2, 16, 10, 10)


def test_a_wrong_gradient_names_its_layer(tmp_path):
    def spoil(gradients, grad, input, weight, *_):
        if gradients[1] is not None and weight.shape[0] == 16:
            gradients[1].zero_()

    with (
        faulty("convolution_backward", spoil),
        repro.audit(tmp_path) as audit,
        pytest.warns(WrongResultWarning),
    ):
        Net()(torch.randn(2, 3, 12, 12)).sum().backward()
    assert [(each.layer, each.call[:15]) for each in audit.findings] == [
        ("Net.body.0 (Conv2d)", "weight gradient")
    ]


def test_a_file_is_refused_as_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is a file"):
        repro.audit(tmp_path / "file")


@pytest.mark.parametrize(("every", "findings"), [(None, 0), (2, 1)])
def test_a_fault_that_comes_later_needs_every(tmp_path, every, findings):
    x = torch.randn(4, 8)
    with repro.audit(tmp_path, every=every) as audit, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        x.softmax(1)
        with faulty("_softmax", lambda result, *_: result.numpy().fill(1)):
            for _ in range(2):
                x.softmax(1)
    assert len(audit.findings) == findings


def test_naming_a_layer_keeps_no_tensor_alive(tmp_path):
    class Layer(nn.Module):
        def forward(self):
            x = torch.ones(4).bernoulli_()  # not checked, so the audit notes its layer
            x.uniform_()
            earlier, x = weakref.ref(x), None
            return earlier()

    gc.disable()
    try:
        with repro.audit(tmp_path) as audit:
            assert Layer()() is None
    finally:
        gc.enable()
    assert {each.layer for each in audit.unchecked} == {"Layer"}
