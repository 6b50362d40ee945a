"""Records as JSON documents with a format version, and files that are never half written."""

from __future__ import annotations

import errno
import json
import os
import uuid
from pathlib import Path
from typing import Any, TypeVar

from repro.records.codec import RecordError, decode, encode
from repro.records.shorthand import is_short
from repro.records.validation import require

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 * 2**20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # a full disk, a quota, a limit on a file's size
RESULT_MIME_TYPE = "application/vnd.repro.result+json"  # of a result among a notebook's outputs


class OtherFormat(RecordError):
    """Valid JSON, but not the kind of record that was asked for."""


def to_document(record: Any) -> dict[str, Any]:
    """A dataclass as a JSON object that names its format: a ``Case`` is "repro.case"."""
    return {"format": _format_of(type(record)), "version": FORMAT_VERSION, **encode(record)}


def from_document(kind: type[T], document: Any, name: str = "") -> T:
    """A kind with a method ``completed`` may be written by hand, and then needs no format or version."""
    if not isinstance(document, dict):
        raise OtherFormat("expected a JSON object")
    fields = dict(document)
    complete = getattr(kind, "completed", None)
    if complete and (is_short(fields) or "trigger" in fields):
        fields = {"format": _format_of(kind), "version": FORMAT_VERSION} | fields
    found, version = fields.pop("format", None), fields.pop("version", None)
    if found != _format_of(kind):
        raise OtherFormat(f"expected {_format_of(kind)!r}, got {found!r}", "format")
    problem = f"expected {FORMAT_VERSION}, got {version!r}"
    require(type(version) is int and version > 0, "version", problem)
    problem = f"{version} is newer than this release reads ({FORMAT_VERSION}); upgrade cuda-repro"
    require(version <= FORMAT_VERSION, "version", problem)
    return decode(kind, complete(fields, name) if complete else fields)


def dumps(record: Any) -> str:
    return _layout(to_document(record), "") + "\n"


def save(record: Any, path: str | Path) -> Path:
    return write_atomically(path, dumps(record))


def load(kind: type[T], path: str | Path) -> T:
    """Read a record. Every failure is a ``RecordError`` that names the file."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        require(len(data) <= MAX_FILE_BYTES, "", f"is larger than {MAX_FILE_BYTES >> 20} MiB")
        record = from_document(kind, json.loads(data, object_pairs_hook=_without_repeats), Path(path).stem)
        located = getattr(record, "located", None)  # it names other files, which lie beside it
        return located(Path(path).absolute().parent) if located else record
    except OSError as error:
        raise RecordError(f"{path}: {error.strerror}") from None
    except RecordError as error:
        raise type(error)(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise RecordError(f"{path}: is not valid JSON: {error}") from None


def write_atomically(path: str | Path, content: str | bytes) -> Path:
    """Write a file so that readers see either the old content or the new. Missing folders are created."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # it names the draft, or no file at all
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
    return path


def _format_of(kind: type) -> str:
    """A record that is stored in files states its ``FORMAT``, so that renaming the class breaks no file."""
    return getattr(kind, "FORMAT", f"repro.{kind.__name__.lower()}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        require(name not in fields, name, "is given twice")
        fields[name] = value
    return fields


def _layout(value: Any, indent: str) -> str:
    """Indented JSON that keeps a shape on one line, since people read and edit these files."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(key)}: {_layout(v, inner)}" for key, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _layout(v, inner) for v in value) + f"\n{indent}]"
    return json.dumps(value)
