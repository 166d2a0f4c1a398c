"""What real CuPy and NVRTC can confirm without a GPU."""

import importlib.machinery
import json
import subprocess
import sys
from pathlib import Path

import pytest

from minilow.kernels.gpu import launcher
from tests.support.devices import missing


def ask_real_cupy(question):
    if importlib.machinery.PathFinder.find_spec("cupy") is None:
        missing("CuPy")
    command = [sys.executable, "-m", "tests.support.emulator.real_cupy", question]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    if "DynamicLibNotFoundError" in result.stderr:
        missing("NVRTC")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_stand_in_claims_nothing_that_cupy_lacks():
    assert ask_real_cupy("names") == []


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_every_kernel_compiles(architecture):
    results = ask_real_cupy(str(architecture))
    assert set(results) == {path.name for path in launcher.FOLDER.glob("*.cu")}
    for name, result in results.items():
        assert "error" not in result, result["error"]
        assert result["size"] > 0
        assert not result["fma"], f"{name} has a fused multiply-add, which the CPU would round differently"
        assert result["mma"] == (name == "gemm_mma.cu" and architecture >= 80)
