"""Compile C++ to a shared library, cached on disk by content."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
CACHE = FOLDER / "__pycache__" / "built"
COMPILER = os.environ.get("CXX", "g++").split()
FLAGS = ("-std=c++17", "-O1", "-fPIC", "-shared", "-U_FORTIFY_SOURCE", "-ffp-contract=off")


class CompileError(Exception):
    pass


@functools.cache
def _toolchain():
    """Everything but the source and flags that decides what is built."""
    version = subprocess.run([*COMPILER, "-v"], capture_output=True, text=True).stderr
    return version + "".join(path.read_text() for path in sorted(FOLDER.rglob("*.h")))


def cached(inputs, make):
    """Return the file that `make(path)` writes, which depends on `inputs` alone; make it only once."""
    file = CACHE / hashlib.sha256(repr(inputs).encode()).hexdigest()[:24]
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(output := Path(folder, "output"))
            output.replace(file)  # atomic, so parallel test processes never read half a file
    return file


def build(source, *flags):
    """Return the path of the library made from the text `source`."""

    def make(output):
        (file := output.with_name("source.cpp")).write_text(source)
        command = [*COMPILER, *FLAGS, f"-I{FOLDER}", file, "-o", output, *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)

    return str(cached((source, FLAGS, flags, _toolchain()), make))
