"""Every family, on any CPU, against the reference and bit for bit against the installed `portable`."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

from tests.kernels.cpu.builds import BUILDS, EMULATED_X86, MACHINE, ROOT, SOURCES, output_of, tool
from tests.kernels.cpu.replay import Replay
from tests.support import kernel_cases
from tests.support.devices import missing
from tests.support.families import NATIVE, using
from tests.support.kernel_cases import KERNEL_CASES, assert_matches_reference, run

pytestmark = pytest.mark.native
x86_only = pytest.mark.skipif(MACHINE != "x86_64", reason="this is not an x86-64 machine")

TARGETS = [
    *((build, family) for build in ("clang", "sanitized") for family in NATIVE),
    *(("simde", family) for family in EMULATED_X86),
    ("qemu", "neon"),
    ("qemu", "neon_dot"),
]


def replaying(command, family):
    if not NATIVE:
        missing("minilow's native extension")
    return contextlib.closing(Replay(command, family, threads=3))


@pytest.fixture(scope="module", params=TARGETS, ids="-".join)
def backend(request):
    build, family = request.param
    with replaying(BUILDS[build].command, family) as replay:
        yield replay


def bits(x):
    """CPUs differ in the sign and payload of a NaN, and in nothing else."""
    return np.where(np.isnan(x), x.dtype.type(np.nan), x).view(f"u{x.itemsize}") if x.dtype.kind == "f" else x


def assert_matches_portable(name, seed, arrays):
    with using("portable", threads=1) as portable:
        for got, expected in zip(arrays, run(portable, name, seed), strict=True):
            np.testing.assert_array_equal(bits(got), bits(expected), err_msg=f"{name}, seed {seed}")


def check(backend, name, seeds):
    for seed in range(seeds):
        arrays = run(backend, name, seed)
        assert_matches_reference(name, seed, arrays)
        assert_matches_portable(name, seed, arrays)


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_ragged_shapes(backend, name):
    check(backend, name, seeds=25)


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_shapes_that_need_threads(backend, name, monkeypatch):
    monkeypatch.setattr(
        kernel_cases, "size", lambda rng, *more: int(rng.choice([150, 191, 257]) + max(more, default=0))
    )
    check(backend, name, seeds=2)


def can_make(name, seed):
    """Some cases plant a special value, which an empty array has no room for."""
    with contextlib.suppress(ValueError, IndexError):
        return bool(KERNEL_CASES[name](np.random.default_rng(seed)))


@pytest.mark.parametrize("name", KERNEL_CASES)
def test_empty_shapes(backend, name, monkeypatch):
    edgy = kernel_cases.edgy
    monkeypatch.setattr(kernel_cases, "size", lambda rng, *more: int(rng.choice([0, 33])))
    monkeypatch.setattr(kernel_cases, "edgy", lambda rng, *shape, nan=False: edgy(rng, *shape))
    seeds = [seed for seed in range(16) if can_make(name, seed)]
    assert seeds
    for seed in seeds:
        assert_matches_portable(name, seed, run(backend, name, seed))


def test_counts_beyond_16_bits(backend, monkeypatch):
    ones = np.full((2, 33, 2200), 2**32 - 1, np.uint32)
    monkeypatch.setattr(kernel_cases, "size", lambda rng, *more: 32 * 2200 if more else 33)
    monkeypatch.setattr(kernel_cases, "words", lambda rng, batch, *_: ones[:batch])
    check(backend, "dot_bits", seeds=2)


@pytest.mark.parametrize("build", ["gcc", "clang"])
def test_builds_without_warnings(build):
    assert BUILDS[build].families == NATIVE


def python_headers():
    try:
        import pybind11
    except ImportError:
        missing("pybind11")
    return [f"-isystem{folder}" for folder in (pybind11.get_include(), sysconfig.get_paths()["include"])]


def test_bindings_build_with_clang_without_warnings():
    made = BUILDS["clang"].compile((SOURCES / "module.cpp").read_text(), "-O0", *python_headers())
    assert b"PyInit__native" in made.read_bytes()


def test_plans_and_mutated_files_under_the_sanitizers(tmp_path):
    """A file's contents decide what the kernels are given, so those tests run on a sanitised extension."""
    build = BUILDS["sanitized"]
    objects = [*build.objects, build.compile((SOURCES / "module.cpp").read_text(), "-O0", *python_headers())]
    ignored = shutil.ignore_patterns("_native*", "*.pyc.*")  # another process may be half way through a .pyc
    shutil.copytree(ROOT / "minilow", tmp_path / "minilow", ignore=ignored)
    link = [tool(build.compiler), "-shared", "-shared-libasan", "-pthread", *build.flags, *objects]
    output_of(*link, "-o", tmp_path / "minilow/kernels/_native.so")
    runtime = output_of(build.compiler, f"-print-file-name=libclang_rt.asan-{MACHINE}.so").strip()
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    command = [sys.executable, ROOT / "tests/inference/sanitized.py", tmp_path]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]


def test_simde_has_every_intrinsic():
    """A CPU with AVX-512 emulates nothing, and would not notice a missing one."""
    build = BUILDS["simde"]
    for text in build.sources()[2:]:
        command = [
            tool(build.compiler),
            "-std=c++17",
            *build.flags,
            f"-I{SOURCES}",
            "-fsyntax-only",
            "-xc++",
            "-",
        ]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def test_arm_prefers_neon():
    assert BUILDS["qemu"].families == ["neon_dot", "neon", "portable"]


def test_arm_without_sdot_never_meets_it():
    emulator, *driver = BUILDS["qemu"].command
    command = [emulator, "-cpu", "cortex-a53", *driver]
    assert output_of(*command).split() == ["neon", "portable"]
    with replaying(command, "neon") as backend:
        for name in KERNEL_CASES:
            check(backend, name, seeds=2)


@x86_only
@pytest.mark.parametrize("build", ["gcc", "clang"])
@pytest.mark.parametrize(("cpu", "families"), [("qemu64", ["portable"]), ("Haswell", ["avx2", "portable"])])
def test_older_cpus_meet_no_wider_instruction(build, cpu, families):
    command = [tool("qemu-x86_64"), "-cpu", cpu, *BUILDS[build].command]
    assert output_of(*command).split() == families
    with replaying(command, families[0]) as backend:
        for name in KERNEL_CASES:
            check(backend, name, seeds=2)


@x86_only
@pytest.mark.parametrize("build", ["gcc", "clang"])
def test_wide_code_belongs_to_its_family(build):
    """The linker keeps any one copy of a shared inline function, so none may be built for a wider target."""
    wide = set()
    for file in BUILDS[build].objects:
        for function in output_of(tool("objdump"), "-dC", "--no-show-raw-insn", file).split("\n\n"):
            if re.search(r":\s+(v[a-z]{3}|kmov|popcnt|s[ah][lr]x|bzhi|mulx|rorx)", function):
                title = function.partition("\n")[0]
                assert (family := re.search(r"minilow::(avx\w+)::", title)), title
                wide.add(family[1])
    assert wide == {"avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_vpopcnt", "avx512_amx"}
