"""Compiling with several versions of NVRTC, or reading what another machine compiled."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from repro import records
from repro.system import native
from repro.system.loaded import release
from repro.versions import cache
from repro.versions.library import Library, VersionError, agree, probe

_HEADERS = ("gemm/sm80_tile.cuh", "common/ptx_sm80.cuh")


@dataclass(frozen=True)
class Source:
    source: str
    options: tuple[str, ...]
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_file(cls, name: str, architecture: str, *macros: str) -> Source:
        """A file from the kernels/ folder, with the GEMM's headers."""
        headers = {header: (native.sources() / header).read_text() for header in _HEADERS}
        options = ("--std=c++17", f"--gpu-architecture={architecture}", *(f"-D{macro}" for macro in macros))
        return cls((Path(__file__).with_name("kernels") / name).read_text(), options, headers)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Compiled:
    FORMAT = "repro.compiled"

    compiler: str  # NVRTC's version
    error: str | None
    ptx: str
    cubin: str  # in base64
    elsewhere: bool = False  # not used, but stored files have it

    @property
    def binary(self) -> bytes:
        return base64.b64decode(self.cubin)


class Compilers:
    """The requested versions of NVRTC that are available, plus the newest on this machine.

    ``compiled`` is a folder that ``save_to`` has filled on another machine. A compiler here comes first.
    """

    def __init__(
        self, wanted: Sequence[str], download: bool = False, compiled: str = "", save_to: str = ""
    ) -> None:
        self._stored = Path(compiled).expanduser() if compiled else None
        self._save_to = Path(save_to).expanduser() if save_to else None
        if self._stored and not self._stored.is_dir():
            raise ValueError(f"compiled is {compiled!r}; expected a folder that save_to has filled")
        carried = [path.name for path in self._stored.glob("[0-9]*")] if self._stored else []
        self._libraries: dict[str, Library | None] = {}
        self.missing: dict[str, str] = {}  # and why
        for version in wanted:
            try:
                library = cache.resolve("nvrtc", version, download=download)
                self._libraries[_short(library.version)] = library
            except VersionError as error:
                if any(agree(version, other) for other in carried):
                    self._libraries[_short(version)] = None
                else:
                    self.missing[version] = str(error)
        for library in cache.available("nvrtc")[-1:]:
            self._libraries.setdefault(_short(library.version), library)
        self.versions = sorted(self._libraries, key=release)

    def label(self, version: str) -> str:
        return f"NVRTC {version}" + ("" if self._libraries[version] else " (compiled elsewhere)")

    def compile(self, version: str, sources: Sequence[Source]) -> list[Compiled]:
        library = self._libraries[version]
        if library is None:
            assert self._stored is not None
            return [_read(self._stored / version / f"{source.digest}.json") for source in sources]
        answer = probe("nvrtc", library.folder, [asdict(source) for source in sources])
        if not library.matches(answer["version"]):
            raise VersionError(f"{library} was asked for, but NVRTC {answer['version']} ran")
        results = [Compiled(answer["version"], **each) for each in answer["compiled"]]
        for source, result in zip(sources, results, strict=True):
            if self._save_to:
                records.save(result, self._save_to / version / f"{source.digest}.json")
        return results


def _short(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _read(path: Path) -> Compiled:
    if not path.exists():
        raise ValueError(f"{path} is missing; fill the folder again with this release and these parameters")
    return records.load(Compiled, path)
