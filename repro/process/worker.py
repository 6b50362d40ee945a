"""The child's side of ``child.py``: fork workers, which take jobs until the parent goes away."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import pickle
import pkgutil
import resource
import signal
import socket
import sys
import threading
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any

from repro.process.child import PICKLE_PROTOCOL, Ending

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")

_parent: Connection | None = None


def call_pickled(job: bytes) -> Any:
    """Call a pickled function with its arguments. A notebook's functions have no module to import."""
    function, args = pickle.loads(job)
    return function(*args)


def announce(**news: str | int) -> None:
    """Tell the parent how far the job has got, in case it dies there: a ``Reply``'s stage or progress."""
    if _parent is not None:
        _parent.send_bytes(pickle.dumps(news, PICKLE_PROTOCOL))


def supervise(descriptor: int) -> None:
    """Fork a worker for each socket that the parent sends, and report its pid and then its end."""
    os.set_inheritable(descriptor, False)
    control = socket.socket(fileno=descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and gigabytes each
    while (request := socket.recv_fds(control, 4096, 1))[1]:
        modules, received = json.loads(request[0]), request[1]
        with contextlib.suppress(Exception):  # the job that needs the module will report the error
            for module in modules:
                importlib.import_module(module)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # numpy's idle threads survive a fork
            pid = os.fork()
        if pid == 0:
            try:
                control.close()
                _serve(received[0])
            except SystemExit as stop:
                os._exit(stop.code if isinstance(stop.code, int) else 1)
            finally:
                os._exit(1)
        os.close(received[0])
        os.setpgid(pid, pid)
        control.send(b"%d" % pid)
        control.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _serve(descriptor: int) -> None:
    global _parent
    os.setpgid(0, 0)
    os.set_inheritable(descriptor, False)
    _parent = Connection(descriptor)
    faulthandler.enable()
    threading.Thread(target=_die_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        answer = _answer(_parent.recv_bytes())
        _release_memory()
        _parent.send_bytes(answer)


def _die_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _answer(job: bytes) -> bytes:
    """The fields of the job's ``Reply``, pickled."""
    try:
        function, args, kwargs = pickle.loads(job)
        value = pkgutil.resolve_name(function)(*args, **kwargs)
        return pickle.dumps({"ending": Ending.RETURNED, "value": value}, PICKLE_PROTOCOL)
    except Exception as error:
        traceback.print_exc()
        line = f"{type(error).__name__}: {error}".strip().splitlines()[0][:400]
        return pickle.dumps({"ending": _ending_of(error), "detail": line}, PICKLE_PROTOCOL)


def _ending_of(error: Exception) -> Ending:
    if not _context_works():
        return Ending.CRASHED
    if isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY):
        return Ending.OUT_OF_MEMORY
    return Ending.RAISED


def _cuda_in_use() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _context_works() -> bool:
    """After an illegal access every later CUDA call fails, until the process ends."""
    try:
        if cuda := _cuda_in_use():
            cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _release_memory() -> None:
    """Free cached GPU memory after a job, so that the next job or another child can use it."""
    if (cuda := _cuda_in_use()) and _context_works():
        cuda.empty_cache()
        if cuda.memory_reserved() > 2**28:  # collecting takes longer than a small job
            gc.collect()
            cuda.empty_cache()
