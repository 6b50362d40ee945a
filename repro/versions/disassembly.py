"""What a tensor-core kernel's machine code shows, through nvdisasm."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from repro.process.command import run_command


@dataclass(frozen=True)
class Listing:
    loop: tuple[str, ...]  # the instructions of the main loop
    registers: int
    spills: int  # instructions that store to or load from local memory

    @property
    def products(self) -> int:
        return sum("HMMA" in line for line in self.loop)

    @property
    def reusing(self) -> int:
        """The number of HMMA instructions that keep an operand in the reuse cache for the next."""
        return sum("HMMA" in line and ".reuse" in line for line in self.loop)


def find_nvdisasm() -> str | None:
    wheels = [str(folder) for entry in sys.path for folder in Path(entry).glob("nvidia/*/bin")]
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("nvdisasm", path=os.pathsep.join([*wheels, os.environ.get("PATH", ""), toolkit]))


def disassemble(cubin: bytes, nvdisasm: str) -> Listing:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = run_command([nvdisasm, file.name], timeout=120)
    if not done.ok:
        raise RuntimeError(f"nvdisasm failed: {done.stderr.strip() or done.ending}")
    return read(done.stdout)


def read(text: str) -> Listing:
    """The main loop is the backward branch that spans the most HMMA instructions."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops: list[list[str]] = [[]]
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+([@A-Z].*?)\s*;", line):
            instructions.append(found[1])
            if (target := re.search(r"BRA.*\((\.L\w+)\)", line)) and target[1] in labels:
                loops.append(instructions[labels[target[1]] :])
    loop = max(loops, key=lambda loop: sum("HMMA" in line for line in loop))
    count = re.search(r"EIATTR_REGCOUNT.*?\.word\s+index@\S+\s.*?\.word\s+(0x[0-9a-f]+)", text, re.DOTALL)
    if count is None:
        raise RuntimeError("the disassembly names no count of registers")
    spills = sum(bool(re.search(r"\b(STL|LDL)\b", line)) for line in instructions)
    return Listing(tuple(loop), int(count[1], 16), spills)
