"""The kernels alone, against the float and int8 products of NumPy, PyTorch and ONNX Runtime, and NumKong."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numkong
import numpy as np
import torch

import minilow.functions as F
from benchmarks import machine, peers
from benchmarks.common import Workload, check, fastest, normal, sign
from minilow import Precision, kernels


def numpy_peer(a, b):
    """Like the other peers here, it writes into an array that it keeps, and so pays for no fresh pages."""
    return {"NumPy float32": partial(np.matmul, a, b, out=a @ b)}


def in_best_layout(multiply, a, b, expected, tolerance):
    """Return PyTorch's `multiply` for the tensors a·bᵀ, with b in the faster of its two layouts."""
    calls = [partial(multiply, a, each, out=multiply(a, each)) for each in (b.T, b.T.contiguous())]
    for call in calls:
        check(call().float(), expected, tolerance)
    return fastest(calls)


def race(name, ours, a, b, tolerance=1e-6):
    """Return the workload for operands `ours` that hold the values of a and b. No conversion is timed."""
    left, right = a.astype(np.float32), b.astype(np.float32)
    expected, others = left @ right.T, numpy_peer(left, right.T)
    check(kernels.dot(*ours), expected, tolerance)
    if peers.has_bfloat16():
        halves = (torch.from_numpy(x).bfloat16() for x in (left, right))
        others[peers.BFLOAT16] = in_best_layout(torch.mm, *halves, expected, 0.01)
    if a.dtype == b.dtype == np.int8:
        if machine.has("avx512_vnni"):  # on AVX2 it is 60 times slower than ONNX Runtime's product
            others["`torch._int_mm`"] = in_best_layout(
                torch._int_mm, *map(torch.from_numpy, (a, b)), expected, 1e-6
            )
        others[peers.ORT_INT8] = peers.ort_product(a, b)
    return Workload(name, partial(kernels.dot, *ours), others)


def packed_product():
    m, n, k = 2048, 2048, 4096
    a, b = sign(normal(m, k)), sign(normal(n, k)[::-1])
    a_bytes, b_packed = np.packbits(a > 0, axis=1), numkong.hammings_pack(np.packbits(b > 0, axis=1))
    threads = kernels.info()["threads"]
    pool, distances = ThreadPoolExecutor(threads), numkong.zeros((m, n), dtype="uint32")

    def rows(i):  # NumKong leaves threading to its caller
        span = {"start_row": m * i // threads, "end_row": m * (i + 1) // threads}
        numkong.hammings_packed(a_bytes, b_packed, out=distances, **span)

    def hamming():
        list(pool.map(rows, range(threads)))

    bits = kernels.pack(a), kernels.pack(b)
    workload = race("bits × bits, 2048×2048×4096", bits, a.astype(np.int8), b.astype(np.int8), 0)
    hamming()
    check(k - 2.0 * np.asarray(distances), workload.ours(), 0)
    workload.peers["NumKong"] = hamming
    return workload


def square_products(n=2048):
    real, signs = normal(n, n), sign(normal(n, n)[::-1])
    a, b = np.random.default_rng(0).integers(-128, 128, (2, n, n), np.int8)
    codes, bits = kernels.IntMatrix(a), kernels.pack(signs)
    yield race(f"int8 × int8, {n}³", (codes, kernels.IntMatrix(b)), a, b)
    yield race(f"int8 × bits, {n}³", (codes, bits), a, signs.astype(np.int8), 0)
    yield race(f"real × bits, {n}³", (real, bits), real, signs, 1e-4)


def bgemm(name, a, b):
    check(F.bgemm(a, b).array, sign(a) @ sign(b), 0)
    others = numpy_peer(a, b)
    if peers.has_bfloat16():
        others[peers.BFLOAT16] = partial(peers.autocast(torch.matmul), *map(torch.from_numpy, (a, b)))
        check(others[peers.BFLOAT16]().float(), a @ b, 0.01)
    return Workload(f"`F.bgemm` from floats, {name}", lambda: F.bgemm(a, b), others)


def ordered_product():
    a, b, ordered = normal(1024, 1024), normal(1024, 1024)[::-1].copy(), Precision(accumulate="ordered")
    check(F.matmul(a, b, precision=ordered).array, a @ b)
    return Workload("ordered matmul, 1024³", lambda: F.matmul(a, b, precision=ordered), numpy_peer(a, b))


def workloads():
    yield packed_product()
    yield from square_products()
    yield bgemm("1024³", normal(1024, 1024), normal(1024, 1024)[::-1].copy())
    yield bgemm("96 heads of 128×64×128", normal(96, 128, 64), normal(96, 64, 128))
    yield ordered_product()
