"""Lets the workers of ``pytest -n`` share a GPU: at most two tests that need much memory run at once."""

import contextlib
import gc
import itertools
import os
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock, Timeout

_turns = contextlib.ExitStack()


def needs_gpu_memory(gigabytes):
    _turns.close()
    for number in itertools.cycle(range(2)):
        with contextlib.suppress(Timeout):
            name = f"repro-tests-{os.getuid()}-{number}.lock"
            _turns.enter_context(FileLock(Path(tempfile.gettempdir(), name), timeout=0.1))
            break
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 1e9:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


def release():
    if torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()
    _turns.close()
