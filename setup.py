"""Builds csrc/ through CMakeLists.txt. The package works without it, so a failed build only warns."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if nvcc := shutil.which(os.environ.get("CUDACXX", "nvcc")):
            try:
                return self.cmake(extension, "cuda", "-DOPERA_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}")
            except CompileError as error:
                self.warn(f"building without the CUDA kernels: {error}")
        self.cmake(extension, "cpu")

    def cmake(self, extension: Extension, variant: str, *options: str) -> None:
        folder = Path(self.build_temp, variant)
        # --fresh, since an earlier build's cache names tools in an environment that pip has since removed.
        configure = ["--fresh", "-S", Path(__file__).parent, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
        python = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        try:
            subprocess.run(["cmake", *configure, *python, *options], check=True)
            subprocess.run(["cmake", "--build", folder], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error
        library = Path(self.get_ext_fullpath(extension.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / library.name, library)


setup(ext_modules=[Extension("opera_kernels._C", sources=[], optional=True)], cmdclass={"build_ext": CMakeBuild})
