import sys

import numpy as np
import pytest

from benchmarks import gpu as benchmark


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(benchmark, "load_torch", benchmark.load_torch.__wrapped__)


def test_every_part_runs_at_a_tiny_size(gpu, without_torch, monkeypatch, capsys):
    if gpu.name == "emulated":
        monkeypatch.setattr(benchmark, "cublas_int8", lambda a, b: a.astype(np.int32) @ b.T.astype(np.int32))
    benchmark.main(["--tiny"])
    printed = capsys.readouterr().out
    for words in (
        "cuBLAS float16",
        "cuBLAS int8",
        "PyTorch is not installed",
        "MLP step",
        "DoReFa binariser",
    ):
        assert words in printed


def test_a_wrong_product_is_not_timed(emulated, monkeypatch):
    monkeypatch.setattr(benchmark, "cublas_int8", lambda a, b: a)
    with pytest.raises(SystemExit, match="cuBLAS int8 gave a wrong product"):
        benchmark.main(["--tiny", "gemm"])


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(SystemExit, match="needs cupy"):
        benchmark.main([])
