"""The same kernels from several compilers: their machine code, and their speed."""

from __future__ import annotations

from collections.abc import Mapping

from repro.articles import page, tiles
from repro.articles.lab import Lab, Measurements, measurements
from repro.records import Case, Measurement, Result, Verdict
from repro.system.loaded import release
from repro.versions import disassembly
from repro.versions.compiling import Compiled, Compilers, Source

CASE = Case(
    "slow-compiler",
    "This machine's CUDA compiler makes slower tensor-core kernels than another one",
    source="https://github.com/NVIDIA/cutlass",
    advice="Build your kernels with the CUDA version that was fastest in this run, and time them again.",
)
_SLOWER = 0.95  # a compiler is affected below this share of the best one's speed

Builds = dict[str, dict[str, Compiled]]  # by kernel, then by compiler


def build(compilers: Compilers) -> Builds:
    sources = {name: Source.of_file("tiles.cu", "sm_80", tile.macro) for name, tile in tiles.TILES.items()}
    sources["FP16 GEMM, bias and ReLU fused"] = Source.of_file("tiles.cu", "sm_80", "FUSED")
    sources["FP16 GEMM for sm_75"] = Source.of_file("turing.cu", "sm_75")
    builds: Builds = {name: {} for name in sources}
    for version in compilers.versions:
        for name, compiled in zip(sources, compilers.compile(version, list(sources.values())), strict=True):
            if compiled.error:
                page.say(f"{compilers.label(version)} refuses {name}: {compiled.error[:300]}", "muted")
            else:
                builds[name][compilers.label(version)] = compiled
    return builds


def machine_code(builds: Builds, *names: str) -> Measurements:
    if (nvdisasm := disassembly.find_nvdisasm()) is None:
        page.not_run("this needs nvdisasm, from a CUDA toolkit or the `sass` extra")
        return ()
    if not any(builds[name] for name in names):
        page.not_run("no compiler built these kernels")
        return ()
    rows, measured = [], list[Measurement]()
    for name in names:
        for label, compiled in builds[name].items():
            code = disassembly.disassemble(compiled.binary, nvdisasm)
            counts = len(code.loop), code.products, code.reusing, code.registers, code.spills
            rows.append((name, label, *counts))
            measured.append(Measurement(f"{name}: main loop", label, len(code.loop), "instructions"))
    headings = ("main-loop instructions", "HMMA", "with operand reuse", "registers", "spills")
    page.table(("kernel", "compiler", *headings), rows)
    return tuple(measured)


def _runs_sm80_code(lab: Lab) -> bool:
    return lab.stack.capability is not None and lab.stack.capability[0] == 8


def speed(lab: Lab, builds: Builds) -> dict[str, dict[str, float]]:
    """TFLOP/s by kernel, then by compiler."""
    if lab.lacks_gpu("timing"):
        return {}
    runs_sm80_code = _runs_sm80_code(lab)
    if not runs_sm80_code:
        page.say(
            "These compilers' sm_80 machine code does not run on this GPU. Their PTX goes through the "
            "driver's own, newer assembler, so the times show only what changed before the assembler. "
            "They cannot confirm or refute an A100 result.",
            "muted",
        )
    rates = {}
    for name, tile in tiles.TILES.items():
        images = {label: c.binary if runs_sm80_code else c.ptx.encode() for label, c in builds[name].items()}
        reply = lab.call(tiles.measure, name, images, lab.device)
        if not reply.ok:
            page.say(f"{name}: {reply.detail}", "bad")
            continue
        rates[name] = reply.value
        page.bars(f"Speed of the {name}, m, n, k = {tile.mnk}", reply.value, "TFLOP/s")
    rows = [(name, _gain(row), tiles.TILES[name].published) for name, row in rates.items()]
    page.table(("kernel", "11.3 against 11.2, here", "published, on an A100"), rows)
    return rates


def _gain(rates: Mapping[str, float]) -> str:
    old, new = (
        next((rate for label, rate in rates.items() if label.startswith(f"NVRTC {v}")), None)
        for v in ("11.2", "11.3")
    )
    return f"{new:.0f} TFLOP/s, {new / old - 1:+.1%}" if old and new else "needs both compilers"


def verdict(lab: Lab, rates: Mapping[str, Mapping[str, float]], code: Measurements) -> Result:
    """Judge the compiler of torch's own CUDA version, or else the newest, against the best one."""
    measured, compiled = code, {}
    for name, row in rates.items():
        measured += measurements(f"{name}: speed", row, "TFLOP/s")
        compiled[name] = {label: rate for label, rate in row.items() if label.startswith("NVRTC")}
    labels = list(next(iter(compiled.values()), ()))
    if len(labels) < 2:
        reason = "needs two compilers that were timed" if lab.has_gpu else "needs a GPU"
        return lab.result(CASE, Verdict.NOT_RUN, reason, measured)
    torch_cuda = release(lab.stack.cuda or "0")
    own = next((label for label in labels if release(label.split()[1]) == torch_cuda), labels[-1])
    share, name = min((row[own] / max(row.values()), name) for name, row in compiled.items() if own in row)
    reason = f"{own} reaches {share:.0%} of the best compiler's speed on its worst kernel, the {name}"
    outcome = Verdict.AFFECTED if share < _SLOWER else Verdict.NOT_AFFECTED
    if outcome is Verdict.NOT_AFFECTED and not _runs_sm80_code(lab):
        outcome = Verdict.NOT_RUN
        reason += (
            ". That is from PTX, as a stand-in: their machine code needs a GPU of compute capability 8.x"
        )
    return lab.result(CASE, outcome, reason, measured)
