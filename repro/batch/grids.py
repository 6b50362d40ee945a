"""Grid files. CSV has a row for each job. YAML has a list of jobs, or a list of values for each parameter."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import math
from collections import Counter
from collections.abc import Container
from pathlib import Path
from typing import Any

import yaml

from repro.batch.parameters import Text

MAX_JOBS = 1000
MAX_BYTES = 2**20

Row = dict[str, Text]


class _Loader(yaml.BaseLoader):
    """All scalars stay text. A repeated key is refused, and an alias, which could expand without end."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise ValueError("it has an alias (*name); write the values out")
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _refuse_repeats([str(key.value) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def read(path: Path, lists: Container[str] = ()) -> list[Row]:
    """``lists`` names the parameters for which one value is itself a list."""
    readers = {".csv": _csv, ".tsv": _csv, ".yaml": _yaml, ".yml": _yaml}
    if path.suffix.lower() not in readers:
        raise ValueError(f"{path} has the ending {path.suffix!r}; expected one of {', '.join(readers)}")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        text = data.decode(
            "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
        rows = readers[path.suffix.lower()](text, lists)
        if not rows:
            raise ValueError("it holds no job")
        check_size(len(rows))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, csv.Error, yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None
    return rows


def check_size(jobs: int) -> None:
    if jobs > MAX_JOBS:
        raise ValueError(f"that is {jobs:,} jobs; the limit is {MAX_JOBS:,}")


def _refuse_repeats(names: list[str]) -> None:
    if repeated := next((name for name, count in Counter(names).items() if name and count > 1), None):
        raise ValueError(f"{repeated!r} is given twice")


def _csv(text: str, _: Container[str]) -> list[Row]:
    lines = [
        *itertools.dropwhile(
            lambda line: not line.strip(' \t\r\n,;"') or line.startswith(("#", "sep=")),
            io.StringIO(text, newline=""),
        )
    ]
    # Names are identifiers, so the first line shows the delimiter. With one column, a value may hold commas.
    delimiter = next((each for each in "\t;,|" if each in "".join(lines[:1])), "\x1f")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    names = [name.strip() for name in next(reader, [])]
    _refuse_repeats(names)
    rows: list[Row] = []
    for cells in reader:
        row: Row = {}
        for name, cell in itertools.zip_longest(names, map(str.strip, cells), fillvalue=""):
            if cell and not name:
                raise ValueError(
                    f"row {reader.line_num} has {cell!r} under no name; "
                    f"quote a value that holds {delimiter!r}"
                )
            if cell:  # an empty one keeps the notebook's default
                row[name] = cell
        if row:
            rows.append(row)
    return rows


def _yaml(text: str, lists: Container[str]) -> list[Row]:
    document = yaml.load(text, _Loader) or []
    if isinstance(document, list) and all(isinstance(row, dict) for row in document):
        return document
    if not isinstance(document, dict):
        raise ValueError("expected a list of values for each parameter, or a list of jobs")
    choices = {}
    for name, values in document.items():
        is_one = not isinstance(values, list) or (
            name in lists and all(isinstance(v, str) and "," not in v for v in values)
        )
        choices[name] = [values] if is_one else values
    check_size(math.prod(map(len, choices.values())))
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
