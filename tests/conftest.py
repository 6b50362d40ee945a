"""The `gpu` and `native` markers, and a `device` fixture that runs a test on the CPU and on a GPU."""

import os

import pytest

# Else Inductor tries out each of the CPU's vector extensions, in a process of its own that imports torch.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("native"):
        from repro.system import native

        try:
            native.load("cuda" if item.get_closest_marker("gpu") else "cpu")
        except native.NativeUnavailable as error:
            # Where the kernels must be there, as in CI, a broken build may not pass as a row of skips.
            if os.environ.get("REPRO_REQUIRE_NATIVE"):
                raise
            pytest.skip(str(error))


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu"):
        from tests import gpu_memory

        gpu_memory.release()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
