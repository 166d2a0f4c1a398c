"""Small convolutional networks of ragged shapes, drawn from a seed."""

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L


class Block(minilow.Chain):
    """A convolution with what may follow it, alone or beside a shortcut."""

    def __init__(self, rng, channels, size):
        def pick(*options):
            return options[rng.integers(len(options))]

        self.join = pick(None, None, "add", "add", "subtract", "concat")
        self.activation = pick(F.relu, F.relu, F.leaky_relu, F.identity, F.clipped_relu)
        self.pooling = pick(None, None, None, F.max_pooling_2d, F.average_pooling_2d) if size >= 6 else None
        self.window = pick((2, 2, 0), (3, 2, 1), (2, 1, 0))
        groups = pick(1, 1, 1, channels, 2 - channels % 2)
        outputs = groups * pick(1, 1, 2) if groups == channels else groups * pick(1, 3, 4, 8, 9)
        outputs = channels if self.join in ("add", "subtract") else outputs
        ksize, dilate = pick(1, 1, 3, 3, 5), pick(1, 1, 1, 2)
        stride, pad = 1, ksize // 2 * dilate
        if not self.join:
            stride = pick(1, 2, 3) if size >= 9 else 1
            pad = pick(0, pad, pad + 1) if size > 2 * pad + 5 else pad
        conv = L.Convolution2D(channels, outputs, ksize, stride, pad, dilate=dilate, groups=groups)
        norm = L.BatchNormalization(outputs, decay=0)
        norm.gamma.array[:] = rng.choice([-1, 1, 1], outputs) * rng.uniform(0.5, 1.5, outputs)
        norm.beta.array[:] = rng.normal(0.2, 0.3, outputs)
        super().__init__(conv=conv, norm=norm)

    def forward(self, x):
        h = self.norm(self.conv(x))
        if self.join == "concat":
            h = F.concat([x, h])
        elif self.join:
            h = h + x if self.join == "add" else x - h
        h = self.activation(h)
        return self.pooling(h, *self.window) if self.pooling else h


def averaged(x):
    return F.mean(x, (2, 3))


def random_network(seed, samples=24):
    """Return a float model whose norms have their statistics, and bytes for its input."""
    rng = np.random.default_rng(seed)
    minilow.random.seed(seed)
    x = rng.integers(256, size=(samples, rng.integers(1, 5), *rng.integers(7, 15, 2)), dtype=np.uint8)
    model = minilow.Sequential(lambda x: F.cast(x, np.float32) / 127.5 - 1)
    for _ in range(rng.integers(1, 5)):
        h = model(x)
        model.append(Block(rng, h.shape[1], min(h.shape[2:])))
    head = [L.Linear(None, int(rng.integers(1, 20))), F.relu, L.Linear(None, 5)]
    model.extend([averaged, *head] if rng.random() < 0.5 else head)
    model(x)
    return model, x
