"""Measuring workloads: each of our results is first checked on exact inputs, then timed on random ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import Tensor

from repro import ops, oracle, vendor
from repro.bench import floors
from repro.bench.workloads import OUTLIER, Workload
from repro.ops import choice
from repro.records import Call, Flags
from repro.records.benchmark import Benchmark, Mean, Outcome, Row
from repro.system import native, timing
from repro.system.loaded import stack

MAX_CPU_OPERATIONS = 10**11
_FLAGS = Flags(matmul_tf32=True)


@dataclass(frozen=True)
class Options:
    device: torch.device
    backends: tuple[str, ...] = ("native",)
    rounds: int = 7
    autotune: bool = True  # time cudnn.benchmark=True too
    compile: bool = False  # and torch.compile
    tier: str | None = None

    def __post_init__(self) -> None:
        for backend in self.backends:
            if backend not in ("native", "split", "auto"):
                raise ValueError(f"unknown backend {backend!r}; expected native, split or auto")
        if self.tier and self.tier not in ops.TIERS:
            raise ValueError(f"unknown tier {self.tier!r}; expected one of {', '.join(ops.TIERS)}")


def benchmark(workloads: Sequence[Workload], options: Options) -> Iterator[Benchmark]:
    """Gives all that is measured so far after each row. One that fails says why, and the others still run."""
    rows = []
    tier = {"tier": options.tier} if options.tier else {}
    # torch keeps cuDNN's plans for each thread, whatever cudnn.benchmark was when it made them.
    with ThreadPoolExecutor(1) as tuner, _FLAGS.applied(), ops.override(**tier), torch.no_grad():
        for workload in workloads:
            row = Row(
                workload.name, workload.group, str(workload.calls[0]).removeprefix("input gradient of ")
            )
            try:
                row = _measure(row, workload.calls, options, tuner)
            except (RuntimeError, TypeError, ValueError, MemoryError) as error:
                row = replace(row, problem=_first_line(error))
            rows.append(row)
            yield Benchmark(
                stack(options.device), tuple(rows), tuple(_means(rows, options.backends)), options.tier
            )


def _first_line(error: BaseException) -> str:
    return "out of memory" if isinstance(error, torch.OutOfMemoryError) else str(error).partition("\n")[0]


def _means(rows: Sequence[Row], backends: Sequence[str]) -> Iterator[Mean]:
    for group in dict.fromkeys(row.group for row in rows):
        members = [row for row in rows if row.group == group]
        usual = [row for row in members if row.name != OUTLIER]
        for backend in backends:
            means = [Mean.of(group, backend, members)]
            if len(usual) < len(members):
                means.append(Mean.of(f"{group}, without {OUTLIER}", backend, usual))
            yield from filter(None, means)


def _check_fits(calls: Sequence[Call], device: torch.device) -> None:
    total = stack(device).gpu_memory if device.type == "cuda" else psutil.virtual_memory().available
    if total and (needed := floors.moved_bytes(calls)) > 0.8 * total:
        raise MemoryError(f"needs {needed / 2**30:.0f} GiB of the {total / 2**30:.0f} on {device}")
    if device.type == "cpu" and floors.operations(calls) > MAX_CPU_OPERATIONS:
        raise ValueError(f"takes more than {MAX_CPU_OPERATIONS:.0e} operations, the limit for a CPU")


def _measure(row: Row, calls: Sequence[Call], options: Options, tuner: ThreadPoolExecutor) -> Row:
    device = options.device
    _check_fits(calls, device)
    if "native" in options.backends:
        native.load(device)
    floor = floors.floor(calls, device)
    wrong = dict.fromkeys(options.backends, "")
    for call in calls:
        operands = None  # frees the last ones first
        operands = oracle.exact_inputs(call, device)
        for backend in options.backends:
            check = oracle.check_exact(call, operands, _ours([call], operands, backend)[0])
            if not check.ok and not check.only_rounding:
                wrong[backend] = check.summary()
    assert operands is not None
    for tensor in vars(operands).values():
        if tensor is not None and (tensor.is_floating_point() or tensor.is_complex()) and tensor.itemsize > 1:
            tensor.normal_()

    ours = {backend: functools.partial(_ours, calls, operands, backend) for backend in options.backends}
    extra = {backend: _extra_bytes(function, device) for backend, function in ours.items()}
    samplers = {name: _sampler(function, device) for name, function in ours.items()}
    problems = []
    for name, sampler in _peers(calls, operands, options, tuner).items():
        try:
            sampler(1)
            samplers[name] = sampler
        except RuntimeError as error:
            problems.append(f"torch {name}: {_first_line(error)}")
    timings = timing.compare(samplers, options.rounds)
    kernels = (choice.kernel_for(call, stack(device), _FLAGS, device) or "none" for call in calls)
    return replace(
        row,
        floor=floor,
        peers={name: each for name, each in timings.items() if name not in ours},
        ours={name: Outcome(timings[name], not wrong[name], extra[name], wrong[name]) for name in ours},
        kernel=" + ".join(kernels),
        auto=" + ".join(dict.fromkeys(ops.decide(call, device).backend for call in calls)),
        problem="; ".join(problems),
    )


def _ours(calls: Sequence[Call], operands: oracle.Operands, backend: str) -> list[Tensor]:
    tensors = operands.input, operands.weight, operands.bias, operands.grad_output
    return [ops.run(call, *tensors, backend=backend) for call in calls]


def _torch(call: Call) -> Callable[..., Any]:
    conv = call.conv and vendor.aten_arguments(call.conv)
    if conv and call.grad_output:
        backward = torch.ops.aten.convolution_backward.default
        return lambda x, w, grad: backward(grad, x, w, None, *conv, (True, True, False))
    if conv:
        return lambda x, w, _: torch.convolution(x, w, None, *conv)
    if (dims := call.dims) is not None:
        return lambda x, *_: x.permute(dims).clone(memory_format=torch.contiguous_format)
    return lambda a, b, _: a @ b


def _peers(
    calls: Sequence[Call], operands: oracle.Operands, options: Options, tuner: ThreadPoolExecutor
) -> dict[str, timing.Sampler]:
    function, tensors = _torch(calls[0]), (operands.input, operands.weight, operands.grad_output)
    eager = _sampler(lambda: function(*tensors), options.device)
    peers = {"eager": eager}
    if options.autotune and calls[0].conv and options.device.type == "cuda":

        def tuned(repeats: int) -> float:
            with replace(_FLAGS, benchmark=True).applied():
                return tuner.submit(eager, repeats).result()

        peers["cudnn.benchmark"] = tuned
    if options.compile:
        torch.compiler.reset()
        compiled = torch.compile(function, dynamic=False)
        peers["compiled"] = _sampler(lambda: compiled(*tensors), options.device)
    return peers


def _sampler(function: Callable[[], object], device: torch.device) -> timing.Sampler:
    return functools.partial(timing.sample, function, device)


def _extra_bytes(function: Callable[[], list[Tensor]], device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    results = function()
    extra = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    del results
    return extra
