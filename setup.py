"""Builds the native kernels. If that fails, minilow still installs and runs on its NumPy kernels."""

import os
import sys
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

FLAGS = [
    "-O3",
    "-pthread",
    "-ffp-contract=off",  # results must not depend on where a compiler would fuse a * b + c
    "-fno-math-errno",  # these two let loops with square roots and comparisons vectorise
    "-fno-trapping-math",
    "-fno-strict-aliasing",  # words and floats share the vector copies
    "-Wno-psabi",
]

REQUIRED = os.environ.get("MINILOW_REQUIRE_NATIVE") == "1"

if REQUIRED and sys.platform == "win32":
    sys.exit("MSVC cannot build minilow's kernels: install inside WSL 2, or unset MINILOW_REQUIRE_NATIVE")

native = Pybind11Extension(
    "minilow.kernels._native",
    sorted(glob("minilow/kernels/cpu/*.cpp")),
    depends=sorted(glob("minilow/kernels/cpu/*.h") + glob("minilow/kernels/formulas/*.h")),
    cxx_std=17,
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
    optional=not REQUIRED,
)

with ParallelCompile():
    setup(ext_modules=[] if sys.platform == "win32" else [native])  # they need GCC's vector extensions
