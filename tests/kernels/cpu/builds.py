"""The kernels built with driver.cpp: by other compilers, for other CPUs and under sanitizers."""

import ast
import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support.devices import missing
from tests.support.emulator.build import CACHE, CompileError, cached
from tests.support.families import NATIVE

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[2]
SOURCES = ROOT / "minilow/kernels/cpu"
MACHINE = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
STRICT = ("-Wall", "-Wextra", "-Werror")
# Unrolling a loop would only copy its checks, which are slow to compile.
SANITIZED = ("-O1", "-g1", "-DUNROLL=", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fPIC")


def tool(name):
    return shutil.which(name) or missing(name)


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@functools.cache
def setup_flags():
    """The flags that an installation uses."""
    nodes = ast.parse((ROOT / "setup.py").read_text()).body
    (flags,) = (n.value for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n.targets) == "FLAGS")
    return ("-std=c++17", *ast.literal_eval(flags))


@contextlib.contextmanager
def exclusively(key):
    """Wait until no other process or thread holds `key`, and hold it."""
    import fcntl  # Windows lacks it, and must still be able to collect the tests

    CACHE.mkdir(parents=True, exist_ok=True)
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    with open(CACHE / f"{name}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def make(command, inputs, text=""):
    """Return the file that a compiler's `command` makes of `text`, cached by `inputs` and its version."""

    def run(output):
        result = subprocess.run([*command, "-o", output], input=text, capture_output=True, text=True)
        if result.returncode:
            raise CompileError(result.stderr)

    # A second worker that needs the same file waits for it, since making it can take minutes.
    with exclusively((command, text)):
        return cached((command, inputs, text, output_of(command[0], "--version")), run)


@dataclass(frozen=True)
class Build:
    compiler: str
    flags: tuple[str, ...]
    emulator: str | None = None

    def sources(self):
        """The text of each file of the kernels."""
        return [path.read_text() for path in sorted(SOURCES.glob("*.cpp")) if path.name != "module.cpp"]

    def compile(self, text, *flags):
        command = [tool(self.compiler), *setup_flags(), *self.flags, *flags, f"-I{SOURCES}", "-xc++", "-"]
        expanded = subprocess.run([*command, "-E"], input=text, capture_output=True, text=True).stdout
        return make([*command, "-c"], expanded, text)

    @functools.cached_property
    def objects(self):
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            return list(pool.map(self.compile, self.sources()))

    @functools.cached_property
    def command(self):
        """What starts the driver."""
        emulator = [tool(self.emulator)] if self.emulator else []
        files = [self.compile((FOLDER / "driver.cpp").read_text()), *self.objects]
        static = ["-static"] if self.emulator else []  # so that the emulator needs no libraries
        return [*emulator, make([tool(self.compiler), "-pthread", *self.flags, *static, *files], ())]

    @functools.cached_property
    def families(self):
        return output_of(*self.command).split()


@dataclass(frozen=True)
class PartialBuild(Build):
    """Only some families, since sanitizers make them slow to compile. The CPU is not asked if it has them."""

    only: tuple[str, ...] = ()

    def sources(self):
        declarations = "".join(f"namespace {name} {{ Family family(); }}" for name in self.only)
        families = ", ".join(f"{name}::family()" for name in self.only)
        dispatch = f"""#include "family.h"
            namespace minilow {{
            {declarations}
            std::vector<Family> available_families() {{ return {{{families}}}; }}
            }}"""
        files = ["threads.cpp", *(f"isa_{name}.cpp" for name in self.only)]
        return [dispatch, *((SOURCES / file).read_text() for file in files)]


class SimdeBuild(PartialBuild):
    """x86 families for any CPU: without their target pragmas, and with SIMDe's intrinsics."""

    def sources(self):
        probe = [tool(self.compiler), "-E", "-xc++", "-"]
        if subprocess.run(probe, input=b"#include <simde/simde-arch.h>", capture_output=True).returncode:
            missing("SIMDe")
        return [
            re.sub("#pragma .*", "", text).replace("defined(__x86_64__)", "1") for text in super().sources()
        ]


WIDE_X86 = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_vpopcnt", "avx512_amx")
EMULATED_X86 = tuple(family for family in WIDE_X86 if family not in NATIVE)
BUILDS = {
    "gcc": Build("g++", STRICT),
    "clang": Build("clang++", STRICT),
    "sanitized": PartialBuild("clang++", SANITIZED, only=tuple(NATIVE)),
    "simde": SimdeBuild("clang++", (*SANITIZED, f"-I{FOLDER / 'simde'}"), only=WIDE_X86),
    "qemu": Build("aarch64-linux-gnu-g++", STRICT, emulator="qemu-aarch64"),
}
