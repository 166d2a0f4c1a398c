"""What real CuPy and NVRTC can confirm without a GPU."""

import importlib.machinery
import json
import subprocess
import sys
from pathlib import Path

from minilow.kernels.gpu import launcher
from tests.support.devices import missing

KEEP_SUBNORMALS = {"pack_along_rows", "pack_across_rows", "binarize", "max_pool", "im2col", "dot_ordered"}


def ask_real_cupy(*question):
    if importlib.machinery.PathFinder.find_spec("cupy") is None:
        missing("CuPy")
    command = [sys.executable, "-m", "tests.support.emulator.real_cupy", *question]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    if "DynamicLibNotFoundError" in result.stderr:
        missing("NVRTC")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_stand_in_claims_nothing_that_cupy_lacks():
    assert ask_real_cupy("names") == []


def test_every_kernel_compiles():
    results = ask_real_cupy("75", "80", "90", "120")
    assert len(results) == 4
    for sm, files in results.items():
        assert set(files) == {path.name for path in launcher.FOLDER.glob("*.cu")}
        for name, ptx in files.items():
            assert ptx["fma"] == (name == "ordered.cu"), (
                f"{name} must fuse where the CPU does, and only there"
            )
            assert ptx["mma"] == (name == "gemm_mma.cu" and int(sm) >= 80)
            # A compiler may turn work on a float's bits back into float instructions, which flush.
            assert not ptx["abs"] and not KEEP_SUBNORMALS & set(ptx["flushing"]), name
