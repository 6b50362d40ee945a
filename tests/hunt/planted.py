"""conv2d with simulated faults."""

import os
import signal

import torch
import torch.nn.functional as F


def right(x, w, *rest):
    return F.conv2d(x, w, *rest)


def wrapped_offset(x, w, *rest):
    """Offsets into the input have 16 bits."""
    return F.conv2d(x.flatten()[torch.arange(x.numel()) % 2**16].view(x.shape), w, *rest)


def dropped_tile(x, w, *rest):
    y = F.conv2d(x, w, *rest).clone()
    if y.shape[-1] > 32:
        y[..., y.shape[-1] // 32 * 32 :] = 0
    return y


def wrong_gradient(x, w, *rest):
    return F.conv2d(x, w.detach() + (w - w.detach()).flip(-1), *rest)


def crash(x, w, *rest):
    if x.shape[-1] > 40:
        os.kill(os.getpid(), signal.SIGSEGV)
    return F.conv2d(x, w, *rest)


def refuses(*_):
    raise NotImplementedError("no kernel")


def raises_on_odd_widths(x, w, *rest):
    if x.shape[-1] % 2:
        raise ValueError("an odd width")
    return right(x, w, *rest)
