"""Builds the native kernels. If that fails, minilow still installs and runs on its NumPy kernels."""

import os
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

native = Pybind11Extension(
    "minilow.kernels._native",
    sorted(glob("minilow/kernels/cpu/*.cpp")),
    depends=sorted(glob("minilow/kernels/cpu/*.h") + glob("minilow/kernels/formulas/*.h")),
    cxx_std=17,
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
    optional=os.environ.get("MINILOW_REQUIRE_NATIVE") != "1",
)

with ParallelCompile():
    setup(ext_modules=[native])
