"""``repro.forecast``, described machines, and ``explain`` with no GPU."""

import copy
import random
import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import repro
from repro import CoverageWarning, ops
from repro.records.signature import meta_tensor
from repro.runtime.layouts import is_channels_last
from tests.howto import blocks
from tests.intercept.conftest import GPU, LIMIT

A100 = repro.stack(gpu="A100", cudnn="9.14", torch="2.9.1")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine with no GPU")


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


def video_layer(dtype=torch.bfloat16):
    return nn.Sequential(nn.Conv3d(16, 16, (1, 3, 3), device="meta", dtype=dtype))


def test_it_names_the_layer_its_rule_and_its_gradients():
    with repro.forecast(A100) as forecast:
        video_layer()(meta(1, 16, 124, 1282, 722, grad=True)).sum().backward()
        video_layer()(meta(1, 16, 8, 1282, 722))
    assert forecast.layers == ["Sequential.0 (Conv3d)"]
    assert [(each.call.partition("conv3d")[0], each.rule, each.gradient) for each in forecast.findings] == [
        ("", "cudnn-conv3d", False),
        ("input gradient of ", "conv-size", True),
        ("weight gradient of ", "conv-size", True),
    ]
    assert "A100 with torch 2.9.1 and cuDNN 9.14" in str(forecast) and "assumed" not in str(forecast)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(4, 16, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(4, 16),
            nn.Upsample(scale_factor=2),
            nn.MaxPool2d(3, 1, 1),
            nn.LayerNorm(24),
            nn.Linear(24, 24),
            nn.Softmax(1),
            nn.AdaptiveAvgPool2d(3),
            nn.Conv2d(16, 4, 1),
        )

    def forward(self, x):
        return self.body(x).sum() + torch.mv(x.reshape(1, -1).repeat(1, 8), x.flatten().repeat(8)).sum()


@pytest.mark.filterwarnings("ignore::repro.CoverageWarning")
def test_it_foresees_the_calls_that_the_guard_reroutes(device):
    model, x = Net().to(device), torch.randn(1, 4, 12, 12, device=device)
    with ops.override(limit=LIMIT, stack=GPU if device == "cpu" else None):
        with repro.forecast() as forecast:
            copy.deepcopy(model).to("meta")(x.to("meta")).backward()
        with repro.guard() as guard:
            model(x).backward()
    foreseen, rerouted = Counter(), Counter()
    for counts, calls in ((foreseen, forecast.findings), (rerouted, guard.reroutes)):
        for each in calls:
            if each.backend != "torch":
                counts[each.call, each.rule] += each.times
    assert foreseen == rerouted
    assert {"conv-size", "matmul-dimension"} <= {rule for _, rule in foreseen}


@pytest.mark.parametrize(
    ("device_type", "checkpointed"), [("cuda", False), ("meta", False), ("cpu", False), ("cuda", True)]
)
def test_autocast_works_as_on_a_gpu(device_type, checkpointed):
    layer, x = video_layer(torch.float32), meta(1, 16, 124, 1282, 722, dtype=torch.float32)
    with repro.forecast(A100) as forecast:
        with torch.autocast(device_type, torch.bfloat16):
            y = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
            assert (y.dtype, y[:, :, :1].softmax(1).dtype) == (torch.bfloat16, torch.float32)
        y.sum().backward()
    assert forecast.findings[0].rule == "cudnn-conv3d"
    assert layer[0].weight.grad.dtype == torch.float32
    assert layer(x).dtype == torch.float32 and not torch._C._is_any_autocast_enabled()


@no_gpu
@pytest.mark.filterwarnings("ignore:.*Disabling")
def test_an_autocast_that_torch_has_turned_off_is_reported():
    with pytest.warns(CoverageWarning, match="begin it inside"), torch.autocast("cuda"), repro.forecast():
        pass


def test_channels_last_passes_through_a_convolution():
    x = meta(1, 16, 124, 1282, 722).to(memory_format=torch.channels_last_3d)
    with repro.forecast(A100) as forecast:
        y = video_layer()(video_layer()(x))
    assert y.is_contiguous(memory_format=torch.channels_last_3d)
    assert {each.rule for each in forecast.findings} == {"conv-size"}


def test_pointwise_results_count_as_channels_last_where_real_ones_do():
    draw = random.Random(0)
    for _ in range(100):
        shape = [1, *draw.choices([1, 3, 4, 5], k=draw.choice([3, 4]))]
        orders = [[0, *range(2, len(shape)), 1], [*range(2, len(shape)), 0, 1], range(len(shape))]
        real = [torch.empty_permuted(shape, list(draw.choice(orders))) for _ in range(2)]
        function = draw.choice(
            [torch.add, lambda a, b: a / 2, lambda a, b: a.sin(), lambda a, b: a * b[0, :, :1]]
        )
        with repro.forecast(A100):
            foreseen = function(*map(meta_tensor, real))
        assert is_channels_last(foreseen) == is_channels_last(function(*real)), [x.stride() for x in real]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("gpu", ["T4", "A100", "H100"])
def test_fused_attention_makes_no_matrix_of_scores(gpu, mode):
    q = meta(1, 8, 73728, 64, dtype=torch.float16, grad=True)
    with repro.forecast(repro.stack(gpu=gpu)) as forecast, mode():
        y = F.scaled_dot_product_attention(q, q, q)
        if y.requires_grad:
            y.sum().backward()
    assert forecast.calls and not forecast.findings
    with repro.forecast(repro.stack(gpu=gpu)) as forecast, mode():
        F.scaled_dot_product_attention(q, q, q, meta(73728, 73728, dtype=torch.bool))
    assert any("attention" in each.call for each in forecast.findings)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch fuses rms_norm from 2.9")
def test_rms_norm_is_the_gpus_fused_operator():
    with repro.forecast(A100) as forecast:
        nn.RMSNorm(1024, device="meta", dtype=torch.bfloat16)(meta(2**22, 1024)).sum().backward()
    assert [(each.layer, each.call.split()[0]) for each in forecast.findings] == [
        ("RMSNorm", "_fused_rms_norm"),
        ("RMSNorm", "_fused_rms_norm_backward"),
    ]


def test_a_large_call_that_the_guard_would_only_warn_of():
    with repro.guard(), repro.forecast(A100) as forecast:  # its hooks must hide nothing
        meta(2**16, 2**16).relu().histc()
    [finding] = forecast.findings
    assert (finding.call.split()[0], finding.rule, finding.backend) == ("histc", "not-covered", "torch")
    assert finding.layer.startswith(__file__) and "would warn" in str(finding)


def test_a_real_model_is_refused_and_keeps_no_meta_gradient():
    model = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="a parameter on cpu"), repro.forecast():
        model(meta(2, 4, dtype=torch.float32)).sum().backward()
    assert model.weight.grad is None


@no_gpu
def test_with_no_gpu_one_is_assumed_and_named():
    with repro.forecast() as forecast:
        pass
    assert "H100" in str(forecast) and "assumed" in str(forecast) and "nothing ran" in str(forecast)
    plan = repro.explain(repro.conv3d, meta(1, 16, 124, 1282, 722), meta(16, 16, 1, 3, 3), fast=False)
    assert plan.rule and "assuming an H100" in plan.reason


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("t4", (7, 5)),
        ("Tesla T4", (7, 5)),
        ("NVIDIA A100-SXM4-80GB", (8, 0)),
        ("a10", (8, 6)),
        ("NVIDIA GeForce RTX 2080 Ti", (7, 5)),
        ("rtx3080ti", (8, 6)),
        ("RTX_4090", (8, 9)),
        ("NVIDIA H100 80GB HBM3", (9, 0)),
        ("b200", (10, 0)),
        ("5090", (12, 0)),
    ],
)
def test_a_gpu_by_its_name(name, capability):
    assert repro.stack(gpu=name).capability == capability


@pytest.mark.parametrize(
    ("name", "capability", "gibibytes"),
    [
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), 48),
        ("NVIDIA RTX 4000 SFF Ada Generation", (8, 9), 20),
        ("Quadro RTX 6000", (7, 5), 24),
        ("RTX A4000", (8, 6), 16),
        ("a6000", (8, 6), 48),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", (12, 0), 96),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", (12, 0), 24),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb+me", (8, 0), 5),
        ("NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb", (9, 0), 40),
        ("NVIDIA-A100-SXM4-80GB-MIG-2g.20gb", (8, 0), 20),
        ("GPU 0: NVIDIA A100 80GB PCIe (UUID: GPU-5d5b)", (8, 0), 80),
        ("A100", (8, 0), 40),
        ("NVIDIA H100 NVL", (9, 0), 93.6),
        ("NVIDIA H200 NVL", (9, 0), 140.4),
        ("NVIDIA GH200 480GB", (9, 0), 95.6),
        ("NVIDIA A10-12Q", (8, 6), 12),
        ("Tesla V100-SXM2-32GB", (7, 0), 32),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", (8, 9), 16),
        ("NVIDIA GeForce RTX 4090 D", (8, 9), 24),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 16),
    ],
)
def test_a_gpu_as_the_driver_names_it(name, capability, gibibytes):
    stack = repro.stack(gpu=name)
    assert (stack.capability, stack.gpu_memory) == (capability, int(gibibytes * 2**30))


def test_a_mask_that_is_larger_than_the_card_does_not_fit():
    for gpu, fits in (("RTX 4090", False), ("H100", True)):
        with repro.forecast(repro.stack(gpu=gpu)) as forecast:
            meta(228_000, 228_000, dtype=torch.bool).tril_()
        assert (forecast.peak_bytes, forecast.fits) == (pytest.approx(52e9, rel=0.01), fits)
        assert ("does not fit" in str(forecast)) is not fits


def test_the_peak_counts_a_whole_model_and_only_live_results():
    model, x = nn.ModuleList([nn.Embedding(2**15, 2**15, device="meta") for _ in range(2)]), meta(2**29)
    with repro.forecast(A100) as forecast, torch.no_grad():
        for _ in range(5):
            y = x.view(2, -1).relu().relu()
            del y
        model[0](meta(1, dtype=torch.long))
    assert forecast.peak_bytes == pytest.approx((2 * 4 + 1 + 2) * 2**30, rel=0.001)


def test_the_peak_counts_cudnns_copies_and_autocasts_weights():
    def peak(model, x):
        with repro.forecast(A100) as forecast, torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            model(x)
        return forecast.peak_bytes / 2**30

    layer, x = nn.Conv2d(128, 128, 3, padding=1, device="meta"), meta(1, 128, 2048, 2048)
    assert peak(layer, x) == pytest.approx(4, rel=0.01)
    assert peak(layer, x.to(memory_format=torch.channels_last)) == pytest.approx(2, rel=0.01)
    wide = nn.Sequential(*[nn.Linear(2**14, 2**14, device="meta") for _ in range(4)])
    assert peak(wide, meta(1, 2**14)) == pytest.approx(4 + 2, rel=0.01)


@pytest.mark.parametrize(("dtype", "at_risk"), [(torch.float16, False), (torch.bfloat16, True)])
def test_a_batch_norm_that_cudnn_takes_is_not_at_risk(dtype, at_risk):
    with repro.forecast(A100) as forecast:
        nn.InstanceNorm3d(8, affine=True, device="meta")(meta(2, 8, 64, 64, 64, dtype=dtype)).sum().backward()
    assert bool(forecast.layers) is at_risk


def test_a_described_torch_brings_its_cudnn():
    assert repro.stack(torch="2.9.1").cudnn == "9.10.2" and repro.stack(torch="2.11").has_gpu


@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        ({"gpu": "A1001"}, ValueError, "T4.*B200.*RTX 5090"),
        ({"gpu": "MIG 1g.10gb"}, ValueError, "a slice of which GPU"),
        ({"gpu": ""}, ValueError, "unknown GPU"),
        ({"gpu": 0}, TypeError, "a name"),
        ({"cudnn": 9.10}, TypeError, "9.10 is not 9.1"),
        ({"cudnn": "91400"}, ValueError, "'9.14'"),
        ({"torch": "latest"}, ValueError, "'2.9.1'"),
        ({"torch": "2.1"}, ValueError, "cudnn="),
    ],
)
def test_a_machine_that_cannot_be_described(given, error, text):
    with pytest.raises(error, match=text):
        repro.stack(**given)


def test_the_how_to_prints_what_the_page_shows(capsys):
    page = dict(blocks("forecast.md"))
    exec(page["python"], {})
    printed = capsys.readouterr().out.splitlines()
    for shown, line in zip(page["text"].splitlines(), printed, strict=False):
        assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), line)
    assert len(printed) == 7
