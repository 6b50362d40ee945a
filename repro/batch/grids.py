"""Grid files. CSV has a row for each job. YAML has a list of jobs, or a list of values for each parameter."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
import reprlib
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from repro.batch import parameters, yaml_text
from repro.batch.parameters import Text

MAX_JOBS = 1000
MAX_BYTES = 2**20

Row = dict[str, Text]
Known = Mapping[str, type | None]  # the type of each parameter

_SUFFIXES = (".csv", ".tsv", ".yaml", ".yml")
_LINES_BEFORE_HEADER = 50  # not counting blank ones
_SPREADSHEET_ERROR = re.compile(r"#(N/A\b|NAME\?|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!)")
_TOTAL = re.compile(r"(grand |sub-?)?totals?(\s*[:(].*)?", re.IGNORECASE | re.DOTALL)


def read(path: Path, known: Known) -> list[Row]:
    """One row for each job. A parameter that keeps its default is left out, and an unknown one is refused."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path} has the ending {path.suffix!r}; expected one of {', '.join(_SUFFIXES)}")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig")
        rows = _csv(text, known) if suffix.endswith("sv") else _yaml(text, known)
        if not rows:
            raise ValueError("it holds no job")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, csv.Error, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {error}") from None
    return rows


def check_size(jobs: int) -> None:
    if jobs > MAX_JOBS:
        count = f"{jobs:,}" if jobs < 10**15 else "far too many"
        raise ValueError(f"that is {count} jobs; the limit is {MAX_JOBS:,}")


def _parameter_names(names: Iterable[str], known: Known, what: str) -> list[str]:
    """Each name as the notebook spells it. An empty one, or one that starts with #, is left as it is."""
    spelled, seen = [], set()
    for typed in names:
        name = typed
        if typed and not typed.startswith("#"):
            if not (name := parameters.match(typed, known) or ""):
                hint = f"To keep this {what} out, start its name with #."
                raise ValueError(f"{parameters.unknown(typed, known)}\n{hint}")
            if name in seen:
                raise ValueError(f"{name!r} is given twice")
            seen.add(name)
        spelled.append(name)
    return spelled


def _csv(text: str, known: Known) -> list[Row]:
    lines = list(io.StringIO(text, newline=""))
    start, delimiter, header = _find_header(lines, known)
    names = _parameter_names(header, known, "column")
    rows: list[Row] = []
    starts_with_text = bool(names) and known.get(names[0], str) is str
    for number, cells in _records(lines, start + 1, delimiter, starts_with_text):
        if cells == header and len(header) > 1:  # repeated, as when two files are joined
            continue
        if _TOTAL.fullmatch(first := next(filter(None, cells))):
            raise ValueError(
                f"row {number} starts with {reprlib.repr(first)}, so it does not look like a job. "
                "To keep it out, delete it or start it with #"
            )
        row: Row = {}
        for name, cell in zip(itertools.chain(names, itertools.repeat("")), cells, strict=False):
            if cell and not name:
                raise ValueError(
                    f"row {number} has {reprlib.repr(cell)} under no name; quote a value that holds "
                    f"{delimiter!r}, or name the column #notes to keep it out"
                )
            if cell and not name.startswith("#"):
                if _SPREADSHEET_ERROR.fullmatch(cell):
                    raise ValueError(f"row {number} has the spreadsheet error {cell} as its {name}")
                row[name] = cell
        if row:
            rows.append(row)
        if len(rows) > MAX_JOBS:
            raise ValueError(f"it holds more than {MAX_JOBS:,} jobs, which is the limit")
    return rows


def _is_blank(line: str) -> bool:
    """A row of dashes, such as the rule under a header, counts as blank."""
    return not line.strip().strip(' \t,;|"`-–—')


def _find_header(lines: list[str], known: Collection[str]) -> tuple[int, str, list[str]]:
    """The index, delimiter and cells of the line that names most parameters. Above it is a title."""

    def split(index: int) -> tuple[int, str, list[str]]:
        # Names hold no delimiter, so the header shows it. With one column, a value may hold commas.
        delimiter = next((each for each in "\t;,|" if each in lines[index]), "\x1f")
        cells = [cell.strip().strip('"').strip() for cell in lines[index].split(delimiter)]
        if parameters.match(uncommented := cells[0].lstrip("# "), known):  # as numpy.savetxt writes it
            cells[0] = uncommented
        return index, delimiter, cells

    def rank(candidate: tuple[int, str, list[str]]) -> tuple[bool, int, bool]:
        index, _, cells = candidate
        named = len({parameters.match(cell, known) for cell in cells[:100]} - {None})
        plain = not lines[index].startswith("#")
        return plain and named > 0, named, plain and all(c.isidentifier() or c[:1] in "#" for c in cells)

    filled = (index for index, line in enumerate(lines) if not _is_blank(line))
    return max(map(split, itertools.islice(filled, _LINES_BEFORE_HEADER + 1)), key=rank, default=(0, ",", []))


def _records(
    lines: list[str], start: int, delimiter: str, starts_with_text: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither blank nor a comment, with its line number."""
    numbered = enumerate(lines[start:], start + 1)
    for number, line in numbered:
        if _is_blank(line):
            continue
        # A comment is not parsed, as it may hold a stray quote. A label such as "#1" is not a comment.
        is_label = starts_with_text and delimiter in line and re.match(r"#[0-9]+\b(?!\.)", line)
        if line.lstrip().startswith("#") and not is_label and not _SPREADSHEET_ERROR.match(line.lstrip()):
            if not _is_blank(line.partition(delimiter)[2]):
                note = "grid rows that start with # are left out; quote a value that starts with it"
                warnings.warn(note, stacklevel=1)
            continue
        source = itertools.chain([line], (later for _, later in numbered))  # a quoted cell may span lines
        try:
            cells = next(csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise ValueError(f"row {number}: {error}") from None
        cells = [cell.strip() for cell in cells]
        # A spreadsheet quotes a comment that holds the delimiter. Beside other cells, it is a value.
        is_comment = cells[0].startswith("#") and not _SPREADSHEET_ERROR.match(cells[0])
        if any(cells[1:]) or (cells[0] and not is_comment):
            yield number, cells


def _yaml(text: str, known: Known) -> list[Row]:
    def renamed(mapping: dict[str, Any]) -> dict[str, Any]:
        pairs = zip(_parameter_names(mapping, known, "key"), mapping.values(), strict=True)
        return {name: value for name, value in pairs if name and not name.startswith("#")}

    document = yaml_text.load(text) or []
    if isinstance(document, dict):
        choices = {name: _choices(value, known[name]) for name, value in renamed(document).items()}
        check_size(math.prod(map(len, choices.values())))
        rows = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    else:
        check_size(len(document) if isinstance(document, list) else 0)
        if not isinstance(document, list) or not all(isinstance(row, dict | None) for row in document):
            raise ValueError("expected a list of values for each parameter, or a list of jobs")
        rows = [renamed(row or {}) for row in document]
    return [{name: value for name, value in row.items() if value is not None} for row in rows]


def _choices(value: Any, kind: type | None) -> list[Any]:
    """``shape: [1, 16]`` is one value, and ``shape: [[1, 16], 2x8]`` two."""
    if not isinstance(value, list):
        return [value]
    is_one = kind is list and all(isinstance(item, str) and not parameters.is_list(item) for item in value)
    return [value] if is_one else value
