"""The functions behind Chainer's further layers: its own results, the edges, and a stored frozen model."""

import io
import itertools
import json

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, Sequential, Variable, cuda, inference
from tests.inference import models
from tests.inference.models import normal, ops, saved
from tests.support import release
from tests.support.cases import floats
from tests.support.layer_cases import group_normalized
from tests.support.vectors import each_vector

FIXTURE = release.FIXTURES / "frozen_layers_v1.npz"
X, ROWS, LABELS = normal(2, 4, 3, 5), normal(4, 3), np.int32([0, 2, 1, 1])


@each_vector("chainer_layers")
def test_values_and_gradients_are_the_originals(vector, device):
    names = vector.options["inputs"]
    inputs = dict(zip(names, vector.variables(device, *names)))
    constants = {"class_weight": inputs.pop("class_weight").array} if "class_weight" in inputs else {}
    y = getattr(F, vector.options["function"])(**inputs, **constants, **vector.options["settings"])
    assert y.requires_grad == ("gy" in vector)
    if y.requires_grad:
        vector.backward(y)
    vector.check(y=y.array, **{f"g{name}": x.grad for name, x in inputs.items()})


def test_sign_keeps_nan_and_integers(device):
    for values, expected in ([np.nan, -0.0, -1e-30], [np.nan, 0, -1]), ([-3, 0, 2], [-1, 0, 1]):
        y = F.sign(cuda.to_device(device, np.array(values)))
        np.testing.assert_array_equal(cuda.to_cpu(y.array), expected, strict=True)


def test_the_indices_of_a_1d_pooling():
    y, indices = F.max_pooling_1d(np.float32([[[1, 5, 5, 7, 0, 2, 3]]]), 3, return_indices=True)
    assert (y.array.tolist(), indices.array.tolist()) == ([[[5, 7, 3]]], [[[1, 0, 0]]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_normalization(x, 2, X[0, :, 0, 0], X[1, :, 0, 0]),
        lambda x: F.resize_images(x, (5, 2)),
        lambda x: F.resize_images(x, (2, 9), mode="nearest"),
        lambda x: F.unpooling_2d(x, 2),
        lambda x: F.max_pooling_1d(x[:, :, 0], 2),
        F.hard_sigmoid,
    ],
)
def test_channels_stay_last_in_memory(function):
    results = []
    for x in (X, np.moveaxis(np.moveaxis(X, 1, -1).copy(), -1, 1)):
        y = function(x := Variable(x))
        y.grad = y.array * y.array
        y.backward()
        results.append((y.array, x.grad))
        assert function(x[:0]).shape == (0, *y.shape[1:])
    assert np.moveaxis(y.array, 1, -1).flags.c_contiguous
    for a, b in zip(*results):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_group_norm_is_accurate_on_large_images_with_a_large_mean():
    x, (gamma, beta) = np.moveaxis(normal(2, 150, 149, 4) + 1000, -1, 1), normal(2, 4)
    expected = group_normalized(x.astype(np.float64), gamma, beta, 2)
    np.testing.assert_allclose(F.group_normalization(x, 2, gamma, beta).array, expected, atol=3e-6)


def test_the_group_norm_link():
    layer = L.GroupNormalization(2, initial_beta=3)
    with pytest.raises(ValueError, match="the channels of x must be a multiple of groups=2, got 3"):
        layer(ROWS)
    assert (layer(np.full_like(X, 0.1)).array == 3).all()
    assert repr(layer) == "GroupNormalization(groups=2, size=4, eps=1e-05)"
    assert layer(X.astype(np.float16)).dtype == np.float16


def test_resizing_to_the_same_size_changes_nothing_and_long_axes_work():
    for options in ({}, {"align_corners": False}, {"mode": "nearest"}):
        np.testing.assert_array_equal(F.resize_images(X, (3, 5), **options).array, X)
    (x,) = floats((1, 1, 2, 100_000))(np.random.default_rng(0))
    y = F.resize_images(x := Variable(x), (1, 150_001))
    expected = np.interp(np.linspace(0, 99_999, 150_001), np.arange(100_000), x.array[0, 0, 0])
    np.testing.assert_allclose(y.array.ravel(), expected, atol=1e-9)
    F.sum(y).backward()
    assert x.grad.sum() == pytest.approx(150_001)


def test_a_large_batch_is_resized_as_its_images_are():
    x = normal(7, 3, 90, 100)
    alone = [F.resize_images(image[None], (120, 110)).array for image in x]
    np.testing.assert_array_equal(F.resize_images(x, (120, 110)).array, np.concatenate(alone))


def test_smoothing_leaves_ignored_labels_out_and_counts_the_others():
    x, t = Variable(ROWS.copy()), np.int32([0, -1, 1, -1])
    x.array[1] = [0, -np.inf, 1]
    loss = F.softmax_cross_entropy(x, t, label_smoothing=0.1)
    loss.backward()
    assert loss.label_count == 2 and not x.grad[1::2].any()
    assert loss.array == F.softmax_cross_entropy(ROWS[::2], t[::2], label_smoothing=0.1).array


def test_one_hot_targets_equal_labels_even_beside_masked_scores():
    x, one_hot = ROWS.copy(), np.eye(3)[LABELS]
    x[0, 1] = -np.inf
    for kind in ("cross-entropy", "kl-divergence"):
        loss = F.softmax_cross_entropy(x, one_hot, soft_target_loss=kind)
        assert loss.label_count == 4 and loss.dtype == np.float32
        assert loss.item() == pytest.approx(F.softmax_cross_entropy(x, LABELS).item())


def test_a_classifier_takes_soft_targets_and_trains_no_teacher():
    teacher, student = L.Linear(3, 3), L.Classifier(L.Linear(3, 3))
    student.lossfun = lambda y, t: F.softmax_cross_entropy(y, t, ignore_label=0)
    t = F.softmax(teacher(x := normal(50, 3)))
    student(x, t).backward()
    assert student.accuracy.item() == pytest.approx(np.mean(student.y.array.argmax(1) == t.array.argmax(1)))
    assert student.accuracy.label_count == 50
    assert teacher.W.grad is None and student.predictor.W.grad.any()


@pytest.mark.parametrize("function", [F.hinge, F.select_item])
def test_a_label_out_of_range_gives_nan_on_a_gpu(gpu, function):
    assert np.isnan(function(*cuda.to_gpu((ROWS, LABELS + 1))).array.get()).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.clipped_relu(X, 0), "z must be positive"),
        (lambda: F.hard_sigmoid(LABELS), "x must be float16"),
        (lambda: F.sign(X > 0), "x must hold floats or integers"),
        (lambda: F.select_item(ROWS, LABELS - 1), "t must be from 0 to 2; got -1"),
        (lambda: F.select_item(X, LABELS), r"shapes \(N, classes\) and \(N,\)"),
        (lambda: F.tile(X, (2, -1)), "reps must be at least 0"),
        (lambda: F.repeat(X, (1, 2), 1), "repeats must be one count or 4, got 2"),
        (lambda: F.repeat(X, 1.5), "repeats must be an integer"),
        (lambda: F.repeat(X, 2, 4), "axis must name one of 4 axes"),
        (lambda: F.hinge(ROWS, LABELS + 1), "t must be from 0 to 2; got 3"),
        (lambda: F.hinge(ROWS, LABELS, "L3"), "norm must be one of"),
        (lambda: F.huber_loss(ROWS, ROWS[:1], 1), "t must have the shape of x"),
        (lambda: F.huber_loss(ROWS[0], ROWS[1], 1), "pass reduce='no'"),
        (lambda: F.huber_loss(ROWS, ROWS, -1), "delta must be at least 0"),
        (
            lambda: F.softmax_cross_entropy(ROWS, LABELS, label_smoothing=2),
            "label_smoothing must be at most 1",
        ),
        (
            lambda: F.softmax_cross_entropy(ROWS, ROWS, soft_target_loss="kl"),
            "soft_target_loss must be one of",
        ),
        (lambda: F.softmax_cross_entropy(ROWS, ROWS[:, 0]), "t must hold integers"),
        (lambda: F.softmax_cross_entropy(ROWS, ROWS[:, :2]), "x and t must have shapes"),
        (lambda: F.accuracy(ROWS[:, :1], ROWS[:, :1]), "y and t must have shapes"),
        (lambda: F.max_pooling_1d(X, 2), r"x must have shape \(B, C, L\)"),
        (lambda: F.average_pooling_1d(X[0], 2, pad_value=1), "pad_value must be one of 0, None"),
        (lambda: F.unpooling_2d(X, 2, outsize=(7, 10)), r"cover_all=True takes to that of x, \(3, 5\)"),
        (lambda: F.unpooling_2d(X[0], 2), r"x must have shape \(B, C, H, W\)"),
        (lambda: F.resize_images(X, (0, 3)), "output_shape must be at least 1"),
        (lambda: F.resize_images(X, (3, 3), mode="cubic"), "mode must be one of"),
        (lambda: F.group_normalization(X, 3, *normal(2, 4)), "groups must divide the 4 channels"),
        (lambda: F.group_normalization(X, 2, *normal(2, 3)), r"\(B, C, ...\), \(C,\) and \(C,\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_bounded_activations_fold_into_a_sign():
    middle = F.hard_sigmoid, lambda x: F.clipped_relu(x, 0.7) - 0.6, F.sign
    model = Sequential(L.BinaryLinear(3, 9), *middle, L.BinaryLinear(9, 2))
    assert ops(inference.freeze(model, ROWS)) == ["Pack", "BitLinear", "BitLinear"]


def test_a_version_1_file_gives_what_it_gave(family):
    stored = np.load(FIXTURE)
    steps = json.loads(np.load(io.BytesIO(stored["frozen"]))["graph"].tobytes())["steps"]
    names = {
        "GroupNormalization",
        "ResizeImages",
        "SelectItem",
        "Sign",
        "TransposedConvolution2D",
        "Unpooling2D",
    }
    assert names <= {step["op"] for step in steps}
    outputs = inference.load(io.BytesIO(stored["frozen"]))(stored["input"])
    assert len(outputs) == len(stored) - 2
    for i, y in enumerate(outputs):
        release.assert_rounds_to(y, stored[f"output{i}"])


if __name__ == "__main__":
    minilow.random.seed(0)
    resampled, x = models.build("resampled", 2)
    options = {"stride": 2, "pad": 1, "groups": 2}
    ups = {
        name: L.Deconvolution2D(4, 2, 3, precision=precision, **options)
        for name, precision in {"a": None, "b": Precision.binary(), "c": Precision.integer()}.items()
    }
    model = models.Lambda(lambda m, x: (*m.first(x), m.a(x), m.b(x), m.c(x)), first=resampled, **ups)
    frozen = inference.freeze(models.trained(model, x), x)
    outputs = {f"output{i}": y for i, y in enumerate(frozen(x))}
    np.savez_compressed(FIXTURE, frozen=np.frombuffer(saved(frozen), np.uint8), input=x, **outputs)


@pytest.mark.parametrize("ksize", [1, 2, 3])
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_no_window_of_a_pooling_is_all_padding_and_none_with_a_pixel_is_lost(ksize, stride):
    for size, pad in itertools.product(range(3, 9), range(ksize)):
        x = np.ones((1, 1, size, size), np.float32)
        starts = np.arange(-(-(size + 2 * pad - ksize) // stride) + 1) * stride - pad
        count = (starts < size).sum()
        y = F.max_pooling_2d(x, ksize, stride, pad)
        np.testing.assert_array_equal(y.array, np.ones((1, 1, count, count), np.float32), strict=True)
        assert F.max_pooling_1d(x[:, :, 0], ksize, stride, pad).shape == (1, 1, count)
        mean = F.average_pooling_2d(x, ksize, stride, pad, cover_all=True)
        assert mean.shape == y.shape and mean.array.all()
        assert F.unpooling_2d(y, ksize, stride, pad, outsize=(size, size)).shape == x.shape


def test_a_pooling_at_any_size_has_no_empty_window_when_it_is_frozen():
    model = minilow.Sequential(lambda x: F.max_pooling_2d(x, 2, pad=1))
    frozen = minilow.inference.freeze(model, np.ones((1, 1, 6, 6), np.float32), dynamic=(2, 3))
    assert frozen(np.ones((1, 1, 5, 8), np.float32)).tolist() == [[[[1] * 5] * 3]]


def test_padding_as_wide_as_the_window_is_refused_where_it_has_no_value():
    x = np.ones((1, 1, 5, 5), np.float32)
    with pytest.raises(ValueError, match="pad must be below ksize"):
        F.max_pooling_2d(x, (3, 2), 1, 2)
    with pytest.raises(ValueError, match="pad must be below ksize"):
        F.average_pooling_1d(x[0], 2, 1, 2, pad_value=None)


def test_the_nearest_pixel_is_found_in_integers():
    for size, count in itertools.product(range(1, 100), (7, 14, 56, 69, 82)):
        x = np.arange(size, dtype=np.float32).reshape(1, 1, 1, -1)
        y = F.resize_images(x, (1, count), mode="nearest")
        assert y.array.ravel().tolist() == [i * size // count for i in range(count)]
