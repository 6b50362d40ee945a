"""Measuring workloads: each of our results is first checked on exact inputs, then timed on random ones."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
from torch import Tensor

from repro import ops
from repro.bench import floors
from repro.bench.workloads import OUTLIER, Workload, require_known
from repro.cases.functions import spelled, through
from repro.oracle import checking, samples
from repro.records import Args, Call, Flags
from repro.records.benchmark import Benchmark, Mean, Outcome, Row
from repro.runtime import tuning
from repro.runtime.operation import operation_for
from repro.runtime.planner import decide, fit_of
from repro.system import native, timing
from repro.system.loaded import stack

MAX_CPU_OPERATIONS = 10**11
# torch caches cuDNN's plans per thread, whatever cudnn.benchmark is. So tuned calls get their own thread.
_TUNER = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class Options:
    device: torch.device
    backends: tuple[str, ...] = ("native",)
    rounds: int = 7
    autotune: bool = True  # time cudnn.benchmark=True too
    compile: bool = False  # and torch.compile
    tier: str | None = None
    shared_kb: int | None = None  # as another card would have
    tf32: bool = True  # whether float32 runs as TF32

    def __post_init__(self) -> None:
        require_known("backend", self.backends, ("native", "split", "auto"))
        require_known("tier", filter(None, [self.tier]), ops.TIERS)


def benchmark(workloads: Sequence[Workload], options: Options) -> Iterator[Benchmark]:
    return measure_each(workloads, _measure, options)


def measure_each(
    subjects: Sequence[Any], measure: Callable[..., Row], options: Options
) -> Iterator[Benchmark]:
    """Yields all that is measured so far after each row. One that fails says why, and the rest still run."""
    rows, tf32 = [], options.tf32
    changes = {"tier": options.tier, "shared_bytes": 1024 * (options.shared_kb or 0)}
    changes = {name: value for name, value in changes.items() if value}
    imposed = ops.override(**changes) if changes else contextlib.nullcontext()  # an override slows the guard
    with Flags(conv_tf32=tf32, matmul_tf32=tf32).applied(), imposed:
        for subject in subjects:
            row = Row(subject.name, subject.group, str(subject))
            tuning.renew_allowance()
            try:
                if "native" in options.backends:
                    native.load(options.device)
                rows.append(measure(row, subject, options))
            except (RuntimeError, TypeError, ValueError, MemoryError) as error:
                rows.append(replace(row, problem=first_line(error)))
            means = tuple(_means(rows, options.backends))
            yield Benchmark(stack(options.device), tuple(rows), means, options.tier, options.shared_kb, tf32)


def first_line(error: BaseException) -> str:
    return "out of memory" if isinstance(error, torch.OutOfMemoryError) else str(error).partition("\n")[0]


def _means(rows: Sequence[Row], backends: Sequence[str]) -> Iterator[Mean]:
    for group in dict.fromkeys(row.group for row in rows):
        members = [row for row in rows if row.group == group]
        usual = [row for row in members if row.name != OUTLIER]
        for backend in backends:
            found = [Mean.of(group, backend, members)]
            if len(usual) < len(members):
                found.append(Mean.of(f"{group}, without {OUTLIER}", backend, usual))
            yield from filter(None, found)


def _check_fits(calls: Sequence[Call], device: torch.device) -> None:
    total = stack(device).gpu_memory if device.type == "cuda" else psutil.virtual_memory().available
    if total and (needed := floors.moved_bytes(calls)) > 0.8 * total:
        raise MemoryError(f"needs {needed / 2**30:.0f} GiB of the {total / 2**30:.0f} on {device}")
    if device.type == "cpu" and floors.operations(calls) > MAX_CPU_OPERATIONS:
        raise ValueError(f"takes more than {MAX_CPU_OPERATIONS:.0e} operations, the limit for a CPU")


def _measure(row: Row, workload: Workload, options: Options) -> Row:
    calls, device = workload.calls, options.device
    _check_fits(calls, device)
    floor = floors.floor(calls, device)
    wrong = dict.fromkeys(options.backends, "")
    like = operation_for(calls[0].op).function.named(calls[0])[1]
    functions = {name: functools.partial(getattr(ops, like), backend=name) for name in options.backends}
    operands = Args()
    for call in calls:
        operands.clear()  # frees the last ones first
        operands = samples.sample(call, device, 0, {}).args
        for backend, function in functions.items():
            check = checking.check_sample(Call(call.op, operands), [through(function, call, like)(operands)])
            if not check.ok and not check.only_rounding:
                wrong[backend] = check.summary()
    for x in operands.values():
        if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()) and x.itemsize > 1:
            x.normal_()

    ours = {name: as_a_user_calls(function, calls, operands) for name, function in functions.items()}
    extra = {backend: extra_bytes(function, device) for backend, function in ours.items()}
    samplers = {name: _sampler(function, device) for name, function in ours.items()}
    problems = []
    for name, sampler in _peers(calls, operands, options).items():
        try:
            sampler(1)
            samplers[name] = sampler
        except RuntimeError as error:
            problems.append(f"torch {name}: {first_line(error)}")
    timings = timing.compare(samplers, options.rounds)
    kernels = (fit_of(call, device, stack(device), Flags.current()).kernel or "none" for call in calls)
    return replace(
        row,
        floor=floor,
        peers={name: each for name, each in timings.items() if name not in ours},
        ours={name: Outcome(timings[name], not wrong[name], extra[name], wrong[name]) for name in ours},
        kernel=" + ".join(kernels),
        auto=" + ".join(dict.fromkeys(decide(call, device).backend for call in calls)),
        problem="; ".join(problems),
    )


def as_a_user_calls(function: Callable[..., Any], calls: Sequence[Call], args: Args) -> Callable[[], Any]:
    """The call itself, or for gradients one backward pass through autograd."""
    names = filter(None, map(operation_for(calls[0].op).function.gradient, calls))
    leaves = {name: args[name].detach().requires_grad_() for name in names}
    positional, _ = spelled(Call(calls[0].op, args.but(**leaves)))
    if not leaves:
        return functools.partial(function, *positional)
    return backward_pass(function(*positional), list(leaves.values()), args.grad_output)


def backward_pass(output: Tensor, leaves: Sequence[Tensor], grad: Tensor) -> Callable[[], Any]:
    """A repeatable backward pass. It lets the output be freed, except before torch 2.9, which needs it."""
    start: Any = output if torch.__version__ < "2.9" else torch.autograd.graph.get_gradient_edge(output)
    return functools.partial(torch.autograd.grad, [start], leaves, [grad], retain_graph=True)


def _peers(calls: Sequence[Call], args: Args, options: Options) -> dict[str, timing.Sampler]:
    module, name = operation_for(calls[0].op).function.named(calls[0])
    function = pkgutil.resolve_name(f"{module}:{name}")
    if "dims" in calls[0].args:  # torch's own only makes a view

        def function(x: Tensor, dims: Sequence[int]) -> Tensor:
            return x.permute(tuple(dims)).clone(memory_format=torch.contiguous_format)

    eager = _sampler(as_a_user_calls(function, calls, args), options.device)
    peers = {"eager": eager}
    if options.autotune and calls[0].stored.conv and options.device.type == "cuda":

        def in_this_thread(repeats: int) -> float:
            with torch.autograd.set_multithreading_enabled(False):
                return eager(repeats)

        def tuned(repeats: int) -> float:
            with replace(Flags.current(), benchmark=True).applied():
                return _TUNER.submit(in_this_thread, repeats).result()

        peers["cudnn.benchmark"] = tuned
    if options.compile:
        torch.compiler.reset()
        compiled = torch.compile(lambda *given: function(*given), dynamic=False)
        peers["compiled"] = _sampler(as_a_user_calls(compiled, calls, args), options.device)
    return peers


def _sampler(function: Callable[[], object], device: torch.device) -> timing.Sampler:
    return functools.partial(timing.sample, function, device)


def extra_bytes(function: Callable[[], Any], device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    results = function()
    extra = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    del results
    return extra
