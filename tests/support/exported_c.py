"""Compiling and running exported C."""

import ctypes
import shutil
import subprocess

import numpy as np

from minilow import inference
from tests.support.devices import missing

STRICT = "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"


def tool(*command, cwd=None):
    if not shutil.which(command[0]):
        missing(command[0])
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def in_c(frozen, x, folder, *flags):
    """Return the results on the host. A folder serves once, since a library stays loaded under its path."""
    inference.export_c(frozen, x, folder)
    tool("cc", *STRICT, *flags, "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm", cwd=folder)
    expected = frozen(x)
    run, y = ctypes.CDLL(str(folder / "model.so")).model_run, np.full(expected.shape, 77, expected.dtype)
    for sample, result in zip(np.ascontiguousarray(x), y):
        run(*(ctypes.c_void_p(each.ctypes.data) for each in (sample, result)))
    return y
