"""No large call is trusted: it is split, or checked and mended, or else reported."""

import contextlib
import subprocess
import sys
import uuid

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import repro
from repro import CoverageWarning, WrongResultWarning, ops
from repro.intercept import large, routing
from repro.records.signature import tensors_of
from tests.gpu_memory import needs_gpu_memory
from tests.intercept.conftest import LIMIT
from tests.intercept.faults import faulty

pytestmark = pytest.mark.filterwarnings("error::repro.CoverageWarning", "error::repro.WrongResultWarning")
R = torch.randn


def is_large(*values):
    return any(x.numel() >= LIMIT for x in tensors_of(values))


def wrong(result, *args):
    """The last value of the first result, in a large call."""
    if is_large(result, args):
        first = tensors_of(result)[0]
        first[(-1,) * first.dim()] += 100 + first.abs().max()


def crash(result, *args):
    if is_large(result, args):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


def both_passes(function, inputs):
    torch.manual_seed(1)
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    y = tree_leaves(function(*inputs))[0]
    leaves = [x for x in inputs if x.requires_grad]
    return y, torch.autograd.grad(y, leaves, y.detach().sgn()) if y.requires_grad else ()


def eye_and(x):
    return x + 6 * torch.eye(x.shape[-1])


# The operator with the fault, a function that calls it, and the shapes of its inputs.
UNSAFE = {
    "_cdist_forward": (lambda a, b: torch.cdist(a, b, p=1), (137, 8), (64, 8)),
    "_cdist_backward": (lambda a, b: torch.cdist(a, b, p=1), (100, 8), (100, 8)),
    "rrelu_with_noise": (lambda x: F.rrelu(x, training=True), (5000, 3)),
    "_fft_r2c": (torch.fft.rfft, (100, 64)),
    "linalg_inv_ex": (lambda x: torch.linalg.inv(eye_and(x)), (300, 4, 4)),
    "linalg_matrix_exp": (torch.linalg.matrix_exp, (300, 4, 4)),
    "_linalg_svd": (torch.linalg.svdvals, (300, 4, 5)),
    "_int_mm": (lambda a, b: torch._int_mm((9 * a).char(), (9 * b).char()), (120, 32), (32, 40)),
    "searchsorted.Tensor": (lambda a, b: torch.searchsorted(a.sort()[0], b), (50,), (6000,)),
    "histc": (lambda x: torch.histc(x.detach(), 10, -1, 1), (9000,)),
    "renorm": (lambda x: x.renorm(2, 0, 5.0), (100, 100)),
    "_weight_norm_interface_backward": (lambda v, g: torch._weight_norm(v, g, 0), (100, 100), (100, 1)),
    "channel_shuffle": (lambda x: F.channel_shuffle(x, 2), (2, 6, 40, 40)),
    "addr": (torch.addr, (1,), (100,), (90,)),
}
SAFE = {
    "add.Tensor": (torch.add, (100, 1), (100,)),  # only its result is large
    "atan2": (torch.atan2, (100, 1), (100,)),  # the same, with another signature
    "index_select": (lambda x: x.index_select(0, torch.arange(600) % 9), (9, 10)),
    "sin": (torch.sin, (9000,)),
    "mul_.Tensor": (lambda a, b: a.clone().mul_(b), (9000,), (9000,)),
    "tanh_backward": (torch.tanh, (9000,)),
    "sum.dim_IntList": (lambda x: x.sum(1), (100, 100)),
    "amax": (lambda x: x.amax(0), (100, 100)),
    "gather": (lambda x: x.gather(0, torch.arange(9000).flip(0)), (9000,)),
    "flip": (lambda x: x.flip(0), (100, 100)),
}


@pytest.mark.parametrize("fault", [wrong, crash])
@pytest.mark.parametrize("name", UNSAFE)
def test_a_kernel_that_is_not_known_to_be_safe_never_gets_a_large_call(small_limit, name, fault):
    function, *shapes = UNSAFE[name]
    inputs = [R(shape) for shape in shapes]
    right = both_passes(function, inputs)
    with faulty(name, fault), repro.guard(strict=True) as guard:
        got = both_passes(function, inputs)
    torch.testing.assert_close(got, right, rtol=1e-4, atol=1e-4)
    assert any(each.call.startswith(name) and each.rule == "any-size" for each in guard.reroutes)


@pytest.mark.parametrize("name", SAFE)
def test_a_wrong_result_of_a_safe_kernel_is_mended_with_one_warning(small_limit, name):
    function, *shapes = SAFE[name]
    inputs = [R(shape) for shape in shapes]
    right = both_passes(function, inputs)
    with faulty(name, wrong), pytest.warns(WrongResultWarning) as caught:
        with repro.guard() as first:
            torch.testing.assert_close(both_passes(function, inputs), right)
        with repro.guard() as second:
            torch.testing.assert_close(both_passes(function, inputs), right)
    assert len(caught) == len(first.findings) > 0 and not second.findings and second.reroutes


def test_both_kinds_of_hook_see_a_result_that_alone_is_large(small_limit, any_hooks):
    a, b = R(100, 1), R(100)
    right = torch.lerp(a, b, 0.5), torch.cdist(a, a, p=1)
    with faulty("lerp.Scalar", wrong), faulty("_cdist_forward", crash), repro.guard():
        with pytest.warns(WrongResultWarning):
            torch.testing.assert_close((torch.lerp(a, b, 0.5), torch.cdist(a, a, p=1)), right)
        assert torch.equal(torch.lerp(a, b, 0.5), right[0])


def test_the_backward_pass_of_a_large_call_is_checked_after_the_with(small_limit):
    x = R(9000, requires_grad=True)
    with repro.guard():
        y = x.tanh()
    with faulty("tanh_backward", wrong), pytest.warns(WrongResultWarning):
        y.backward(torch.ones(9000))
    torch.testing.assert_close(x.grad, 1 - y**2)


def step(x):
    y = F.dropout(F.gelu(x) + x[:, :1] * x[:1], 0.3) + torch.native_dropout(torch.randn_like(x), 0.2, True)[0]
    return y, torch.autograd.grad(y.square().mean(), x), torch.get_rng_state()


@pytest.mark.native
def test_a_right_model_keeps_its_bits_and_is_checked_once(small_limit, monkeypatch):
    x = R(200, 200, requires_grad=True)
    torch.manual_seed(1)
    right = step(x)
    for _ in range(2):
        torch.manual_seed(1)
        with repro.guard() as guard:
            torch.testing.assert_close(step(x), right, rtol=0, atol=0)
        assert not (guard.reroutes or guard.unchecked) and large.memory().right
        monkeypatch.setattr(routing, "on_call", None)


def test_random_numbers_that_repeat_are_drawn_again(small_limit):
    def repeat(result, *_):
        if result.numel() == 2**17:
            result[2**16 :] = result[: 2**16]

    with faulty("uniform_", repeat), repro.guard(), pytest.warns(WrongResultWarning):
        x = torch.rand(2**17)
    assert not torch.equal(*x.chunk(2))


def test_zeros_prove_nothing(small_limit):
    def spoil(result, x):
        wrong(result * 1 if not x.any() else result, x)

    with faulty("sin", spoil), repro.guard():
        torch.zeros(9000).sin()
        with pytest.warns(WrongResultWarning):
            R(9000).sin()


def test_once_checks_have_had_their_time_calls_are_split_or_listed(small_limit, monkeypatch):
    monkeypatch.setattr(large, "_MOST_SECONDS", 1e-9)
    monkeypatch.setattr(large, "_SHARE", 1e-6)
    rows = [R(5000 + n) for n in range(48)]
    index = torch.arange(3)
    with repro.guard() as guard:
        for x in rows:
            x.sin(), x.index_select(0, index)
    assert max(large.memory().checks.values()) == large.FREE_KINDS + 1
    assert len(guard.reroutes) > 30 and [each.call[:12] for each in guard.unchecked] == ["index_select"]
    with repro.guard(strict=True) as guard:
        rows[-1].index_select(0, index)
    assert not guard.unchecked


@pytest.mark.parametrize(
    "function",
    [lambda x: F.mse_loss(x, x.detach().flip(0)), F.logsigmoid, lambda x: x.roll(64).cumsum(0).amax()],
    ids=["mean loss", "scratch", "others"],
)
def test_a_split_in_place_of_a_check_is_right(small_limit, monkeypatch, function):
    monkeypatch.setattr(large.Memory, "has_time", lambda *_: False)
    inputs = [R(9000, dtype=torch.float64)]
    right = both_passes(function, inputs)
    with repro.guard():
        torch.testing.assert_close(both_passes(function, inputs), right)


def test_an_optimizers_step_is_split_item_by_item(small_limit):
    def trained():
        torch.manual_seed(1)
        weights = [R(9000, requires_grad=True), R(5, requires_grad=True)]
        optimizer = torch.optim.SGD(weights, 0.1, momentum=0.9, fused=True)
        for _ in range(2):
            sum(x.square().sum() for x in weights).backward()
            optimizer.step()
        return weights

    right = trained()
    with faulty("_fused_sgd_", crash), repro.guard(strict=True):
        torch.testing.assert_close(trained(), right)


def test_checks_can_be_turned_off(small_limit):
    x = R(9000)
    with ops.override(checks=False), faulty("sin", wrong), repro.guard():
        assert x.sin()[-1] > 50


def test_what_is_neither_split_nor_checked_is_listed_by_each_guard_and_refused_by_a_strict_one(small_limit):
    x = R(9000)
    with repro.guard() as first, pytest.warns(CoverageWarning, match="unique"):
        x.unique()
    with repro.guard() as second:
        x.unique()
    assert first.unchecked == second.unchecked != {}
    with faulty("_unique2", crash), repro.guard(strict=True):
        for _ in range(2):
            with pytest.raises(CoverageWarning, match="unique"):
                x.unique()


def test_a_strict_audit_is_not_ok_with_an_unjudged_call(tmp_path):
    with repro.audit(tmp_path, strict=True) as strict, repro.audit(tmp_path) as plain:
        torch.ones(3).sin()
        assert strict.ok
        torch.rand(3)
    assert plain.ok and not strict.ok


def test_one_long_row_is_checked_since_it_cannot_be_split(small_limit):
    x = R(9000)
    with repro.guard(strict=True):
        x.sort()
    assert large.memory().right


def test_small_calls_import_neither_sympy_nor_dynamo():
    script = """if True:
        import sys, torch, repro
        x = torch.randn(1000, 64)
        with repro.ops.override(stack=repro.stack(gpu="H100")), repro.guard():
            torch.cdist(x, x[:900], p=1), torch.fft.irfft(torch.fft.rfft(x)), torch.linalg.qr(x), x.histc()
        assert not {"sympy", "torch._dynamo"} & {*sys.modules}
    """
    subprocess.run([sys.executable, "-c", script], check=True)


@contextlib.contextmanager
def foreign(kernel, schema="(Tensor x) -> Tensor"):
    """Another library's operator, and the shapes that its kernel has got."""
    library, name, shapes = torch.library.Library("other", "FRAGMENT"), f"op_{uuid.uuid4().hex}", []
    library.define(name + schema)
    library.impl(name, lambda x, *args: shapes.append(x.shape) or kernel(x, *args), "CPU")
    yield getattr(torch.ops.other, name), shapes


def test_another_librarys_pure_operator_is_checked_but_not_mended(small_limit):
    def kernel(x):
        result = x * 2
        wrong(result)
        return result

    with foreign(lambda x: x * 2) as (right, _), foreign(kernel) as (bad, _), repro.guard() as guard:
        right(R(900, 10))
        with pytest.warns(WrongResultWarning, match="could not be mended"):
            bad(R(900, 10))
    assert len(guard.findings) == 1 and not guard.reroutes


@pytest.mark.parametrize(
    ("kernel", "schema", "more", "runs_again"),
    [
        (lambda x: x.softmax(0), "(Tensor x) -> Tensor", (), True),
        (lambda x: x + torch.arange(len(x))[:, None], "(Tensor x) -> Tensor", (), True),
        (lambda x: x + torch.rand(1), "(Tensor x) -> Tensor", (), False),
        (lambda x: x.add_(1).clone(), "(Tensor(a!) x) -> Tensor", (), False),
        (lambda x, group: x.clone(), "(Tensor x, str group) -> Tensor", ("world",), False),
    ],
    ids=["mixes rows", "counts rows", "random", "in place", "collective"],
)
def test_another_librarys_operator_is_not_guessed_at(small_limit, kernel, schema, more, runs_again):
    x, warned = R(900, 10), pytest.warns(CoverageWarning, match="other.op_")
    with foreign(kernel, schema) as (operator, shapes), repro.guard() as guard, warned:
        operator(x, *more)
    assert (len(shapes) > 1) == runs_again and guard.unchecked and not guard.findings


@pytest.mark.gpu
def test_a_list_is_taken_item_by_item(small_limit):
    items = [R(9000, device="cuda"), R(5, device="cuda")]
    right = torch._foreach_norm(items)
    with repro.guard(strict=True) as guard:
        torch.testing.assert_close(torch._foreach_norm(items), right)
    assert guard.reroutes


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "deform_conv2d"])
def test_torchvision(small_limit, name):
    function = getattr(pytest.importorskip("torchvision.ops"), name)
    rois = torch.cat([torch.randint(3, (20, 1)), 4 * torch.rand(20, 2), 4 + 4 * torch.rand(20, 2)], 1)
    run, inputs = lambda x: function(x, rois, 5), [R(3, 20, 9, 9)]
    if name == "deform_conv2d":
        run, inputs = function, [R(40, 3, 7, 7), R(40, 18, 5, 5), R(4, 3, 3, 3), R(4)]
    right = both_passes(run, inputs)
    with repro.guard(strict=True) as guard:
        torch.testing.assert_close(both_passes(run, inputs), right, rtol=1e-4, atol=1e-4)
    assert sum(name in each.call for each in guard.reroutes) == 2


@pytest.mark.gpu
def test_cdist_whose_result_passes_2_to_the_32():
    needs_gpu_memory(21)
    a, b = R(137344, 8, device="cuda"), R(32768, 8, device="cuda")
    with repro.guard(strict=True):
        got = torch.cdist(a, b, p=1)
    rows = torch.arange(len(a) - 1, 0, -499, device="cuda")
    torch.testing.assert_close(got[rows], (a[rows, None] - b).abs().sum(2))


@pytest.mark.gpu
def test_rrelu_in_training_on_4_5e9_values():
    needs_gpu_memory(29)
    x = torch.full((4_500_000_000,), -1.0, dtype=torch.bfloat16, device="cuda")
    with repro.guard(strict=True):
        y = F.rrelu(x, 0.125, 0.375, training=True)
    for part in y.split(2**26):
        assert -0.375 <= part.min() < part.max() <= -0.125
        assert abs(part.mean(dtype=torch.float32) + 0.25) < 1e-3


@pytest.mark.gpu
def test_roi_align_and_its_gradient_on_4_5e9_values():
    roi_align = pytest.importorskip("torchvision.ops").roi_align
    needs_gpu_memory(21)
    x = torch.empty(68, 256, 512, 512, dtype=torch.float16, device="cuda")
    for image in x:
        image.normal_()
    rois = torch.tensor([[0, 10, 20, 80, 90], [67, 400, 300, 470, 370]], dtype=x.dtype, device="cuda")
    with repro.guard(strict=True):
        y = roi_align(x.requires_grad_(), rois, 7)
        (grad,) = torch.autograd.grad(y, x, torch.ones_like(y))
    ends, rois[1, 0] = torch.stack([x[0], x[67]]).detach().requires_grad_(), 1
    right = roi_align(ends, rois, 7)
    torch.testing.assert_close(y, right)
    (of_ends,) = torch.autograd.grad(right, ends, torch.ones_like(y))
    torch.testing.assert_close(torch.stack([grad[0], grad[67]]), of_ends, rtol=1e-2, atol=1e-3)
    assert not any(image.any() for image in grad[1:67])


@pytest.mark.gpu
def test_a_gpus_own_kernels_are_split_along_what_trials_find(small_limit):
    """They have no kernel for the CPU, or want aligned sizes."""
    for cell in (torch.nn.LSTMCell(4, 4, device="cuda"), torch.nn.GRUCell(4, 4, device="cuda")):
        x = R(700, 4, device="cuda")
        right = both_passes(cell, [x])
        with repro.guard(strict=True) as guard:
            torch.testing.assert_close(both_passes(cell, [x]), right, rtol=1e-4, atol=1e-4)
        assert sum("_thnn_fused" in each.call for each in guard.reroutes) == 2
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8, device="cuda") for shape in ((1003, 16), (16, 16)))
    with repro.guard(strict=True):
        got = torch._int_mm(a, b.t())
    assert torch.equal(got.cpu(), a.cpu().int() @ b.cpu().int().t())


@pytest.mark.gpu
def test_safe_operators_pass_their_checks_at_real_size():
    needs_gpu_memory(25)
    with repro.guard(strict=True) as guard:
        x = R(2**15 + 1, 2**16, dtype=torch.bfloat16, device="cuda")
        F.dropout(x.mul_(2), 0.1).sum(1)
    assert not guard.reroutes


@pytest.mark.gpu
@pytest.mark.parametrize("watch", ["guard", "fast", "audit", "nan"])
def test_a_number_that_torch_has_put_on_the_gpu_is_read(watch, tmp_path):
    """torch.pow makes its base a tensor there, and calls the operator for two tensors."""
    x = R(3, LIMIT, device="cuda")
    watcher = (
        repro.guard(fast=watch == "fast")
        if watch in ("guard", "fast")
        else repro.audit(tmp_path, nan=watch == "nan")
    )
    with ops.override(limit=LIMIT, fused_bytes=64), watcher:
        got = 2 ** x.clone(), torch._foreach_pow(2.0, [x[:, ::2]])[0]
    assert torch.equal(got[0], 2**x) and torch.equal(got[1], 2 ** x[:, ::2])
