"""Ten public models with random weights, run only to judge ``fast=True``. Nothing is tuned on them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from tools.audit_models import Step, decoder, inference, training


def _svd() -> Step:
    from diffusers import AutoencoderKLTemporalDecoder

    model = AutoencoderKLTemporalDecoder(3, 3, ("DownEncoderBlock2D",) * 4, (128, 256, 512, 512), 2)
    model.to(torch.get_default_device(), torch.bfloat16)
    return inference(functools.partial(model.decode, num_frames=4), torch.randn(4, 4, 72, 128).bfloat16())


def _dac() -> Step:
    from transformers import DacConfig, DacModel

    return inference(DacModel(DacConfig()).decoder, torch.randn(4, 1024, 512))


def _monai(name: str, shape: tuple[int, ...], *args: object) -> Step:
    from monai.networks import nets

    return training(getattr(nets, name)(*args), torch.randn(shape))


def _torchvision(name: str, *shape: int, **options: object) -> Step:
    from torchvision.models import get_model

    return training(get_model(name, **options), torch.randn(shape))


STEPS: dict[str, Callable[[], Step]] = {
    "hunyuan": lambda: decoder("AutoencoderKLHunyuanVideo", 1, 16, 3, 60, 104, mid_block_add_attention=False),
    "svd": _svd,
    "dac": _dac,
    "oobleck": lambda: decoder("AutoencoderOobleck", 2, 64, 512),
    "taesd": lambda: decoder("AutoencoderTiny", 8, 4, 128, 128),
    "segresnet": lambda: _monai("SegResNet", (1, 4, 160, 160, 128), 3, 32, 4, 3),
    "attention-unet": lambda: _monai(
        "AttentionUnet", (2, 1, 128, 128, 96), 3, 1, 3, (32, 64, 128, 256), (2, 2, 2)
    ),
    "r3d-18": lambda: _torchvision("r3d_18", 32, 3, 16, 112, 112),
    "mobilenet": lambda: _torchvision("mobilenet_v2", 256, 3, 224, 224),
    "deeplab": lambda: _torchvision("deeplabv3_resnet50", 12, 3, 512, 512, weights_backbone=None),
}
# These were among them, until their profiles showed gaps that were then closed.
STEPS |= {
    "cogvideox": lambda: decoder("AutoencoderKLCogVideoX", 1, 16, 3, 60, 90),
    "dc-ae": lambda: decoder("AutoencoderDC", 4, 32, 32, 32),
    "convnext": lambda: _torchvision("convnext_tiny", 96, 3, 224, 224),
    "efficientnet": lambda: _torchvision("efficientnet_b0", 192, 3, 224, 224),
}
