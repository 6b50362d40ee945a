"""The script of a kernel that is no call of torch's: a compiled or fused one, a Triton launch, or ours.

Such a kernel may come out differently in another process, so the script is tried in one. Only if the fault
shows there may it later say that the result is right.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from repro.process.command import run_command
from repro.records import Args, Call, Flags, write_atomically
from repro.records.functions import ANY_FUNCTION
from repro.reproducers import scripts, values
from repro.runtime.planner import describe

_SECONDS = 120  # for a try
_shown: dict[str, bool] = {}  # by the name of each script that was tried


@dataclass(frozen=True)
class _About:
    """What a template reads of a ``Setup``."""

    call: str
    flags: Flags
    memory: None = None

    def __str__(self) -> str:
        return self.call


class Draft(NamedTuple):
    call: Call  # with the tensors as they were, or their descriptions
    variables: Mapping[str, Any]  # of ``scripts.of_call``
    gpu_tensors: Collection[str] | None = None  # their names, once the call has only descriptions
    content: bytes = b""  # of the file with its values
    problem: str = ""  # why those were not kept

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], **variables: Any) -> Draft:
        return cls(Call(ANY_FUNCTION, Args(tensors)), {"expression": "", **variables})

    def apart(self, keeps_values: bool) -> Draft:
        """The same, but it no longer needs the tensors."""
        if self.gpu_tensors is not None:
            return self
        on_gpu = [name for name, x in values.named(self.call.args) if x.is_cuda]
        draft = Draft(describe(self.call), self.variables, on_gpu)
        try:
            return draft._replace(content=values.packed(self.call)) if keeps_values else draft
        except ValueError as error:
            return draft._replace(problem=f"its values were not saved: {error}")

    def save(self, folder: Path, title: str, about: str, keeps_values: bool, tries: bool) -> tuple[Path, str]:
        """Returns the script's file, and why the values were not kept."""
        described, _, gpu_tensors, content, problem = self.apart(keeps_values)
        content, flags = content if keeps_values else b"", Flags.current()
        on_gpu = self.variables.get("on_gpu") or gpu_tensors
        digest = hashlib.sha256(repr((described, self.variables, flags)).encode() + content).hexdigest()
        name = f"audit-kernel-{digest[:8]}"
        values_file = write_atomically(folder / f"{name}.values.zip", content) if content else None

        def write() -> Path:
            script = scripts.of_call(
                _About(about, flags),  # type: ignore[arg-type]
                "cuda" if on_gpu else "cpu",
                None,
                title=title,
                values_file=values_file,
                on_host=[
                    key
                    for key, _ in values.named(described.args)
                    if on_gpu and key not in (gpu_tensors or ())
                ],
                call=described,
                is_sure=_shown.get(name, False),
                **self.variables,
            )
            return write_atomically(folder / f"{name}.py", script)

        if tries and name not in _shown:
            command = "env", "-u", "REPRO_WATCH", "REPRO_GUARD=0", sys.executable, write()
            _shown[name] = run_command(command, timeout=_SECONDS).status == 1
        return write(), problem
