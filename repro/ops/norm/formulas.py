"""Every norm in plain arithmetic. They differ only in which dimensions make a row."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from repro.runtime.rows import CENTRE, Reduce, Result, rows
from repro.runtime.split import Axes, Kernel

Maybe = Tensor | None


def _scaled(x: Tensor, weight: Maybe, bias: Maybe = None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def normalize(
    kernel: Kernel, tensors: Sequence[Maybe], row: Sequence[int], eps: float, also: Sequence[Result] = ()
) -> Axes:
    """The output, the means and the inverse deviations.

    The tensors are the input, the weight, the bias, and any that the results ``also`` need.
    """
    statistics = [CENTRE, Reduce("mean", lambda x, *rest: (x - rest[-1]) ** 2)]
    results = [
        Result(lambda x, w, bias, *rest: _scaled((x - rest[-2]) * (rest[-1] + eps).rsqrt(), w, bias)),
        Result(lambda *values: values[-2], per_row=True),
        Result(lambda *values: (values[-1] + eps).rsqrt(), per_row=True),
    ]
    return rows(kernel, tensors, row, statistics, [*results, *also])


def normalize_rms(kernel: Kernel, x: Tensor, weight: Maybe, row: Sequence[int], eps: float) -> Axes:
    results = [
        Result(lambda x, weight, square: _scaled(x * (square + eps).rsqrt(), weight)),
        Result(lambda x, weight, square: (square + eps).rsqrt(), per_row=True),
    ]
    return rows(kernel, [x, weight], row, [Reduce("mean", lambda x, _: x * x)], results)


def apply(kernel: Kernel, tensors: Sequence[Maybe], row: Sequence[int]) -> Axes:
    """The tensors are the input, the weight, the bias, the mean and rstd. A GPU returns the last two too."""
    result = Result(lambda x, weight, bias, mean, rstd: _scaled((x - mean) * rstd, weight, bias))
    saved = [Result(lambda *values, at=at: values[at], per_row=True) for at in (3, 4)]  # type: ignore[misc]
    return rows(kernel, tensors, row, (), [result, *saved])


def gradients(kernel: Kernel, tensors: Sequence[Maybe], row: Sequence[int], shared: Sequence[int]) -> Axes:
    """Of the input, the weight and the bias, which are the same along the dimensions ``shared``.

    The tensors are the input, the incoming gradient, the weight, the mean and rstd. With no mean it is an
    RMS norm. With no ``row`` the statistics do not depend on the input.
    """

    def unit(x: Tensor, mean: Maybe, rstd: Tensor) -> Tensor:
        return (x if mean is None else x - mean) * rstd

    def of_input(x: Tensor, grad: Tensor, weight: Maybe, mean: Maybe, rstd: Tensor, *means: Tensor) -> Tensor:
        grad = _scaled(grad, weight)
        if means:
            grad = grad - unit(x, mean, rstd) * means[0] - (0 if mean is None else means[1])
        return grad * rstd

    statistics = [
        Reduce("mean", lambda x, grad, weight, mean, rstd: _scaled(grad, weight) * unit(x, mean, rstd)),
        Reduce("mean", lambda x, grad, weight, *_: _scaled(grad, weight)),
    ]
    results = [
        Result(of_input),
        Result(lambda x, grad, weight, mean, rstd, *_: grad * unit(x, mean, rstd), shared),
        Result(lambda x, grad, *_: grad, shared),
    ]
    count = 2 if tensors[3] is None else 3
    return rows(kernel, tensors, row, statistics[: count - 1] if row else (), results[:count])
