"""The cache and the search, against tiny wheels in a local folder."""

import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from repro.process.child import Environment
from repro.records import Case, Result, Verdict
from repro.system.loaded import Stack
from repro.versions import bisection, cache, packages
from repro.versions.library import VersionError

VERSIONS = {"9.1.0.70": 90100, "9.10.2.21": 91002, "9.11.0.98": 99900}  # the last one lies about itself


def library(folder, number):
    folder.mkdir(parents=True)
    source = f"long cudnnGetVersion() {{ return {number}; }} long cudnnGetCudartVersion() {{ return 77000; }}"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcudnn.so.9"],
        input=source,
        text=True,
        check=True,
    )
    return folder


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("builds its packages with a C compiler")
    for version, number in VERSIONS.items():
        name = f"nvidia_cudnn_cu77-{version}"
        with zipfile.ZipFile(tmp_path / f"{name}-py3-none-any.whl", "w") as wheel:
            wheel.write(
                library(tmp_path / version, number) / "libcudnn.so.9", "nvidia/cudnn/lib/libcudnn.so.9"
            )
            wheel.writestr(
                f"{name}.dist-info/METADATA",
                f"Metadata-Version: 2.1\nName: nvidia-cudnn-cu77\nVersion: {version}\n",
            )
            wheel.writestr(f"{name}.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            wheel.writestr(f"{name}.dist-info/RECORD", "")
    for variable, value in (
        ("REPRO_CACHE", tmp_path / "cache"),
        ("PIP_NO_INDEX", 1),
        ("PIP_QUIET", 2),
        ("PIP_FIND_LINKS", tmp_path),
    ):
        monkeypatch.setenv(variable, str(value))


def fetch(version):
    return cache.resolve("cudnn", version, download=True, cuda=77)


def test_downloads_happen_on_request_and_9_10_is_not_9_1():
    with pytest.raises(VersionError, match=r"repro versions fetch cudnn 9\.10"):
        cache.resolve("cudnn", "9.10", cuda=77)
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(fetch, ["9.10", "9.10", "9.1"]))
    assert [each.version for each in got] == ["9.10.2.21", "9.10.2.21", "9.1.0.70"]
    assert cache.available("cudnn", 77) == [got[2], got[0]]
    with pytest.raises(VersionError, match="as a string"):
        cache.resolve("cudnn", 9.10)


def test_published_versions_are_listed_also_when_one_is_missing():
    assert packages.published("cudnn", 77) == list(VERSIONS)
    with pytest.raises(VersionError, match=r"(?s)cuDNN 9\.5 could not be fetched.*9\.10\.2\.21"):
        fetch("9.5")


def test_an_interrupted_or_false_download_leaves_nothing(tmp_path, monkeypatch):
    with pytest.raises(VersionError, match=r"holds cuDNN 9\.99"):
        fetch("9.11")

    def interrupted(kind, version, cuda, scratch, folder):
        folder.mkdir()
        (folder / "libcudnn.so.9").write_text("half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(packages, "download", interrupted)
        fetch("9.1")
    assert not list((tmp_path / "cache").rglob("*.so.9"))
    assert fetch("9.1").version == "9.1.0.70"


def test_a_registered_folder_is_used_in_place_and_never_deleted(tmp_path):
    folder = library(tmp_path / "my cudnn", 91400)
    cache.register("cudnn", folder)
    assert cache.resolve("cudnn", "9.14", cuda=77).folder == folder
    cache.remove("cudnn", "9.14")
    assert not cache.available("cudnn", 77) and (folder / "libcudnn.so.9").exists()


def test_the_search_finds_every_window_and_resumes(tmp_path, monkeypatch):
    """The verdicts are simulated. Each child still names the version that it was started for."""
    bad, ran, case = {"9.1", "9.3", "9.4", "9.10"}, [], Case("c", "t")
    labels = ["9.1", "9.2", "9.3", "9.4", "9.5", "9.10"]
    candidates = [bisection.Candidate(v, lambda v=v: Environment(variables={"V": v}), v) for v in labels]

    def stack_of(child, _):
        return Stack(cudnn=child.environment.variables["V"])

    def run_case(child, case, device, target, timeout):
        stack = stack_of(child, device)
        ran.append(stack.cudnn)
        if len(ran) == 4:
            raise KeyboardInterrupt
        return Result(case, Verdict.AFFECTED if stack.cudnn in bad else Verdict.NOT_AFFECTED, "", stack)

    monkeypatch.setattr(bisection, "stack_of", stack_of)
    monkeypatch.setattr(bisection, "run_case", run_case)
    with pytest.raises(KeyboardInterrupt):
        bisection.bisect(case, candidates, None, 60)
    outcome = bisection.bisect(case, candidates, None, 60)
    assert (len(ran), sum(step.resumed for step in outcome.steps)) == (7, 3)
    assert list(map(str, outcome.windows)) == [
        "First bad: 9.1, at or before the oldest tested. First fixed: 9.2, after 9.1.",
        "First bad: 9.3, after 9.2. First fixed: 9.5, after 9.4.",
        "First bad: 9.10, after 9.5. Not fixed in 9.10, the newest tested.",
    ]
    [step] = bisection.bisect(case, [replace(candidates[0], cudnn="9.7")], None, 60).steps
    assert (step.result.verdict, step.result.reason) == (
        Verdict.NOT_RUN,
        "9.1 was asked for, but torch ran cuDNN 9.1",
    )
