"""Count the instructions of exported C on Cortex-M cores under emulation, beside CMSIS-NN's.

It needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and qemu-system-arm.
"""

import argparse
import re
import runpy
import tempfile
from pathlib import Path

import numpy as np

import minilow
import minilow.functions as F
from benchmarks import cmsis_nn, cortex_m, page
from benchmarks.cortex_m import CORES
from minilow import datasets, inference

ROOT = Path(__file__).parents[1]
SAMPLES = 3  # on each core
MOST_STEPS = 2  # between CMSIS-NN and LiteRT, which round twice and once


def ours(frozen, x):
    """Return the usage on each core, where the results must be the frozen model's."""
    with tempfile.TemporaryDirectory() as folder:
        inference.export_c(frozen, x, folder, "net")
        expected = frozen(x).reshape(len(x), -1)
        usages = [cortex_m.measure(folder, core, x, expected.dtype) for core in CORES]
    for usage in usages:
        np.testing.assert_array_equal(usage.outputs, expected)
    return usages


def theirs(path, x, libraries):
    peer = cmsis_nn.Peer(path)
    with tempfile.TemporaryDirectory() as folder:
        peer.write(Path(folder))
        usages = [cortex_m.measure(folder, core, x, np.int8, libraries[core]) for core in CORES]
    for usage in usages:
        np.testing.assert_allclose(usage.outputs.astype(int), peer.expected(x), atol=MOST_STEPS)
    return usages


def row(name, *contenders):
    def cell(figure):
        return " / ".join(f"{figure(usages):.3g}" for usages in contenders)

    counts = [cell(lambda usages, i=i: usages[i].instructions / 1e6) for i in range(len(CORES))]
    ram, flash = cell(lambda usages: usages[0].ram / 1e3), cell(lambda usages: usages[0].flash / 1e3)
    return page.row(name, *counts, ram, flash)


def binary_cnn(steps=20):
    """That of examples/mnist_bnn.py, after a few steps of training, and bytes for it."""
    example = runpy.run_path(str(ROOT / "examples/mnist_bnn.py"))
    minilow.random.seed(0)
    model = example["cnn"]()
    optimizer = minilow.optimizers.Adam(3e-3).setup(model)
    train, _ = datasets.get_mnist_sample(ndim=3)
    x, t = minilow.iterators.concat_examples(train[:100])
    for _ in range(steps):
        optimizer.update(lambda: F.softmax_cross_entropy(model(2 * x - 1), t))
    pixels = np.rint(255 * x[:SAMPLES]).astype(np.uint8)
    whole = minilow.Sequential(lambda x: F.cast(x, np.float32) / 127.5 - 1, model)
    return inference.freeze(whole, pixels), pixels


def table(checkout, paths):
    yield from page.header("model", *CORES, "RAM, kB", "flash, kB")
    with tempfile.TemporaryDirectory() as folder:
        libraries = {core: cmsis_nn.library(checkout, core, Path(folder, core)) for core in CORES}
        for path in paths:
            model = minilow.import_model(path)
            frozen = model.freeze()
            noise = np.random.default_rng(0).normal(0, 30, (32, *frozen.input_shapes[0]))
            x = noise.clip(-128, 127).astype(np.int8)
            yield row(f"`{path.name}`", ours(frozen, x[:SAMPLES]), theirs(path, x[:SAMPLES], libraries))
            narrow = minilow.quantize(model, [x], weight_bits=4).freeze()
            yield row("with 4-bit weights", ours(narrow, x[:SAMPLES]))
    yield row("the binary CNN of `mnist_bnn.py`", ours(*binary_cnn()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", help="of github.com/ARM-software/CMSIS-NN")
    parser.add_argument("models", nargs="+", type=Path, help="int8 .tflite files, such as MLPerf Tiny's")
    parser.add_argument("--write", action="store_true", help="rewrite the table of docs/hardware.md")
    args = parser.parse_args()
    print("Millions of instructions under emulation, which are not cycles; minilow / CMSIS-NN\n")
    lines = []
    for line in table(args.checkout, args.models):
        lines.append(line + "\n")
        print(line, flush=True)
    if args.write:
        path = ROOT / "docs/hardware.md"
        text = re.sub(r"\| model \| M4 .*\n(\|.*\n)*", "".join(lines), path.read_text(encoding="utf-8"))
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
