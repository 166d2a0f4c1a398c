"""The kernels alone, against NumPy's float32 matrix product and NumKong's Hamming distances."""

from concurrent.futures import ThreadPoolExecutor

import numkong
import numpy as np

import minilow.functions as F
from benchmarks.common import Workload, check, normal, sign
from minilow import Precision, kernels


def packed_product():
    m, n, k = 2048, 2048, 4096
    a, b = sign(normal(m, k)), sign(normal(n, k)[::-1])
    a_bits, b_bits = kernels.pack(a), kernels.pack(b)
    a_bytes, b_packed = np.packbits(a > 0, axis=1), numkong.hammings_pack(np.packbits(b > 0, axis=1))
    threads = kernels.info()["threads"]
    pool, distances = ThreadPoolExecutor(threads), numkong.zeros((m, n), dtype="uint32")

    def rows(i):  # NumKong leaves threading to its caller
        span = {"start_row": m * i // threads, "end_row": m * (i + 1) // threads}
        numkong.hammings_packed(a_bytes, b_packed, out=distances, **span)

    def hamming():
        list(pool.map(rows, range(threads)))

    hamming()
    check(kernels.dot(a_bits, b_bits), a @ b.T, 0)
    check(k - 2.0 * np.asarray(distances), a @ b.T, 0)
    peers = {"NumPy float32": (lambda: a @ b.T, 12), "NumKong": (hamming, 2)}
    return Workload("bits × bits, 2048×2048×4096", lambda: kernels.dot(a_bits, b_bits), peers)


def real_product():
    a, b = normal(2048, 2048), sign(normal(2048, 2048)[::-1])
    bits = kernels.pack(b)
    check(kernels.dot(a, bits), a @ b.T)
    return Workload(
        "real × bits, 2048³", lambda: kernels.dot(a, bits), {"NumPy float32": (lambda: a @ b.T, 3)}
    )


def bgemm(name, a, b, target):
    check(F.bgemm(a, b).array, sign(a) @ sign(b), 0)
    return Workload(
        f"`F.bgemm` from floats, {name}", lambda: F.bgemm(a, b), {"NumPy float32": (lambda: a @ b, target)}
    )


def ordered_product():
    a, b, ordered = normal(1024, 1024), normal(1024, 1024)[::-1].copy(), Precision(accumulate="ordered")
    check(F.matmul(a, b, precision=ordered).array, a @ b)
    peers = {"NumPy float32": (lambda: a @ b, 0.5)}
    return Workload("ordered matmul, 1024³", lambda: F.matmul(a, b, precision=ordered), peers)


def workloads():
    yield packed_product()
    yield real_product()
    yield bgemm("1024³", normal(1024, 1024), normal(1024, 1024)[::-1].copy(), 5)
    yield bgemm("96 heads of 128×64×128", normal(96, 128, 64), normal(96, 64, 128), 2)
    yield ordered_product()
