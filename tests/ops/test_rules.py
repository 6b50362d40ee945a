"""Each rule by itself, over GPU, library version, dtype, layout and size."""

from dataclasses import replace

import pytest
import torch

import repro
from repro.cases import catalogue
from repro.intercept import routing
from repro.ops.matmul.rules import INDUCTOR_MATMUL
from repro.records import Call, Flags, TensorSpec, conv_call, matmul_call
from repro.records.contractions import plain_product
from repro.runtime import planner
from repro.runtime.native import Fit
from repro.runtime.operation import operation_for
from repro.system.loaded import Stack
from tests.cases.known import needs_its_operator

H100 = Stack(torch="2.11.0+cu130", cudnn="9.14.0", gpu="H100", capability=(9, 0))
RULE = {
    rule.name: rule
    for rule in (*operation_for("aten.convolution").rules, *operation_for("aten.matmul").rules)
}
X, W = (1, 16, 124, 1282, 722), (16, 16, 1, 3, 3)
VIDEO = conv_call(X, W, "bfloat16")
BEFORE_2_14_1 = torch.__version__ < "2.14.1"


def select(call, stack, kernel=None, fast=True):
    return planner.select(call, stack, fit=lambda: Fit(kernel), fast=fast)


@pytest.mark.parametrize(
    ("changes", "fires"),
    [
        ({"cudnn": "9.7.1"}, False),
        ({"cudnn": "9.8.0"}, True),
        ({"cudnn": "9.10.2"}, True),  # not 9.1
        ({"cudnn": "9.1.0"}, False),
        ({"cudnn": "9.14.99"}, True),
        ({"cudnn": "9.15.0"}, False),
        ({"cudnn": "8.9.7"}, False),
        ({"cudnn": None}, False),
        ({"cudnn": "9.14.0", "cudnn_compiled": "9.19.0"}, True),  # the one that runs counts
        ({"cudnn": "9.19.0", "cudnn_compiled": "9.14.0"}, False),
        *(({"capability": capability}, True) for capability in ((7, 5), (8, 0), (12, 0))),
        ({"capability": None}, False),
    ],
)
def test_conv3d_rule_over_stacks(changes, fires):
    assert RULE["cudnn-conv3d"].applies(VIDEO, replace(H100, **changes)) == fires


@pytest.mark.parametrize(
    ("call", "fires"),
    [
        (conv_call(X, W, "float16"), True),
        (conv_call(X, W, "float32"), False),
        (conv_call(X, W, "bfloat16", channels_last=True), False),
        (conv_call((1, 16, 72, 1282, 722), W, "bfloat16"), False),
        (conv_call((1, 16, 74, 1282, 722), W, "bfloat16"), True),
        (conv_call((1, 16, 64, 1024, 1024), W, "bfloat16"), True),  # 2^31 bytes exactly
        (conv_call((1, 16, 64, 1024, 1023), W, "bfloat16"), False),
        (conv_call(X, W, "bfloat16", gradient="weight"), False),
        # The four slips in the drafts of PyTorch's guard.
        pytest.param(conv_call(X, (16, 16, 1, 1, 1), "bfloat16"), False, id="channels are no kernel extent"),
        pytest.param(conv_call((124, 16, 1282, 722), (16, 16, 3, 3), "bfloat16"), False, id="not 2-D"),
        pytest.param(conv_call(X, (16, 16, 1, 1, 1), "float16"), False, id="either dtype needs the rest"),
        pytest.param(VIDEO, True, id="fewer than 2^31 elements"),
    ],
)
def test_conv3d_rule_over_calls(call, fires):
    assert RULE["cudnn-conv3d"].applies(call, H100) == fires


def test_conv3d_rule_needs_cudnn_to_be_on():
    assert not RULE["cudnn-conv3d"].applies(VIDEO, H100, Flags(cudnn=False))


SMALL = conv_call((1, 2, 8, 8), (4, 2, 3, 3), "float16")


@pytest.mark.parametrize("cudnn", ["8.9.7", "9.14.0", "9.19.0", "10.0.0"])
@pytest.mark.parametrize(
    ("call", "fires"),
    [
        (SMALL, False),
        (conv_call((1, 24, 7100, 12693), (1, 24, 2, 2), "float16"), True),
        (conv_call((1, 24, 7100, 12693), (1, 24, 2, 2), "float16", channels_last=True), True),
        (conv_call((1, 8, 461, 503, 343), (64, 8, 3, 1, 1), "bfloat16", padding=(1, 0, 0)), True),
        (conv_call((1, 32, 11142, 8180), (8, 32, 1, 1), "bfloat16", stride=2, gradient="weight"), True),
        (conv_call((1, 8, 2**27 - 1), (8, 8, 1), "float16"), False),
        (conv_call((1, 8, 2**27), (8, 8, 1), "float16"), True),
        (conv_call((1, 8, 2**26), (8, 8, 1), "float32"), True),
        (conv_call((1, 1, 2**27), (1, 1, 1), "float16"), True),  # only once its channels are padded
        (conv_call((1, 8, 2**26), (8, 8, 2), "float16", stride=2, transposed=True), True),
        (conv_call((0, 8, 2**40), (8, 8, 1), "float16"), False),
        (SMALL.but(input=TensorSpec((1, 2, 8, 8), (0, 2**30, 8, 1), "float16")), True),
    ],
)
def test_size_rule(call, fires, cudnn):
    assert RULE["conv-size"].applies(call, replace(H100, cudnn=cudnn)) == fires
    assert not RULE["conv-size"].applies(call, Stack(torch="2.13.0"))


@pytest.mark.parametrize(
    ("a", "b", "fires"),
    [
        ((2**31 - 2, 2), (2, 2), False),
        ((2**31 - 1, 2), (2, 2), True),
        ((2, 2), (2, 2**31), True),
        ((2**31,), (2**31,), True),
        ((2**31, 1, 2), (2**31, 2, 1), True),
        ((2**16, 2**15, 2), (2, 2), True),  # torch folds the batch into the rows
        ((65536, 1024), (1024, 49152), False),
    ],
)
def test_matmul_dimension_rule(a, b, fires):
    assert RULE["matmul-dimension"].applies(matmul_call(a, b, "bfloat16"), H100) == fires


@pytest.mark.parametrize(
    ("version", "batch", "k", "fires"),
    [
        ("2.12.1", 8209, 1, False),
        ("2.13.0+cu130", 8209, 1, True),
        ("2.14.1", 8209, 1, True),
        ("2.15.0", 8209, 1, False),
        ("2.13.0", 8192, 1, False),
        ("2.13.0", 8209, 2, False),
    ],
)
def test_outer_product_rule(version, batch, k, fires):
    call = matmul_call((batch, 512, k), (batch, k, 512), "bfloat16")
    assert RULE["bmm-outer-product"].applies(call, replace(H100, torch=version)) == fires


def test_the_inductor_rule_leaves_eager_calls_alone():
    call = matmul_call((32768, 1024), (1024, 131072), "bfloat16")
    assert INDUCTOR_MATMUL.applies(call, H100) and planner.forbidding(call, H100) is None
    assert not INDUCTOR_MATMUL.applies(matmul_call((16384, 1024), (1024, 131072), "bfloat16"), H100)


@pytest.mark.parametrize(("kernel", "backend"), [(None, "split"), ("general", "split"), ("sm90", "native")])
def test_a_forbidden_call_goes_to_the_faster_of_ours(kernel, backend):
    decision = select(VIDEO, H100, kernel=kernel, fast=False)
    assert (decision.backend, decision.rule) == (backend, "cudnn-conv3d")


def test_only_fast_takes_calls_that_no_rule_forbids():
    call = conv_call((2, 32, 128, 128, 128), (32, 32, 3, 3, 3), "bfloat16", padding=1)
    assert select(call, H100, kernel="sm90", fast=False).backend == "torch"
    assert select(call, H100, kernel="sm90").backend == "native"
    assert select(call, H100, kernel=None).backend == "torch"
    assert select(call, replace(H100, capability=(8, 6)), kernel="sm80").backend == "torch"


def test_a_backward_pass_can_meet_a_rule_that_its_forward_call_does_not():
    call, stack = matmul_call((8209, 512, 512), (8209, 512, 1), "bfloat16"), replace(H100, torch="2.13.0")
    assert planner.forbidding(call, stack) is None
    assert [bool(planner.forbidding(each, stack)) for each in operation_for(call.op).gradients(call)] == [
        True,
        False,
    ]


def test_explain_takes_meta_tensors_and_another_stack():
    x, w = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in (X, W))
    assert repro.explain(repro.conv3d, x, w, stack=H100).rule == "cudnn-conv3d"
    assert repro.explain(repro.conv3d, x, w, stack=H100).backend in ("native", "split")
    assert repro.explain(repro.conv3d, x, w[..., :2], padding="same", stack=H100).rule == "cudnn-conv3d"
    assert repro.explain(repro.conv3d, x, w, stack=replace(H100, cudnn="9.19.0")).rule == "conv-size"
    assert repro.explain(repro.conv3d, x, w, stack=Stack()).backend == "torch"
    forced = repro.explain(repro.conv3d, x, w, stack=H100, backend="torch")
    assert (forced.backend, forced.rule) == ("torch", "cudnn-conv3d")
    tall = torch.empty(2**31, 2, device="meta")
    assert repro.explain(repro.linear, tall, tall[:3], stack=H100).rule == "matmul-dimension"
    assert repro.explain(repro.transpose, torch.zeros(2, 3), 0, 1).backend == "torch"
    with pytest.raises(ValueError, match="cannot explain relu"):
        repro.explain(torch.relu, x)


@pytest.mark.parametrize(
    ("m", "k", "dtype", "bias", "order", "fires"),
    [
        (2, 47863, "float32", True, (0, 1), True),
        (9, 96000, "float64", True, (0, 1), True),
        (2, 47862, "float32", True, (0, 1), False),
        (2, 47863, "float32", False, (0, 1), False),
        (2, 47863, "float32", True, (1, 0), False),
        (2, 95730, "bfloat16", True, (0, 1), False),
        (1, 47863, "float32", True, (0, 1), False),
        (16, 47863, "float32", True, (0, 1), False),
    ],
)
def test_the_bias_of_a_thin_product(m, k, dtype, bias, order, fires):
    a, b = TensorSpec.dense((m, k), dtype), TensorSpec.dense((k, 22434), dtype, order)
    call = Call(*plain_product(a, b, TensorSpec.dense((22434,), dtype) if bias else None))
    assert RULE["matmul-thin"].applies(call, H100) == fires


@pytest.mark.parametrize("case", [*catalogue.CORE, *catalogue.FOUND], ids=lambda case: case.name)
def test_every_live_fault_is_forbidden(case):
    needs_its_operator(case.trigger.call)
    assert planner.forbidding(case.trigger.call, H100)


@pytest.mark.parametrize(
    ("x", "w", "options", "backend"),
    [
        ((2, 32, 96, 96, 96), (32, 32, 3, 3, 3), {}, "native"),
        ((1, 192, 6, 300, 600), (192, 192, 3, 3, 3), {}, "native"),
        ((1, 192, 6, 300, 600), (192, 192, 3, 3, 3), {"channels_last": True}, "torch"),
        ((1, 512, 11, 90, 160), (512, 512, 3, 3, 3), {}, "torch"),
        ((1, 512, 11, 90, 160), (512, 512, 3, 3, 3), {"gradient": "weight"}, "torch"),
        ((1, 16, 8, 16, 16), (16, 16, 3, 3, 3), {}, "torch"),
        ((400, 64, 40, 40), (32, 64, 3, 3), {"padding": 1, "stride": 2}, "native"),
        ((1, 256, 20, 700, 1200), (256, 256, 3, 3, 3), {"channels_last": True, "stride": 2}, "native"),
        ((1, 64, 5000, 5000), (64, 1, 3, 3), {"groups": 64}, "native"),
        ((8, 64, 500, 500), (64, 1, 3, 3), {"groups": 64, "channels_last": True}, "native"),
        ((8, 66, 500, 500), (66, 1, 3, 3), {"groups": 66, "channels_last": True}, "torch"),
        ((2, 64, 48, 48, 48), (64, 32, 2, 2, 2), {"stride": 2, "transposed": True}, "native"),
        ((16, 8, 48, 500), (256, 8, 1, 1), {"gradient": "weight"}, "torch"),
        ((2, 4, 96, 96, 96), (32, 4, 3, 3, 3), {"channels_last": True}, "native"),
        ((16384, 3, 2, 16, 16), (1152, 3, 2, 16, 16), {"stride": (2, 16, 16)}, "native"),
        ((8, 96, 8, 64, 40), (96, 96, 2, 2, 2), {"stride": 2, "transposed": True}, "torch"),
        ((8, 256, 40, 280), (256, 256, 5, 5), {}, "torch"),
    ],
)
def test_with_no_times_auto_goes_by_the_rules_and_the_prior(x, w, options, backend):
    assert select(conv_call(x, w, "bfloat16", **options), H100, kernel="stencil_sm90").backend == backend


@pytest.mark.parametrize(
    ("x", "fires"),
    [
        (TensorSpec.dense((8, 16, 32, 32), "bfloat16"), True),
        (TensorSpec.dense((8, 16, 32, 32), "float32"), False),
        (TensorSpec.channels_last((8, 16, 32, 32), "bfloat16"), False),
        (TensorSpec.channels_last((8, 16, 8, 8, 8), "float16"), False),
        (TensorSpec.dense((4096, 16), "float16"), False),
        pytest.param(TensorSpec.channels_last((8, 16, 512), "bfloat16"), True, id="a transposed sequence"),
    ],
)
def test_the_half_precision_sums_of_batch_norm(x, fires):
    call = Call.of("aten.native_batch_norm_backward", grad_output=x, input=x, output_mask=(True,) * 3)
    assert bool(planner.forbidding(call, H100)) == fires


@pytest.mark.parametrize(
    ("dtype", "depth", "taps", "padding", "stride"),
    [(torch.bfloat16, 2, 3, 1, 1), (torch.bfloat16, 4, 5, 1, 1), (torch.float32, 5, 5, 3, 2)],
)
def test_a_shallow_conv3d_gets_its_weight_gradient_on_a_cpu(dtype, depth, taps, padding, stride):
    """torch's own is wrong on a CPU with AVX-512."""
    torch.manual_seed(0)
    x, w = torch.randn(2, 32, depth, 4, 28).to(dtype), torch.randn(32, 32, taps, 1, 1).to(dtype)

    def gradient(x, w):
        y = torch.conv3d(x, w.requires_grad_(), None, (stride, 1, 1), (padding, 0, 0))
        return torch.autograd.grad(y, w, torch.arange(y.numel()).remainder(7).view(y.shape).to(y) - 3)[0]

    with repro.guard() as guard:
        got = gradient(x, w.clone())
    exact = gradient(x.double(), w.double())
    assert (got - exact).norm() < 0.01 * exact.norm() and guard.reroutes[0].rule == "conv3d-shallow-gradient"


@pytest.mark.parametrize(
    ("dtype", "weights"), [(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.bfloat16, torch.float32)]
)
def test_a_layer_norm_adds_its_rows_in_float32_on_a_cpu(dtype, weights):
    """torch's own gradient of the bias stops growing at 256 in bfloat16, and at 2,048 in float16."""
    torch.manual_seed(0)
    x = torch.randn(4, 1024, 24).to(dtype)

    def gradients(x, dtype):
        norm = torch.nn.LayerNorm(24, dtype=dtype)
        y = norm(x.requires_grad_())
        return torch.autograd.grad(y, (x, *norm.parameters()), (x > -1).to(y))

    with repro.guard() as guard:
        got = gradients(x.clone(), weights)
    assert [each.dtype for each in got] == [dtype, weights, weights]
    assert guard.reroutes[0].rule == "layer-norm-half-sum"
    for ours, exact in zip(got, gradients(x.double(), torch.float64), strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("shape", [(2, 8, 4, 4), (2, 8, 2, 3, 4), (2, 8, 4, 1)])
def test_a_channels_last_group_norm_may_be_the_first_layer_on_a_cpu(shape):
    """torch's own crashes."""
    torch.manual_seed(0)
    x, norm = torch.randn(shape), torch.nn.GroupNorm(4, 8)

    def gradients(x):
        return torch.autograd.grad(norm(x).exp().sum(), [*norm.parameters()])

    with repro.guard() as guard:
        got = gradients(x.movedim(1, -1).contiguous().movedim(-1, 1))
    torch.testing.assert_close(got, gradients(x))
    assert [each.rule for each in guard.reroutes] == ["group-norm-weights-only"] * BEFORE_2_14_1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.9, "weight_decay": 0.1}, {"momentum": 0.5, "lr": torch.tensor(0.25)}]
)
def test_a_fused_sgd_moves_every_half_weight_on_a_cpu(dtype, options):
    def trained(dtype):
        torch.manual_seed(0)
        weights = [torch.randn(shape).bfloat16().to(dtype) for shape in ((9, 11), (), (64,))]
        optimizer = torch.optim.SGD(weights, **{"lr": 0.25} | options, fused=True)
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.tensor(0.0)
        for _ in range(3):
            for x in weights:
                x.grad = torch.randn(x.shape).bfloat16().to(dtype)
            optimizer.step()
        momenta = [each["momentum_buffer"] for each in optimizer.state.values()]
        return [x.float() for x in (*weights, *momenta, weights[0].grad)]

    with repro.guard() as guard:
        got = trained(dtype)
    torch.testing.assert_close(got, trained(torch.float32), rtol=0.02, atol=0.02)
    assert {each.rule for each in guard.reroutes} == ({"fused-sgd-half"} if BEFORE_2_14_1 else set())


@pytest.mark.native
def test_a_new_learning_rate_is_not_planned_again(device, monkeypatch):
    weight = torch.ones(5, device=device)
    weight.grad = weight.clone()
    optimizer, met, on_call = torch.optim.SGD([weight], fused=True), [], routing.on_call
    monkeypatch.setattr(routing, "on_call", lambda *call: met.append(call[0]) or on_call(*call))
    with repro.guard():
        for step in range(5):
            optimizer.param_groups[0]["lr"] = 0.5 ** (step + 1)
            optimizer.step()
    assert met == ["aten::_fused_sgd_"] and (weight == 1 / 32).all()
