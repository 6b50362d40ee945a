"""The script of a finding in a live call, and with the user's leave its values."""

from __future__ import annotations

import contextlib
import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from repro.internals.dispatcher import modules_defining
from repro.oracle import CannotCheck, checking, effects, samples
from repro.records import Args, Argument, Call, Flags, Setup, signature, write_atomically
from repro.records.codec import decode
from repro.records.runs import Setting, Site
from repro.records.validation import validate_tensor
from repro.reproducers import cutting, scripts, signs, values
from repro.runtime.planner import describe


class Reproducer(NamedTuple):
    name: str  # of its files
    script: str
    setup: Setup  # for a case file
    values: bytes | None = None
    problem: str = ""  # why the values were not kept

    def save(self, folder: Path) -> str:
        """Returns the script's file."""
        if self.values is not None:
            write_atomically(folder / self.setup.values, self.values)
        return str(write_atomically(folder / f"{self.name}.py", self.script))


def name_of(prefix: str, call: Call, flags: Flags) -> str:
    digest = hashlib.sha256(repr((call, flags)).encode()).hexdigest()[:8]
    return f"{prefix}-{call.stored.function[:80]}-{digest}"


def reproduce(
    name: str,
    title: str,
    call: Call,
    probe: signs.Probe,
    seen: signs.Sign | None,
    values_in: Path | None = None,
) -> Reproducer:
    """``call`` has its tensors as they were. ``probe`` looks for the fault, and ``seen`` is its sign there.

    The script needs no values if made-up ones show the fault. Those of the call are kept only for a folder.
    """
    wrong, flags = probe is not signs.not_finite, Flags.current()
    may_run = not checking.is_random(call)
    described, content, problem = describe(call), None, ""
    tensors = dict(values.named(call.args))
    device = "cuda" if any(x.is_cuda for x in tensors.values()) else "cpu"
    on_host = [key for key, x in tensors.items() if x.is_cpu and device != "cpu"]
    place = next((x.device for x in tensors.values() if x.is_cuda), torch.device("cpu"))
    sign = None
    if values_in:
        kept, sign = call, probe(call) if may_run else None
        if sign and call.op.startswith("aten."):  # another library's kernel may not survive other shapes
            kept, sign = cutting.cut_down(call, sign, probe)
        try:
            content, described = values.packed(kept), describe(kept)
            sign = sign or seen
        except ValueError as error:
            sign, problem = None, f"its values were not saved: {error}"
    setup = Setup(described, flags, values=f"{name}.values.zip" if content else "")
    if not content and may_run and not (values.has_integers(call) or values.must_fit(call)):
        with contextlib.suppress(torch.OutOfMemoryError):
            sign = probe(values.made_up(described, values.operands(described), place, on_host))
    if probe is signs.wrong_value and not content and not _shows_on_samples(call, place):
        setup = replace(setup, needs_values=True)
    file = values_in / setup.values if values_in and content else None
    modules = [] if call.op.startswith("aten.") else modules_defining(signature.of(call.op).operator)
    has_reference = probe is not signs.disagreement
    script = scripts.of_call(
        setup,
        device,
        sign,
        title=title,
        not_finite=not wrong,
        values_file=file,
        on_host=on_host,
        modules=modules,
        compares=has_reference,
        reference_name="float64" if has_reference else "a slice",
    )
    return Reproducer(name, script, setup, content, problem)


def of_site(site: Site, setting: Setting | None) -> str | None:
    """The script of a recorded call, on made-up values. None if the record or this torch lacks the call."""
    try:
        op, arguments = json.loads(site.described or "")
        listed = decode(tuple[Argument, ...], arguments)
        setup = Setup(
            Call(op, Args({x.name: x.value for x in listed})), setting.flags if setting else Flags()
        )
        if (
            not setup.call.args.keys() <= signature.of(op).types.keys()
        ):  # the names become a script's variables
            return None
        for name, spec in setup.call.tensors():  # and the dtypes become its code
            validate_tensor(spec, name)
    except (ValueError, TypeError, AttributeError):
        return None
    device = "cuda" if setting and setting.stack.has_gpu else "cpu"
    return scripts.of_call(setup, device, None, title=f"Where two runs part, in {site.layer}")


def _shows_on_samples(call: Call, device: torch.device) -> bool:
    """Whether the inputs that ``repro check`` makes show the fault. Indices cannot be tried here."""
    if values.has_integers(call) or values.must_fit(call):
        return False
    try:
        sample = samples.sample(describe(call), device, 0, {})
        before = effects.snapshot(sample)
        outputs = effects.outputs(sample, signature.of(call.op)(sample.args))
        given = [x for x in outputs if x is not None] if checking.sums_of(call) else outputs
        check = checking.check_sample(before, given, quick=True)
    except (CannotCheck, RuntimeError, ValueError, IndexError):
        return False
    return not (check.ok or check.only_rounding)
