"""Which set of kernels runs: the GPU's, a native CPU family, or the NumPy reference.

The GPU is asked for every kernel of `reference` on float32, but those marked "CPU only": there, real × bits
unpacks and calls cuBLAS, floats go to cuDNN, and frozen models do not run. Attention runs its reference code
there, on cuBLAS, and float64 does so on either device.
"""

import functools
import importlib
import os
import sys
import warnings
from typing import Any

import numpy as np

from minilow import cuda
from minilow.cuda import Array
from minilow.kernels import reference
from minilow.kernels.device import cores
from minilow.utils.arguments import choice, integer

MAX_THREADS = 1024
_ADVICE = "install GCC or Clang, then reinstall minilow"
_WINDOWS_ADVICE = (
    "MSVC, which Python uses on Windows, cannot build them: for full speed install minilow inside WSL 2 "
    "(wsl --install), or set MINILOW_ISA=reference to stay on these without this warning"
)


class _State:
    """The CPU's kernel family and thread count, read from the environment at the first use."""

    def __init__(self) -> None:
        try:
            self.native: Any = importlib.import_module("minilow.kernels._native")
        except ImportError as error:
            self.native = None
            if not os.environ.get("MINILOW_ISA"):
                advice = _WINDOWS_ADVICE if sys.platform == "win32" else _ADVICE
                warnings.warn(
                    f"minilow's native kernels are not built ({error}), so it runs on its slow NumPy "
                    f"reference kernels; {advice}",
                    stacklevel=2,
                )
        self.families = [*(self.native.families() if self.native else []), "reference"]
        self.select(choice("MINILOW_ISA", os.environ.get("MINILOW_ISA") or self.families[0], self.families))
        self.set_threads(_default_threads())

    def select(self, family: str) -> None:
        self.family = choice("family", family, self.families)
        self.kernels = reference if family == "reference" else self.native
        if family != "reference":
            self.native.select(family)

    def set_threads(self, n: int) -> None:
        self.threads = n
        if self.native:
            self.native.set_num_threads(n)


@functools.cache
def cpu() -> _State:
    return _State()


def _default_threads() -> int:
    if text := os.environ.get("MINILOW_NUM_THREADS", "").strip():
        if not text.isdecimal():
            raise ValueError(f"MINILOW_NUM_THREADS must be a positive integer, got {text!r}")
        return integer("MINILOW_NUM_THREADS", int(text), 1, MAX_THREADS)
    # OpenMP allows a list, one count per level of nesting.
    text = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if text.isdecimal() and int(text) > 0:
        return min(int(text), MAX_THREADS)
    return min(cores.available(), MAX_THREADS)


def backend(x: Array) -> Any:
    """Return the kernels for arrays of the device and dtype of `x`."""
    if x.dtype.char == "d":
        return reference
    if type(x) is not np.ndarray and cuda.on_gpu(x):
        return importlib.import_module("minilow.kernels.gpu")
    return cpu().kernels


def family_of(x: Array) -> str:
    """Return 'gpu' for an array there, else the name of the CPU's kernel family."""
    return cpu().family if isinstance(x, np.ndarray) else "gpu"


def info() -> dict[str, Any]:
    """Describe the CPU kernels: the family in use ('isa'), those that this CPU can run, and the threads.

    The best family is chosen unless MINILOW_ISA names another. 'reference' is the slow NumPy code.
    """
    state = cpu()
    return {"isa": state.family, "available": list(state.families), "threads": state.threads}


def set_num_threads(n: int) -> None:
    """Set the number of threads of the native kernels, whose results do not depend on it.

    The default is MINILOW_NUM_THREADS, else OMP_NUM_THREADS, else the cores that the affinity and the cgroup
    quota allow, shared between the ranks on this host. NumPy's BLAS keeps its own setting.
    """
    cpu().set_threads(integer("n", n, 1, MAX_THREADS))
