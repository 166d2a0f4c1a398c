"""What a fresh process takes to load frozen Bi-Real-18 and run one image, beside ONNX Runtime's float32."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def measured(library, path):
    """Return the medians of what `main` prints."""
    command = [sys.executable, "-m", "benchmarks.loading", library, path]
    runs = (subprocess.run(command, check=True, capture_output=True).stdout.split() for _ in range(5))
    return [statistics.median(map(float, column)) for column in zip(*runs)]


def rows():
    """Yield (name, measured) for the table. It needs Linux."""
    from benchmarks import runtime
    from benchmarks.common import normal
    from minilow import inference

    make, peer, shape = runtime.MODELS["Bi-Real-18"]
    with tempfile.TemporaryDirectory() as folder:
        x, paths = normal(2, *shape), (Path(folder, "model.npz"), Path(folder, "peer.onnx"))
        inference.freeze(make(x), x).save(paths[0])
        runtime.exported(peer(), x, paths[1])
        (load, first, ours), (_, _, theirs) = measured("minilow", paths[0]), measured("onnxruntime", paths[1])
    yield (
        "frozen Bi-Real-18: loading; the first call, which plans",
        f"{1e3 * load:.0f} ms; {1e3 * first:.0f} ms",
    )
    sizes = f"{ours / 1e3:.0f} MB against {theirs / 1e3:.0f} MB"
    yield (
        "frozen Bi-Real-18: peak memory, as a share of ONNX Runtime float32's",
        f"{ours / theirs:.2f} ({sizes})",
    )


def kilobytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(library, path):
    """Print the seconds of loading and of the first call, and by how many kB both raise the resident size."""
    if library == "minilow":
        from minilow.inference import load
    else:
        import onnxruntime  # noqa: F401

        from benchmarks.peers import session as load
    x = np.ones((1, 3, 224, 224), np.float32)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = kilobytes("VmRSS"), time.perf_counter()
    run = load(path)
    loaded = time.perf_counter()
    run(x)
    called = time.perf_counter()
    for _ in range(3):
        run(x)
    print(loaded - start, called - loaded, kilobytes("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
