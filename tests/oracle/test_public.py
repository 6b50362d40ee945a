import pytest
import torch
import torch.nn.functional as F

import repro


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("op", "shapes", "kwargs"),
    [
        (F.conv1d, [(2, 4, 9), (6, 2, 3), (6,)], {"groups": 2, "stride": 2, "padding": 1}),
        (F.conv2d, [(3, 8, 9), (4, 3, 2, 3)], {"padding": "same", "dilation": (1, 2)}),
        (F.conv3d, [(1, 2, 5, 6, 7), (3, 2, 1, 3, 3)], {"padding": "valid"}),
        (F.conv_transpose2d, [(2, 4, 5, 5), (4, 3, 3, 3), (3,)], {"stride": 2, "output_padding": 1}),
        (torch.matmul, [(2, 1, 4, 5), (3, 5, 6)], {}),
        (F.linear, [(2, 3, 5), (4, 5), (4,)], {}),
        (torch.permute, [(2, 3, 4)], {"dims": (-1, 0, 1)}),
        (torch.transpose, [(2, 3, 4)], {"dim0": 0, "dim1": -1}),
    ],
)
def test_verify_says_where_a_result_is_wrong(op, shapes, kwargs, device):
    torch.manual_seed(0)
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    result = op(*args, **kwargs).detach().clone()
    assert repro.verify(op, result, *args, **kwargs, backend="torch")
    corner = tuple(n - 1 for n in result.shape)
    result[corner] += 0.5
    check = repro.verify(op, result, *args, **kwargs)
    assert not check and (check.wrong, check.first, check.shape) == (1, corner, result.shape)
    assert f"1 of {result.numel()} values are wrong" in check.summary()


def test_verify_under_autocast():
    torch.manual_seed(0)
    x, w = torch.randn(1, 8, 9, 9), torch.randn(4, 8, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert repro.verify(F.conv2d, F.conv2d(x, w), x, w).ok


def test_empty_results_and_sums():
    x, w = torch.ones(0, 2, 5), torch.ones(3, 2, 3)
    assert repro.verify(F.conv1d, F.conv1d(x, w), x, w).total == 0
    assert repro.verify(torch.matmul, torch.ones(2, 3), torch.ones(2, 0), torch.ones(0, 3)).wrong == 6


X, W, Y = torch.ones(1, 2, 5), torch.ones(3, 2, 3), torch.ones(1, 3, 3)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((torch.add, Y, X, W), {}, "cannot verify add: .*broadcast"),
        ((F.conv1d, Y, X), {}, "missing 1 required positional argument: 'weight'"),
        ((F.conv1d, None, X, W), {}, "result is NoneType"),
        ((F.conv1d, Y, X.to("meta"), W), {}, "input is a meta tensor"),
        ((F.conv2d, Y, X, W), {}, "do not have 2 spatial dimensions"),
        ((F.conv1d, Y, X[:, :1], W), {}, "input has 1 channels, expected 2"),
        ((F.conv1d, Y, X, W), {"stride": 0}, "stride is 0"),
        ((F.conv1d, Y, X, W), {"padding": "full"}, "padding is 'full'"),
        ((F.conv1d, Y, X, W), {"padding": 1}, r"expected \(1, 3, 5\)"),
        ((F.conv1d, Y.int(), X.int(), W.int()), {}, "cannot check conv in torch.int32"),
        ((torch.matmul, Y, X, W), {}, "cannot be multiplied"),
        ((torch.permute, Y, Y, (0, 1, 1)), {}, r"dims is \(0, 1, 1\)"),
    ],
)
def test_bad_input_is_named(args, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        repro.verify(*args, **kwargs)
