"""A simulated fault in any of torch's CPU kernels is found, named, replayed and mended."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import repro
from repro import WrongResultWarning, records
from repro.cases import trial
from repro.cases.target import Target
from repro.intercept.state import state
from repro.records import Status
from tests.intercept.faults import faulty
from tests.marks import slow

INDEX = torch.tensor([3, 0, 2, 5])
PLACES = torch.arange(4 * 6 * 8).view(4, 6, 8) * 5 % 8


def gradient(function):
    def run(x):
        x = x.clone().requires_grad_()
        y = function(x)
        return torch.autograd.grad(y, x, torch.arange(y.numel()).view(y.shape).cos())[0]

    return run


# Each takes a tensor of shape (4, 6, 8).
KERNELS = {
    "add.Tensor": lambda x: x + x[0],
    "add_.Tensor": lambda x: x.clone().add_(x, alpha=3),
    "add.out": lambda x: torch.add(x, x[0], out=torch.empty(0)),
    "mul.Tensor": lambda x: x * 3,
    "div_.Tensor": lambda x: x.clone().div_(x.exp()),
    "exp": torch.exp,
    "tanh.out": lambda x: torch.tanh(x, out=torch.empty_like(x)),
    "sigmoid_": lambda x: x.clone().sigmoid_(),
    "relu": F.relu,
    "gelu": F.gelu,
    "silu_backward": gradient(F.silu),
    "pow.Tensor_Scalar": lambda x: x**3,
    "clamp": lambda x: x.clamp(-1, 1),
    "where.self": lambda x: torch.where(x > 0, x, x[0]),
    "gt.Scalar": lambda x: x > 0,
    "masked_fill_.Scalar": lambda x: x.clone().masked_fill_(PLACES > 3, 2),
    "lerp.Scalar": lambda x: x.lerp(x[0], 0.3),
    "addcmul_": lambda x: x.clone().addcmul_(x, x[1]),
    "sum.dim_IntList": lambda x: x.sum(1),
    "sum.IntList_out": lambda x: torch.sum(x, 2, out=torch.empty(0)),
    "mean.dim": lambda x: x.mean((0, 2)),
    "var.correction": lambda x: x.var(1),
    "amax": lambda x: x.amax(0),
    "argmax": lambda x: x.argmax(2),
    "max.dim": lambda x: x.max(1)[0],
    "linalg_vector_norm": lambda x: x.norm(dim=1),
    "cumsum": lambda x: x.cumsum(1),
    "cumsum_": lambda x: x.clone().cumsum_(2),
    "cumprod.out": lambda x: torch.cumprod(x, 0, out=torch.empty(0)),
    "arange.start_out": lambda x: torch.arange(2.0, 50),
    "tril_": lambda x: x.clone().tril_(),
    "sort.stable": lambda x: x.sort(dim=1, stable=True)[0],
    "topk": lambda x: x.topk(3)[0],
    "cat": lambda x: torch.cat([x, x[:, :2]], 1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(2, 1),
    "gather": lambda x: x.gather(2, PLACES),
    "index.Tensor": lambda x: x[:, INDEX],
    "index_select": lambda x: F.embedding(INDEX, x[0]),
    "scatter_add_": lambda x: x.clone().scatter_add_(2, PLACES, x),
    "index_add_": lambda x: x.clone().index_add_(1, INDEX, x[:, :4]),
    "masked_select": lambda x: x.masked_select(PLACES > 3),
    "embedding_dense_backward": gradient(lambda x: F.embedding(INDEX, x[3])),
    "_embedding_bag_forward_only": lambda x: F.embedding_bag(INDEX.view(2, 2), x[0]),
    "_softmax": lambda x: x.softmax(1),
    "_log_softmax_backward_data": gradient(lambda x: x.log_softmax(2)),
    "nll_loss_forward": lambda x: F.nll_loss(x[:, 0], INDEX),
    "mse_loss_backward": gradient(lambda x: F.mse_loss(x, x.detach().flip(0))),
    "mse_loss": lambda x: F.mse_loss(x, x.flip(0)),
    "native_layer_norm": lambda x: F.layer_norm(x, [8]),
    "native_group_norm": lambda x: F.group_norm(x, 2),
    "native_batch_norm_backward": gradient(lambda x: F.batch_norm(x, None, None, training=True)),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "max_pool2d_with_indices_backward": gradient(lambda x: F.max_pool2d(x, 2)),
    "upsample_bilinear2d": lambda x: F.interpolate(x[None], scale_factor=2, mode="bilinear"),
    "reflection_pad2d": lambda x: F.pad(x, (1, 2, 2, 1), "reflect"),
    "grid_sampler_2d": lambda x: F.grid_sample(x[None], x[None, ..., :2].sin(), align_corners=True),
    "im2col": lambda x: F.unfold(x[None], 2),
    "_fft_r2c": torch.fft.rfft,
    "mm": lambda x: x[0] @ x[1].T,
    "bmm": lambda x: x @ x.mT,
    "_scaled_dot_product_flash_attention_for_cpu": lambda x: F.scaled_dot_product_attention(*[x[None]] * 3),
}


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def spoil_at(at):
    def spoil(result, *args):
        x = next(x for x in tree_leaves((result, args)) if isinstance(x, torch.Tensor)).detach()
        if x.numel() and (at is None or x.numel() > at):
            place = np.unravel_index(x.numel() - 1 if at is None else at, x.shape)
            values = x.numpy()  # so that spoiling runs no kernel
            values[place] = ~values[place] if x.dtype is torch.bool else values[place] + 1

    return spoil


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    state.warned.clear()


@pytest.mark.parametrize("name", [slow(each) if at % 2 else each for at, each in enumerate(KERNELS)])
def test_a_planted_fault_is_found_replayed_and_mended(name, tmp_path):
    model, x = nn.Sequential(nn.Identity(), Layer(KERNELS[name])), torch.randn(4, 6, 8)
    right = model(x)
    with faulty(name, spoil_at(None)), warnings.catch_warnings():
        warnings.simplefilter("ignore", WrongResultWarning)
        with repro.audit(tmp_path) as audit:
            assert not torch.equal(model(x), right)
        assert {each.layer for each in audit.findings} == {"Sequential.1 (Layer)"}
        case = records.load(records.Case, audit.findings[0].case)
        assert trial.run(case.trigger, "cpu", Target()).status is Status.WRONG
        with repro.guard(verify=True):
            for _ in range(2):
                torch.testing.assert_close(model(x), right)
    assert trial.run(case.trigger, "cpu", Target()).status is Status.RIGHT


def test_a_kernel_with_no_other_reference_is_not_called_right(tmp_path):
    with faulty("special_airy_ai", spoil_at(None)), repro.audit(tmp_path) as audit:
        torch.special.airy_ai(torch.randn(4, 6, 8))
    assert [each.reason for each in audit.unchecked if "airy" in each.call] == [
        "only its own kernel could be its reference"
    ]
