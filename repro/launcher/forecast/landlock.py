"""Asks Linux to refuse this process's writes, also those of native code and of its children."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable

# From linux/landlock.h. The numbers of these system calls are the same on x86-64 and on ARM.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_PR_SET_NO_NEW_PRIVS = 38


def write_only_under(folders: Iterable[str]) -> bool:
    """For this thread and all that it starts from now on. False if the kernel cannot: it needs Linux 5.19."""
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _GET_VERSION)
    if version < 2:  # the first version also refuses to move a file between two folders that are allowed
        return False
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER | (_TRUNCATE if version >= 3 else 0)
    rules = libc.syscall(_CREATE_RULESET, struct.pack("=Q", rights), ctypes.c_size_t(8), 0)
    if rules < 0:
        return False
    for folder in filter(os.path.isdir, folders):
        descriptor = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    status = libc.syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)
    return bool(status == 0)
