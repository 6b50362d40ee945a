"""Pencil transposes on real ranks beside mpi4py-fft, and on a GPU the packing beside a plain copy."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from repro.pencil import Decomposition, launcher, transports
from repro.pencil.geometry import Geometry, grids
from repro.pencil.workspace import move
from repro.records.benchmark import Benchmark, Mean, Outcome, Row, Timing
from repro.system import timing
from repro.system.loaded import stack

PEER = "mpi4py-fft"
_STEPS = (("x", "y"), ("y", "z"))  # the source and the target of each transpose
_AXIS = {"x": 0, "y": 1, "z": 2}

Way = Callable[[], object]


def _values(size: int, box: Sequence[slice]) -> Tensor:
    x, y, z = (torch.arange(part.start, part.stop, dtype=torch.float64) for part in box)
    return (x[:, None, None] * size + y[:, None]) * size + z


def _peer(size: int, grid: Sequence[int], source: str, target: str, local: Tensor, out: Tensor) -> Way:
    """mpi4py-fft's transpose at its best: both arrays and the plan are made beforehand."""
    from mpi4py import MPI
    from mpi4py_fft.pencil import Pencil, Subcomm

    dims = list(grid)
    dims.insert(_AXIS[source], 1)
    start = Pencil(Subcomm(MPI.COMM_WORLD, dims, reorder=False), (size,) * 3, _AXIS[source])
    transfer = start.transfer(start.pencil(_AXIS[target]), "d")
    return partial(transfer.forward, local.numpy(), out.numpy())


def on_rank(size: int, step: Sequence[str], grid: Sequence[int], backend: str, rounds: int) -> dict[str, Any]:
    source, target = step
    d, world = Decomposition((size,) * 3, grid, backend), transports.world(120)
    local, out = _values(size, d.slices(source)), torch.empty(d.shape(target), dtype=torch.float64)
    ways: dict[str, Way] = {backend: lambda: d.transpose(local, source, target, out=out)}
    if not launcher.missing_mpi() and importlib.util.find_spec("mpi4py_fft") and size >= max(grid):
        ways[PEER] = _peer(size, grid, source, target, local, out)
    wrong = {}
    for name, way in ways.items():
        out.zero_()
        way()
        wrong[name] = world.maxima([not torch.equal(out, _values(size, d.slices(target)))])[0]

    def sample(way: Way, repeats: int) -> float:
        """The slowest rank's time, so that all ranks take the same number of samples."""
        world.maxima([0])
        return world.maxima([round(1e6 * timing.sample(way, "cpu", repeats))])[0] / 1e6

    times = timing.compare({name: partial(sample, way) for name, way in ways.items()}, rounds, math.inf)
    return {name: (asdict(times[name]), not wrong[name]) for name in ways}


def _grid(ranks: int, source: str) -> tuple[int, int]:
    """The squarest one on which this transpose crosses ranks."""
    rows, columns = grids(ranks)[0]
    return (rows, columns) if source == "x" else (columns, rows)


def _transposes(size: int, ranks: int, backend: str, rounds: int) -> Iterator[Row]:
    group = f"pencil transposes on {ranks} ranks"
    mpi = backend.startswith("mpi") or not launcher.missing_mpi()
    for source, target in _STEPS:
        grid = _grid(ranks, source)
        arguments = size, (source, target), grid, backend, rounds
        found = launcher.launch(f"{__name__}:on_rank", ranks, *arguments, mpi=mpi)[0]
        ours = {name: Outcome(Timing(**times), exact) for name, (times, exact) in found.items()}
        row = Row(f"{size}³ {source}→{target}", group, f"float64 on the grid {grid}")
        if (peer := ours.pop(PEER, None)) and peer.exact:
            yield replace(row, ours=ours, peers={PEER: peer.timing})
        else:
            problem = f"{PEER} gave wrong values" if peer else f"no peer: it needs MPI and {PEER}"
            yield replace(row, ours=ours, problem=problem)


def _pack(copy: Callable[..., object], blocks: Sequence[Tensor], wires: Sequence[Tensor]) -> None:
    for block, wire in zip(blocks, wires, strict=True):
        copy(block, wire)


def _packing(device: torch.device, size: int, ranks: int, backend: str, rounds: int) -> Iterator[Row]:
    """Copying all of rank 0's blocks into the order in which they are sent."""
    for (source, target), order in zip(_STEPS * 2, [(0, 1, 2)] * 2 + [(2, 0, 1), (1, 0, 2)], strict=True):
        geometry = Geometry((size,) * 3, _grid(ranks, source))
        local = _values(size, geometry.box(source, 0)).to(device)
        peers = geometry.partners(source, target, 0)
        blocks = [local[geometry.block(source, 0, target, peer)].permute(order) for peer in peers]
        wires, plain = [block.new_empty(block.shape) for block in blocks], torch.empty_like(local)

        ways: dict[str, Way] = {
            backend: partial(_pack, move, blocks, wires),
            "eager": partial(_pack, lambda block, wire: wire.copy_(block), blocks, wires),
            "copy": partial(plain.copy_, local),
        }
        ways[backend]()
        exact = all(map(torch.equal, blocks, wires))
        times = timing.compare({name: partial(timing.sample, x, device) for name, x in ways.items()}, rounds)
        name = f"{size}³ {source}→{target}, order {''.join(map(str, order))}"
        row = Row(name, f"packing one of {ranks} pencils", "float64", floor=times["copy"].median)
        yield replace(row, peers={"eager": times["eager"]}, ours={backend: Outcome(times[backend], exact)})


def benchmark(sizes: Sequence[int], ranks: int, backend: str, device: torch.device, rounds: int) -> Benchmark:
    measure: Any = partial(_packing, device) if device.type == "cuda" else _transposes
    rows = [row for size in sizes for row in measure(size, ranks, backend, rounds)]
    return Benchmark(stack(device), tuple(rows), tuple(filter(None, [Mean.of(rows[0].group, backend, rows)])))
