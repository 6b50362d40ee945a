"""Calls that could slip past the guard are covered, or warned of."""

import math
import threading
import warnings

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import repro
from repro import CoverageWarning, WrongResultWarning
from tests.intercept.conftest import pretending
from tests.intercept.faults import faulty
from tests.intercept.test_guard import integers


def rules(guard):
    return {each.rule for each in guard.reroutes}


@pytest.mark.parametrize("form", ["baddbmm", "addmm", "addbmm", "addmv"])
def test_a_product_is_scaled_before_it_is_rounded(small_limit, device, form, tmp_path):
    a, b = (
        torch.full(shape, 4.0, dtype=torch.float16, device=device) for shape in ((1, 2, 5000), (1, 5000, 2))
    )
    a, b = {"addmm": (a[0], b[0]), "addmv": (a[0], b[0, :, 0])}.get(form, (a, b))
    with repro.guard() as guard, repro.audit(tmp_path) as audit:
        got = getattr(torch, form)(a.new_zeros(2), a, b, beta=0, alpha=0.125)
    assert (got == 10_000).all() and guard.reroutes and audit.ok


def test_the_audit_judges_the_kernel_that_scaled(tmp_path):
    def spoil(result, *_):
        result *= 2

    with faulty("addmm", spoil), repro.audit(tmp_path) as audit, pytest.warns(WrongResultWarning):
        torch.addmm(integers(3), integers(4, 9), integers(9, 3), alpha=0.5)
    assert "alpha 0.5" in audit.findings[0].call


def test_a_target_that_would_have_to_grow_is_refused(small_limit):
    target = torch.ones(1, 3)
    with repro.guard(), pytest.raises(RuntimeError, match="Bad in-place call"):
        target.addmm_(torch.ones(2, 5000), torch.ones(5000, 3))
    assert target.shape == (1, 3)


def test_verify_leaves_a_convolution_of_no_channels_to_torch():
    x, w = torch.ones(1, 0, 5, 5), torch.ones(2, 0, 3, 3)
    with repro.guard(verify=True):
        got = F.conv2d(x, w)
    assert got.shape == F.conv2d(x, w).shape


def test_a_double_backward_is_guarded_after_the_with(small_limit, any_hooks):
    x, w = integers(1, 8, 400).requires_grad_(), integers(8, 8, 3).requires_grad_()
    with repro.guard() as guard:
        y = F.conv1d(x, w)
    [grad] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    before = sum(each.times for each in guard.reroutes)
    grad.square().sum().backward()
    assert sum(each.times for each in guard.reroutes) >= before + 3


def test_verify_checks_the_backward_pass_after_the_with(any_hooks):
    x = torch.randn(3, 9, requires_grad=True)
    [right] = torch.autograd.grad(x.softmax(1).square().sum(), x)
    with faulty("_softmax_backward_data", lambda grad, *_: grad.zero_()):
        with repro.guard(verify=True):
            y = x.softmax(1)
        with pytest.warns(WrongResultWarning):
            y.square().sum().backward()
    torch.testing.assert_close(x.grad, right)


@pytest.mark.native
def test_verify_falls_back_on_the_general_kernel_and_its_verdict_ends_with_the_guard():
    x, w = integers(1, 4, 9, 9), integers(4, 4, 3, 3)
    right = F.conv2d(x, w)
    with faulty("_convolution", lambda result, *_: result.add_(1)), repro.guard(verify=True) as guard:
        with pytest.warns(WrongResultWarning):
            assert torch.equal(F.conv2d(x, w), right)
        assert torch.equal(F.conv2d(x, w), right)
    assert [each.backend for each in guard.reroutes] == ["general"]
    with repro.guard(verify=True) as later:
        F.conv2d(x, w)
    assert not later.reroutes


def test_an_audit_lists_a_finding_once(tmp_path):
    x, w = integers(1, 4, 9, 9), integers(4, 4, 3, 3)
    with (
        faulty("_convolution", lambda result, *_: result.add_(1)),
        repro.audit(tmp_path, every=1) as audit,
        pytest.warns(WrongResultWarning),
    ):
        for _ in range(3):
            F.conv2d(x, w)
    assert len(audit.findings) == 1


def test_no_thread_slips_past_a_guard_that_is_on():
    x, w, called, stop = integers(1, 8, 400), integers(8, 8, 3), threading.Semaphore(0), threading.Event()

    @pretending()
    def work():
        while not stop.is_set():
            F.conv1d(x, w)
            called.release()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        for _ in range(5):
            with repro.guard() as guard:
                while called.acquire(blocking=False):
                    pass
                assert called.acquire(timeout=30) and called.acquire(timeout=30)
            assert rules(guard) == {"conv-size"}
    finally:
        stop.set()
        thread.join()


def test_a_dispatch_mode_does_not_hide_a_call(small_limit, any_hooks):
    with repro.guard() as guard, FlopCounterMode(display=False):
        F.softmax(F.conv1d(integers(1, 8, 900), integers(8, 8, 3)), 1)
    assert rules(guard) == {"conv-size", "softmax-size"}


def test_a_large_call_that_nobody_vouches_for_is_named(small_limit, any_hooks):
    with repro.guard(), pytest.warns(CoverageWarning, match="aten.histc"):
        torch.histc(torch.ones(5000))


@pytest.mark.parametrize("form", ["_int_mm.out", "mm.dtype_out", "_scaled_mm", "_grouped_mm"])
def test_a_large_product_of_another_dtype_is_split_or_checked(small_limit, device, form):
    if device == "cpu" and form != "_int_mm.out":
        pytest.skip("the CPU lacks this kernel, or makes it of plain products")
    a, b = torch.ones(32, 8192, device=device), torch.ones(16, 8192, device=device).t()
    out, one, fp8 = torch.empty(32, 16, device=device), a.new_ones(()), torch.float8_e4m3fn
    calls = {
        "_int_mm.out": lambda: torch._int_mm(a.char(), b.char(), out=out.int()),
        "mm.dtype_out": lambda: torch.mm(a.half(), b.half(), out_dtype=out.dtype, out=out),
        "_scaled_mm": lambda: torch._scaled_mm(a.to(fp8), b.to(fp8), one, one, out_dtype=out.dtype),
        "_grouped_mm": lambda: torch._grouped_mm(a.bfloat16()[None], b.bfloat16()[None]),
    }
    with repro.guard() as guard, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (calls[form]() == 8192).all()
    # torch picks _int_mm's kernel by the kind of CPU, and on some the trials find no cut for its out= form.
    is_left = device == "cpu" and not guard.reroutes
    assert [each.category for each in caught] == [CoverageWarning] * is_left


@pytest.mark.slow
def test_inductors_cpp_wrapper_does_not_call_past_the_guard(small_limit, device):
    conv = torch.nn.Conv2d(4, 4, 3, device=device)
    x, a = torch.randn(2, 4, 40, 40, device=device), torch.ones(8, 5000, device=device)
    # As an option of torch.compile, it breaks a backward pass on a GPU in torch 2.11, with no guard too.
    with repro.guard() as guard, torch._inductor.config.patch(cpp_wrapper=True):
        torch.compile(conv)(x).sum().backward()
        torch.compile(lambda a: a @ a.t(), dynamic=True)(a)
    assert {each.call.split()[0] for each in guard.reroutes} == {"conv2d", "weight", "matmul"}


def test_a_users_own_compile_pass_does_not_displace_ours(small_limit):
    seen = []
    options = {"post_grad_custom_pre_pass": seen.append, "fx_graph_cache": False}
    a, b = integers(100, 8), integers(8, 100)
    with repro.guard(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(torch.compile(lambda a, b: a @ b, options=options)(a, b), a @ b)
    assert seen and "repro::dispatched" in {event.name for event in profile.events()}


def test_the_padded_gradient_of_a_channels_last_average(small_limit, device):
    x = torch.randn(1, 2, 4, 4, dtype=torch.float64)
    [right] = torch.autograd.grad(F.avg_pool2d(x.requires_grad_(), 2, 1, 1).square().sum(), x)
    for layout, padding, expected in (
        (torch.channels_last, 0, set()),
        (torch.contiguous_format, 1, set()),
        (torch.channels_last, 1, {"avg-pool-padding"}),
    ):
        leaf = x.detach().to(device, memory_format=layout).requires_grad_()
        with repro.guard() as guard:
            y = F.avg_pool2d(leaf, 2, 1, padding)
        [got] = torch.autograd.grad(y.square().sum(), leaf)
        assert rules(guard) == expected and got.is_contiguous(memory_format=layout)
    torch.testing.assert_close(got.cpu(), right)


def test_positions_past_what_float32_holds(pretend_gpu, device):
    x = (torch.arange(2**22 + 4, device=device) % 2).float()[None, None]
    with repro.guard() as guard:
        F.interpolate(x[..., :-4], scale_factor=2, mode="linear")
        assert not guard.reroutes
        y = F.interpolate(x, scale_factor=2, mode="linear")[0, 0]
    assert rules(guard) == {"resample-positions"}
    assert torch.equal(y[1:-3].view(-1, 4), y.new_tensor([0.25, 0.75, 0.75, 0.25]).expand(2**21 + 1, 4))


def test_compiled_positions_past_what_float32_holds(pretend_gpu, device):
    x = (torch.arange(2**22 + 4, device=device) % 2).float()[None, None].requires_grad_()
    with repro.guard():
        y = torch.compile(torch.nn.Upsample(scale_factor=2, mode="linear"))(x)
        (grad,) = torch.autograd.grad(y, x, y.detach())
    assert y[0, 0, -5:].tolist() == [0.75, 0.25, 0.25, 0.75, 1]
    assert torch.equal(grad[0, 0, -6:-2], grad[0, 0, 2:6])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_gradient_of_many_terms_is_summed_in_float32(pretend_gpu, device, dtype):
    x = torch.ones(2, 2, 1, 1, dtype=dtype, device=device, requires_grad=True)
    with repro.guard() as guard:
        F.interpolate(x, (2, 2), mode="bicubic").sum().backward()
        assert not guard.reroutes
        y = F.interpolate(x, (128, 128), mode="bicubic", align_corners=True)
    [grad] = torch.autograd.grad(y, x, torch.ones_like(y))
    assert grad.dtype == dtype and (grad == 16_384).all() and rules(guard) == {"resample-half-gradient"}


def test_a_loss_of_many_terms_is_summed_in_float32(pretend_gpu, device):
    x = torch.zeros(600, 4, 3, 3, dtype=torch.bfloat16, device=device)
    with repro.guard() as guard:
        loss = F.cross_entropy(x, torch.zeros(600, 3, 3, dtype=torch.int64, device=device))
    assert loss.item() == pytest.approx(math.log(4), rel=0.01) and rules(guard) == {"loss-half-sum"}


@pytest.mark.parametrize(("width", "expected"), [(128, set()), (129, {"loss-half-sum"})])
def test_so_is_a_float16_sum_of_more_than_2_to_the_14_targets(pretend_gpu, width, expected):
    x, target = torch.full((1, 4, 128, width), -0.5).half(), torch.zeros(1, 128, width, dtype=torch.int64)
    with repro.guard() as guard:
        loss = F.nll_loss(x, target, reduction="sum")
    assert loss == 64 * width and rules(guard) == expected


@pytest.mark.parametrize(
    ("shape", "weight"), [((70_000, 4), None), ((1, 4, 270, 260), None), ((8192, 4), None), ((800, 4), 100.0)]
)
def test_a_float16_mean_loss_does_not_overflow_on_its_way(device, shape, weight):
    """torch's own loss is not finite on a CPU, and its gradient is zero once the weights pass 65,504."""
    torch.manual_seed(0)
    x, target = (
        torch.randn(shape, device=device).half() - 11,
        torch.randint(4, shape[:1] + shape[2:], device=device),
    )

    def loss_of(x):
        return x, F.nll_loss(x.requires_grad_(), target, weight and x.new_full((4,), weight))

    with repro.guard(verify=True) as guard:
        ours = loss_of(x.clone())
    results = [(y, *torch.autograd.grad(y * 1024, x)) for x, y in (ours, loss_of(x.double()))]
    torch.testing.assert_close(*results, rtol=4e-3, atol=0, check_dtype=False)
    assert not guard.findings


def test_a_loss_that_has_lost_terms_fails_its_check():
    """As a GPU gives it: once the sum is 1, a sample's share is under half a unit of bfloat16."""
    x, target = (
        torch.full((512, 4, 2, 2), -1.7, dtype=torch.bfloat16),
        torch.zeros(512, 2, 2, dtype=torch.int64),
    )
    assert repro.verify(F.nll_loss, x.new_tensor(1.7), x, target).ok
    assert not repro.verify(F.nll_loss, x.new_tensor(1.0), x, target).ok


def assert_gradient_of_instance_norm(y, x):
    """The incoming gradient is near 1, so its sum over a large channel passes float16."""
    grad, wide = torch.randn_like(y) + 1, x.detach().double().requires_grad_()
    [got], [right] = (
        torch.autograd.grad(y, x, grad),
        torch.autograd.grad(F.instance_norm(wide), wide, grad.double()),
    )
    torch.testing.assert_close(got.double(), right, rtol=2e-3, atol=2e-3)


def test_a_norm_s_gradient_whose_sum_passes_float16(pretend_gpu, device):
    x, short = (torch.randn(1, 2, rows, 512, device=device).half().requires_grad_() for rows in (512, 127))
    with repro.guard() as guard:
        F.instance_norm(short).sum().backward()
        assert not guard.reroutes
        y = F.instance_norm(x)
    assert_gradient_of_instance_norm(y, x)
    assert rules(guard) == {"batch-norm-half-sum"}


def test_our_own_instance_norm_keeps_that_gradient_from_torch(pretend_gpu, device):
    x = torch.randn(1, 2, 512, 512, device=device).half().requires_grad_()
    y = repro.instance_norm(x)
    assert_gradient_of_instance_norm(y, x)
    assert type(y.grad_fn) is not type(F.instance_norm(x).grad_fn)


@pytest.mark.parametrize(("inputs", "outputs"), [(90_000, 30_000), (90_001, 30_001)])
def test_adaptive_pooling_of_a_very_long_row(pretend_gpu, device, inputs, outputs):
    def both_passes(x):
        y = F.adaptive_avg_pool2d(x.requires_grad_(), (1, outputs))
        return y.cpu(), torch.autograd.grad(y, x, y.detach())[0].cpu()

    x = torch.randn(1, 2, 1, inputs, dtype=torch.float64)
    expected = both_passes(x.clone())
    with repro.guard() as guard:
        torch.testing.assert_close(both_passes(x.to(device)), expected)
    assert [each.rule for each in guard.reroutes] == ["adaptive-pool-length"] * 2


def test_any_of_the_most_frequent_values_is_a_mode():
    x = torch.tensor([[1.0, 1, 2, 2, 3]])
    picks = [(torch.tensor([x[0, at]]), torch.tensor([at])) for at in (0, 3, 4)]
    assert [repro.verify(torch.mode, pick, x, 1).ok for pick in picks] == [True, True, False]
