import dataclasses

import pytest
import torch

from repro.oracle import inputs
from repro.oracle.hashing import Stream
from repro.records import TensorSpec
from repro.records.version1 import StoredCall
from tests.oracle import oracle
from tests.oracle.samples import CONV_OPS, conv_call, random_call, spec, torch_result, transformed


def largest_sum(call, operands):
    return torch_result(call, transformed(operands, torch.abs)).max()


@pytest.mark.parametrize("op", [*CONV_OPS, "matmul"])
def test_inputs_have_the_layout_asked_for_and_sums_that_bfloat16_holds(op):
    for seed in range(40):
        call = random_call(op, seed)
        operands = oracle.exact_inputs(call, "cpu", seed)
        for name, tensor in operands.items():
            assert (None if tensor is None else TensorSpec.of(tensor)) == getattr(call, name)
            assert tensor is None or torch.equal(tensor, tensor.round())
        assert largest_sum(call, operands) <= 256, call


def test_values_follow_the_seed_and_not_the_device(device):
    call = conv_call("conv", spec((1, 40, 20, 20)), spec((4, 40, 3, 3)))
    here, there, other = (oracle.exact_inputs(call, *args) for args in [("cpu", 1), (device, 1), ("cpu", 2)])
    assert torch.equal(here.input, there.input.cpu()) and torch.equal(here.weight, there.weight.cpu())
    assert (here.input != other.input).double().mean() > 0.7
    assert not torch.equal(here.weight != 0, other.weight != 0)


@pytest.mark.parametrize("shift", [1, 1024, 2**16, 2**30, 2**31, 2**32, 2**41])
def test_a_wrapped_offset_reads_other_values(shift):
    stream = Stream(2, 0, 2**42, torch.float32, torch.device("cpu"))
    assert (stream.read(5, 8000) != stream.read(5 + shift, 8000)).double().mean() > 0.7


def test_a_long_sum_has_terms_at_both_ends_and_beside_a_boundary(monkeypatch):
    monkeypatch.setattr(inputs, "_BOUNDARIES", (2**15,))
    call = conv_call("conv_grad_weight", spec((1, 2, 30000)), spec((3, 2, 1)))
    terms = oracle.exact_inputs(call, "cpu").grad_output[0] != 0
    in_bytes, in_elements = 2**15 // 8, 2**15 - 30000
    assert terms[:, [0, -1, in_bytes - 1, in_bytes, in_elements - 1, in_elements]].all()
    assert terms.unflatten(1, (30, 1000)).any(2).all()
    assert not torch.equal(terms[0], terms[1])


@pytest.mark.parametrize("op", ["conv_grad_input", "conv_grad_weight"])
def test_the_gradient_of_a_sum_has_strides_of_zero(op):
    call = conv_call(op, spec((2, 3, 30, 30)), spec((20, 3, 3, 3)))
    expanded = TensorSpec(call.grad_output.shape, (0,) * 4, "float64")
    call = dataclasses.replace(call, grad_output=expanded)
    operands = oracle.exact_inputs(call, "cpu")
    assert 100 < largest_sum(call, operands) <= 256
    assert oracle.check_exact(call, operands, torch_result(call, operands)).ok


def test_sliding_windows_stay_dense():
    call = StoredCall("matmul", spec((4, 300)), TensorSpec((300, 5), (1, 1), "float64"))
    assert 100 < largest_sum(call, oracle.exact_inputs(call, "cpu")) <= 256


def test_a_sum_that_cannot_be_sparse_is_refused():
    constant = TensorSpec((300,), (0,), "bfloat16")
    with pytest.raises(ValueError, match="no exact inputs exist for a sum of 300 terms"):
        oracle.exact_inputs(StoredCall("matmul", constant, constant), "cpu")


def test_a_read_between_the_elements_meets_nan():
    call = StoredCall("permute", TensorSpec((4,), (2,), "float32", 1), dims=(0,))
    assert oracle.exact_inputs(call, "cpu").input.as_strided((4,), (2,), 0).isnan().all()
