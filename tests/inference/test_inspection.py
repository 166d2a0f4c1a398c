"""`tensors` and `trace` hold all that it takes to work a layer out again."""

import numpy as np
import pytest

import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference
from tests.inference import models
from tests.inference.models import Lambda, build, normal, on_purpose, reloaded
from tests.support import naive

pytestmark = on_purpose


def inspected(model, x):
    frozen = reloaded(inference.freeze(model, x))
    return frozen.tensors(), frozen.trace(x), frozen(x)


def test_binary_layers_follow_from_their_weights_and_thresholds():
    model, x = build("pool, norm")
    held, seen, y = inspected(model, x)
    np.testing.assert_array_equal(
        held["/2/weight"], np.where(model[2].W.array >= 0, 1, -1).astype(np.int8), strict=True
    )
    sums = naive.convolution(seen["/2/input"].astype(float), held["/2/weight"].astype(float), None, pad=1)
    np.testing.assert_array_equal(seen["/2/sums"], sums.astype(np.int64), strict=True)
    bits = (sums >= held["/2/threshold"][:, None, None]) ^ held["/2/flip"][:, None, None]
    np.testing.assert_array_equal(seen["/2/output"], np.where(bits, 1, -1).astype(np.int8), strict=True)
    bits = (seen["/0/output"] >= held["/2/input_threshold"][:, None, None]) ^ held["/2/input_flip"][
        :, None, None
    ]
    np.testing.assert_array_equal(seen["/2/input"], np.where(bits, 1, -1))
    # The last layer reads a flattened image, in the model's own order.
    np.testing.assert_array_equal(held["/6/weight"], np.where(model[-1].W.array >= 0, 1, -1))
    np.testing.assert_array_equal(seen["/6/sums"], seen["/6/input"].astype(int) @ held["/6/weight"].T)
    np.testing.assert_array_equal(seen["/6/sums"].astype(np.float32) + held["/6/bias"], y)


def test_an_integer_layer_and_its_norm_follow_to_the_last_bit():
    precision = Precision(Q.LearnedInteger(6, asymmetric=True), Q.LearnedInteger(4, "channel"))
    x = normal(9, 20)
    held, seen, y = inspected(models.trained(Sequential(models.dense(7, precision), models.norm()), x), x)
    codes = np.clip(
        np.rint(x / held["/0/input_scale"] + np.float32(held["/0/input_zero"])), *precision.input.span
    )
    assert seen["/0/input"].dtype.itemsize == held["/0/weight"].dtype.itemsize == 1
    np.testing.assert_array_equal(seen["/0/input"] - codes, 0)
    np.testing.assert_array_equal(seen["/0/sums"], (codes - held["/0/input_zero"]) @ held["/0/weight"].T)
    output = seen["/0/sums"].astype(np.float32) * held["/0/input_scale"] * held["/0/scale"] + held["/0/bias"]
    np.testing.assert_array_equal(seen["/0/output"], output, strict=True)
    np.testing.assert_array_equal((output - held["/1/mean"]) * held["/1/slope"] + held["/1/beta"], y)


@pytest.mark.parametrize("overflow", ["wrap", "saturate"])
def test_sums_are_the_accumulators(overflow):
    precision = models.narrow(Q.Fixed(4, 2), Q.Integer(4, "channel"), 6, overflow)
    layer = L.Convolution2D(3, 4, 3, pad=1, nobias=True, precision=precision)
    held, seen, y = inspected(layer, normal(2, 3, 5, 5))
    assert abs(seen["/sums"]).max() == 32
    np.testing.assert_array_equal(
        seen["/sums"].astype("f") * held["/input_scale"] * held["/scale"][:, None, None], y
    )


def test_pixels_and_a_link_that_runs_twice():
    model = Lambda(
        lambda m, x: m.b(m.b(m.a(x))), a=L.BinaryLinear(6, 5, binarize_input=False), b=L.BinaryLinear(5, 5)
    )
    held, seen, y = inspected(model, x := np.arange(12, dtype=np.uint8).reshape(2, 6) * 20)
    np.testing.assert_array_equal(seen["/a/input"], x, strict=True)
    np.testing.assert_array_equal(seen["/a/sums"], x.astype(np.int64) @ held["/a/weight"].T, strict=True)
    np.testing.assert_array_equal(seen["/b#2/input"], seen["/b/output"])
    np.testing.assert_array_equal(seen["/b#2/sums"], y)


@pytest.mark.parametrize("name", models.MODELS)
def test_every_model_can_be_inspected(name):
    model, x = build(name, 2)
    frozen = inference.freeze(model, x)
    held, seen, before = frozen.tensors(), frozen.trace(x), frozen(x)
    for path, link in model.namedlinks():
        if isinstance(link, (L.Linear, L.Convolution2D)) and path != "/token":  # which is never called
            assert held[f"{path}/weight"].shape == link.W.shape
            assert seen.get(f"{path}/sums", output := seen[f"{path}/output"]).shape == output.shape
    for array in held.values():
        array[...] = 0
    np.testing.assert_equal(frozen(x), before)
