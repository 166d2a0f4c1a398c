"""Graphs of any operations that C supports, drawn from a seed. Any value may be read again later."""

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision


class RandomGraph(minilow.ChainList):
    """`steps` holds functions, each with the places of its arguments among the values so far.

    `x` has samples, extreme ones among them. With `rounds=False` nothing has a quantiser.
    """

    def __init__(self, seed, rounds=True):
        super().__init__()
        self.rounds = rounds
        minilow.random.seed(seed)
        self.rng = np.random.default_rng(seed)
        self.steps = []
        self.x = self.samples()
        self.values = [self.x]
        self.start()
        for _ in range(self.rng.integers(3, 14)):
            if self.rng.random() < 0.15:
                self.at = self.rng.integers(self.first, len(self.values))
            common = [self.convolution] * 4 + [self.joined] * 4 + [self.rounded] * 2
            rare = self.norm, self.activation, self.curved, self.arithmetic, self.pooled, self.moved
            self.pick(*common, *rare)()
        if not any(isinstance(link, L.Convolution2D) for link in self):
            self.convolution()
        self.end()
        del self.values, self.rng

    def forward(self, x):
        values = [x]
        for function, places in self.steps:
            values.append(function(*(values[place] for place in places)))
        return values[self.at]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def pair(self, *options):
        return self.pick(*options), self.pick(*options)

    @property
    def shape(self):
        return self.values[self.at].shape[1:]

    def add(self, function, *others):
        """Apply a function to the value `at`, which then moves on to the result, unless that is constant."""
        places = self.at, *others
        result = function(*(self.values[place] for place in places))
        if np.ptp(result.array.astype(float)) == 0:
            return
        self.values.append(result)
        if isinstance(function, minilow.Link):
            self.append(function)
        self.steps.append((function, places))
        self.at = len(self.steps)

    def samples(self):
        shape = 24, self.pick(1, 2, 3, 4, 8), self.pick(1, 4, 7, 9, 12), self.pick(3, 4, 8, 11)
        x = self.rng.integers(256, size=shape)
        x[0] = 0
        x[1] = 255
        x[2] = 255 * (x[2] > 127)
        return self.pick(x.astype(np.uint8), (x - 128).astype(np.int8), x.astype(np.float32))

    def start(self):
        self.at = 0
        divisor, shift = self.pick((128, 0), (128, 0.5), (255, 0), (127.5, 0.3))
        self.add(lambda x: F.cast(x, np.float32) / divisor - shift)
        if self.pick(False, False, True):
            self.add(lambda x: F.transpose(x, (0, 3, 1, 2)))
        self.first = self.at

    def end(self):
        for place in range(self.first + 1, len(self.steps)):
            is_unread = not any(place in places for _, places in self.steps)
            if is_unread and self.values[place].shape == self.values[self.at].shape:
                self.add(F.add, place)
        ending = self.pick("dense", "dense", "mean", "maximum", "channels last", "image")
        if ending in ("mean", "maximum"):
            self.rounded()
            self.add(lambda x: (F.mean if ending == "mean" else F.max)(x, (2, 3)))
        if ending == "channels last":
            self.add(lambda x: F.transpose(x, (0, 2, 3, 1)))
        elif ending != "image":
            self.add(L.Linear(None, self.pick(1, 5, 8), precision=self.precision()))
        if self.pick(False, False, True):
            self.rounded()
        if dtype := self.pick(None, None, np.int8, np.uint8):
            limits = np.iinfo(dtype)
            self.add(lambda x: F.cast(F.clip(x * 40 + 3, float(limits.min), float(limits.max)), dtype))

    def quantizer(self):
        bits = self.pick(2, 3, 4, 8, 8)
        rounding = self.pick("rne", "rne", "down", "up", "rtz", "rnaz")
        return self.pick(
            Q.Fixed(bits, bits - 2, rounding=rounding),
            Q.Fixed(bits, bits - 1, signed=False),
            Q.LearnedInteger(bits),
            Q.LearnedInteger(bits, power_of_two=True),
            Q.LearnedInteger(bits, asymmetric=True),
            Q.LearnedInteger(bits, asymmetric=True, rounds_first=True),
            self.pick(Q.DoReFaActivation(bits), Q.DoReFaActivation(1), Q.Sign(), Q.Sign(), Q.Step()),
        )

    def precision(self):
        if not self.rounds:
            return None
        bits = self.pick(2, 4, 5, 8)
        weight = self.pick(
            Q.Fixed(bits, bits - 1),
            Q.LearnedInteger(bits, "channel"),
            Q.LearnedInteger(bits, "channel", asymmetric=True),
            self.pick(Q.Sign(), Q.XNOR(), Q.Ternary(), Q.DoReFa(bits)),
        )
        return self.pick(*[Precision(self.quantizer(), weight)] * 5, Precision.binary())

    def convolution(self):
        channels, *size = self.shape
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        outputs = self.pick(channels, channels, groups * self.pick(1, 2, 3, 4))
        if groups == 1:
            outputs = self.pick(outputs, outputs, outputs, 16, 33)
        ksize, dilate = np.array(self.pair(1, 3, 3, 5)), np.array(self.pair(1, 1, 1, 2))
        stride, pad = 1, ksize // 2 * dilate
        if self.pick(False, True):
            ksize, stride = np.array(self.pair(1, 2, 3, 4)), self.pair(1, 1, 2, 3)
            pad = np.maximum(self.pair(0, 0, 1, 4), ((ksize - 1) * dilate + 2 - size) // 2)
        options = {"dilate": dilate.tolist(), "groups": groups, "precision": self.precision()}
        options["cover_all"] = self.pick(False, False, True)
        layer = L.Convolution2D(channels, outputs, ksize.tolist(), stride, pad.tolist(), **options)
        layer.b.array[:] = self.pick(0, self.rng.normal(0, 0.3, outputs))
        if outputs > 2 and self.pick(False, False, True):
            layer.W.array[1] = 0
        self.add(layer)
        for more in self.norm, self.activation, self.rounded:
            if self.pick(False, True):
                more()

    def norm(self):
        channels = self.shape[0]
        norm = L.BatchNormalization(channels, decay=0)
        norm.gamma.array[:] = self.rng.choice([-1.3, -1, 0, 0.7, 1, 1, 2], channels)
        norm.beta.array[:] = self.rng.choice([0, 0.2, 0.5], channels)
        self.add(norm)

    def activation(self):
        slopes = self.rng.choice([-0.5, 0, 0.25], self.shape[0]).astype(np.float32)
        others = F.leaky_relu, F.absolute, L.PReLU(len(slopes), slopes), lambda x: 0.5 - x
        self.add(self.pick(F.relu, F.relu, lambda x: F.clip(x, -0.3, 0.8), *others))

    def curved(self):
        """Between two roundings, since C's own exp may differ from NumPy's in the last bit."""
        curve = self.pick(F.sigmoid, F.tanh, F.silu, F.mish)
        if self.rounds:
            self.add(lambda x: Q.Fixed(8, 6)(curve(Q.Fixed(8, 5)(x))))
        else:
            self.add(curve)
            self.convolution()

    def arithmetic(self):
        channels, height, width = self.shape
        shape = self.pick((width,), (height, 1), (channels, 1, 1), self.shape)
        constant = self.rng.normal(0, 1, shape).astype(np.float32)
        self.add(
            self.pick(
                lambda x: constant - x,
                lambda x: x * constant,
                lambda x: F.minimum(x, x * 0.5 + 0.1),
                lambda x: x * 1000,
                lambda x: x / 1000,
                lambda x: x + 100,
                F.hard_sigmoid,
                F.softmax,
            )
        )

    def rounded(self):
        if not self.rounds:
            return
        quantizer = self.quantizer()
        self.add(quantizer if isinstance(quantizer, minilow.Link) else lambda x: quantizer(x))

    def pooled(self):
        ksize = np.minimum(self.pair(1, 2, 3), self.shape[1:])
        window = ksize.tolist(), self.pair(1, 2, 3), (ksize // self.pick(2, 9)).tolist()
        pooling = self.pick(F.max_pooling_2d, F.average_pooling_2d)
        cover_all = self.pick(False, True) and min(ksize - window[1]) >= 0
        self.add(lambda x: pooling(x, *window, cover_all=bool(cover_all)))

    def moved(self):
        channels, height, width = self.shape
        widths = (0, 0), self.pair(0, 0, 1), self.pair(0, 1), self.pair(0, 2)
        value = self.pick(0, 0, 0.3, -9)
        self.add(
            self.pick(
                lambda x: F.pad(x, widths, "constant", constant_values=value),
                lambda x: x[:, channels // 2 :],
                lambda x: x[:, :, ::-1],
                lambda x: x[:, ::-1, :, ::2],
                lambda x: F.transpose(x, (0, 1, 3, 2)),
                lambda x: F.transpose(x, (0, 3, 1, 2)),
                lambda x: F.transpose(x, (0, 2, 3, 1)),
                lambda x: F.reshape(x, (-1, height, channels, width)),
                lambda x: F.reshape(x, (-1, channels, width, height)),
                lambda x: x * F.mean(x, (2, 3), keepdims=True),
                lambda x: x - F.max(x, (2, 3), keepdims=True),
                lambda x: x - F.broadcast_to(x[:, :1], x.shape),
            )
        )

    def joined(self):
        earlier = range(self.first, len(self.values))
        if self.pick(False, False, True):
            alike = [i for i in earlier if self.values[i].shape[2:] == self.shape[1:]]
            self.add(lambda a, b: F.concat([a, b]), self.pick(*alike))
        else:
            alike = [i for i in earlier if self.values[i].shape[1:] == self.shape]
            others = lambda a, b: a - b, lambda a, b: b - a, lambda a, b: a * b, F.maximum
            self.add(self.pick(F.add, F.add, F.add, *others), self.pick(*alike))
        if self.pick(False, True):
            self.rounded()
