"""Choosing, fetching and building with an nvcc. The nvcc here is a shell script that imitates one."""

import json
import os
import zipfile

import pytest

from repro.system import native, native_build
from repro.system.loaded import Stack
from repro.versions import cache, toolkit
from tests.commands import command

NVCC = """#!/bin/sh
case $1 in
  --version) echo "Cuda compilation tools, release 77.1, V77.1.88";;
  --list-gpu-arch) printf 'compute_%s\\n' 61 75 80 90;;
  *) echo "an imitation cannot compile"; exit 1;;
esac
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRO_CACHE", str(tmp_path / "cache"))
    native.folder.cache_clear()
    yield
    native.folder.cache_clear()


@pytest.fixture
def nvcc(tmp_path):
    path = tmp_path / "toolkit/bin/nvcc"
    path.parent.mkdir(parents=True)
    path.write_text(NVCC)
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("cuda", "driver", "conda", "version"),
    [
        ("13.0", "13.2", True, "13.0"),
        ("13.2", None, False, "13.2"),
        ("12.9", "13.0", True, "12.9"),
        ("12.6", "12.6", True, "12.8"),
        ("12.8", "13.0", False, "13.0"),
        ("12.8", "12.8", False, "12.8"),
        (None, None, False, "13.0"),
        (None, "12.4", True, "12.8"),
    ],
)
def test_the_version_that_fits(cuda, driver, conda, version):
    assert toolkit.fitting_version(Stack(cuda=cuda, driver_cuda=driver), conda) == version


def test_a_download_takes_the_toolkits_parts_and_comes_after_the_systems(tmp_path, monkeypatch, nvcc):
    needs = 'Provides-Extra: nvcc\nRequires-Dist: nvidia-cuda-nvcc==77.1.88; extra == "nvcc"\n'
    for name, version, more in (("cuda_toolkit", "77.1.2", needs), ("nvidia_cuda_nvcc", "77.1.88", "")):
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
            if not more:
                wheel.write(nvcc, "nvidia/cu77/bin/nvcc")
    done = command(
        tmp_path, "versions", "fetch", "nvcc", "77.1.2", PIP_NO_INDEX="1", PIP_FIND_LINKS=str(tmp_path)
    )
    assert "nvcc 77.1.88" in done.stdout, done.stderr
    fetched = str(cache.resolve("nvcc", "77.1").folder / "bin/nvcc")
    monkeypatch.setenv("CUDA_HOME", str(nvcc.parents[1]))
    assert toolkit.find_nvcc(Stack(cuda="77.1"), download=True) == fetched
    assert toolkit.find_nvcc(Stack(cuda="77.1"), download=False) == str(nvcc)
    monkeypatch.setattr(native_build, "find_nvcc", lambda: None)
    assert toolkit.find_nvcc(Stack(cuda="13.0"), download=False) == fetched


@pytest.mark.parametrize(
    ("listed", "kept", "skipped"),
    [
        ("5.0;6.1;9.0", [90], ["sm_50", "sm_61"]),
        ("Maxwell Pascal 7.0 7.5 12.0+PTX", [75], ["sm_52", "sm_60", "sm_70", "sm_120"]),
        ("6.1", None, ["sm_61"]),
    ],
)
def test_gpus_that_cannot_be_built_for_are_skipped_by_name(monkeypatch, capsys, nvcc, listed, kept, skipped):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    cuda = native_build.configure_cuda(str(nvcc))
    assert (cuda and list(cuda.archs)) == kept
    said = capsys.readouterr().err
    assert all(f"skipping {name}:" in said for name in skipped)


@pytest.mark.skipif(not native_build.find_cxx(), reason="needs a C++ compiler")
def test_a_failed_build_shows_the_compilers_output_and_is_not_used(tmp_path, nvcc):
    done = command(
        tmp_path, "build", CUDA_HOME=str(nvcc.parents[1]), TORCH_CUDA_ARCH_LIST="9.0", MAX_JOBS="1"
    )
    assert done.returncode == 1
    assert "an imitation cannot compile" in done.stdout and "did not compile" in done.stderr
    assert native.folder() == native.INSTALLED


def test_the_newest_build_with_gpu_code_is_used(tmp_path, monkeypatch):
    def built(folder, architectures, second):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / native_build.MANIFEST).write_text(json.dumps({"architectures": architectures}))
        os.utime(folder / native_build.MANIFEST, (second, second))
        native.folder.cache_clear()
        return native.architectures()

    sources = native.sources()
    monkeypatch.setattr(native, "sources", lambda: sources)
    monkeypatch.setattr(native, "INSTALLED", tmp_path / "installed")
    assert built(native.INSTALLED, [], 2) == ()
    assert "repro build --download" in native.gpu_advice()
    assert built(native._built_folder(), ["sm_90a"], 1) == ("sm_90a",)
    assert built(native.INSTALLED, ["sm_80"], 2) == ("sm_80",)
    assert built(native._built_folder(), ["sm_90a"], 3) == ("sm_90a",)
