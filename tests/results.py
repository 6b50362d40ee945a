"""One of each result that has a display, by the words that it must open with."""

from dataclasses import replace

import torch
from torch import nn

import repro
from repro.cases import catalogue
from repro.records import Result, Verdict
from repro.records.summary import Finding, Fused, LeftToTorch, Summary, Unchecked

HOSTILE = "<img/src=x/onerror=alert(1)>$a$"


def results(folder):
    """The summary and its finding are made up. All else comes from runs."""
    layer, x = nn.Conv2d(2, 2, 3), torch.randn(1, 2, 40, 40)
    model, other = (nn.Sequential() for _ in "ab")
    model.add_module(HOSTILE, layer)
    other.add_module(HOSTILE, nn.Conv2d(2, 2, 3))
    machine = repro.stack(gpu="RTX 4090", cudnn="9.14", torch="2.11.0")
    with repro.audit(folder) as audit:
        model(x)
    with repro.ops.override(limit=2**10, stack=machine), repro.guard() as guard:
        layer(x)
        active = repro.active()
    with torch.device("meta"), torch.no_grad(), repro.forecast(machine) as forecast:
        net = nn.Sequential()
        net.add_module(HOSTILE, nn.Conv3d(16, 16, (1, 3, 3), dtype=torch.bfloat16))
        net(video := torch.empty(1, 16, 124, 1282, 722, dtype=torch.bfloat16))
    wrong = layer(x).detach()
    wrong[..., 25:, :] += 1
    check = repro.verify(torch.conv2d, wrong, x, layer.weight, layer.bias)
    finding = Finding(HOSTILE, f"conv2d of {HOSTILE}", check.summary(), "cases/a.json", f"print({HOSTILE!r})")
    summary = Summary(
        guard.reroutes * 12,
        findings=(finding,),
        unchecked=tuple(
            Unchecked(HOSTILE, "mylib.scan float16 (8,4096)", HOSTILE, big) for big in (True, False)
        ),
        left=(LeftToTorch("conv2d", HOSTILE, "conv2d float32"),),
        fused=(Fused("mul, add, silu", HOSTILE, 3),),
    )
    comparison = repro.compare(model, other, x)
    return {
        "No fault. 1 kind of call checked.": audit,
        "1 call rerouted.": guard,
        "These are off now.": active,
        "1 finding.": summary,
        "Wrong result in &lt;img": finding,
        "No GPU, with torch": replace(repro.stack("cpu"), python=HOSTILE),
        "RTX 4090, with torch 2.11.0 and cuDNN 9.14.": machine,
        "This call goes to": repro.explain(net[0], video, stack=machine),
        "Wrong.": check,
        "Right.": repro.verify(torch.neg, -x, x),
        "1 layer at risk.": forecast,
        "They part in step 0": comparison,
        "They differ in step 0": comparison.first,
        "Affected.": Result(catalogue.cudnn_conv3d(), Verdict.AFFECTED, HOSTILE, machine),
    }
