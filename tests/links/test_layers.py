"""Dense and convolutional layers, batch normalisation, and `set_precision`."""

import copy
import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, optimizers, serializers, set_precision
from tests.support.naive import assert_close, sign

SCALED = [L.BNNLinear, L.BGEMMLinear, L.BiRealLinear, L.ElasticLinear]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def reloaded(source, target):
    file = io.BytesIO()
    serializers.save_npz(file, source)
    file.seek(0)
    serializers.load_npz(file, target)
    return target


def cnn():
    return Sequential(
        L.Convolution2D(4, 3), L.BatchNormalization(), F.relu, L.Convolution2D(None, 6, 2), L.Linear(3)
    )


def test_a_binary_layer_starts_small_and_is_clipped():
    layer = L.BinaryLinear(400, 30)
    assert layer.b is None
    assert 0.049 < abs(layer.W.array).max() <= 0.05
    x = normal(5, 400)
    np.testing.assert_array_equal(layer(x).array, sign(x) @ sign(layer.W.array).T)
    optimizers.SGD(lr=100).setup(layer).update(lambda: F.sum(layer(x)))
    assert abs(layer.W.array).max() == 1


def test_lazily_shaped_layers_get_their_size_and_their_bias():
    layer = L.IntegerConvolution2D(None, 8, 3, groups=2)
    assert layer(normal(1, 6, 4, 4)).shape == (1, 8, 2, 2)
    assert layer.W.shape == (8, 3, 3, 3)
    assert 0 < abs(layer.b.array).max() <= 27**-0.5
    assert "in_channels=6" in repr(layer)
    assert not L.Linear(2, 3).b.array.any()


def test_a_binary_network_learns_under_plain_adam():
    x = normal(200, 30)
    t = (x[:, :3].sum(axis=1) > 0).astype(np.int32)
    layers = (
        L.BinaryLinear(64, binarize_input=False),
        L.BatchNormalization(),
        L.BinaryLinear(2),
        L.BatchNormalization(),
    )
    model = L.Classifier(Sequential(*layers))
    optimizer = optimizers.Adam().setup(model)
    for _ in range(400):
        optimizer.update(model, x, t)
    assert model.accuracy.item() > 0.95
    layers[0].W.array[3, 3] = np.nan
    assert np.isnan(model(x, t).item())


def test_batch_normalization_keeps_running_statistics_and_evaluation_changes_nothing():
    x, link = normal(50, 3, 2, 2) + 1000, L.BatchNormalization(3, decay=0.5)
    wide = x.astype(float)
    assert_close(link(x).array.std((0, 2, 3)), np.ones(3), 1e-4)  # a large mean does not cancel the variance
    assert_close(link.avg_mean, wide.mean((0, 2, 3)) / 2)
    assert_close(link.avg_var, (1 + wide.var((0, 2, 3), ddof=1)) / 2)
    before = link.avg_mean.copy()
    with minilow.using_config("train", False):
        np.testing.assert_array_equal(link(x).array, link(x).array)
    np.testing.assert_array_equal(link.avg_mean, before)
    link.start_finetuning()
    for shift in (0, 2):
        link(x + shift, finetune=True)
    assert_close(link.avg_mean, wide.mean((0, 2, 3)) + 1)


def test_batch_normalization_without_parameters_and_in_float64():
    link = L.BatchNormalization(dtype=np.float64, use_gamma=False, use_beta=False)
    assert not list(link.params())
    assert link(np.ones((2, 2))).array.tolist() == [[0, 0]] * 2


def test_set_precision_spares_what_is_excluded_and_gives_each_layer_its_own_binarizer():
    model, x = cnn(), normal(4, 2, 6, 6)
    optimizer = optimizers.SGD().setup(model)
    set_precision(model, Precision.xnor(), exclude=["/0"])
    assert model[0].precision is None
    assert model[3].input_quantizer is not model[4].input_quantizer
    optimizer.update(lambda: F.sum(model(x) ** 2))
    assert dict(model.namedparams())["/2/input_quantizer/tau"].array.any()

    set_precision(model, Precision.binary())
    assert model[3].W.bounds == (-1, 1)
    assert not hasattr(model[3], "input_quantizer")
    set_precision(model, None)
    assert model[3].W.bounds is None
    with pytest.raises(ValueError, match=r"exclude must hold link paths .*/2.* got 'fc'"):
        set_precision(model, Precision.binary(), exclude=["fc"])
    assert model[3].precision is None


def test_switches_are_applied_and_saved():
    model, twin, x = cnn(), cnn(), normal(4, 2, 6, 6)
    expected = model(x).array
    for network in (model, twin):
        set_precision(network, Precision.dorefa(), exclude=["0", "3"])
    model[3].quantize_input = model[3].quantize_weight = False
    np.testing.assert_array_equal(model(x).array, expected)

    model[3].quantize_input = True
    staged = model(x).array
    assert (staged != expected).any()
    reloaded(model, twin)
    assert (twin[3].quantize_input, twin[3].quantize_weight, twin[3].input_quantizer.initialized) == (
        True,
        False,
        True,
    )
    np.testing.assert_array_equal(twin(x).array, staged)


def test_a_copy_has_its_own_binarizer():
    layer = L.Linear(3, 2, precision=Precision.xnor())
    twin = layer.copy("copy")
    twin(abs(normal(4, 3)))
    assert (layer.input_quantizer.initialized, twin.input_quantizer.initialized) == (False, True)


def test_a_users_quantizer_with_a_parameter_is_trained():
    class Gain(Q.Quantizer, minilow.Link):
        def __init__(self):
            self.gain = minilow.Parameter(2.0, ())

        def quantize(self, x):
            return self.gain.array * x

        def gradient(self, x, g):
            return self.gain.array * g

        def parameter_gradients(self, x, g):
            return ((g * x).sum(),)

    layer = L.Linear(1, 1, initialW=3, precision=Precision(Gain(), Gain(), Gain()))
    layer(np.full((1, 1), 5, np.float32)).backward()
    assert [param.grad.item() for param in layer.params()] == [40, 2, 60, 60, 60]


@pytest.mark.parametrize("kind", SCALED)
def test_scales_exist_from_construction_and_are_not_set_again_after_loading(kind):
    layer, x = kind(None, 5), normal(2, 3, 40)
    optimizer = optimizers.SGD(lr=1e-3).setup(layer)
    layer(x)
    before = layer.sa.item(), layer.sw.array.copy()
    optimizer.update(lambda: F.sum(layer(x)) * 1000)
    assert layer.sa.item() != before[0]
    assert (layer.sw.array != before[1]).any()
    np.testing.assert_array_equal(reloaded(layer, kind(None, 5))(3 * x).array, layer(3 * x).array)
    assert layer(x[0, 0]).shape == (5,)


@pytest.mark.parametrize("kind", [*SCALED, lambda *sizes: L.ElasticLinear(*sizes, chain_rule=False)])
def test_zero_batches_and_zero_scales_give_no_nan(kind):
    layer = kind(40, 5)
    for x, scale in ((np.zeros((3, 40), np.float32), None), (normal(3, 40), None), (normal(3, 40), 0)):
        if scale is not None:
            layer.sa.array[...] = layer.sw.array[...] = scale
        x = minilow.Variable(x)
        y = layer(x)
        F.sum(y).backward()
        assert all(np.isfinite(a).all() for a in (y.array, x.grad, *(p.grad for p in layer.params())))
        assert layer.initialized == bool(x.array.any())


def test_the_elastic_options():
    layer, x = L.ElasticLinear(40, 5, scale_init="row_mean", chain_rule=True), minilow.Variable(normal(3, 40))
    F.sum(layer(x) ** 2).backward()
    assert_close(layer.sw.array, abs(layer.W.array).mean(axis=1))
    got = [v.grad for v in (x, *layer.params())]
    layer.cleargrads()
    x.cleargrad()
    q, w = (x - x.array.mean()) / layer.sa, layer.W - layer.W.array.mean()
    F.sum((F.linear(Q.Sign("sech2")(q), Q.Sign("sech2")(w)) * layer.sw * layer.sa + layer.b) ** 2).backward()
    for ours, variable in zip(got, (x, *layer.params())):
        assert_close(ours, variable.grad, 1e-4)


@pytest.mark.parametrize("make", [lambda: L.BNNLinear(40, 5), lambda: L.ActivationBinarizer(40)])
def test_a_fresh_copy_of_a_used_link_sets_its_scales_from_data_again(make):
    link, x = make(), normal(30, 40)
    link(x)
    assert link.copy("copy").initialized
    fresh = link.copy("init")
    fresh(x)
    name = "sa" if hasattr(link, "sa") else "rho"
    assert getattr(fresh, name).item() == getattr(link, name).item()


def test_copyparams_copies_the_switches():
    source, target, x = L.BinaryLinear(40, 5), L.BinaryLinear(40, 5), normal(3, 40)
    source.quantize_input = False
    target.copyparams(source)
    np.testing.assert_array_equal(target(x).array, source(x).array)


def test_a_tied_weight_is_clipped_if_either_layer_is_binary():
    embedding, binary, plain = L.EmbedID(5, 40), L.BinaryLinear(40, 5), L.Linear(40, 5)
    binary.W = embedding.W
    plain.W = binary.W
    assert embedding.W.bounds == (-1, 1)
    optimizers.Bop().setup(binary).update()
    assert (abs(embedding.W.array) == 1).all()


def test_a_sharing_copy_evaluates_with_the_running_averages_of_the_original():
    model, x = Sequential(L.BatchNormalization(40)), normal(30, 40) + 3
    shared, separate = model.copy(), model.copy("copy")
    model(x)
    with minilow.using_config("train", False):
        np.testing.assert_array_equal(shared(x).array, model(x).array)
    assert not separate[0].avg_mean.any()


@pytest.mark.parametrize("finetune", [False, True])
@pytest.mark.parametrize("shape", [(1, 3), (1, 3, 1, 1)])
def test_batch_normalization_of_one_value_a_channel_is_that_of_evaluation(shape, finetune):
    link = L.BatchNormalization(3)
    link(normal(9, *shape[1:]) + 2, finetune=finetune)
    before, x = copy.deepcopy(minilow.serializers.collect(link.serialize)), minilow.Variable(normal(*shape))
    y = link(x, finetune=finetune)
    F.sum(y).backward()
    slope = (link.avg_var + link.eps) ** -0.5
    np.testing.assert_allclose(y.array.ravel(), (x.array.ravel() - link.avg_mean) * slope, rtol=1e-5)
    np.testing.assert_allclose(x.grad.ravel(), slope, rtol=1e-5)
    averages = {"running_mean": link.avg_mean, "running_var": link.avg_var}
    np.testing.assert_array_equal(F.batch_normalization(x, link.gamma, link.beta, **averages).array, y.array)
    np.testing.assert_equal(minilow.serializers.collect(link.serialize), before)


@pytest.mark.parametrize("seed", range(3))
def test_an_elastic_layer_learns_with_its_defaults(seed):
    minilow.random.seed(seed)
    train, test = minilow.datasets.get_mnist_sample()
    model = Sequential(L.ElasticLinear(784, 10), L.BatchNormalization(10))
    optimizer, batches = (
        minilow.optimizers.Adam().setup(model),
        minilow.iterators.SerialIterator(train, 100),
    )
    for _ in range(200):
        x, t = minilow.iterators.concat_examples(batches.next())
        optimizer.update(lambda x, t: F.softmax_cross_entropy(model(x), t), x, t)
    x, t = minilow.iterators.concat_examples(test[:])
    with minilow.using_config("train", False):
        assert F.accuracy(model(x), t).item() > 0.8  # with `chain_rule=False`, seed 2 gets 0.54


@pytest.mark.parametrize(
    "precision", [None, Precision(L.ActivationBinarizer(40)), Precision.integer()], ids=repr
)
def test_a_sharing_copy_does_not_start_the_scales_again(precision):
    layer = L.Linear(40, 3, precision=precision) if precision else L.BGEMMLinear(40, 3)
    twin, x = layer.copy(), normal(30, 40)
    y = layer(x).array
    twin(100 * x)
    np.testing.assert_array_equal(layer(x).array, y)
    np.testing.assert_array_equal(twin(x).array, y)


def test_a_layer_without_its_input_size_shares_nothing():
    layer = L.Linear(None, 3, precision=Precision.integer())
    twin, x = layer.copy(), normal(30, 40)
    y = layer(x).array
    twin(100 * x)
    twin.b.array += 1
    np.testing.assert_array_equal(layer(x).array, y)
