"""Whole models that others wrote, with random weights, and a user's own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from repro.cases.functions import resolve
from repro.internals.dispatcher import tree_map_only
from repro.records.codec import suggestion


@dataclass(frozen=True)
class Model:
    """A step is a forward pass with no gradients or, in training, also the gradient of its mean square."""

    name: str
    build: Callable[..., Any]  # gives the module; with no ``input``, the module and its inputs
    input: tuple[int, ...] = ()  # the shape of its one random input
    dtype: torch.dtype | None = None  # to which the module and that input are cast
    train: bool = False
    autocast: torch.dtype | None = None
    channels_last: bool = False

    def make(self, device: torch.device) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The module and its inputs, on the device. They are the same each time."""
        torch.manual_seed(0)
        if self.input:
            with device:
                module, inputs = self.build().to(self.dtype), (torch.randn(self.input, dtype=self.dtype),)
            module.train(self.train)
        else:
            made = self.build(device) if inspect.signature(self.build).parameters else self.build()
            if not isinstance(made, tuple | list) or len(made) < 2 or not callable(made[0]):
                raise TypeError(f"{self.name} gave {type(made).__name__}; expected (model, input, ...)")
            module, *given = made
            inputs = tuple(given[0] if len(given) == 1 and isinstance(given[0], tuple) else given)

        def placed(x: Tensor) -> Tensor:
            layouts = {4: torch.channels_last, 5: torch.channels_last_3d} if self.channels_last else {}
            return x.to(device, memory_format=layouts.get(x.dim(), torch.preserve_format))

        if isinstance(module, nn.Module):
            for tensor in (*module.parameters(), *module.buffers()):
                tensor.data = placed(tensor.data)
        return module, tree_map_only(Tensor, placed, inputs)


class _Decoder(nn.Module):
    def __init__(self, autoencoder: Any) -> None:
        super().__init__()
        self.autoencoder = autoencoder

    def forward(self, latent: Tensor) -> Any:
        return self.autoencoder.decode(latent).sample


def _wan() -> nn.Module:
    from diffusers import AutoencoderKLWan

    return _Decoder(AutoencoderKLWan())


def _flux_vae() -> nn.Module:
    from diffusers import AutoencoderKL

    down, up, channels = ("DownEncoderBlock2D",) * 4, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512)
    blocks = {"down_block_types": down, "up_block_types": up, "block_out_channels": channels}
    return _Decoder(AutoencoderKL(**blocks, layers_per_block=2, latent_channels=16))


def _dynunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    return DynUNet(3, 4, 3, [3] * 6, [1] + [2] * 5, [2] * 5)


def _mednext() -> nn.Module:
    from monai.networks.nets.mednext import create_mednext

    return create_mednext("S", 3, 1, 3)


_MODELS = (
    Model("wan", _wan, (1, 16, 3, 90, 160), torch.bfloat16),
    Model("wan-fp32", _wan, (1, 16, 3, 90, 160), torch.float32),
    Model("flux-vae", _flux_vae, (1, 16, 256, 256), torch.bfloat16),
    Model("dynunet", _dynunet, (2, 4, 128, 128, 128), train=True, autocast=torch.bfloat16),
    Model("dynunet-fp32", _dynunet, (2, 4, 128, 128, 128), train=True),
    Model("mednext", _mednext, (1, 1, 128, 128, 128), train=True, autocast=torch.bfloat16),
)
MODELS = {model.name: model for model in _MODELS}


def find(name: str, input: Sequence[int] = (), train: bool = False, autocast: str | None = None) -> Model:
    """One of ``MODELS``, perhaps with another input shape; or the user's "module:function"."""
    if ":" in name:
        return _users_model(name, input, train, autocast)
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}; {suggestion(name, MODELS)}, or module:function")
    if train or autocast:
        raise ValueError(f"{name} has a step of its own; --train and --autocast are for module:function")
    own = MODELS[name].input
    if input and (len(input) != len(own) or input[1] != own[1] or min(input) < 1):
        raise ValueError(f"input is {tuple(input)}; {name} expects {len(own)} sizes, with {own[1]} channels")
    return replace(MODELS[name], input=tuple(input or own))


def _users_model(name: str, input: Sequence[int], train: bool, autocast: str | None) -> Model:
    if input:
        raise ValueError(f"{name} makes its own inputs; expected no --input")
    if autocast not in (None, "bfloat16", "float16"):
        raise ValueError(f"autocast is {autocast!r}; expected bfloat16 or float16")
    try:
        build = resolve(name)
    except Exception as error:  # importing runs the user's code
        raise ValueError(f"cannot import {name}: {type(error).__name__}: {error}") from error
    return Model(name, build, train=train, autocast=getattr(torch, autocast) if autocast else None)
