"""Compile C++ to a shared library, cached on disk by content."""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
CACHE = FOLDER / "__pycache__" / "libraries"
COMPILER = os.environ.get("CXX", "g++").split()
FLAGS = ("-std=c++17", "-O1", "-fPIC", "-shared", "-U_FORTIFY_SOURCE", "-ffp-contract=off")


class CompileError(Exception):
    pass


@functools.cache
def _toolchain():
    """Everything but the source and flags that decides what is built."""
    version = subprocess.run([*COMPILER, "-v"], capture_output=True, text=True).stderr
    return version + "".join(path.read_text() for path in sorted(FOLDER.glob("*.h")))


def build(source, *flags):
    """Return the path of the library made from the text `source`."""
    digest = hashlib.sha256(repr((source, FLAGS, flags, _toolchain())).encode()).hexdigest()
    library = CACHE / f"{digest[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            file, output = Path(folder, "source.cpp"), Path(folder, "library.so")
            file.write_text(source)
            command = [*COMPILER, *FLAGS, f"-I{FOLDER}", file, "-o", output, *flags]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise CompileError(result.stderr)
            output.replace(library)  # atomic, so parallel test processes never load half a file
    return str(library)
