"""The record of one process's run: a header, and then parts that are appended. It needs no torch."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from repro.records.codec import RecordError, decode, encode
from repro.records.files import from_document, to_document
from repro.records.flags import Flags
from repro.records.summary import Finding
from repro.records.validation import require
from repro.system.loaded import Stack

SUFFIX = ".record"
SAMPLES, SOURCES = 25, 4
_MAGIC = b"repro.record\n"
_SIZES = struct.Struct("<II")  # a frame's length and checksum. The checksum of these two follows.
_MOST_FRAME_BYTES = 2**26
_PLAIN_BYTES = 400_000  # of each step's rows


def row_type(samples: int = SAMPLES) -> np.dtype:
    """One tensor's fingerprint. ``values`` has its norm, and then its elements at fixed places.

    ``call`` counts the calls, ``numbers`` is a hash of the call's arguments that are numbers, and
    ``sources`` says how many rows back its inputs are, or is 0.
    """
    numbers = [("site", "<u4"), ("call", "<u4"), ("numbers", "<u4"), ("sources", "<u4", (SOURCES,))]
    return np.dtype([*numbers, ("values", "<f4", (1 + samples,))])


@dataclass(frozen=True)
class Header:
    FORMAT = "repro.record"

    host: str
    started: float  # seconds since 1970


@dataclass(frozen=True)
class Site:
    """What the rows of one tensor of one call have in common from step to step."""

    # "list" stands for all tensors of an optimizer's call, and "item" for one of them when it is next used.
    kind: Literal["result", "cast", "random", "list", "item", "input", "received"]
    operator: str
    call: str  # in words
    layer: str
    line: str
    phase: str
    shape: tuple[int, ...]
    eps: float  # of the least precise arithmetic that the call may use; 0 for integers
    described: str | None = None  # the call as JSON, for a script


@dataclass(frozen=True)
class Judgement:
    """What the oracle, or running it again, has shown of one call."""

    call: int
    is_right: bool | None = None
    is_steady: bool | None = None  # it gave the same bits each time
    finding: Finding | None = None


@dataclass(frozen=True)
class Setting:
    """What steers the kernels, as of the part that has it."""

    stack: Stack
    flags: Flags
    threads: int
    guard: str
    rank: int | None = None
    mkldnn: bool = True


@dataclass(frozen=True)
class Notes:
    step: int
    sites: tuple[Site, ...] = ()  # the new ones, which take the next numbers
    judgements: tuple[Judgement, ...] = ()
    setting: Setting | None = None  # if it has changed
    is_last: bool = False


class Part(NamedTuple):
    notes: Notes
    rows: np.ndarray


def opening(header: Header) -> bytes:
    return _MAGIC + _frame(json.dumps(to_document(header)).encode())


class Packer:
    """Makes the frames of one record. Compressing a row takes longer than recording it, so a step's first
    rows are stored as they are."""

    def __init__(self) -> None:
        self._step = self._bytes = 0

    def packed(self, part: Part) -> bytes:
        if part.notes.step != self._step:
            self._step, self._bytes = part.notes.step, 0
        self._bytes += part.rows.nbytes
        content = json.dumps(encode(part.notes)).encode() + b"\n" + part.rows.tobytes()
        return _frame(content, level=int(bool(part.notes.sites) or self._bytes > _PLAIN_BYTES))


def _frame(content: bytes, level: int = 1) -> bytes:
    data = zlib.compress(content, level)
    sizes = _SIZES.pack(len(data), zlib.crc32(data))
    return sizes + struct.pack("<I", zlib.crc32(sizes)) + data


def _frames(file: BinaryIO) -> Iterator[bytes]:
    """A file that was cut off ends within a frame, or in zeros."""
    require(_MAGIC.startswith(file.read(len(_MAGIC))), "", "is no record of `repro record`")
    while len(head := file.read(_SIZES.size + 4)) == _SIZES.size + 4:
        damaged = f"is damaged at byte {file.tell() - len(head)}"
        (length, checksum), data = _SIZES.unpack(head[: _SIZES.size]), head
        if has_sizes := head[_SIZES.size :] == struct.pack("<I", zlib.crc32(head[: _SIZES.size])):
            require(length <= _MOST_FRAME_BYTES, "", damaged)
            if len(data := file.read(length)) < length:
                return
        if not has_sizes or zlib.crc32(data) != checksum:
            rest = iter(lambda: file.read(2**20), b"")
            require(data.endswith(bytes(4)) and not any(map(any, rest)), "", damaged)
            return
        unpacker = zlib.decompressobj()
        content = unpacker.decompress(data, _MOST_FRAME_BYTES)
        require(unpacker.eof, "", damaged)
        yield content


def read(path: Path) -> Iterator[Header | Part]:
    """The header, and then the parts, as far as they were written. Every failure names the file."""
    try:
        with open(path, "rb") as file:
            sites = count = step = 0
            for number, content in enumerate(_frames(file)):
                text, _, data = content.partition(b"\n")
                if not number:
                    yield from_document(Header, json.loads(text))
                    continue
                notes, rows = decode(Notes, json.loads(text)), np.frombuffer(data, row_type())
                sites, earlier = sites + len(notes.sites), count + np.arange(len(rows))[:, None]
                fits = (rows["site"] < sites).all() and (rows["sources"] <= earlier).all()
                require(bool(fits) and notes.step >= step, "", f"is damaged in step {notes.step}")
                count, step = count + len(rows), notes.step
                yield Part(notes, rows)
    except OSError as error:
        raise RecordError(f"{path}: {error.strerror}") from None
    except RecordError as error:
        raise RecordError(f"{path}: {error}") from None
    except (ValueError, RecursionError, zlib.error) as error:
        raise RecordError(f"{path}: is damaged: {error}") from None
