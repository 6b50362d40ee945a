"""Keeps the user's files as they are. What the script writes, moves or deletes happens in a scratch folder.

The script sees its own changes there, so it can read its log again or rotate its checkpoints.
"""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from repro.internals.patches import Patch

LARGEST_COPY = 2**30  # bytes of a file that the script changes in place

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_lstat, _scandir, _getcwd = os.lstat, os.scandir, os.getcwd


def download_caches() -> list[str]:
    """They hold no results, and a model that the script downloads should not have to be fetched again."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    hugging_face = os.environ.get("HF_HOME") or f"{cache}/huggingface"
    folders = [f"{hugging_face}/{name}" for name in ("hub", "datasets", "modules", "xet")]
    folders += [f"{os.environ.get('TORCH_HOME') or f'{cache}/torch'}/hub", f"{cache}/torch_extensions"]
    folders += [os.environ[name] for name in ("HF_HUB_CACHE", "HF_DATASETS_CACHE") if os.environ.get(name)]
    return list(filter(os.path.isdir, folders))


def _exists(path: str | None) -> bool:
    try:
        return path is not None and bool(_lstat(path))
    except OSError:
        return False


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), path)


class Scratch:
    """The methods with the names of ``os``'s functions wrap those, and get the original first."""

    def __init__(self, folder: str, caches: list[str]) -> None:
        self.changed: dict[str, None] = {}  # the user's paths that the script meant to write
        self._root = os.path.join(os.path.realpath(folder), "files")
        self._free = tuple(os.path.realpath(each) + "/" for each in (folder, *caches))
        self._origins: dict[str, str | None] = {}  # for a path that was moved, where from; None if deleted
        self._resolving = _Flag()
        os.makedirs(self._root, exist_ok=True)

    def install(self) -> None:
        wrappers: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(("stat", "lstat", "access", "readlink", "listxattr", "getxattr"), self._read),
            **dict.fromkeys(("chmod", "chown", "utime", "setxattr"), self._touch),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._rename),
            **dict.fromkeys(("link", "symlink"), self._link),
            "open": self._open,
            "truncate": lambda original, path, length: original(self._for_writing(path), length),
            "mkdir": self._mkdir,
            "chdir": self._read,
            "getcwd": lambda original: original().removeprefix(self._root) or "/",
            "scandir": self._scandir,
            "listdir": self._listdir,
        }
        for name, around in wrappers.items():
            original = getattr(os, name)
            Patch("os", name).wrap(around)
            for group in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in group:
                    group.add(getattr(os, name))
        Patch("shutil", "rmtree").wrap(self._remove_tree)
        for module in ("builtins", "io"):
            Patch(module, "open").wrap(_open_file)
        for module in ("torch", "torch.serialization"):
            Patch(module, "save").wrap(_save)
        if importlib.util.find_spec("safetensors"):
            importlib.import_module("safetensors")
            for module in ("safetensors", "safetensors.torch"):
                Patch(module, "serialize_file").wrap(
                    lambda _, data, filename, **__: Path(filename).write_bytes(b"")
                )

    def _protected(self, path: Any, follow: bool = True, **options: Any) -> str | None:
        """The full name of a path that must not change. None for any other."""
        by_descriptor = any(name.endswith("dir_fd") and value is not None for name, value in options.items())
        if self._resolving.on or by_descriptor or not isinstance(path, str | bytes | os.PathLike) or not path:
            return None
        name = os.path.abspath(os.fsdecode(path))
        if name.startswith(("/dev/", "/proc/", "/sys/")) and not name.startswith("/dev/shm/"):
            return None
        folder, last = os.path.split(name)
        with self._resolving:
            is_replaced = name in self._origins or not follow
            name = os.path.join(os.path.realpath(folder), last) if is_replaced else os.path.realpath(name)
        return None if f"{name}/".startswith(self._free) or name == os.devnull else name

    def _origin(self, name: str) -> str | None:
        """The user's file that the script would find at this path, had it written nothing."""
        for each in (name, *map(str, Path(name).parents)) if self._origins else ():
            if each in self._origins:
                origin = self._origins[each]
                return origin and origin + name[len(each) :]
        return name

    def _current(self, name: str) -> str:
        copy, origin = self._root + name, self._origin(name)
        with self._resolving:
            is_hidden = _exists(copy) and not os.path.isdir(copy)
        return origin if origin and _exists(origin) and not is_hidden else copy

    def _copy(self, name: str) -> str:
        """Where the script's version goes. The folder is made if the script would see one."""
        with self._resolving:
            if os.path.isdir(self._current(os.path.dirname(name))):
                os.makedirs(os.path.dirname(self._root + name), exist_ok=True)
        return self._root + name

    def _for_writing(self, path: Any, flags: int = os.O_RDWR, **options: Any) -> Any:
        if (name := self._protected(path, **options)) is None:
            return path
        current, copy = self._current(name), self._copy(name)
        self.changed[name] = None
        with self._resolving:
            if os.path.islink(copy):  # the script's own link, which may lead to one of the user's files
                current = os.path.realpath(copy)
                os.unlink(copy)
            if current != copy and _exists(current):
                if flags & os.O_EXCL or os.path.isdir(current):
                    raise _error(errno.EEXIST if flags & os.O_EXCL else errno.EISDIR, path)
                if not flags & os.O_TRUNC and os.path.isfile(current):
                    if os.path.getsize(current) > LARGEST_COPY:
                        raise OSError(f"a forecast cannot open {name} for writing: it is too large to copy")
                    shutil.copyfile(current, copy)
        return copy

    def _read(self, original: Callable[..., Any], path: Any = ".", *args: Any, **options: Any) -> Any:
        name = self._protected(path, follow=False, **options)
        return original(self._spelled(path, name, self._current(name)) if name else path, *args, **options)

    def _spelled(self, path: Any, name: str, found: Any) -> Any:
        """The script's own spelling where that leads to the file, since it shows in results and in errors."""
        is_same = found == name or (not _exists(found) and not self._origins)
        return path if is_same and not _getcwd().startswith(self._root) else found

    def _open(self, original: Callable[..., Any], path: Any, flags: int, *args: Any, **options: Any) -> Any:
        if not flags & _WRITES:
            return self._read(original, path, flags, *args, **options)
        return original(self._for_writing(path, flags, **options), flags, *args, **options)

    def _touch(self, original: Callable[..., Any], path: Any, *args: Any, **options: Any) -> None:
        if (name := self._protected(path, **options)) is None:
            original(path, *args, **options)
        elif not _exists(self._current(name)):
            raise _error(errno.ENOENT, path)

    def _new(self, path: Any, **options: Any) -> Any:
        if (name := self._protected(path, follow=False, **options)) is None:
            return path
        if _exists(self._current(name)):
            raise _error(errno.EEXIST, path)
        return self._copy(name)

    def _mkdir(self, original: Callable[..., Any], path: Any, *args: Any, **options: Any) -> None:
        original(self._new(path, **options), *args, **options)

    def _link(self, original: Callable[..., Any], src: Any, dst: Any, *args: Any, **options: Any) -> None:
        """A hard link to a user's file would let a write through, so it becomes a symbolic one."""
        name = self._protected(src, **options) if original.__name__ == "link" else None
        if name:
            os.symlink(self._current(name), dst)
        else:
            original(src, self._new(dst, **options), *args, **options)

    def _remove(self, original: Callable[..., Any], path: Any, *args: Any, **options: Any) -> None:
        if (name := self._protected(path, follow=False, **options)) is None:
            original(path, *args, **options)
        elif not _exists(self._current(name)):
            raise _error(errno.ENOENT, path)
        else:
            self._delete(name)

    def _remove_tree(self, original: Callable[..., Any], path: Any, *args: Any, **options: Any) -> None:
        name = self._protected(path, follow=False, dir_fd=options.get("dir_fd"))
        if name and _exists(self._current(name)):
            self._delete(name)
        else:
            original(path, *args, **options)

    def _delete(self, name: str) -> None:
        copy = self._root + name
        with self._resolving, contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if os.path.isdir(copy) and not os.path.islink(copy) else os.unlink)(copy)
        self._origins = {key: x for key, x in self._origins.items() if not key.startswith(f"{name}/")}
        self._origins[name] = None

    def _rename(self, original: Callable[..., Any], src: Any, dst: Any, **options: Any) -> None:
        old, new = (self._protected(each, follow=False, **options) for each in (src, dst))
        if old and not _exists(self._current(old)):
            raise _error(errno.ENOENT, src)
        if old and not new:  # shutil.move then copies
            raise _error(errno.EXDEV, src)
        if new is None:
            return original(src, dst, **options)  # type: ignore[no-any-return]
        if old != new:
            origin, copy = old and self._origin(old), self._root + old if old else os.fsdecode(src)
            self._delete(new)
            if _exists(copy) or not old:
                original(copy, self._copy(new))
            if old:
                self._delete(old)
            self._origins[new], self.changed[new] = origin, None

    def _scandir(self, original: Callable[..., Any], path: Any = ".") -> Any:
        name = self._protected(path)
        if name is None or not (self._origins or _exists(self._root + name)):
            return original(path)
        places = [each for each in (self._origin(name), self._root + name) if _exists(each)]
        if not places:
            raise _error(errno.ENOENT, path)
        sources = [self._spelled(path, name, each) for each in places]
        entries = {x.name: x for each in sources for x in original(each)}
        with self._resolving:
            kept = [
                x
                for key, x in entries.items()
                if _exists(self._current(os.path.join(name, os.fsdecode(key))))
            ]
        return _Entries(kept)

    def _listdir(self, original: Callable[..., Any], path: Any = ".") -> list[Any]:
        return [each.name for each in self._scandir(_scandir, path)]


class _Flag(threading.local):
    """While it is on, this thread's calls go to the real files."""

    on = 0

    def __enter__(self) -> None:
        self.on += 1

    def __exit__(self, *_: object) -> None:
        self.on -= 1


class _Entries(contextlib.nullcontext):
    """What ``os.scandir`` returns."""

    def __init__(self, entries: list[Any]) -> None:
        super().__init__(self)
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self._entries

    def __next__(self) -> Any:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())


def _open_file(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if len(args) < 8 and options.get("opener") is None:  # the opener is its eighth parameter
        options["opener"] = lambda path, flags: os.open(path, flags, 0o666)
    return original(*args, **options)


def _save(original: Callable[..., Any], obj: Any, f: Any, *args: Any, **options: Any) -> None:
    """Given a name, torch would open the file in C++."""
    with open(f, "wb") if isinstance(f, str | os.PathLike) else contextlib.nullcontext(f) as file:
        original(obj, file, *args, **options)
