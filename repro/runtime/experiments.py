"""Runs experiments that may crash, in a fork of this process, and remembers their answers.

A kernel may trust its shapes, and a guessed shape can make it divide by zero or write out of bounds. Like a
DataLoader's worker, the fork uses only the CPU.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import resource
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_SECONDS = 60  # that one experiment may take
_MOST_ANSWERS = 2**16

_answers: dict[str, Any] = {}
_to_parent: Connection | None = None  # set in a fork


class _Unanswered(BaseException):
    """The search must go on in the other process."""


def answer(question: str, experiment: Callable[[], T], on_cpu: bool) -> T | None:
    """For use inside ``search``. It is None if the experiment raises, crashes or hangs."""
    if question not in _answers:
        if on_cpu != bool(_to_parent):
            raise _Unanswered(question)
        found = None
        _record(question, None)
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = experiment()
        _record(question, found)
    return _answers[question]  # type: ignore[no-any-return]


def _record(question: str, found: Any) -> None:
    _answers[question] = found
    if _to_parent:
        _to_parent.send((question, found))


def search(function: Callable[[], T]) -> T:
    """Run a function that asks for answers. Where one is missing, a fork runs it first, as far as it gets."""
    if len(_answers) >= _MOST_ANSWERS:
        _answers.clear()
    while True:
        try:
            return function()
        except _Unanswered as missing:
            question = str(missing)
        _answers.update({question: None} | _from_fork(function))


def _from_fork(function: Callable[[], Any]) -> dict[str, Any]:
    global _to_parent
    reading, writing = multiprocessing.Pipe(duplex=False)
    with reading, writing:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of any fork beside other threads
            child = os.fork()
        if child == 0:
            try:
                _to_parent = writing
                gc.disable()  # it could free a GPU's tensors
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                torch.set_num_threads(1)
                function()
            finally:
                os._exit(0)
        found: dict[str, Any] = {}
        try:
            writing.close()
            with contextlib.suppress(EOFError):
                while reading.poll(_SECONDS):
                    found.update([reading.recv()])
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    return found
