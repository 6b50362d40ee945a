"""Builds csrc/ as two libraries: the kernels, which know nothing of torch, and a thin binding for one torch.

setup.py runs this file before the package is installed, so it imports only the standard library at the top.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

KERNELS = "librepro_kernels.so"
MANIFEST = "kernels.json"
BINDING = "repro_binding"

# Every tier as machine code, and PTX from which the driver builds the mma.sync tier for later GPUs.
DEFAULT_ARCHS = "7.5;8.0+PTX;9.0"
# The names that torch accepts in TORCH_CUDA_ARCH_LIST.
NAMED_ARCHS = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0;5.2+PTX",
    "Volta+Tegra": "7.2",
    "Ampere+Tegra": "8.7",
    "Blackwell+Tegra": "11.0",
    "Pascal": "6.0;6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}
OLDEST_ARCH = 70  # the kernels take __grid_constant__ parameters, which came with Volta
OLDEST_NVCC = (12, 0)
OLDEST_HOPPER_NVCC = (12, 8)


class BuildError(RuntimeError):
    """The native code could not be built."""


def parse_archs(text: str) -> dict[int, bool]:
    """Each compute capability in a TORCH_CUDA_ARCH_LIST, such as 86, and whether to embed its PTX too."""
    for name, archs in NAMED_ARCHS.items():
        text = text.replace(name, archs)
    wants_ptx: dict[int, bool] = {}
    for entry in re.findall(r"[^;,\s]+", text):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)*", entry)
        if not match:
            raise BuildError(f"TORCH_CUDA_ARCH_LIST holds {entry!r}; expected entries such as 8.6 or 9.0+PTX")
        capability = int(match[1] + match[2])
        wants_ptx[capability] = wants_ptx.get(capability, False) or bool(match[3])
    return dict(sorted(wants_ptx.items()))


@dataclass(frozen=True)
class Cuda:
    """An nvcc, and the GPUs to compile for."""

    nvcc: str
    version: tuple[int, ...]
    archs: dict[int, bool]  # as from parse_archs

    def gencode(self, file_name: str) -> list[str]:
        """nvcc's flags for a file, whose name says which GPUs it is for. Empty if it is for none of ours."""
        hopper = self.version >= OLDEST_HOPPER_NVCC
        targets = []
        for arch, ptx in self.archs.items():
            code = "90a" if arch == 90 and hopper else str(arch)
            if ("sm90" in file_name and code != "90a") or ("sm80" in file_name and arch < 80):
                continue
            targets.append(f"-gencode=arch=compute_{code},code=sm_{code}")
            if ptx and "sm90" not in file_name:
                targets.append(f"-gencode=arch=compute_{arch},code=compute_{arch}")
        return targets

    @property
    def macros(self) -> list[str]:
        return ["REPRO_CUDA", *(f"REPRO_{tier.upper()}" for tier in ("sm80", "sm90") if self.gencode(tier))]


def find_cxx() -> list[str] | None:
    """The command of the C++ compiler that torch would use."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if shutil.which(command[0]) else None


def find_nvcc() -> str | None:
    """The system's CUDA compiler, whether or not there is a GPU."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def nvcc_version(nvcc: str) -> tuple[int, ...]:
    """Such as (13, 0, 88); empty if it does not run."""
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", _output(nvcc, "--version"))
    return tuple(map(int, found.groups())) if found else ()


def configure_cuda(nvcc: str) -> Cuda | None:
    """The GPUs that this nvcc will compile for. It says which it skips, and gives None if none is left."""
    version = nvcc_version(nvcc)
    if version < OLDEST_NVCC:
        _say(f"leaving out CUDA, as {nvcc} is not nvcc {OLDEST_NVCC[0]} or later")
        return None
    wanted = parse_archs(os.environ.get("TORCH_CUDA_ARCH_LIST", ""))
    if not wanted:
        listing = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
        present = re.findall(r"^\d+\.\d$", listing, re.MULTILINE)
        uncovered = [gpu for gpu in present if not 7.5 <= float(gpu) <= 9.0]
        wanted = parse_archs(";".join([DEFAULT_ARCHS, *uncovered]))
    known = {int(number) for number in re.findall(r"compute_(\d+)", _output(nvcc, "--list-gpu-arch"))}
    archs = {}
    for arch, ptx in wanted.items():
        if arch < OLDEST_ARCH:
            _say(f"skipping sm_{arch}: the kernels need sm_{OLDEST_ARCH} or later")
        elif arch not in known:
            _say(f"skipping sm_{arch}: nvcc {version[0]}.{version[1]} does not compile for it")
        else:
            archs[arch] = ptx
    if not archs:
        _say("leaving out CUDA, as no GPU is left to compile for")
    return Cuda(nvcc, version, archs) if archs else None


def _say(text: str) -> None:
    print(f"repro: {text}", file=sys.stderr)


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _put_ninja_on_path() -> None:
    """pip puts ninja beside the interpreter, which is on PATH only in an activated environment."""
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    if not shutil.which("ninja"):
        raise BuildError("ninja is missing: run `pip install ninja`")


def _step(rule: str, output: str, inputs: Iterable[object], command: Iterable[object]) -> str:
    """One build statement of a ninja file."""
    paths = " ".join(re.sub(r"[$ :]", r"$\g<0>", str(path)) for path in inputs)
    return f"build {output}: {rule} {paths}\n  tool = {shlex.join(map(str, command)).replace('$', '$$')}\n"


_RULES = """\
rule compile
  command = $tool -MD -MF $out.d -c $in -o $out
  description = Compiling $in
  depfile = $out.d
  deps = gcc
rule link
  command = $tool -shared $in -o $out
  description = Linking $out
"""


def _binding_sources(csrc: Path) -> list[Path]:
    """The files that include torch: the shared ones, and each kernel folder's own binding.cpp."""
    return sorted([*csrc.glob("binding/**/*.cpp"), *csrc.glob("*/binding.cpp")])


def build_kernels(csrc: Path, folder: Path, cxx: list[str], cuda: Cuda | None) -> None:
    """Bring the kernel library and its manifest in `folder` up to date."""
    macros = cuda.macros if cuda else []
    flags = ["-std=c++17", "-O3", f"-I{csrc}", *(f"-D{macro}" for macro in macros)]
    nvcc = [cuda.nvcc, *(["-ccbin", cxx[-1]] if "CXX" in os.environ else [])] if cuda else []
    nvcc_flags = ["--expt-relaxed-constexpr", "-Xcompiler=-fPIC", "-Xfatbin=-compress-all"]

    steps = {}
    # The CUDA files take longest, so they start first.
    for source in [*sorted(csrc.rglob("*.cu")), *sorted(csrc.rglob("*.cpp"))]:
        if source in _binding_sources(csrc):
            continue
        if source.suffix == ".cpp":
            command = [*cxx, *flags, "-fPIC", "-Wall"]
            if source.is_relative_to(csrc / "conv"):  # on a CPU it only serves tests; this halves its build
                command.append("-O2")
        elif cuda and (gencode := cuda.gencode(source.name)):
            command = [*nvcc, *flags, *nvcc_flags, *gencode]
        else:
            continue
        output = f"{source.relative_to(csrc)}.o"
        steps[output] = _step("compile", output, [source], command)

    # nvcc links the CUDA runtime statically, so the library does not care which one torch has loaded.
    linker = [*(nvcc or cxx), *(["-Wno-deprecated-gpu-targets"] if cuda else [])]
    if cuda and (runtime := Path(cuda.nvcc).parents[1] / "lib/libcudart_static.a").exists():
        linker.append(f"-L{runtime.parent}")  # NVIDIA's wheels keep it here, and their nvcc looks in lib64
    for option in ("--no-undefined", "-Bsymbolic", "--strip-debug", f"-soname={KERNELS}"):
        linker += ["-Xlinker", option]

    folder.mkdir(parents=True, exist_ok=True)
    steps[KERNELS] = _step("link", KERNELS, list(steps), linker)
    (folder / "build.ninja").write_text(_RULES + "".join(steps.values()))
    _put_ninja_on_path()
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if subprocess.run(["ninja", "-j", jobs], cwd=folder, check=False).returncode:
        raise BuildError(
            "the kernels did not compile; the compiler's output is above. "
            "Set REPRO_BUILD=cpu to leave out CUDA, or REPRO_BUILD=none to leave out all native code"
        )
    targets = [flag.rpartition("code=")[2] for flag in cuda.gencode("")] if cuda else []
    version = "{}.{}".format(*cuda.version) if cuda else None
    (folder / MANIFEST).write_text(json.dumps({"macros": macros, "architectures": targets, "nvcc": version}))


def binding_tag() -> str:
    """The torch and Python versions that a binding is built for, as a folder's name."""
    import torch

    return f"torch-{torch.__version__}-{sys.implementation.cache_tag}"


def _bundles(csrc: Path, folder: Path) -> list[str]:
    """Four files that include all the sources, since parsing torch's headers is most of the work."""
    sources = [source.relative_to(csrc) for source in _binding_sources(csrc)]
    fusion, trace = ([source for source in sources if name in source.parts] for name in ("fusion", "trace"))
    others = [source for source in sources if source not in fusion + trace]
    bundles = [folder / f"bundle{number}.cpp" for number in range(4)]
    for bundle, part in zip(bundles, (others[::2], others[1::2], fusion, trace), strict=True):
        text = "".join(f'#include "{source}"\n' for source in part)
        if not bundle.exists() or bundle.read_text() != text:
            bundle.write_text(text)
    return list(map(str, bundles))


def build_binding(csrc: Path, kernels: Path, folder: Path, verbose: bool = False) -> ModuleType:
    """Bring the binding in `folder` up to date for the running torch, and import it."""
    import pybind11
    from filelock import FileLock
    from torch.utils import cpp_extension

    macros = json.loads((kernels / MANIFEST).read_text())["macros"]
    # OpenMP is compiled in but not linked, so that at::parallel_for uses the runtime that torch has loaded.
    # torch's own copy of pybind11 comes first, where it has one.
    flags = ["-O1", "-fopenmp", "-fvisibility=hidden", "-idirafter", shlex.quote(pybind11.get_include())]
    flags.append("-DNDEBUG")  # as torch itself is built; some of its classes have other members without it
    # The binding names the kernel library without a path, and finds it because it is loaded first.
    ctypes.CDLL(str(kernels / KERNELS))
    _put_ninja_on_path()
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "flock"):
        (folder / "lock").unlink(missing_ok=True)  # torch would wait for ever on one that a killed build left
        return cpp_extension.load(
            BINDING,
            _bundles(csrc, folder),
            extra_cflags=[*flags, *(f"-D{macro}" for macro in macros)],
            extra_ldflags=[shlex.quote(str(kernels / KERNELS)), "-s"],
            extra_include_paths=[str(csrc)],
            build_directory=str(folder),
            with_cuda=False,
            verbose=verbose,
        )


def install_file(source: Path, target: Path) -> None:
    """Copy by renaming, so that a process which has the old library loaded keeps it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{target.name}.{os.getpid()}.tmp")
    shutil.copy2(source, draft)
    draft.replace(target)


def build(csrc: Path, work: Path, target: Path, verbose: bool = False, cuda: Cuda | None = None) -> None:
    """Build in `work` and install in `target`: with `cuda`, or as REPRO_BUILD and the compilers allow."""
    wanted = "all" if cuda else os.environ.get("REPRO_BUILD") or "all"
    if wanted not in ("all", "cpu", "none"):
        raise BuildError(f"REPRO_BUILD is {wanted!r}; expected all, cpu or none")
    cxx = find_cxx()
    files = {}
    if wanted == "none" or cxx is None or sys.platform != "linux":
        _say("building without native code; the other backends need none")
    else:
        if cuda is None and wanted == "all" and (nvcc := find_nvcc()):
            cuda = configure_cuda(nvcc)
        if cuda is None:
            _say("building no GPU kernels; `repro build --download` adds them later")
        kernels = work / "kernels"
        build_kernels(csrc, kernels, cxx, cuda)
        files = {target / name: kernels / name for name in (KERNELS, MANIFEST)}
        if importlib.util.find_spec("torch"):
            build_binding(csrc, kernels, work / binding_tag(), verbose)
            files[target / binding_tag() / f"{BINDING}.so"] = work / binding_tag() / f"{BINDING}.so"
    # The sources, for `repro build` and for a binding to another torch.
    for source in filter(Path.is_file, csrc.rglob("*")):
        files[target / "csrc" / source.relative_to(csrc)] = source

    # The manifest goes last, as it tells other processes that the build is there.
    for destination, source in sorted(files.items(), key=lambda item: item[0].name == MANIFEST):
        install_file(source, destination)
    for stale in [path for path in target.rglob("*") if path.is_file() and path not in files]:
        stale.unlink()


if __name__ == "__main__":  # in a clone: only the kernels, where setup.py will look for them
    root, nvcc = Path(__file__).resolve().parents[2], find_nvcc()
    cuda = configure_cuda(nvcc) if nvcc else None
    build_kernels(root / "csrc", root / "build/native/kernels", find_cxx() or ["c++"], cuda)
