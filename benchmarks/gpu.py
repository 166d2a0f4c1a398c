"""Time minilow on a GPU: the binary GEMM against cuBLAS, and an MLP step and the binarisers against PyTorch.

    python -m benchmarks.gpu [--tiny] [gemm] [mlp] [binarizers]

Contenders run alternately in one process, after a check that their results agree. Times are medians.
It needs only CuPy; without a PyTorch that sees the GPU, minilow's own times are still given.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import minilow
from minilow import cuda, kernels, optimizers
from minilow import functions as F
from minilow import links as L
from minilow import quantizers as Q
from minilow.kernels import gpu

TORCH_DEVICE = "cuda"


class Sizes(NamedTuple):
    gemms: tuple[int, ...]
    layers: tuple[int, ...]
    batch: int
    images: tuple[tuple[int, ...], ...]
    rounds: int
    calls: int  # in each round


FULL = Sizes(
    (1024, 4096, 8192), (784, 1024, 1024, 1024, 10), 256, ((1, 96, 112, 112), (128, 96, 112, 112)), 9, 20
)
TINY = Sizes((64,), (20, 32, 32, 10), 8, ((2, 3, 4, 4),), 1, 1)


def race(title: str, contenders: dict[str, Callable[[], Any]], sizes: Sizes, operations: float = 0) -> None:
    """Print each contender's median time, and how many times as fast the first one is."""
    wait = cuda.load_cupy().cuda.runtime.deviceSynchronize
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + sizes.rounds):  # the first round compiles and warms up
        for name, call in contenders.items():
            wait()
            start = time.perf_counter()
            for _ in range(sizes.calls):
                call()
            wait()
            times[name].append((time.perf_counter() - start) / sizes.calls)
    medians = [statistics.median(rounds[1:]) for rounds in times.values()]
    print(title)
    for name, seconds in zip(contenders, medians):
        rate = f"{operations / seconds / 1e12:9.1f} TOPS" if operations else ""
        ratio = f"   minilow is {seconds / medians[0]:.2f}x as fast" if not name.startswith("minilow") else ""
        print(f"  {name:24}{seconds * 1e3:10.3f} ms{rate}{ratio}")


@functools.cache
def load_torch() -> Any:
    try:
        import torch
    except ImportError:
        print("PyTorch is not installed, so there is no comparison with it.")
        return None
    if TORCH_DEVICE == "cuda" and not torch.cuda.is_available():
        print("This PyTorch cannot use the GPU, so there is no comparison with it.")
        return None
    return torch


def cublas_int8(a: Any, b: Any) -> Any:
    """Return a·bᵀ in int32. CuPy's own integer product does not use cuBLAS."""
    from cupy_backends.cuda.libs import cublas

    cupy, (m, k), n = cuda.load_cupy(), a.shape, len(b)
    int8, int32 = cupy.cuda.runtime.CUDA_R_8I, 10  # CuPy has no name for CUDA_R_32I
    out, one, zero = cupy.empty((m, n), np.int32), np.ones(1, np.int32), np.zeros(1, np.int32)
    # cuBLAS is column-major, so it is asked for the transpose, b·aᵀ.
    shape = (cupy.cuda.Device().cublas_handle, cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, n, m, k)
    inputs = (one.ctypes.data, b.data.ptr, int8, k, a.data.ptr, int8, k)
    output = (zero.ctypes.data, out.data.ptr, int32, n)
    cublas.gemmEx(*shape, *inputs, *output, cublas.CUBLAS_COMPUTE_32I, cublas.CUBLAS_GEMM_DEFAULT)
    return out


def gemm(sizes: Sizes) -> None:
    for n in sizes.gemms:
        signs = 2 * np.random.default_rng(0).integers(0, 2, (2, n, n), np.int8) - 1
        a8, b8 = cuda.to_gpu(signs)
        a16, b16, a32, b32 = (x.astype(dtype) for dtype in (np.float16, np.float32) for x in (a8, b8))
        contenders = {
            "minilow": functools.partial(kernels.dot, kernels.pack(a32), kernels.pack(b32)),
            "minilow, with packing": lambda a=a32, b=b32: kernels.dot(kernels.pack(a), kernels.pack(b)),
            "cuBLAS float16": lambda a=a16, b=b16: a @ b.T,
            "cuBLAS int8": functools.partial(cublas_int8, a8, b8),
        }
        expected = a32 @ b32.T  # exact, and small enough to be exact in float16 too
        for name, call in contenders.items():
            if not (call() == expected).all():
                raise SystemExit(f"{name} gave a wrong product at size {n}")
        race(f"GEMM {n} x {n} x {n}", contenders, sizes, 2 * n**3)


def mlp(sizes: Sizes) -> None:
    rng, pairs = np.random.default_rng(0), list(zip(sizes.layers, sizes.layers[1:]))
    x = rng.uniform(-1, 1, (sizes.batch, sizes.layers[0])).astype(np.float32)
    t = rng.integers(0, sizes.layers[-1], sizes.batch, np.int32)
    layers = []
    for index, (inputs, outputs) in enumerate(pairs):
        layers += [L.BinaryLinear(inputs, outputs, binarize_input=index > 0), L.BatchNormalization(outputs)]
    model, batch = minilow.Sequential(*layers).to_gpu(), cuda.to_gpu((x, t))
    optimizer = optimizers.Adam().setup(model)
    contenders = {
        "minilow": lambda: optimizer.update(lambda: F.softmax_cross_entropy(model(batch[0]), batch[1]))
    }
    if torch := load_torch():
        nn, modules = torch.nn, []
        for inputs, outputs in pairs:
            modules += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
        peer = nn.Sequential(*modules[:-1]).to(TORCH_DEVICE)
        adam = torch.optim.Adam(peer.parameters(), fused=True)
        images, labels = torch.from_numpy(x).to(TORCH_DEVICE), torch.from_numpy(t).long().to(TORCH_DEVICE)

        def step() -> None:
            adam.zero_grad()
            nn.functional.cross_entropy(peer(images), labels).backward()
            adam.step()

        contenders["PyTorch float32"] = step
    race(f"MLP step, {'-'.join(map(str, sizes.layers))}, batch {sizes.batch}", contenders, sizes)


def binarizers(sizes: Sizes) -> None:
    for shape in sizes.images:
        rng = np.random.default_rng(0)
        x, threshold = rng.standard_normal(shape, np.float32), rng.random((1, shape[1], 1, 1), np.float32)
        arrays = x, np.float32([1.5]), threshold
        ours = {
            "XNOR": lambda x, s, t: Q.XNOR()(x),
            "DoReFa": lambda x, s, t: Q.DoReFa()(x),
            "activation": F.binarize_activation,
        }
        formulas = {
            "XNOR": lambda x, s, t: x.abs().mean((1, 2, 3), keepdim=True) * ((x > 0).float() * 2 - 1),
            "DoReFa": lambda x, s, t: x.abs().mean() * ((x > 0).float() * 2 - 1),
            "activation": lambda x, s, t: (x > t * s).float() * s,
        }
        moved, torch = cuda.to_gpu(arrays), load_torch()
        tensors = [torch.from_numpy(array).to(TORCH_DEVICE) for array in arrays] if torch else []
        for name, function in ours.items():
            contenders = {"minilow": functools.partial(function, *moved)}
            if torch:
                contenders["PyTorch"] = functools.partial(formulas[name], *tensors)
                got, expected = function(*moved).array[-1].get(), formulas[name](*tensors)[-1].cpu().numpy()
                np.testing.assert_allclose(got, expected, rtol=1e-4)
            race(f"{name} binariser, {' x '.join(map(str, shape))}", contenders, sizes)


def main(argv: list[str] | None = None) -> None:
    parts = {part.__name__: part for part in (gemm, mlp, binarizers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default, all")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs; the times mean nothing")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"parts must be among {', '.join(parts)}, got {', '.join(sorted(unknown))}")
    try:
        print(gpu.describe())
    except (ImportError, RuntimeError, ValueError) as error:
        raise SystemExit(str(error)) from None
    for name in arguments.parts or parts:
        parts[name](TINY if arguments.tiny else FULL)


if __name__ == "__main__":
    main()
