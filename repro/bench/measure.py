"""Measuring workloads: each of our results is checked, and then timed on random inputs beside torch's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from repro import ops
from repro.bench import checks, floors, ways
from repro.bench.ways import Way, as_a_user_calls
from repro.bench.workloads import OUTLIER, Workload, require_known
from repro.cases.functions import spelled
from repro.fusion.compiler import finish_compiling
from repro.oracle.inputs import allocate
from repro.records import Args, Call, Flags
from repro.records.benchmark import Benchmark, Mean, Outcome, Row
from repro.runtime import tuning
from repro.runtime.planner import decide, fit_of
from repro.runtime.settings import overrides
from repro.system import native, timing
from repro.system.loaded import stack

MAX_CPU_OPERATIONS = 10**11
# torch caches cuDNN's plans per thread, whatever cudnn.benchmark is. So tuned calls get their own thread.
_TUNER, _TUNED = ThreadPoolExecutor(1), "cudnn.benchmark"
_DRAWN_SAMPLE_MS, _DRAWN_BUDGET_MS = 1.0, 10.0  # for one sample of a drawn call, and for all of one way
_MOST_TRIES, _STEADY = 4, 1.04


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
        require_known("backend", self.backends, ways.BACKENDS)
        require_known("tier", filter(None, [self.tier]), ops.TIERS)


def benchmark(workloads: Sequence[Workload], options: Options) -> Iterator[Benchmark]:
    """Yields all that is measured so far after each row. One that fails says why, and the rest still run."""
    rows, means, tf32 = [], {}, options.tf32
    changes = {"tier": options.tier, "shared_bytes": 1024 * (options.shared_kb or 0)}
    changes = {name: value for name, value in changes.items() if value}
    imposed = ops.override(**changes) if changes else contextlib.nullcontext()  # an override slows the guard
    # In a model, one hand-over to autograd's thread serves all layers. Here it would hide short calls.
    with imposed, torch.autograd.set_multithreading_enabled(False):
        for workload in workloads:
            workload = replace(workload, tf32=tf32 and workload.tf32)
            row = Row(workload.name, workload.group, str(workload))
            tuning.renew_allowance()
            try:
                if "native" in options.backends:
                    native.load(options.device)
                with Flags(conv_tf32=workload.tf32, matmul_tf32=workload.tf32).applied():
                    rows.append(_measure(row, workload, options))
            except (RuntimeError, TypeError, ValueError, MemoryError) as error:
                rows.append(replace(row, problem=first_line(error)))
            means[workload.group] = list(_means(workload.group, rows, options.backends))
            all_means = tuple(mean for each in means.values() for mean in each)
            yield Benchmark(
                stack(options.device), tuple(rows), all_means, options.tier, options.shared_kb, tf32
            )


def first_line(error: BaseException) -> str:
    return "out of memory" if isinstance(error, torch.OutOfMemoryError) else str(error).partition("\n")[0]


def _means(group: str, rows: Sequence[Row], backends: Sequence[str]) -> Iterator[Mean]:
    members = [row for row in rows if row.group == group]
    usual = [row for row in members if row.name != OUTLIER]
    for backend in backends:
        found = [Mean.of(group, backend, members)]
        if len(usual) < len(members):
            found.append(Mean.of(f"{group}, without {OUTLIER}", backend, usual))
        yield from filter(None, found)


def _check_fits(calls: Sequence[Call], device: torch.device) -> None:
    total = stack(device).gpu_memory if device.type == "cuda" else psutil.virtual_memory().available
    needed = floors.moved_bytes(calls) * (8 if calls[0].is_function else 1)  # its check may widen it
    if total and needed > 0.8 * total:
        raise MemoryError(f"needs {needed / 2**30:.0f} GiB of the {total / 2**30:.0f} on {device}")
    if device.type == "cpu" and floors.operations(calls) > MAX_CPU_OPERATIONS:
        raise ValueError(f"takes more than {MAX_CPU_OPERATIONS:.0e} operations, the limit for a CPU")


def random_operands(call: Call, device: torch.device) -> Args:
    def filled(x: torch.Tensor) -> torch.Tensor:
        if x.dtype.itemsize > 1 and (x.is_floating_point() or x.is_complex()):
            return x.normal_()
        return x.view(torch.uint8).random_(0, 2 if x.dtype is torch.bool else 127).view(x.dtype)

    return call.args.but(**{name: filled(allocate(spec, device)) for name, spec in call.tensors()})


def _measure(row: Row, workload: Workload, options: Options) -> Row:
    calls, device = workload.calls, options.device
    _check_fits(calls, device)
    floor, ours = floors.floor(calls, device), ways.ours(calls[0], options.backends)
    exactly = not (workload.drawn or calls[0].is_function)
    wrong = checks.on_exact_inputs(ours, calls, device) if exactly else {}
    torch.manual_seed(0)
    args, first_calls, extra, problems = random_operands(calls[0], device), {}, {}, []
    samplers: dict[str, timing.Sampler] = {}
    for name, way in (_peers(calls[0], options) | ours).items():
        run = _on_the_tuner if name == _TUNED else _here
        try:
            with way.context():
                first_calls[name] = run(timing.sample, _step(way, calls, args), "cpu")
                step = _step(way, calls, args)  # its forward pass now knows how the gradients were tuned
                extra[name], results = run(_extra_bytes, step, device)
        except RuntimeError as error:
            if name in ours or (name == "eager" and not exactly):
                raise
            problems.append(f"torch {name}: {first_line(error)}")
            continue
        if name == "eager" and not exactly:
            check = checks.BesideTorch(way.function, calls, args, results)
        elif name in ours and not exactly:
            wrong[name] = check(name, results)
        del results
        samplers[name] = functools.partial(run, _sample, step, way, device)
    finish_compiling()
    timings = (_steadiest if workload.drawn else timing.compare)(samplers, options.rounds)
    return replace(
        row,
        floor=floor,
        peers={name: each for name, each in timings.items() if name not in ours},
        ours={name: Outcome(timings[name], not wrong[name], extra[name], wrong[name]) for name in ours},
        problem="; ".join(problems),
        first_calls=first_calls,
        **_choices(calls, args, device),
    )


def _steadiest(samplers: dict[str, timing.Sampler], rounds: int) -> dict[str, timing.Timing]:
    """Short samples are easily disturbed, so it tries again while a median is far from its least sample."""

    def unsteadiness(timings: dict[str, timing.Timing]) -> float:
        return max(each.median / each.least for each in timings.values())

    tries: list[dict[str, timing.Timing]] = []
    while len(tries) < _MOST_TRIES and not (tries and unsteadiness(tries[-1]) < _STEADY):
        tries.append(timing.compare(samplers, rounds, _DRAWN_BUDGET_MS, _DRAWN_SAMPLE_MS))
    return min(tries, key=unsteadiness)


def _choices(calls: Sequence[Call], args: Args, device: torch.device) -> dict[str, Any]:
    """The native kernels, and the backends that "auto" takes."""
    if calls[0].is_function:
        return {"auto": ops.explain(ways.by_torch(calls[0]), *spelled(Call(calls[0].op, args))[0]).backend}
    kernels = (fit_of(call, device, stack(device), Flags.current()).kernel or "none" for call in calls)
    backends = dict.fromkeys(decide(call, device).backend for call in calls)
    return {"kernel": " + ".join(kernels), "auto": " + ".join(backends)}


def _peers(call: Call, options: Options) -> dict[str, Way]:
    function = ways.by_torch(call)
    peers = {"eager": Way(function)}
    if options.autotune and call.stored.conv and options.device.type == "cuda":
        peers[_TUNED] = Way(function)
    if options.compile:
        torch.compiler.reset()
        peers["compiled"] = Way(torch.compile(lambda *given: function(*given), dynamic=False))
    return peers


def _step(way: Way, calls: Sequence[Call], args: Args) -> Callable[[], Any]:
    step = as_a_user_calls(way.function, calls, args)
    may_defer = floors.moved_bytes(calls) >= overrides().fused_bytes  # then all ways pay for the question
    return functools.partial(ways.completed, step) if may_defer else step


def _here(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _on_the_tuner(function: Callable[..., Any], *args: Any) -> Any:
    def in_that_thread() -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return function(*args)

    with replace(Flags.current(), benchmark=True).applied():
        return _TUNER.submit(in_that_thread).result()


def _sample(step: Callable[[], object], way: Way, device: torch.device, repeats: int) -> float:
    with way.context():
        return timing.sample(step, device, repeats)


def _extra_bytes(step: Callable[[], Any], device: torch.device) -> tuple[int | None, Any]:
    """The GPU's memory that a call takes beyond its results, and those."""
    if device.type != "cuda":
        return None, step()
    torch.cuda.reset_peak_memory_stats(device)
    results = step()
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device), results
