"""What Winograd's F(2,3) along the rows would do to a decoder's error: ``python -m tools.winograd``.

It is simulated on the CPU, on small inputs: the transformed inputs and weights are rounded as the tensor
cores would need them, and all else is float32. It needs diffusers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_WIDE = 128  # channels; narrower layers are not bound by the tensor cores
_FLUX = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "latent_channels": 16,
}
_DECODERS: dict[str, tuple[dict[str, Any], tuple[int, ...]]] = {
    "AutoencoderKL": (_FLUX, (1, 16, 8, 8)),
    "AutoencoderKLWan": ({}, (1, 16, 2, 4, 6)),
    "AutoencoderKLLTXVideo": ({}, (1, 128, 2, 2, 4)),
    "AutoencoderKLMochi": ({}, (1, 12, 2, 4, 4)),
}


class Convolutions(TorchFunctionMode):
    """With ``factors``, the dtype of Winograd's transformed operands. Else they multiply as usual."""

    def __init__(self, factors: torch.dtype | None) -> None:
        super().__init__()
        self._factors = factors

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (F.conv2d, F.conv3d):
            return function(*args, **(kwargs or {}))
        x, weight, bias, stride, padding, *others = args
        wide, weight = x.float(), weight.float()
        fits = weight.shape[-1] == 3 and stride[-1] == 1 and min(weight.shape[:2]) >= _WIDE
        if not (self._factors and fits and x.shape[-1] % 2 == 0):
            return function(wide, weight, bias.float(), stride, padding, *others).to(x.dtype)

        def product(d: Tensor, g: Tensor) -> Tensor:
            d, g = (each.to(self._factors).float() for each in (d, g.unsqueeze(-1)))
            return function(d, g, None, stride, (*padding[:-1], 0), *others)  # type: ignore[no-any-return]

        y = _winograd(F.pad(wide, (padding[-1],) * 2), weight, product)
        return (y + bias.float().view(-1, *[1] * (y.dim() - 2))).to(x.dtype)


def _winograd(x: Tensor, weight: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    (d0, d1, d2, d3), (g0, g1, g2) = x.unfold(-1, 4, 2).unbind(-1), weight.unbind(-1)
    pairs = (d0 - d2, g0), (d1 + d2, (g0 + g1 + g2) / 2), (d2 - d1, (g0 - g1 + g2) / 2), (d1 - d3, g2)
    m0, m1, m2, m3 = (product(*pair) for pair in pairs)
    return torch.stack([m0 + m1 + m2, m1 - m2 - m3], -1).flatten(-2)


@torch.no_grad()
def main() -> None:
    import diffusers

    for name, (config, shape) in _DECODERS.items():
        torch.manual_seed(0)
        model, latent = getattr(diffusers, name)(**config).bfloat16(), torch.randn(shape).bfloat16()
        exact, errors = model.float().decode(latent.float()).sample, []
        for factors in (None, torch.bfloat16, torch.float16):
            with Convolutions(factors):
                errors.append(float((model.bfloat16().decode(latent).sample - exact).norm() / exact.norm()))
        narrow, wide = (each / errors[0] for each in errors[1:])
        print(f"{name}: the error grows {narrow:.2f} times with bfloat16 factors, {wide:.2f} with float16")


if __name__ == "__main__":
    main()
