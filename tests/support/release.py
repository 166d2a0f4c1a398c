"""Files of version 1 with every operation and optimiser, and their outputs.

The fixtures were written by `python -m tests.support.release` when that version was current. Writing them
again with later code would pin nothing.
"""

import io
from pathlib import Path

import numpy as np

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference, serializers
from minilow import optimizers as O
from tests.inference import models
from tests.support import families

FIXTURES = Path(__file__).parents[1] / "fixtures"
FROZEN, STATES = FIXTURES / "frozen_operations_v1.npz", FIXTURES / "training_state_v1.npz"

QUANTIZERS = [
    *(Q.Sign(zero=zero) for zero in (1, -1, 0)),
    *(Q.Step(zero=zero) for zero in (0, 1)),
    *(Q.XNOR(), Q.DoReFa(), Q.DoReFa(3), Q.DoReFaActivation(1), Q.DoReFaActivation(3), Q.Ternary()),
    *(Q.Integer(4), Q.Integer(3, "channel"), L.ActivationBinarizer()),
    *(Q.BFP(3), Q.BFP(4, "tile", 3, "stochastic"), Q.BFP(9, "tensor", eps=0)),
    *(Q.Float(name) for name in ("e5m2", "e4m3", "e4m3_ieee", "e3m4", "float16", "bfloat16")),
    *(Q.Float((3, 2), "rtz", "channel", True), Q.Float("e4m3", "stochastic", "tensor")),
    *(Q.MX(name, 4) for name in ("e5m2", "e4m3", "e3m2", "e2m3", "e2m1", "int8")),
]


def _scaled(optimizer):
    optimizer.loss_scaling(interval=2)
    return optimizer


OPTIMIZERS = {
    "SGD": lambda: O.SGD(0.1),
    "MomentumSGD": lambda: O.MomentumSGD(0.1),
    "Adam": lambda: O.Adam(0.01),
    "AdamW": lambda: O.AdamW(0.01, weight_decay_rate=0.1),
    "Bop": lambda: O.Bop(gamma=0.3),
    "Bop around momentum": lambda: O.Bop(gamma=0.3, others=O.MomentumSGD(0.1)),
    "BFP": lambda: O.BFPOptimizer(O.Adam(0.01), 4, 9, tile=3),
    "BFP around Bop": lambda: O.BFPOptimizer(O.Bop(gamma=0.3), 4, 9, tile=3),
    "loss scaling": lambda: _scaled(O.Adam(0.01)),
}


def stateful_model():
    """One of every link that saves something, with a switch off, a float16 weight and a layer never run."""
    model = minilow.Chain(
        binary=L.BinaryLinear(5, 4),
        norm=L.BatchNormalization(4),
        xnor=L.Linear(4, 4, precision=Precision.xnor()),
        scaled=L.BGEMMLinear(4, 4, nobias=False),
        layer_norm=L.LayerNormalization(4),
        rnn=L.RNN(4, 2, precision=Precision(L.ActivationBinarizer(), Q.Sign())),
        convolution=L.Convolution2D(1, 2, 1),
        embed=L.EmbedID(3, 2),
        lazy=L.Linear(3),
        half=L.Linear(2, 2, initialW=minilow.initializers.Normal(1, np.float16)),
    )
    model.xnor.quantize_weight = False
    return model


def predict(model):
    h = model.layer_norm(model.scaled(model.xnor(model.norm(model.binary(models.normal(6, 5))))))
    return F.concat([h, model.rnn(h[None])[0][0]]).array


def train(optimizer, steps):
    """Take steps along gradients that are the same on every machine; return all the weights."""
    params = list(optimizer.target.params(include_uninit=False))
    for _ in range(steps):
        for param in params:
            ramp = (np.arange(param.size) * 7 + optimizer.t * 3) % 11 - 5
            param.grad = (ramp / 8).astype(param.dtype).reshape(param.shape)
        optimizer.update()
    return np.concatenate([param.array.ravel() for param in params])


def _frozen_cases():
    for name in models.MODELS:
        model, x = models.build(name, 2)
        yield name, model, (x,)
    embed = models.Lambda(lambda m, ids, x: m.e(ids) * x, e=L.EmbedID(9, 4, ignore_label=-1))
    yield "embedding", embed, (np.array([[0, 8, -1], [3, 3, 1]], np.int32), models.normal(2, 3, 4))
    mixing = Sequential(
        lambda x: (F.concat([x, x[::2], x[:1]], 0), F.flatten(x @ x.T), x.reshape(len(x), 1, -1))
    )
    yield "mixed samples", mixing, (models.normal(5, 4),)
    for quantizer in QUANTIZERS:
        x = models.normal(3, 12)
        links = {
            "weight": L.Linear(12, 12, precision=Precision(weight=quantizer)),
            "input": L.Linear(12, 2, precision=Precision(input=quantizer)),
            "alone": Sequential(quantizer),
        }
        model = models.Lambda(lambda m, x: (m.weight(x), m.input(x), m.alone(x)), **links)
        yield repr(quantizer), models.trained(model, x), (x,)


def assert_rounds_to(y, expected):
    """Allow for another order of float sums, and no more."""
    np.testing.assert_allclose(y, expected, rtol=0, atol=2e-6 * abs(expected).max(), strict=True)


def _bytes(save):
    save(file := io.BytesIO())
    return np.frombuffer(file.getvalue(), np.uint8)


def _write_frozen():
    arrays = {}
    for name, model, inputs in _frozen_cases():
        frozen, results = inference.freeze(model, inputs), []
        for family in minilow.kernels.info()["available"]:
            with families.using(family):
                y = frozen(*inputs)
                results.append(y if isinstance(y, tuple) else (y,))
        for first, *others in zip(*results):  # or a float sum lies on a threshold, and machines would differ
            assert_rounds_to(np.stack(others), np.stack([first] * len(others)))
        arrays[f"{name}/file"] = _bytes(frozen.save)
        arrays |= {f"{name}/input{i}": x for i, x in enumerate(inputs)}
        arrays |= {f"{name}/output{i}": y for i, y in enumerate(results[0])}
    np.savez_compressed(FROZEN, **arrays)


def _write_states():
    arrays = {}
    for name, make in OPTIMIZERS.items():
        predict(model := stateful_model())
        train(optimizer := make().setup(model), 3)
        for part, saved in (("model", model), ("optimizer", optimizer)):
            arrays[f"{name}/{part}"] = _bytes(
                lambda file, saved=saved: serializers.save_npz(file, saved, False)
            )
        with minilow.using_config("train", False):
            arrays[f"{name}/prediction"] = predict(model)
        arrays[f"{name}/weights"] = train(optimizer, 3)
    np.savez_compressed(STATES, **arrays)


if __name__ == "__main__":
    minilow.random.seed(0)
    _write_frozen()
    _write_states()
