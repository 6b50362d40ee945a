"""Times an audited first step of whole models: ``python -m tools.audit_models [NAME ...]``.

It needs a GPU, diffusers, MONAI, transformers, torchvision and dynamic_network_architectures.
"""

from __future__ import annotations

import functools
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import repro
from repro.bench.models import MODELS

Step = Callable[[], Any]
WRAPPERS: list[Callable[[Any], Any]] = []  # of each model, such as torch.compile


def _wrapped(model: Any) -> Any:
    return functools.reduce(lambda inner, wrap: wrap(inner), WRAPPERS, model)


def inference(function: Callable[..., Any], *inputs: Tensor) -> Step:
    function = _wrapped(function)
    return torch.no_grad()(lambda: function(*inputs))


def _mean_square(outputs: Any) -> Tensor:
    return sum(x.float().square().mean() for x in tree_leaves(outputs))  # type: ignore[return-value]


def training(
    model: nn.Module, *inputs: Tensor, dtype: torch.dtype = torch.bfloat16, loss: Any = _mean_square
) -> Step:
    parameters, model = [x for x in model.parameters() if x.requires_grad], _wrapped(model)

    def step() -> Any:
        with torch.autocast("cuda", dtype):
            value = loss(model(*inputs))
        return torch.autograd.grad(value, parameters, allow_unused=True)

    return step


def _benchmarked(name: str) -> Step:
    model, inputs = MODELS[name].make(torch.device("cuda"))
    return (training if MODELS[name].train else inference)(model, *inputs)  # type: ignore[arg-type]


def decoder(name: str, *shape: int, **config: Any) -> Step:
    import diffusers

    return inference(getattr(diffusers, name)(**config).bfloat16().decode, torch.randn(shape).bfloat16())


def _hifigan() -> Step:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    return inference(SpeechT5HifiGan(SpeechT5HifiGanConfig()), torch.randn(16, 1024, 80))


def _nnunet() -> Step:
    from dynamic_network_architectures.architectures.unet import PlainConvUNet
    from monai.losses import DiceCELoss

    torch.backends.cudnn.benchmark = True
    layers = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "nonlin": nn.LeakyReLU}
    sizes = 1, 6, (32, 64, 128, 256, 320, 320), nn.Conv3d, 3, (1, 2, 2, 2, 2, 2), 2, 14, 2
    model, dice = (
        PlainConvUNet(*sizes, conv_bias=True, deep_supervision=True, **layers),
        DiceCELoss(True, True, softmax=True),
    )

    def loss(outputs: list[Tensor]) -> Any:
        return 2**10 * sum(dice(y, torch.randint(14, (2, 1, *y.shape[2:]), device=y.device)) for y in outputs)

    return training(model, torch.randn(2, 1, 128, 128, 128), dtype=torch.float16, loss=loss)


def _resnet50() -> Step:
    from torchvision.models import resnet50

    last = {"memory_format": torch.channels_last}
    return training(resnet50().to(**last), torch.randn(256, 3, 224, 224).contiguous(**last))


def _sdxl_unet() -> Step:
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(320, 640, 1280),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
    )
    inputs = torch.randn(2, 4, 128, 128).half(), torch.tensor(500), torch.randn(2, 77, 2048).half()
    return inference(model.half(), *inputs)


def _llama_token() -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, num_attention_heads=16
    )
    return inference(LlamaForCausalLM(config).bfloat16(), torch.randint(1000, (1, 8)))


def _voxelmorph() -> Step:
    from monai.networks.nets import VoxelMorph

    return training(VoxelMorph(), torch.randn(1, 1, 160, 192, 224), torch.randn(1, 1, 160, 192, 224))


STEPS: dict[str, Callable[[], Step]] = {
    **{name: lambda name=name: _benchmarked(name) for name in ("wan", "flux-vae", "dynunet")},  # type: ignore[misc]
    "hifigan": _hifigan,
    "ltx": lambda: decoder("AutoencoderKLLTXVideo", 1, 128, 6, 22, 40),
    "mochi": lambda: decoder("AutoencoderKLMochi", 1, 12, 3, 60, 106),
    "nnunet": _nnunet,
    "resnet50": _resnet50,
    "sdxl-unet": _sdxl_unet,
    "llama-token": _llama_token,
    "voxelmorph": _voxelmorph,
}


def main(names: list[str]) -> None:
    for name in names or STEPS:
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = STEPS[name]()
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder, repro.audit(folder) as audit:
            step()
            torch.cuda.synchronize()
        print(f"{name}: {time.monotonic() - start:.1f} s, {audit.checked} kinds checked", flush=True)
        for finding in audit.findings:
            print(f"  wrong: {finding.call}: {finding.evidence}")
        for (call, reason), kinds in Counter((x.call.split()[0], x.reason) for x in audit.unchecked).items():
            print(f"  not checked: {kinds} of {call}: {reason}")
        torch.backends.cudnn.benchmark = False
        del step
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
