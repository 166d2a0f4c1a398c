"""Time minilow on a GPU: the binary GEMM against cuBLAS, and an MLP step and the binarisers against PyTorch.

    python -m benchmarks.gpu [--tiny] [gemm] [mlp] [binarizers]

Contenders run alternately in one process, after a check that their results agree. Times are medians.
It needs only CuPy; without a PyTorch that sees the GPU, minilow's own times are still given.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import steps
from benchmarks.common import check, measure, normal, ratio
from examples import mnist_bnn
from minilow import cuda, kernels
from minilow import functions as F
from minilow import quantizers as Q
from minilow.kernels import gpu

TORCH_DEVICE = "cuda"


class Sizes(NamedTuple):
    gemms: tuple[int, ...]
    units: int
    batch: int
    images: tuple[tuple[int, ...], ...]
    rounds: int
    calls: int  # between two waits for the GPU
    burst: float


FULL = Sizes((1024, 4096, 8192), 1024, 256, ((1, 96, 112, 112), (128, 96, 112, 112)), 9, 20, 0.12)
TINY = Sizes((64,), 32, 8, ((2, 3, 4, 4),), 1, 1, 0)


def race(title: str, contenders: dict[str, Callable[[], Any]], sizes: Sizes, operations: float = 0) -> None:
    """Print each contender's median time, and how many times as fast the first one is."""
    wait = cuda.load_cupy().cuda.runtime.deviceSynchronize

    def finished(call: Callable[[], Any]) -> None:
        for _ in range(sizes.calls):
            call()
        wait()

    calls = [functools.partial(finished, call) for call in contenders.values()]
    times = measure(calls, sizes.rounds, sizes.burst) / sizes.calls
    print(title)
    for name, rounds in zip(contenders, times):
        seconds = np.median(rounds)
        rate = f"{operations / seconds / 1e12:9.1f} TOPS" if operations else ""
        lead = "" if name.startswith("minilow") else f"   minilow is {ratio(rounds, times[0]):.2f}x as fast"
        print(f"  {name:24}{seconds * 1e3:10.3f} ms{rate}{lead}")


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
    model, batch = mnist_bnn.mlp(sizes.units), [array[: sizes.batch] for array in steps.batch("MLP")]
    peers = {}
    if torch := load_torch():
        twin = steps.torch_twin(model, quantized=False).to(TORCH_DEVICE)
        adam = torch.optim.Adam(twin.parameters(), lr=3e-3, fused=True)
        x, t = (torch.from_numpy(array).to(TORCH_DEVICE) for array in (batch[0], batch[1].astype(np.int64)))

        def step() -> None:
            adam.zero_grad()
            torch.nn.functional.cross_entropy(twin(x), t).backward()
            adam.step()

        peers["PyTorch float32"] = step
    ours = steps.our_step(model.to_gpu(), *cuda.to_gpu(batch))
    race(f"MLP step, {sizes.units} units, batch {sizes.batch}", {"minilow": ours, **peers}, sizes)


def binarizers(sizes: Sizes) -> None:
    if torch := load_torch():
        from benchmarks import operations
    functions = {
        "XNOR": (lambda x, s, t: Q.XNOR()(x), lambda x, s, t: operations.scaled_signs(x, (1, 2, 3))),
        "DoReFa": (lambda x, s, t: Q.DoReFa()(x), lambda x, s, t: operations.scaled_signs(x, (0, 1, 2, 3))),
        "activation": (F.binarize_activation, lambda x, s, t: operations.TorchBinarizer.apply(x, s, t)),
    }
    for shape in sizes.images:
        arrays = normal(*shape), np.float32([1.5]), abs(normal(1, shape[1], 1, 1)) / 3
        moved = cuda.to_gpu(arrays)
        tensors = [torch.from_numpy(array).to(TORCH_DEVICE) for array in arrays] if torch else []
        for name, (ours, theirs) in functions.items():
            contenders = {"minilow": functools.partial(ours, *moved)}
            if torch:
                contenders["PyTorch"] = functools.partial(theirs, *tensors)
                check(ours(*moved).array[-1].get(), theirs(*tensors)[-1].cpu())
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
