"""What layers remember: running statistics, and values written before the first call."""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, Sequential, cuda, inference, optimizers
from minilow.serializers import collect, load_npz, save_npz


def evaluated(model, x):
    with minilow.using_config("train", False):
        return model(x).array


def test_a_skipped_step_leaves_evaluation_finite():
    e5m2 = minilow.quantizers.Float("e5m2")
    layer = L.Linear(4, 3, initialW=1, precision=Precision(input=e5m2, weight=e5m2, output=e5m2))
    model = Sequential(layer, L.BatchNormalization(3))
    optimizer = optimizers.Adam().setup(model)
    optimizer.loss_scaling()
    x = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
    huge = np.vstack([x, np.full((1, 4), 2e4, np.float32)])
    optimizer.update(lambda: F.mean(model(huge) ** 2))
    assert layer.W.update_rule.t == 0 and model[1].avg_var.tolist() == [1, 1, 1]
    for _ in range(50):
        optimizer.update(lambda: F.mean(model(x) ** 2))
    assert np.isfinite(evaluated(model, x)).all()


@pytest.mark.parametrize("bad", [np.inf, np.nan, 1e30])
def test_only_the_broken_feature_is_left_out(bad, device):
    norm = L.BatchNormalization(2, decay=0.5).to_device(device)
    norm(cuda.to_device(device, np.float32([[bad, 1], [0, 3]])))
    assert cuda.to_cpu(norm.avg_mean).tolist() == [0, 1] and cuda.to_cpu(norm.avg_var).tolist() == [1, 1.5]


@pytest.mark.parametrize("use_gamma", [False, True])
@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize("loaded", [False, True])
def test_float16_statistics_are_float32(size, loaded, use_gamma):
    norm, x = (
        L.BatchNormalization(size, 0, dtype=np.float16, use_gamma=use_gamma),
        np.float16([[-1000], [1000]]),
    )
    if loaded:  # as release 0.1.0 saved them
        entries = collect(L.BatchNormalization(1, use_gamma=use_gamma).serialize)
        save_npz(file := io.BytesIO(), {k: v.astype(np.float16) if v.ndim else v for k, v in entries.items()})
        load_npz(file, norm)
    assert norm(x).dtype == np.float16 and norm.avg_var.tolist() == [2e6]
    for y in (evaluated(norm, x), inference.freeze(norm, x)(x)):
        np.testing.assert_allclose(y, np.float16([[-0.707], [0.707]]), atol=1e-3, strict=True)


LAZY = {
    "Linear": lambda: L.Linear(None, 3),
    "BinaryLinear": lambda: L.BinaryLinear(None, 3, nobias=False),
    "BFPLinear": lambda: L.BFPLinear(None, 3),
    "BGEMMLinear": lambda: L.BGEMMLinear(None, 3, nobias=False),
    "ElasticLinear": lambda: L.ElasticLinear(None, 3),
    "BinaryConvolution2D": lambda: L.BinaryConvolution2D(None, 3, 1, nobias=False),
    "IntegerConvolution2D": lambda: L.IntegerConvolution2D(None, 3, 1),
    "BFPConvolution2D": lambda: L.BFPConvolution2D(None, 3, 1),
}


@pytest.mark.parametrize("name", LAZY)
def test_a_value_written_into_a_lazy_bias_stays(name, device):
    biases = []
    for written in ([], [5, 0]):
        minilow.random.seed(0)
        source, layer = LAZY[name](), LAZY[name]().to_device(device)
        source.b.array[: len(written)] = written
        save_npz(file := io.BytesIO(), source)
        load_npz(file, layer)
        layer(layer.xp.ones((2, 2, 2, 2), np.float32))
        biases.append(cuda.to_cpu(layer.b.array).tolist())
    assert biases[1] == [5, 0, biases[0][2]] and all(biases[0]) == (name != "Linear")


@pytest.mark.parametrize("name", ["avg_mean", "avg_var"])
def test_a_statistic_given_to_a_lazy_batch_norm_stays(name):
    norm = L.BatchNormalization()
    setattr(norm, name, np.float32([4]))
    assert evaluated(norm, np.float32([[8]])).item() == pytest.approx(4, abs=1e-3)
