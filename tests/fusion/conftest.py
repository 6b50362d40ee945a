import contextlib
import logging

import pytest

import repro
from repro import ops
from repro.runtime import native
from tests.intercept.conftest import GPU


@pytest.fixture(autouse=True, scope="session")
def _one_cache(tmp_path_factory):
    """A fused kernel is compiled once in each run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPRO_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


class _Raises(logging.Handler):
    def emit(self, record):
        raise AssertionError(self.format(record))


@contextlib.contextmanager
def fusing(device="cpu", **options):
    """Under fast=True, with chains that start at 64 bytes. A CPU stands for a GPU."""
    logging.getLogger("repro").addHandler(handler := _Raises(logging.ERROR))
    machine = {"stack": GPU} if device == "cpu" else {"autotune": False}
    try:
        with ops.override(fused_bytes=64, **machine), repro.guard(fast=True, **options) as guard:
            yield guard
    finally:
        logging.getLogger("repro").removeHandler(handler)


def is_pending(x):
    return native.load().is_pending(x)


def ours(x):
    """An equal tensor whose memory only fusion knows, as any large result's is."""
    return x.clone()
