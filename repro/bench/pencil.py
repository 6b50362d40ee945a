"""Pencil transposes on real ranks beside mpi4py-fft, and on a GPU the packing beside a plain copy."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch

from repro.pencil import Decomposition, launcher, transports
from repro.pencil.geometry import Geometry, grids
from repro.pencil.workspace import move
from repro.records.benchmark import Benchmark, Mean, Outcome, Row, Timing
from repro.system import timing
from repro.system.loaded import stack

PEER = "mpi4py-fft"
_STEPS = (("x", "y"), ("y", "z"))
_AXIS = {"x": 0, "y": 1, "z": 2}


def _values(size: int, box: Sequence[slice]) -> torch.Tensor:
    x, y, z = (torch.arange(part.start, part.stop, dtype=torch.float64) for part in box)
    return (x[:, None, None] * size + y[:, None]) * size + z


def _peer(
    size: int, grid: Sequence[int], source: str, target: str, local: torch.Tensor, out: torch.Tensor
) -> Callable[[], None]:
    """Its transfer with both arrays and the plan made beforehand, which is it at its best."""
    from mpi4py import MPI
    from mpi4py_fft.pencil import Pencil, Subcomm

    dims = list(grid)
    dims.insert(_AXIS[source], 1)
    start = Pencil(Subcomm(MPI.COMM_WORLD, dims, reorder=False), (size,) * 3, _AXIS[source])
    return functools.partial(
        start.transfer(start.pencil(_AXIS[target]), "d").forward, local.numpy(), out.numpy()
    )


def on_rank(
    size: int, source: str, target: str, grid: Sequence[int], backend: str, rounds: int
) -> dict[str, Any]:
    d, world = Decomposition((size,) * 3, grid, backend), transports.world(120)
    local, out = _values(size, d.slices(source)), torch.empty(d.shape(target), dtype=torch.float64)
    ways: dict[str, Callable[[], object]] = {backend: lambda: d.transpose(local, source, target, out=out)}
    if not launcher.missing_mpi() and importlib.util.find_spec("mpi4py_fft") and size >= max(grid):
        ways[PEER] = _peer(size, grid, source, target, local, out)
    wrong = {}
    for name, way in ways.items():
        out.zero_()
        way()
        wrong[name] = world.maxima([not torch.equal(out, _values(size, d.slices(target)))])[0]

    def sample(way: Callable[[], object], repeats: int) -> float:
        """The slowest rank's time, so that all ranks take the same number of samples."""
        world.maxima([0])
        return world.maxima([round(1e6 * timing.sample(way, "cpu", repeats))])[0] / 1e6

    times = timing.compare(
        {name: functools.partial(sample, way) for name, way in ways.items()}, rounds, budget=math.inf
    )
    return {name: (asdict(times[name]), not wrong[name]) for name in ways}


def _grid(ranks: int, source: str) -> tuple[int, int]:
    """The squarest one on which this transpose crosses ranks."""
    rows, columns = grids(ranks)[0]
    return (rows, columns) if source == "x" else (columns, rows)


def _transposes(size: int, ranks: int, backend: str, rounds: int) -> list[Row]:
    rows = []
    for source, target in _STEPS:
        grid, mpi = _grid(ranks, source), backend.startswith("mpi") or not launcher.missing_mpi()
        found = launcher.launch(
            f"{__name__}:on_rank", ranks, size, source, target, grid, backend, rounds, mpi=mpi
        )[0]
        ours, peer = found[backend], found.get(PEER)
        rows.append(
            Row(
                f"{size}³ {source}→{target}",
                f"pencil transposes on {ranks} ranks",
                f"float64 on the grid {grid}",
                peers={PEER: Timing(**peer[0])} if peer and peer[1] else {},
                ours={backend: Outcome(Timing(**ours[0]), ours[1])},
                problem=""
                if peer and peer[1]
                else f"{PEER} gave wrong values"
                if peer
                else f"no peer: it needs MPI and {PEER}",
            )
        )
    return rows


def _pack(copy: Callable[..., object], blocks: Sequence[torch.Tensor], wires: Sequence[torch.Tensor]) -> None:
    for block, wire in zip(blocks, wires, strict=True):
        copy(block, wire)


def _packing(size: int, ranks: int, device: torch.device, backend: str, rounds: int) -> list[Row]:
    """All of rank 0's blocks, into their wire order."""
    rows = []
    for (source, target), order in zip(_STEPS * 2, [(0, 1, 2)] * 2 + [(2, 0, 1), (1, 0, 2)], strict=True):
        geometry = Geometry((size,) * 3, _grid(ranks, source))
        local = _values(size, geometry.box(source, 0)).to(device)
        blocks = [
            local[geometry.block(source, 0, target, peer)].permute(order)
            for peer in geometry.partners(source, target, 0)
        ]
        wires, plain = [block.new_empty(block.shape) for block in blocks], torch.empty_like(local)

        ways: dict[str, Callable[[], object]] = {
            backend: functools.partial(_pack, move, blocks, wires),
            "eager": functools.partial(_pack, lambda block, wire: wire.copy_(block), blocks, wires),
            "copy": functools.partial(plain.copy_, local),
        }
        ways[backend]()
        exact = all(map(torch.equal, blocks, wires))
        times = timing.compare(
            {name: functools.partial(timing.sample, way, device) for name, way in ways.items()}, rounds
        )
        name = f"{size}³ {source}→{target}, order {''.join(map(str, order))}"
        rows.append(
            Row(
                name,
                f"packing one of {ranks} pencils",
                "float64",
                times["copy"].median,
                {"eager": times["eager"]},
                {backend: Outcome(times[backend], exact)},
            )
        )
    return rows


def benchmark(sizes: Sequence[int], ranks: int, backend: str, device: torch.device, rounds: int) -> Benchmark:
    rows = []
    for size in sizes:
        rows += (
            _packing(size, ranks, device, backend, rounds)
            if device.type == "cuda"
            else _transposes(size, ranks, backend, rounds)
        )
    return Benchmark(stack(device), tuple(rows), tuple(filter(None, [Mean.of(rows[0].group, backend, rows)])))
