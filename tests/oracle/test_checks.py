import math
import random

import pytest
import torch

from repro.oracle import boxes
from repro.records.version1 import StoredCall
from tests.oracle import oracle
from tests.oracle.samples import CONV_OPS, conv_call, random_call, spec, torch_result, transformed

SUMS = [*CONV_OPS, "matmul"]


def plant(result, rng, error):
    """Spoil a few elements, and return their indices in order."""
    indices = sorted({tuple(rng.randrange(n) for n in result.shape) for _ in range(3)})
    for index in indices:
        result[index] += error
    return indices


@pytest.mark.parametrize("op", SUMS)
def test_exact_check_passes_torch_and_finds_each_planted_error(op, monkeypatch):
    for seed in range(40):
        call, rng = random_call(op, seed), random.Random(seed)
        operands = oracle.exact_inputs(call, "cpu", seed)
        result = torch_result(call, operands)
        limit = (result.numel() + operands.input.numel()) * rng.choice([1, 3, 1000]) + 50
        monkeypatch.setattr(boxes, "budget", lambda device, limit=limit: limit)
        assert oracle.check_exact(call, operands, result).ok, call
        indices = plant(result, rng, 1)
        check = oracle.check_exact(call, operands, result)
        assert (check.wrong, check.first, check.last) == (len(indices), indices[0], indices[-1]), call
        assert (check.got - check.expected, check.max_error) == (1, 1)


@pytest.mark.parametrize("op", SUMS)
def test_boxes_of_a_single_term_give_the_same_answer(op, monkeypatch):
    small = (call for seed in range(200) if (call := random_call(op, seed)).input.numel < 30)
    calls = [call for call in small if call.weight.numel < 30][:3]
    assert calls
    for call in calls:
        operands = oracle.exact_inputs(call, "cpu")
        with monkeypatch.context() as patch:
            patch.setattr(boxes, "budget", lambda device: 1)
            assert oracle.check_exact(call, operands, torch_result(call, operands)).ok, call


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("op", SUMS)
def test_rounding_passes_and_a_planted_error_does_not(op, dtype, device):
    torch.manual_seed(0)
    for seed in range(10):
        call = random_call(op, seed, dtype)
        operands = transformed(oracle.exact_inputs(call, device), torch.randn_like)
        result, tf32 = torch_result(call, operands), torch.device(device).type == "cuda"
        assert oracle.check_rounded(call, operands, result, tf32).ok, call
        indices = plant(result, random.Random(seed), 1 + result.abs().max() / 2)
        assert oracle.check_rounded(call, operands, result, tf32).wrong == len(indices), call


def product(a, b):
    call = StoredCall("matmul", spec(a.shape, "float32"), spec(b.shape, "float32"))
    return call, oracle.Operands(a, b)


def test_tf32_rounding_is_a_fault_only_where_it_is_not_allowed():
    torch.manual_seed(0)
    a, b = torch.randn(64, 512), torch.randn(512, 64)
    truncated = [(t.view(torch.int32) & ~0x1FFF).view(torch.float32) for t in (a, b)]
    result = truncated[0] @ truncated[1]
    assert oracle.check_rounded(*product(a, b), result, tf32=True).ok
    assert oracle.check_rounded(*product(a, b), result, tf32=False).fraction > 0.5


def test_a_small_row_is_not_hidden_by_large_ones():
    torch.manual_seed(0)
    a, b = torch.randn(8, 64) * 1e6, torch.randn(64, 8)
    a[3] *= 1e-12
    result = a @ b
    result[3] = 0
    assert oracle.check_rounded(*product(a, b), result).wrong == 8


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_may_come_from_the_input_but_not_spread_or_vanish(poison):
    a, b = torch.ones(4, 5), torch.ones(5, 6)
    a[1, 2] = poison
    result = a @ b
    assert oracle.check_rounded(*product(a, b), result).ok
    result[0, 0], result[1, 1] = poison, 0
    check = oracle.check_rounded(*product(a, b), result)
    assert (check.wrong, check.first, check.last, check.max_error) == (2, (0, 0), (1, 1), math.inf)


def test_overflow_is_right_when_the_answer_does_not_fit():
    a = torch.full((2, 4), 200.0, dtype=torch.float16)
    infinite = torch.full((2, 2), math.inf, dtype=torch.float16)
    assert oracle.check_rounded(*product(a, a.T), infinite).ok
    assert oracle.check_rounded(*product(a, a.T), -infinite).wrong == 4


def test_an_inexact_algorithm_is_told_from_a_fault():
    call = conv_call("conv", spec((1, 4, 9, 9)), spec((8, 4, 3, 3)))
    operands = oracle.exact_inputs(call, "cpu")
    result = torch_result(call, operands)
    result[0, 1, 2, 3] += 1e-13
    check = oracle.check_exact(call, operands, result)
    assert check.wrong == 1 and check.only_rounding
    result[0, 0, 0, 0] += 1
    assert not oracle.check_exact(call, operands, result).only_rounding


def test_a_wrapped_offset_shows_on_the_map(device):
    call = conv_call("conv", spec((1, 4, 300, 200), "bfloat16"), spec((6, 4, 1, 3), "bfloat16"))
    operands = oracle.exact_inputs(call, device)
    wrapped = operands.input.clone()
    wrapped[:, 3, 150:] = wrapped[:, 0, :150]
    result = torch_result(call, oracle.Operands(wrapped, operands.weight))
    check = oracle.check_exact(call, operands, result)
    picture = check.map(1, 2)
    assert check.wrong == int((result != torch_result(call, operands)).sum())
    assert check.cell[1:3] == (1, 3) and picture.shape == (6, 100)
    assert (picture[:, :50] == 0).all() and (picture[:, 50:] > 0.8).all()
    assert picture.mean() == pytest.approx(check.fraction)
    assert (check.map(2, 1) == picture.T).all()


@pytest.mark.parametrize("op", ["conv_grad_weight", "matmul"])
def test_long_sums(op, device):
    if op == "matmul":
        call = StoredCall(op, spec((3, 40001)), spec((40001, 2)))
    else:
        call = conv_call(op, spec((1, 5, 40001)), spec((2, 5, 3)))
    operands = oracle.exact_inputs(call, device)
    assert oracle.check_exact(call, operands, torch_result(call, operands).round()).ok


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "int64", "complex128"])
def test_permute(dtype, device):
    call = StoredCall("permute", spec((7, 8, 9), dtype), dims=(2, 0, 1))
    operands = oracle.exact_inputs(call, device)
    result = torch_result(call, operands)
    assert oracle.check_exact(call, operands, result).ok
    assert oracle.check_exact(call, operands, operands.input.view(result.shape)).fraction > 0.4


def test_a_result_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"shape \(3, 2\), expected \(2, 3\)"):
        oracle.check_exact(*product(torch.ones(2, 4), torch.ones(4, 3)), torch.ones(3, 2))
