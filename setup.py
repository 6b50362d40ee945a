"""Builds csrc/ and puts the notebooks in the package. Everything else is in pyproject.toml."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

from setuptools import Command, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


def import_builder():
    """By path, as the package's own dependencies may not be installed yet."""
    spec = importlib.util.spec_from_file_location("native_build", ROOT / "repro/system/native_build.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class BuildNative(build_ext):
    def run(self):
        builder = import_builder()
        packages = ROOT if self.inplace else Path(self.build_lib).resolve()
        try:
            builder.build(ROOT / "csrc", ROOT / "build/native", packages / "repro/_native", verbose=True)
        except builder.BuildError as error:
            sys.exit(f"error: {error}")

    def get_outputs(self):
        return []

    def get_output_mapping(self):
        return {}


class BuildWithNotebooks(build_py):
    def run(self):
        super().run()
        if not getattr(self, "editable_mode", False):
            target = Path(self.build_lib, "repro/_notebooks")
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
            for notebook in ROOT.glob("notebooks/*.ipynb"):
                shutil.copy(notebook, target)


class Develop(Command):
    """From version 80, setuptools' own `develop` builds in isolation, where the user's torch is not."""

    description = "install in place, built against the installed torch"
    user_options: ClassVar = [("no-deps", "N", "do not install dependencies")]
    boolean_options: ClassVar = ["no-deps"]

    def initialize_options(self):
        self.no_deps = False

    def finalize_options(self):
        pass

    def run(self):
        install = [sys.executable, "-m", "pip", "install"]
        in_place = ["--no-build-isolation", *(["--no-deps"] if self.no_deps else []), "--editable", str(ROOT)]
        for arguments in (["setuptools>=64", "wheel", "ninja", "pybind11>=2.13"], in_place):
            if status := subprocess.run([*install, *arguments], check=False).returncode:
                sys.exit(status)


setup(
    # Declaring an extension makes setuptools run build_ext, and tag the wheel for this platform.
    ext_modules=[Extension("repro._native.repro_binding", sources=[])],
    cmdclass={"build_ext": BuildNative, "build_py": BuildWithNotebooks, "develop": Develop},
)
