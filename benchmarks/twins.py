"""Binary layers against minilow's own float layers of the same shape, to find cliffs."""

import numpy as np

import minilow
import minilow.links as L
from benchmarks.common import Workload, normal

# (batch, inputs, outputs)
DENSE = [(1, 256, 256), (1, 1024, 1024), (1, 4097, 4099), (8, 256, 256), (33, 257, 259), (256, 256, 256)]
DENSE += [(7, 256, 10007), (64, 10007, 256), (2560, 1024, 1024)]
# (batch, inputs, outputs, image size, kernel size, stride)
CONVOLUTIONS = [
    (1, 256, 256, 1, 1, 1),
    (1, 256, 256, 7, 1, 1),
    (1, 256, 256, 3, 3, 1),
    (1, 512, 512, 7, 3, 1),
]
CONVOLUTIONS += [(3, 257, 259, 13, 3, 2), (32, 256, 256, 14, 1, 1), (16, 256, 256, 14, 3, 1)]


def passes(layer, x):
    """Return a call for evaluation, and one for forward and backward."""
    g = np.ones_like(layer(x).array)

    def evaluate():
        with minilow.no_backprop_mode():
            layer(x)

    def train():
        layer.cleargrads()
        y = layer(minilow.Variable(x))
        y.grad = g
        y.backward()

    return {"forward": evaluate, "forward and backward": train}


def race(name, binary, twin, x):
    for (kind, ours), theirs in zip(passes(binary, x).items(), passes(twin, x).values()):
        yield Workload(f"{name}, {kind}", ours, {"float layer": theirs})


def workloads():
    for batch, *sizes in DENSE:
        name = f"BinaryLinear {sizes[0]}→{sizes[1]}, batch {batch}"
        yield from race(name, L.BinaryLinear(*sizes), L.Linear(*sizes, nobias=True), normal(batch, sizes[0]))
    for batch, inputs, outputs, size, k, stride in CONVOLUTIONS:
        name = f"BinaryConvolution2D {inputs}→{outputs}, {k}×{k}/{stride} on {size}×{size}, batch {batch}"
        arguments = inputs, outputs, k, stride, k // 2, True
        x = normal(batch, inputs, size, size)
        yield from race(name, L.BinaryConvolution2D(*arguments), L.Convolution2D(*arguments), x)
