"""Starts a job that Linux lets write only in some folders: its native code and its shell commands too.

It is also run as a script, so it imports nothing of ours.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import struct
import sys
from collections.abc import Sequence

# From linux/landlock.h. The numbers of these system calls are the same on x86-64 and on ARM.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_PR_SET_NO_NEW_PRIVS = 38


def _version() -> int:
    return int(ctypes.CDLL(None).syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _GET_VERSION))


def is_available() -> bool:
    """From Linux 5.19. The first version also refuses to move a file between two folders that are allowed."""
    return _version() >= 2


def confined(command: Sequence[str], folders: Sequence[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, json.dumps([*folders, "/dev", "/proc"]), *command]


def _write_only_under(folders: Sequence[str]) -> None:
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*args: object) -> int:
        if (result := libc.syscall(*args)) < 0:
            raise OSError(f"cannot protect your files: {os.strerror(ctypes.get_errno())}")
        return int(result)

    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER | (_TRUNCATE if _version() >= 3 else 0)
    rules = call(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    for folder in filter(os.path.isdir, folders):
        call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, os.open(folder, os.O_PATH)), 0)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    call(_RESTRICT_SELF, rules, 0)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the job would inherit that
    try:
        _write_only_under(json.loads(sys.argv[1]))
        os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        sys.exit(f"cannot start {sys.argv[2]}: {error}")
