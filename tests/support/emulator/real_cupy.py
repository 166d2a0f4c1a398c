"""Checks that need real CuPy but no GPU. Run as a script, to keep real CuPy out of the test process.

Prints JSON: the stand-in's claims that CuPy contradicts, or facts about each .cu file on each architecture.
"""

import inspect
import json
import re
import sys

import cupy
import numpy as np
from cupy.cuda import nvrtc

from minilow.kernels.gpu import launcher
from tests.support.emulator import arrays, names
from tests.support.emulator.build import cached
from tests.support.emulator.module import cupy as stand_in

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # which RawModule adds


def parameters(function):
    """Return the words of the signature of `function`; 'kwargs' is among them if it takes any keyword."""
    try:
        text = str(inspect.signature(function))
    except (TypeError, ValueError):
        text = (function.__doc__ or "").strip().partition("\n")[0]  # compiled code has it in the docstring
    return set(re.findall(r"\w+", text))


def absent(ours, theirs, path):
    for name in (name for name in dir(ours) if name[0] != "_"):
        if not hasattr(theirs, name):
            yield f"{path}.{name} does not exist"
        elif type(getattr(ours, name)).__name__ == "SimpleNamespace" or name in ("ndarray", "Device"):
            yield from absent(getattr(ours, name), getattr(theirs, name), f"{path}.{name}")


def contradictions():
    yield from absent(stand_in, cupy, "cupy")
    for name in names.SHARED:
        if getattr(cupy, name, None) is not getattr(np, name):
            yield f"cupy.{name} is not NumPy's"
    for name in names.UFUNCS:
        if not isinstance(getattr(cupy, name, None), cupy.ufunc):
            yield f"cupy.{name} is not a ufunc"
    functions = [(np, cupy, name) for name in arrays.FUNCTIONS if name not in names.UFUNCS]
    for numpy_owner, owner, name in functions + [(np.ndarray, cupy.ndarray, name) for name in names.METHODS]:
        if hasattr(owner, name) and "kwargs" not in (taken := parameters(getattr(owner, name))):
            passed = set(names.KEYWORDS) & parameters(getattr(numpy_owner, name))
            for keyword in passed - taken - set(names.REFUSED_KEYWORDS.get(name, "").split()):
                yield f"{owner.__name__}.{name} does not take {keyword}="


def compiled(path, architecture):
    """Return facts about the PTX, once it has been assembled for `architecture` too."""
    source, options = launcher.source(path), (*launcher.OPTIONS, *CUPY_OPTIONS, f"-arch=sm_{architecture}")

    def make(output):
        program = nvrtc.createProgram(source, path.name, (), ())
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            sys.exit(f"sm_{architecture}: {nvrtc.getProgramLog(program)}")
        assert nvrtc.getCUBIN(program)
        output.write_bytes(nvrtc.getPTX(program))

    ptx = cached((source, options, nvrtc.getVersion()), make).read_text()
    flushing = [kernel.partition("(")[0] for kernel in ptx.split(".entry ")[1:] if ".ftz" in kernel]
    return {"fma": "fma.rn" in ptx, "mma": "and.popc" in ptx, "flushing": flushing, "abs": "abs.ftz" in ptx}


if __name__ == "__main__":
    if sys.argv[1] == "names":
        print(json.dumps(sorted(contradictions())))
    else:
        files = sorted(launcher.FOLDER.glob("*.cu"))
        print(json.dumps({sm: {path.name: compiled(path, sm) for path in files} for sm in sys.argv[1:]}))
