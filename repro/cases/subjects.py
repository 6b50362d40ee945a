"""Which results are about the same thing, so that a report may compare them. A case's name does not tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from repro.records import Case, Result


@dataclass(frozen=True)
class Subject:
    """A case on one backend or function. Two are equal if they run the same thing, whatever their advice."""

    case: Case = field(compare=False)
    backend: str
    identity: tuple[object, ...]

    @classmethod
    def of(cls, result: Result) -> Subject:
        case = result.case
        return cls(
            case, result.computed_by, (case.name, case.title, case.trigger, case.function, case.symptom)
        )


def backend_note(backend: str, lead: str = "") -> str:
    """To follow a case's name or verdict, after ``lead``. It is empty for plain torch."""
    if backend == "torch":
        return ""
    if ":" in backend:
        return f"{lead} with the function {backend}"
    return lead + (" under repro.guard()" if backend == "guard" else f" with backend {backend}")


def labels(results: Iterable[Result]) -> dict[Subject, str]:
    """A different label for each subject: its case's name, and only as much more as tells them apart."""
    subjects = list(dict.fromkeys(map(Subject.of, results)))
    short = [each.case.name + backend_note(each.backend) for each in subjects]
    calls, numbered, seen = [], [], Counter[str]()
    for name, each in zip(short, subjects, strict=True):
        seen[name] += 1
        calls.append(f"{name} ({each.case.trigger or each.case.title})")
        numbered.append(f"{name} (number {seen[name]}: {each.case.title})")
    return dict(zip(subjects, distinct(short, calls, numbered), strict=True))


def distinct(names: list[str], *alternatives: list[str]) -> list[str]:
    """``names``, in which any that repeats gives way to the name at its place in the next list."""
    for longer in alternatives:
        counts = Counter(names)
        names = [other if counts[name] > 1 else name for name, other in zip(names, longer, strict=True)]
    return names
