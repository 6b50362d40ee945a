"""A fault as data: what triggers it, and a control that differs in one thing."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from repro.records import shorthand
from repro.records.arguments import Argument
from repro.records.calls import Call
from repro.records.codec import OMIT_DEFAULT, within
from repro.records.flags import Flags
from repro.records.functions import PROGRAM
from repro.records.validation import require, validated
from repro.records.version1 import OPERATORS

Backend = Literal["torch", "split", "native", "auto", "guard"]  # the last is torch under repro.guard()
Symptom = Literal["wrong", "slow", "memory", "rounding"]  # "wrong" includes errors, crashes and hangs
CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@dataclass(frozen=True)
class Setup:
    """One call, and everything else that decides which kernel runs it."""

    call: Call
    flags: Flags = Flags()  # noqa: RUF009 (it is frozen)
    compile_mode: CompileMode | None = None  # run under torch.compile
    seed: int = 0  # of the exact inputs
    memory: int | None = None  # a cap in bytes, which limits the workspace that cuDNN may choose
    kind: Literal["call"] = "call"
    # For a fault that only some values show: tensors, by name, whose values lie close around a number.
    near: tuple[Argument, ...] = field(default=(), metadata=OMIT_DEFAULT)
    real: bool = field(default=False, metadata=OMIT_DEFAULT)  # the inputs use every bit of their dtype
    scale: int = field(default=1, metadata=OMIT_DEFAULT)  # of the first tensor's values, which are under 2
    values: str = field(default="", metadata=OMIT_DEFAULT)  # a file with its inputs, beside the case's own
    needs_values: bool = field(default=False, metadata=OMIT_DEFAULT)  # made-up ones may not show the fault

    def __post_init__(self) -> None:
        with within("call"):
            validated(self.call.stored)
        require(0 <= self.seed < 2**31, "seed", f"expected 0 to 2^31 - 1, got {self.seed}")
        require(0 < self.scale <= 2**14, "scale", f"expected 1 to 16,384, got {self.scale}")
        problem = "is not for a convolution, matmul or permute, whose inputs are exact"
        require(self.scale == 1 or not self.is_exact, "scale", problem)
        require(self.memory is None or self.memory > 0, "memory", f"expected bytes, got {self.memory}")

    @property
    def is_exact(self) -> bool:
        """Whether its operator is one whose inputs can be made so that nothing is rounded."""
        return self.call.stored.op in OPERATORS

    @property
    def is_program(self) -> bool:
        return self.call.op == PROGRAM

    def __str__(self) -> str:
        changed = [f"{k}={v}" for k, v in vars(self.flags).items() if v != getattr(Flags(), k)]
        compiled = [f"torch.compile {self.compile_mode}"] if self.compile_mode else []
        capped = [f"within {self.memory / 2**30:.3g} GiB"] if self.memory else []
        near = [f"{each.name} near {each.value}" for each in self.near]
        near += [f"values up to {2 * self.scale}"] * (self.scale != 1)
        near += ["saved values"] * bool(self.values)
        return ", ".join([str(self.call), *near, *["real values"] * self.real, *changed, *compiled, *capped])


@dataclass(frozen=True)
class PencilSetup:
    """A distributed transpose of bytes whose counts and offsets are narrowed to 32 bits."""

    shape: tuple[int, int, int]
    ranks: int
    kind: Literal["pencil"] = "pencil"

    def __post_init__(self) -> None:
        require(min(self.shape) > 0, "shape", f"expected positive sizes, got {self.shape}")
        require(1 <= self.ranks <= 64, "ranks", f"expected 1 to 64, got {self.ranks}")

    def __str__(self) -> str:
        return f"pencil transpose of {self.shape} bytes on {self.ranks} ranks, with 32-bit counts"


@dataclass(frozen=True)
class Case:
    """One fault. With no trigger, it is a subject that only its notebook can run."""

    FORMAT = "repro.case"

    name: str
    title: str
    trigger: Setup | PencilSetup | None = None
    control: Setup | PencilSetup | None = None
    difference: str = ""  # how the control differs, such as "channels-last"
    device: Literal["cuda", "cpu"] = "cuda"  # the kind of device that the fault belongs to
    backend: Backend = "torch"
    symptom: Symptom = "wrong"
    function: str = ""  # somebody's "module:function" that had the fault; a note, never imported
    like: str = ""  # the torch operation whose signature that function has
    model: bool = False  # an imitation of a fault, which says nothing about this machine
    source: str = ""  # the upstream report
    advice: str = ""
    reference: str = field(default="", metadata=OMIT_DEFAULT)  # the "module:function" that judged it; a note
    any_device: bool = field(default=False, metadata=OMIT_DEFAULT)  # the file has no device: --device picks

    @classmethod
    def completed(cls, document: dict[str, Any], name: str) -> dict[str, Any]:
        """The fields of a file that leaves out what can be worked out. ``name`` is the file's own."""
        if shorthand.is_short(document):
            document = shorthand.nested(document, cls.__annotations__, "trigger")
        name = re.sub(r"[^A-Za-z0-9.-]+", "-", name).strip(".-")[:100] or "case"
        implied = {"name": name, "title": document.get("name", name), "any_device": "device" not in document}
        document = implied | document
        for role in ("trigger", "control"):
            if shorthand.is_short(setup := document.get(role)):
                setup = shorthand.nested(setup, Setup.__annotations__, "call")  # type: ignore[arg-type]
            if isinstance(setup, dict) and "call" in setup:
                with within(f"{role}.call"):
                    document[role] = setup | {"call": shorthand.expand_call(setup["call"])}
        return document

    def located(self, folder: Path) -> Case:
        """As read from a file in that folder."""
        changes: dict[str, Any] = {}
        for role, setup in (("trigger", self.trigger), ("control", self.control)):
            if isinstance(setup, Setup) and setup.values:
                changes[role] = replace(setup, values=str(folder / Path(setup.values).name))
        return replace(self, **changes)

    def __post_init__(self) -> None:
        # The name becomes a file name.
        problem = f"expected up to 100 letters, digits, '.', '_' and '-', got {self.name[:120]!r}"
        require(bool(re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", self.name, re.ASCII)), "name", problem)
        if self.symptom == "slow":
            require(self.control is not None, "control", "a slow case needs one to compare with")
