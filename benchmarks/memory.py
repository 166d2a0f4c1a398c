"""Peak memory of training steps, and how time and memory grow with the batch and with the image."""

import ctypes
import gc
import itertools
import platform
import re
import resource
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import torch

import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from benchmarks import loading, networks, steps
from benchmarks.common import measure, normal, ratio
from benchmarks.operations import our_pass, torch_pass
from minilow import Precision, Sequential, clear_cache, inference

SIDE, SMALL_SIDE = 2048, 648  # ten times the pixels
CONVOLUTIONS = {
    "float convolution": {},
    "binary weights": {"precision": Precision(weight=Q.Sign())},
    "binary convolution": {"precision": Precision.binary()},
    "grouped convolution": {"groups": 3},
    "ordered convolution": {"precision": Precision(accumulate="ordered")},
}
POOLINGS = {
    "max pooling": (F.max_pooling_2d, torch.nn.functional.max_pool2d),
    "average pooling": (F.average_pooling_2d, torch.nn.functional.avg_pool2d),
}
PASSES = ("forward", "forward and backward", "frozen")


def image_call(library, name, passes, side, normal):
    """Return a call on one image of 3 channels: a 3×3 convolution to 12, or a 2×2 pooling."""
    x = normal(1, 3, side, side)
    if name in POOLINGS:
        ours, theirs = (
            partial(pool, **{key: 2}) for pool, key in zip(POOLINGS[name], ("ksize", "kernel_size"))
        )
        arrays, layer, shape = [x], ours, (1, 3, side // 2, side // 2)
    else:
        options = CONVOLUTIONS[name]
        groups = options.get("groups", 1)
        arrays, shape = [x, normal(12, 3 // groups, 3, 3)], (1, 12, side, side)
        ours = partial(F.convolution_2d, pad=1, **options)
        theirs = partial(torch.nn.functional.conv2d, padding=1, groups=groups)
        layer = L.Convolution2D(3, 12, 3, pad=1, nobias=True, initialW=arrays[1], **options)
    g = normal(*shape) if passes == "forward and backward" else None
    if library == "torch":
        return torch_pass(theirs, arrays, g)
    if passes == "frozen":
        return partial(inference.freeze(Sequential(layer), x), x)
    return our_pass(ours, arrays, g)


def call_memory(call):
    """Return by how many MB one call raises the resident size, on Linux with glibc."""

    def kilobytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    call()  # loads code and starts threads
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that are free but resident
    clear_cache()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = kilobytes("VmRSS")
    call()
    return (kilobytes("VmHWM") - before) * 1024 / 1e6


def image_rows():
    data = cache(normal)  # drawing it takes longer than most calls
    for name, passes in itertools.product((*CONVOLUTIONS, *POOLINGS), PASSES):
        calls = [image_call("minilow", name, passes, side, data) for side in (SMALL_SIDE, SIDE)]
        small, large, theirs = map(call_memory, (*calls, image_call("torch", name, passes, SIDE, data)))
        slower = ratio(*measure(calls, rounds=5, burst=0.05)[::-1])
        measured = f"{large:.0f} MB against {theirs:.0f} MB; {large / small:.1f}×; {slower:.1f}×"
        yield f"{name}, {passes}", measured


def peak_so_far():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_fresh_process(*arguments):
    """Return the numbers that `main` prints."""
    # Linux hands a process's peak on through exec, so a small shell stands between.
    command = ["sh", "-c", '"$0" -m benchmarks.memory "$@"; exit $?', sys.executable, *map(str, arguments)]
    return [int(n) for n in subprocess.run(command, check=True, capture_output=True).stdout.split()]


def share(ours, theirs):
    return f"{ours / theirs:.2f} ({ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB)"


def rows():
    """Yield (name, measured) for the table."""
    runs = ("minilow", "CNN", 1), ("minilow", "CNN", 10), ("torch", "CNN", 1)
    (ours, _), (tenfold, _), (theirs, _) = (in_fresh_process(*run) for run in runs)
    yield "CNN: peak memory, as a share of PyTorch float32's", share(ours, theirs)
    yield "CNN: peak memory at ten times the batch", f"{tenfold / ours:.1f}×"
    small, large = measure(
        [steps.our_step(steps.network("CNN"), *steps.batch("CNN", n)) for n in (1, 10)], rounds=5, burst=0.3
    )
    yield "CNN: time at ten times the batch", f"{ratio(large, small):.1f}×"
    for name in ("Bi-Real-18", "MobileNetV2 in int8"):
        ours, theirs = (in_fresh_process(library, name, 1) for library in ("minilow", "torch"))
        yield f"{name}: peak memory, as a share of PyTorch float32's", share(ours[0], theirs[0])
        yield f"{name}: the same with the weights and Adam's state", share(ours[1], theirs[1])
    if platform.libc_ver()[0] == "glibc":
        yield from loading.rows()
        yield ("**One 3×2048×2048 image**", "peak against PyTorch's; memory and time at ten times the pixels")
        yield from image_rows()


def main(library, name, times):
    """Print by how much three steps raise the peak: from a model that has run, and from none."""
    make, empty = steps.our_step if library == "minilow" else steps.torch_step, peak_so_far()
    if name == "CNN":
        model, (x, t) = steps.network(name), steps.batch(name, int(times))
        model = model if library == "minilow" else steps.torch_twin(model, quantized=False)
    else:
        model = networks.NETWORKS[name][0](8) if library == "minilow" else networks.peer(name)
        x, t = networks.batch(name, int(times))
    make(model, x[:2], t[:2])()  # loads code and starts threads, which are not the step's memory
    step, before = make(model, x, t), peak_so_far()
    for _ in range(3):
        step()
    print(peak_so_far() - before, peak_so_far() - empty)


if __name__ == "__main__":
    main(*sys.argv[1:])
