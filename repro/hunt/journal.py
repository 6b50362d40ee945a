"""A hunt's folder. Each call is on disk before the next begins, so the same command resumes."""

from __future__ import annotations

import functools
import json
import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from repro.cases.target import Target
from repro.hunt.grouping import includes
from repro.hunt.sizing import LARGE, largest_bytes
from repro.hunt.sketches import call_of
from repro.records import RecordError, Sketch, Status, Trial, from_document, load, save, to_document
from repro.records.codec import OMIT_DEFAULT
from repro.system.loaded import Stack


@dataclass(frozen=True)
class Plan:
    """What decides the calls and their outcomes. A folder holds one plan."""

    target: Target
    device: str
    seed: int = 0
    memory: int | None = None  # a cap in bytes
    dtypes: tuple[str, ...] = field(default=(), metadata=OMIT_DEFAULT)
    compiled: bool = field(default=False, metadata=OMIT_DEFAULT)  # programs, in place of single calls


@dataclass(frozen=True)
class Attempt:
    FORMAT = "repro.attempt"

    sketch: Sketch
    traits: dict[str, str]
    trial: Trial
    seconds: float
    group: str = ""  # empty unless it failed


@dataclass(frozen=True)
class Finding:
    name: str  # of its files
    group: str
    sketch: Sketch
    trial: Trial
    confirmed: bool
    second_opinion: str  # what its script printed
    neighbour: Sketch | None = None
    difference: str = ""
    shrunk: bool = False  # to the end, rather than until time ran out
    first_seen: int = 0  # the line of the journal, from 0


@dataclass(frozen=True)
class Hunt:
    FORMAT = "repro.hunt"

    plan: Plan
    stack: Stack
    calls: int = 0
    large_calls: int = 0  # that gave a result
    statuses: dict[str, int] | None = None
    findings: tuple[Finding, ...] = ()
    past_limit: int = 0  # the calls that gave a result and had a tensor of more than 2^31 bytes


@functools.cache
def _largest_bytes(sketch: Sketch) -> int:
    return largest_bytes(call_of(sketch))


class Journal:
    def __init__(self, folder: Path, plan: Plan, stack: Stack) -> None:
        self.folder, self._path = folder, folder / "journal.jsonl"
        self.hunt, self.attempts = Hunt(plan, stack), list[Attempt]()
        if (folder / "hunt.json").exists():
            self.hunt = load(Hunt, folder / "hunt.json")
            if (self.hunt.plan, self.hunt.stack) != (plan, stack):
                what = "other options" if self.hunt.plan != plan else "another stack"
                raise ValueError(f"{folder} holds a hunt with {what}; expected the same, or another --out")
            self.attempts = self._read()
        elif self._path.exists():
            raise ValueError(f"{folder} holds a journal.jsonl but no hunt.json; expected another --out")
        self.save()

    def _read(self) -> list[Attempt]:
        if not self._path.exists():
            return []
        whole = self._path.read_bytes().rpartition(b"\n")
        os.truncate(self._path, len(whole[0] + whole[1]))  # a kill may have torn the last line
        attempts = []
        for number, line in enumerate(whole[0].splitlines(), 1):
            try:
                attempts.append(from_document(Attempt, json.loads(line)))
            except ValueError as error:
                raise RecordError(f"{self._path}, line {number}: {error}") from None
        return attempts

    def add(self, attempt: Attempt) -> None:
        with self._path.open("a") as file:
            file.write(json.dumps(to_document(attempt)) + "\n")
        self.attempts.append(attempt)

    def put(self, finding: Finding) -> None:
        """Add a finding, or replace the one of its name."""
        findings = {each.name: each for each in (*self.hunt.findings, finding)}
        self.hunt = replace(self.hunt, findings=tuple(findings.values()))
        self.save()

    def remove(self, name: str) -> None:
        """Of a finding that has turned out to repeat another."""
        self.hunt = replace(self.hunt, findings=tuple(x for x in self.hunt.findings if x.name != name))
        self.save()
        for suffix in (".json", ".py", ".md"):
            (self.folder / f"{name}{suffix}").unlink(missing_ok=True)

    def members(self, group: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if includes(group, attempt.group)]

    def save(self) -> None:
        judged = [each for each in self.attempts if each.trial.status in (Status.RIGHT, Status.WRONG)]
        sizes = [_largest_bytes(x.sketch) for x in judged if x.traits.get("scale") != "small"]
        self.hunt = replace(
            self.hunt,
            calls=len(self.attempts),
            large_calls=sum(size >= LARGE for size in sizes),
            past_limit=sum(size > 2**31 for size in sizes),
            statuses=dict(Counter(attempt.trial.status.value for attempt in self.attempts)),
        )
        save(self.hunt, self.folder / "hunt.json")
