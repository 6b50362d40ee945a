"""The three results of a convolution, from its definition and matrix products.

y[n, g, k, o] = sum over c, t of x[n, g, c, o * stride + t * dilation - padding] * w[g, k, c, t].
A transposed convolution is the same relation with x and y exchanged.
"""

from __future__ import annotations

import itertools
import math

from torch import Tensor

from repro.oracle.boxes import Box, Sizes, padded, sizes_of, whole
from repro.oracle.contraction import Contraction, Factor, Load, batched_product, long_product
from repro.oracle.table import describe
from repro.records import Call
from repro.records.contractions import ConvArgs, conv_gradient

_THREAD_SUMS = 32  # as many roundings as a tree of a block's sums may make


class _Convolution(Contraction):
    """Tensors are held with their groups as a dimension of their own, at ``channels - 1``."""

    family = "conv"

    def __init__(self, conv: ConvArgs, shape: Sizes, dim: int, bias: Tensor | None) -> None:
        self._conv, self.shape = conv, shape
        self._rank = self.plane = len(conv.stride)
        self.results = (*shape[:dim], conv.groups, shape[dim] // conv.groups, *shape[dim + 1 :])
        self.channels = dim + 1
        if bias is not None:
            self.bias = self._grouped(bias, 0)[(..., *[None] * self._rank)].expand(self.results)

    def _grouped(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.unflatten(dim, (self._conv.groups, tensor.shape[dim] // self._conv.groups))

    def arrange(self, result: Tensor) -> Tensor:
        return self._grouped(result, self.channels - 1)

    def locate(self, box: Box) -> Box:
        at, width = self.channels, self.results[self.channels]
        groups, channels = box[at - 1], box[at]
        merged = slice(groups.start * width + channels.start, (groups.stop - 1) * width + channels.stop)
        return (*box[: at - 1], merged, *box[at + 1 :])

    def cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        at = self.channels
        if results[at - 1] > 1 and results[at] < self.results[at]:
            return math.inf  # parts of several groups would not be one box of the result
        return self._cost(results, terms, projected)

    def _cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        raise NotImplementedError

    def _reach(self, positions: Sizes, taps: Sizes) -> Sizes:
        """The extent of x that so many positions of y read through so many taps."""
        axes = zip(positions, taps, self._conv.stride, self._conv.dilation, strict=True)
        return tuple((n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes)

    def _footprint(self, positions: Box, taps: Box) -> Box:
        """That part of x itself. It may stick out into the padding."""
        conv = self._conv
        axes = zip(positions, taps, conv.stride, conv.dilation, conv.padding, strict=True)
        starts = [o.start * s + t.start * d - p for o, t, s, d, p in axes]
        reach = self._reach(sizes_of(positions), sizes_of(taps))
        return tuple(slice(start, start + n) for start, n in zip(starts, reach, strict=True))

    def _window(self, x: Tensor, positions: Box, taps: Box, load: Load) -> Tensor:
        return padded(x, whole(x.shape[3:]), self._footprint(positions, taps), load)

    def _by_tap(self, window: Tensor, positions: Sizes, taps: Sizes) -> Tensor:
        """From [n, g, c, *taps, *footprint] the view [n, g, c, *taps, *positions] that y meets."""
        conv, steps = self._conv, window.stride()[-self._rank :]
        tap_steps = zip(window.stride()[3 : -self._rank], steps, conv.dilation, strict=True)
        taps_apart = [own + step * d for own, step, d in tap_steps]
        positions_apart = [step * s for step, s in zip(steps, conv.stride, strict=True)]
        strides = (*window.stride()[:3], *taps_apart, *positions_apart)
        return window.as_strided((*window.shape[:3], *taps, *positions), strides)

    def _columns(self, window: Tensor, positions: Sizes, taps: Sizes) -> Tensor:
        """im2col: [n, g, c * taps, positions]."""
        shared = window[(slice(None),) * 3 + (None,) * self._rank]
        shared = shared.expand(*window.shape[:3], *taps, *window.shape[3:])
        columns = self._by_tap(shared, positions, taps)
        return columns.reshape(*window.shape[:2], -1, math.prod(positions))

    def _is_narrow(self, k: int, c: int, positions: Sizes, taps: Sizes) -> bool:
        """Whether shifting y's few channels for each tap moves less than shifting x's."""
        return k * math.prod(self._reach(positions, taps)) < c * math.prod(positions)

    def _shifted_cost(self, k: int, c: int, positions: Sizes, taps: Sizes) -> int:
        window = math.prod(self._reach(positions, taps))
        return 2 * c * window + math.prod(taps) * min(k * window, c * math.prod(positions))


class Gather(_Convolution):
    """y from x and w. Results are [n, g, k, *positions], terms [c, *taps]."""

    def __init__(self, conv: ConvArgs, shape: Sizes, x: Tensor, w: Tensor, bias: Tensor | None) -> None:
        super().__init__(conv, shape, 1, bias)
        self._x, self._w = self._grouped(x, 1), self._grouped(w, 0)
        self.terms = tuple(w.shape[1:])

    def factors(self) -> tuple[Factor, Factor]:
        weight = Factor(self._w, tuple(range(2, self._w.dim())))
        return weight, Factor(self._x, (2,), uses=math.prod(self.terms[1:]))

    def must_keep_nan(self) -> bool:
        return bool(self._w.isfinite().all())  # else it matters whether padding is multiplied

    def _cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        n, g, k = results[:3]
        shifted = self._shifted_cost(1 if projected else k, terms[0], results[3:], terms[1:])
        return n * g * (shifted + k * math.prod(terms))

    def block(self, results: Box, terms: Box, load: Load) -> Tensor:
        (n, g, k), c = results[:3], terms[0]
        positions, taps = sizes_of(results[3:]), sizes_of(terms[1:])
        window = self._window(self._x[n, g, c], results[3:], terms[1:], load)
        w = load(self._w[(g, k, *terms)], channels=1)
        if not self._is_narrow(w.shape[1], w.shape[2], positions, taps):
            columns = self._columns(window, positions, taps)
            return batched_product(w.flatten(2), columns).unflatten(-1, positions)
        products = batched_product(w.movedim(2, -1).flatten(1, -2), window.flatten(3))
        products = products.reshape(*window.shape[:2], -1, *taps, *window.shape[3:])
        return self._by_tap(products, positions, taps).sum(tuple(range(3, 3 + self._rank)))


class Scatter(_Convolution):
    """x from y and w. Results are [n, g, c, *places], terms [k, *taps]."""

    def __init__(self, conv: ConvArgs, shape: Sizes, y: Tensor, w: Tensor, bias: Tensor | None) -> None:
        super().__init__(conv, shape, 1, bias)
        self._y, self._w = self._grouped(y, 1), self._grouped(w, 0)
        self.terms = (self._w.shape[1], *w.shape[2:])
        self.stores = math.prod(w.shape[2:])  # col2im adds tap after tap into the result

    def factors(self) -> tuple[Factor, Factor]:
        axes = enumerate(zip(self.terms[1:], self._conv.stride, self._conv.dilation, strict=True))
        # Where taps never land on one place, no result sums over them.
        overlapping = [3 + axis for axis, (k, s, d) in axes if k > s // math.gcd(s, d)]
        return Factor(self._w, (1, *overlapping)), Factor(self._y, (2,), uses=self.stores)

    def _cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        (n, g, c), k, taps = results[:3], terms[0], terms[1:]
        axes = zip(results[3:], taps, self._conv.stride, self._conv.dilation, strict=True)
        positions = tuple((m + (t - 1) * d) // s + 1 for m, t, s, d in axes)
        spread = math.prod(taps) * math.prod(positions) + math.prod(self._reach(positions, taps))
        held = k * math.prod(positions) + (1 if projected else c) * spread
        return n * g * (held + c * math.prod(terms))

    def _sources(self, places: Box, taps: Box) -> Box:
        """The positions of y that reach these places of x through these taps."""
        conv, sources = self._conv, []
        axes = zip(places, taps, conv.stride, conv.dilation, conv.padding, strict=True)
        for (place, tap, s, d, p), size in zip(axes, self._y.shape[3:], strict=True):
            start = max(0, -(((tap.stop - 1) * d - p - place.start) // s))
            stop = min(size, (place.stop - 1 + p - tap.start * d) // s + 1)
            sources.append(slice(start, max(start, stop)))
        return tuple(sources)

    def block(self, results: Box, terms: Box, load: Load) -> Tensor:
        (n, g, c), places, k, taps = results[:3], results[3:], terms[0], terms[1:]
        sources = self._sources(places, taps)
        positions, footprint = sizes_of(sources), self._footprint(sources, taps)
        y, w = load(self._y[(n, g, k, *sources)]), load(self._w[(g, k, c, *taps)], channels=2)
        leading = (*y.shape[:2], w.shape[2])
        if y.numel() == 0:
            return y.new_zeros((*leading, *sizes_of(places)))
        products = batched_product(w.flatten(2).mT, y.flatten(3)).reshape(*leading, -1, *positions)
        window = y.new_zeros((*leading, *sizes_of(footprint)))
        for number, tap in enumerate(itertools.product(*map(range, sizes_of(taps)))):
            axes = zip(tap, positions, self._conv.stride, self._conv.dilation, strict=True)
            hit = (slice(t * d, t * d + (m - 1) * s + 1, s) for t, m, s, d in axes)
            window[(slice(None),) * 3 + tuple(hit)].add_(products[:, :, :, number])
        return padded(window, footprint, places, lambda part: part)


class Correlate(_Convolution):
    """w from x and y. Results are [g, k, c, *taps], terms [n, *positions]."""

    def __init__(self, conv: ConvArgs, shape: Sizes, x: Tensor, y: Tensor) -> None:
        super().__init__(conv, shape, 0, None)
        self._x, self._y = self._grouped(x, 1), self._grouped(y, 1)
        self.terms = (y.shape[0], *y.shape[2:])
        # torch's own kernels add sample after sample into the result, or their threads' sums in its dtype.
        self.stores = max(y.shape[0], min(math.prod(y.shape[2:]), _THREAD_SUMS))

    def factors(self) -> tuple[Factor, Factor]:
        summed = (0, *range(3, self._x.dim()))
        return Factor(self._y, summed, meets=self._reader_of), Factor(self._x, summed)

    def _reader_of(self, index: Sizes) -> Sizes:
        axes = zip(index[3:], self._conv.padding, self._conv.stride, self.terms[1:], strict=True)
        return (index[0], *(min((i + p) // s, size - 1) for i, p, s, size in axes))

    def must_keep_nan(self) -> bool:
        return False  # the reference multiplies by zeros that a kernel need not

    def _cost(self, results: Sizes, terms: Sizes, projected: bool) -> float:
        (g, k, c), n = results[:3], terms[0]
        shifted = self._shifted_cost(1 if projected else k, c, terms[1:], results[3:])
        return n * (g * (shifted + k * math.prod(terms[1:])) + math.prod(results))

    def block(self, results: Box, terms: Box, load: Load) -> Tensor:
        (g, k, c), n = results[:3], terms[0]
        positions, taps = sizes_of(terms[1:]), sizes_of(results[3:])
        window = self._window(self._x[n, g, c], terms[1:], results[3:], load)
        y = load(self._y[(n, g, k, *terms[1:])], channels=2)
        if not self._is_narrow(y.shape[2], window.shape[2], positions, taps):
            sums = long_product(y.flatten(3), self._columns(window, positions, taps).mT).sum(0)
            return sums.unflatten(-1, (-1, *taps))
        spread = y.new_zeros((*y.shape[:3], *taps, *window.shape[3:]))
        self._by_tap(spread, positions, taps).copy_(y[(slice(None),) * 3 + (None,) * self._rank])
        spread = spread.view(*y.shape[:2], -1, math.prod(window.shape[3:]))
        sums = long_product(spread, window.flatten(3).mT).sum(0)
        return sums.unflatten(1, (-1, *taps)).movedim(-1, 2)


def _output_shape(x: Sizes, w: Sizes, conv: ConvArgs) -> Sizes:
    """The kernels use ``ConvArgs.output_shape``, so the oracle must not."""
    reach = [d * (k - 1) + 1 - 2 * p for k, d, p in zip(w[2:], conv.dilation, conv.padding, strict=True)]
    axes = list(zip(x[2:], reach, conv.stride, conv.output_padding, strict=True))
    channels = 0 if not x[1] else w[1] * conv.groups if conv.transposed else w[0]
    if conv.transposed:
        return (x[0], channels, *((n - 1) * s + r + extra for n, r, s, extra in axes))
    return (x[0], channels, *((n - r) // s + 1 for n, r, s, _ in axes))


def _sums(call: Call) -> Contraction | None:
    """None for a backward call that computes several gradients at once."""
    args, conv, gradient = call.args, ConvArgs.of(call.args), conv_gradient(call.args)
    x, w, grad = args.input, args.weight, args.get("grad_output")
    if call.is_backward and not gradient:
        return None
    if conv.groups < 1 or w.shape[0] % conv.groups:
        raise ValueError(f"groups is {conv.groups}, expected a divisor of {w.shape[0]}")
    if x.shape[1] != (channels := w.shape[0] if conv.transposed else w.shape[1] * conv.groups):
        raise ValueError(f"input has {x.shape[1]} channels, expected {channels}")
    if not gradient:
        shape = _output_shape(tuple(x.shape), tuple(w.shape), conv)
        return (Scatter if conv.transposed else Gather)(conv, shape, x, w, args.bias if shape[1] else None)
    if gradient == "input":
        return (Gather if conv.transposed else Scatter)(conv, tuple(x.shape), grad, w, None)
    return Correlate(conv, tuple(w.shape), *((grad, x) if conv.transposed else (x, grad)))


describe("convolution", "_convolution", "convolution_backward", sums=_sums)
