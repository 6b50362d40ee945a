"""From the spots of a scan to the call where two runs part, its cause, and the side that is wrong."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from repro.drift import arguments
from repro.drift.lineage import NOTICEABLE
from repro.drift.measures import GROWTH, rounding_of
from repro.drift.sides import Side
from repro.drift.spots import Scan, Spot
from repro.records.arguments import compact
from repro.records.comparison import Cause, Difference, Parting, Process
from repro.records.runs import Judgement

_HARMLESS: tuple[Cause, ...] = ("rounding", "nondeterminism")  # a wrong kernel matters more, however late
_PARTED = 0.25  # unless its inputs differ by so much already
_FROM_OUTSIDE = "it comes from the data, a checkpoint, numpy, or a kernel that is no operator of torch"


def differences(a: Side, b: Side) -> list[Difference]:
    def facts(side: Side) -> dict[str, str]:
        if not (own := side.setting):
            return {}
        flags = {f"flag {name}": str(value) for name, value in vars(own.flags).items()}
        others = {"processor": str(own.stack.processor), "CPU threads": str(own.threads), "guard": own.guard}
        others["flag mkldnn"] = str(own.mkldnn)
        stack = replace(own.stack, cudnn_path=None)  # where a file lies changes no result
        return {"host": side.host, **dict(stack.rows()), **flags, **others}

    mine, theirs = facts(a), facts(b)
    return [
        Difference(key, mine[key], theirs[key]) for key in mine if theirs.get(key, mine[key]) != mine[key]
    ]


class Reader:
    """Of one scan."""

    def __init__(
        self, scan: Scan, a: Side, b: Side, rank: int | None = None, is_one_program: bool = True
    ) -> None:
        self.scan, self._sides, self._rank = scan, (a, b), rank
        self._is_one_stack = is_one_program and not differences(a, b)
        self.setting = b.setting

    def process(self) -> Process:
        scan, first = self.scan, self.first()
        parting = first and self.also_wrong(self.parting(first))
        last = scan.steps[-1].step if scan.steps else 0
        step = parting.step if parting and parting.step in scan.layers else last
        layers = scan.layers.get(step, scan.layers.get(-1, ()))
        origin = scan.origin and self.parting(
            first if first and first == scan.outside.get("draw") else scan.origin
        )
        return Process(
            self._rank, parting, origin, scan.compared, scan.unmatched, tuple(scan.steps), step, layers
        )

    def first(self) -> Spot | None:
        scan = self.scan
        spots = sorted(filter(None, [scan.wrong, scan.jump, scan.grown]), key=lambda spot: spot.order)
        if (wrong := scan.wrong) and spots[0].calls == wrong.calls:
            return wrong
        if wrong and wrong.before < _PARTED and self.parting(spots[0]).cause in _HARMLESS:
            return wrong
        origin = scan.origin
        if spots and spots[0] == scan.grown and origin and origin.other_calls and _is_other_formula(origin):
            return origin  # a small difference is no jump, although the calls that made it explain the rest
        if spots:
            return self._behind(spots[0]) or spots[0]
        if origin and origin == scan.setting and max(x.largest for x in scan.steps) > 4 * origin.sites[0].eps:
            return origin  # as another weight decay, whose effect is small but no rounding
        return scan.outside.get("result") or scan.shared

    def _behind(self, spot: Spot) -> Spot | None:
        """An earlier difference that explains this one in a way that no fingerprint shows."""
        scan, cause = self.scan, self.parting(spot).cause
        earlier = None
        if cause in ("inputs", "arguments", "calls") and spot.sites[0].phase == "forward":
            earlier = scan.outside.get("draw")
        elif cause == "kernel" and spot != scan.wrong and spot.before:
            earlier = scan.setting  # an update may change a weight's elements, and hardly its norm
        return earlier if earlier and earlier.order < spot.order else None

    def also_wrong(self, first: Parting) -> Parting:
        """With a line on a wrong kernel that is not where they part, or on what a random draw has led to."""
        spot = self.scan.wrong or self.scan.shared or (self.scan.jump if first.cause == "random" else None)
        if not spot or ((other := self.parting(spot)).where, other.call) == (first.where, first.call):
            return first
        return replace(
            first, evidence=f"{first.evidence}\nand in {other.where}: {other.verdict}: {other.call}"
        )

    def open_questions(self) -> list[Spot]:
        """The calls that should be judged, or run again, to be sure of the cause."""
        scan, first = self.scan, self.first()
        if first and first.other_part:
            return [first]
        if not first or self.parting(first).cause not in ("kernel", *_HARMLESS):
            return []
        if first in (scan.wrong, scan.shared):
            return [first] if None in (each.is_right for each in self._judgements(first)) else []
        spots = filter(None, [scan.origin, scan.jump, *scan.later_jumps.values()])
        return [
            spot
            for spot in spots
            if spot.sites[0].kind in ("result", "list", "cast") and not spot.other_calls
        ]

    def _judgements(self, spot: Spot) -> list[Judgement]:
        return [
            side.judgements.get(call, Judgement(call))
            for side, call in zip(self._sides, spot.calls, strict=True)
        ]

    def parting(self, spot: Spot) -> Parting:
        judgements = self._judgements(spot) if spot.sites[0].kind not in ("input", "item") else []
        wrong = {name: x.finding for name, x in zip("ab", judgements, strict=False) if x.finding}
        site = spot.sites[list(wrong) == ["b"]]
        cause: Cause
        cause, evidence = (
            ("kernel", "\n".join([_sizes(spot)] * all(spot.calls) + _verdicts(judgements)))
            if wrong
            else self._cause(spot, judgements)
        )
        if cause in ("inputs", "arguments", "calls") and (passes := self.scan.passes.get(spot.step)):
            evidence += "\nbackward passes in this step: {} in a, and {} in b".format(*passes)
        if spot == self.scan.outside.get("result") and self.scan.has_model and not self.scan.jump:
            evidence += "\nthis is outside the model, and no call takes it there"
        side: Any = "both" if len(wrong) == 2 else next(iter(wrong), None)
        backward = site.phase in ("backward", "recompute")
        found = Parting(
            spot.step,
            site.layer,
            site.call,
            site.line,
            backward,
            cause,
            spot.drift,
            evidence,
            side,
            self._rank,
        )
        if finding := next(iter(wrong.values()), None):
            found = replace(found, script=finding.script, script_file=finding.script_file)
            if not site.described and site.kind != "list":  # of a compiled graph, the check knows the kernel
                found = replace(found, call=finding.call, line=finding.layer)
        return found

    def _cause(self, spot: Spot, judgements: list[Judgement]) -> tuple[Cause, str]:
        scan, kind, sizes = self.scan, spot.sites[0].kind, _sizes(spot)
        is_jump = scan.is_jump(spot)
        if spot == scan.grown and not is_jump and scan.origin and scan.origin != spot:
            origin = self.parting(scan.origin)
            return (
                origin.cause,
                f"{sizes}; no single call adds more than rounding since the first bit differed",
            )
        follows = f"what follows differs by {_share(spot.drift)}"
        if kind in ("input", "received"):
            a, b = (compact(site.shape) for site in spot.sites)
            how = f"it differs by {_share(spot.drift)}" if a == b else f"its shape is {a} in a, and {b} in b"
            how = f"the other side reads another tensor here, and {follows}" if spot.other_calls else how
            return "inputs", f"{how}; {_FROM_OUTSIDE if kind == 'input' else 'it comes from another rank'}"
        if spot.other_calls and (is_jump or _is_other_formula(spot)):
            return "calls", f"the two sides make other calls here, and {follows}"
        if spot.other_numbers and (named := arguments.differing(spot.sites[0].call, spot.sites[1].call)):
            return "arguments", f"{sizes}; {named}"
        if kind == "random" and is_jump:
            return "random", f"{sizes}. Set the same seed on both sides"
        if spot.other_numbers:
            return "arguments", f"{sizes}, and a number among the call's arguments differs too"
        if unsteady := [name for name, x in zip("ab", judgements, strict=False) if x.is_steady is False]:
            return (
                "nondeterminism",
                f"{sizes}; in {' and '.join(unsteady)} the call gives other bits each time",
            )
        if spot.other_part:
            how = "the call reads a slice of a larger tensor, and the sides seem to take other slices"
            return "inputs", f"the results differ by {_share(spot.drift)}; {how}"
        if is_jump and not (judgements and all(each.is_right for each in judgements)):
            doubt = ", unless the call enlarges that difference by its nature" if spot.before else ""
            doubt += ". The stacks are the same, so it may not be deterministic" * self._is_one_stack
            is_judged = any(each.is_right is not None for each in judgements)
            return "kernel", "\n".join(
                [f"{sizes}, so one side is wrong{doubt}", *_verdicts(judgements) * is_judged]
            )
        is_one_call = not spot.other_calls and spot.sites[0].call == spot.sites[1].call  # with its layouts
        if self._is_one_stack and is_one_call and not spot.before:
            return "nondeterminism", f"{sizes}, on the same stack: the kernel is not deterministic"
        return "rounding", sizes + ("; on both sides the kernel is right against float64" if is_jump else "")


def _is_other_formula(spot: Spot) -> bool:
    """Its other calls do more than round in another way. An optimizer has no long sums, and rounds less."""
    site = spot.sites[0]
    is_first_update = site.phase == "update" and spot.before <= site.eps
    return spot.drift > (GROWTH * site.eps if is_first_update else rounding_of(*spot.sites))


def _verdicts(judgements: list[Judgement]) -> list[str]:
    words = {True: "right within rounding", False: "wrong", None: "not judged"}
    return [
        f"{name} against float64: {x.finding.evidence if x.finding else words[x.is_right]}"
        for name, x in zip("ab", judgements, strict=True)
    ]


def _share(drift: float) -> str:
    return f"{100 * drift:.3g}%" if drift >= 1e-3 else f"{drift:.2g}"


def _sizes(spot: Spot) -> str:
    inputs = f"differ by {_share(spot.before)}" if spot.before > NOTICEABLE else "have the same fingerprints"
    return f"the results differ by {_share(spot.drift)}, and the inputs {inputs}"
