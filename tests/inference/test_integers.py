"""Frozen models that multiply integers.

The fixture was written by `python -m tests.inference.test_integers` when they were added.
"""

import io
import json

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, Sequential, inference
from minilow.inference.graph.nodes import leaves
from minilow.kernels.device import dispatch
from tests.inference import models
from tests.inference.models import build, evaluate, normal, on_purpose, ops, reloaded, saved
from tests.inference.test_file import closed, load, opened
from tests.support import release

FIXTURE = release.FIXTURES / "frozen_integers_v1.npz"


def assert_alone_as_in_a_batch(run, x):
    np.testing.assert_array_equal(np.concatenate([run(x[i : i + 1]) for i in range(len(x))]), run(x))


def test_ternary_layers_give_a_sample_the_same_output_in_any_batch():
    precision, x = Precision(Q.Sign(), Q.Ternary()), normal(200, 256)
    model = Sequential(*(L.Linear(256, 256, precision=precision) for _ in range(3)))
    frozen = reloaded(inference.freeze(model, x[:1]))
    assert (evaluate(model[0], x) == 0).any()
    assert_alone_as_in_a_batch(lambda x: evaluate(model, x), x)
    assert_alone_as_in_a_batch(frozen, x)
    np.testing.assert_array_equal(frozen(x), evaluate(model, x))


@pytest.mark.filterwarnings("ignore:.*no input is negative")
@pytest.mark.parametrize(
    "name", sorted(models.STATIC.keys() - {"bits by integers", "wrapping bits", "wrapping levels"})
)
def test_static_scales_depend_on_no_batch_and_do_not_warn(name):
    model, x = build(name, 70)
    assert_alone_as_in_a_batch(inference.freeze(model, x), x)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pixels", ["Linear", "Pack", "BitLinear", "BitLinear"]),
        ("convolved pixels", ["Convolution2D", "Pack", "BitPooling", "BitLinear"]),
    ],
)
def test_the_norm_and_the_sign_after_integer_inputs_fold(name, expected):
    assert ops(inference.freeze(*build(name))) == expected


@pytest.mark.parametrize("weight", [Q.Sign(), Q.Step(), Q.XNOR()], ids=repr)
@pytest.mark.parametrize(
    "input",
    [Q.Fixed(8, 7), Q.LearnedInteger(8, asymmetric=True, power_of_two=True), Q.LearnedInteger(8)],
    ids=repr,
)
def test_one_sample_by_many_bits(input, weight, family):
    layer, x = models.dense(130, Precision(input, weight)), normal(5, 300)
    layer(x)
    frozen = inference.freeze(layer, x)
    x[3, 7] = np.nan
    assert_alone_as_in_a_batch(frozen, np.asfortranarray(x))
    np.testing.assert_array_equal(frozen(x), evaluate(layer, x))


class Counting:
    def __init__(self, kernels):
        self.kernels, self.calls = kernels, []

    def __getattr__(self, name):
        return lambda *arguments: (self.calls.append(name), getattr(self.kernels, name)(*arguments))[1]


@on_purpose
@pytest.mark.parametrize(
    "name",
    ["wrapping", "tiles", "mxint8", "integer lstm", "tiled lstm"],  # test_plans.py has the planned ones
)
def test_weights_are_laid_out_once_for_the_integer_kernel(name, monkeypatch):
    model, x = build(name)
    frozen, kernels = reloaded(inference.freeze(model, x)), Counting(dispatch.cpu().kernels)
    monkeypatch.setattr(dispatch.cpu(), "kernels", kernels)
    frozen(x)
    assert "arrange_codes" in kernels.calls
    kernels.calls.clear()
    frozen(x[:2])
    assert "dot_codes" in kernels.calls and "arrange_codes" not in kernels.calls


@on_purpose
@pytest.mark.parametrize("name", ["pixels", "int8", "zero points", "bitnet", "saturating"])
def test_nan_reaches_the_output_of_its_own_sample(name):
    model, x = build(name)
    frozen = inference.freeze(model, x)
    x[2].flat[5] = np.nan
    assert np.isnan(frozen(x)).any(axis=1).tolist() == [i == 2 for i in range(len(x))]
    np.testing.assert_array_equal(frozen(x), evaluate(model, x))


@on_purpose
@pytest.mark.parametrize("name", ["int8", "wrapping", "integer products", "narrow gru"])
@pytest.mark.parametrize(("inputs", "weights"), [("f8", "f4"), ("f2", "f2"), ("f8", "f8")])
def test_other_float_dtypes(name, inputs, weights):
    model, x = build(name)
    for param in model.params():
        param.array = param.array.astype(weights)
    frozen = reloaded(inference.freeze(model, x := x.astype(inputs)))
    for y, expected in zip(leaves(frozen(x)), leaves(evaluate(model, x)), strict=True):
        np.testing.assert_array_equal(y, expected, strict=True)


@on_purpose
def test_float64_is_narrowed_as_integer_gradients_make_evaluation_do():
    precision, x = Precision.bitnet(gradient_bits=8), normal(3, 4, 5, dtype=np.float64)
    for model in (L.Linear(20, 3, precision=precision), models.recurrent(1, precision=precision)):
        expected = evaluate(model, x)
        for y, wanted in zip(leaves(inference.freeze(model, x)(x)), leaves(expected), strict=True):
            np.testing.assert_array_equal(y, wanted, strict=True)


def test_images_whose_size_follows_the_batch_and_a_bias_that_varies():
    precision, W = Precision(Q.Fixed(8, 5), Q.Integer(4, "channel")), normal(2, 1, 3, 3)
    model = Sequential(
        lambda x: F.convolution_2d(x[None, None], W, pad=1, precision=precision),
        lambda x: F.convolution_2d(x[:, :1], W, F.sum(x, axis=(0, 2, 3)), pad=1, precision=precision),
    )
    frozen = inference.freeze(model, x := normal(6, 5))
    for count in (1, 6, 3):
        np.testing.assert_array_equal(frozen(x[:count]), evaluate(model, x[:count]))


def test_numpy_alone_can_read_the_true_integers():
    layer, x = L.Convolution2D(5, 4, 3, precision=Precision.integer(3, 8)), normal(2, 5, 6, 6)
    layer(x)
    graph, arrays = opened(saved(inference.freeze(layer, x)))
    (at,) = (i for i, step in enumerate(graph["steps"]) if step["op"] == "IntegerWeight")
    assert graph["steps"][at]["settings"] == {
        "shape": [4, 5, 3, 3],
        "axis": 1,
        "bits": 3,
        "span": [-3, 3],
        "block": None,
    }
    digits = np.unpackbits(arrays[f"{at}.codes"], count=3 * 180, bitorder="little").reshape(4, 5, 3, 3, 3)
    step = layer.weight_quantizer.step[:, None, None]
    np.testing.assert_array_equal(arrays[f"{at}.scale"], step, strict=True)
    np.testing.assert_array_equal(digits @ [1, 2, -4], np.rint(layer.W.array / step[..., None]).clip(-3, 3))
    assert graph["steps"][-1]["settings"]["input"]["step"] == [layer.input_quantizer.step]


@pytest.mark.parametrize("name", ["zero points", "saturating"])
def test_a_model_on_a_gpu_gives_the_same_file(gpu, name):
    model, x = build(name)
    expected = saved(inference.freeze(model, x))
    assert saved(inference.freeze(model.to_gpu(), gpu.xp.asarray(x))) == expected


def test_a_step_that_has_not_started_is_named():
    layer, x = L.Linear(4, 3, precision=Precision(Q.LearnedInteger(8), Q.Sign())), normal(2, 4)
    with pytest.raises(ValueError, match="sets /input_quantizer/.*calibrate"):
        inference.freeze(layer, x)
    assert layer.input_quantizer.step is None
    layer.input_quantizer.step = 0.1
    np.testing.assert_array_equal(reloaded(inference.freeze(layer, x))(x), evaluate(layer, x))


def test_infinite_weights_are_refused():
    layer = L.Linear(4, 3, precision=Precision(weight=Q.Integer(8)))
    layer.W.array[0, 0] = np.inf
    with pytest.raises(ValueError, match="training has diverged"):
        inference.freeze(layer, normal(2, 4))


@on_purpose
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("int8", {"codes": 0x80}, "the codes must be from -127 to 127"),
        ("int8", {"scale": np.nan}, "scale must be finite"),
        ("int8", {"scale": np.ones((6, 1), np.float32)}, "scale must be float32 of shape"),
        ("int8", {"scale": np.ones((5, 1, 1), np.float32)}, "scale must be float32 of shape"),
        ("int8", {"span": [-129, 127]}, "the span's start"),
        ("int8", {"span": [1, 127]}, "the span's start"),
        ("int8", {"span": [-127, 255]}, "the span's end"),
        ("int8", {"span": "signs"}, "bits take one bit each"),
        ("int8", {"bits": 9}, "bits must be"),
        ("int8", {"bits": 7, "span": [-64, 63]}, "codes must be uint8 of shape"),
        ("int8", {"block": [1, 1]}, "blocks take exponents"),
        ("zero points", {"zero": 4}, "zero must be whole or half numbers from -4 to 3"),
        ("zero points", {"zero": 0.3}, "zero must be whole or half"),
        ("bitnet", {"axis": 0}, "it cannot have strips"),
        ("bits by integers", {"axis": 0}, "the weight must be summed along axis 1"),
        ("tiles", {"exponents": 128}, "the exponents must be from"),
        ("tiles", {"block": [24, 8]}, "exponents must be int16 of shape"),
        ("tiles", {"block": [0, 24]}, "positive integers"),
        ("int8", {"input": {"step": [0]}}, "step must be positive"),
        ("int8", {"input": {"step": [1, 2]}}, "step must have one value"),
        ("int8", {"input": {"scaling": "channel", "step": [1, 2]}}, "a slice for each step"),
        ("zero points", {"input": {"zero": [16]}}, "zero must be"),
        ("saturating", {"input": {"bits": 9}}, "an accumulator takes integers of at most 8 bits"),
        ("saturating", {"accumulate": {"bits": 33}}, "bits must be"),
    ],
)
def test_every_part_is_checked_on_loading(name, change, message):
    graph, arrays = opened(saved(inference.freeze(*build(name, 2))))
    at = [step["op"] for step in graph["steps"]].index("IntegerWeight")
    for key, value in change.items():
        if (array := arrays.get(f"{at}.{key}")) is not None:
            arrays[f"{at}.{key}"] = value if isinstance(value, np.ndarray) else np.full_like(array, value)
        elif isinstance(value, dict):
            graph["steps"][at + 1]["settings"][key] |= value
        else:
            graph["steps"][at]["settings"][key] = value
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        load(closed(graph, arrays))


def test_only_a_product_reads_an_integer_weight():
    graph, arrays = opened(saved(inference.freeze(*build("pixels", 2))))
    (weight,) = (step["outputs"] for step in graph["steps"] if step["op"] == "IntegerWeight")
    with pytest.raises(ValueError, match="is no array"):
        load(closed(graph | {"outputs": weight}, arrays))
    graph["steps"][-1]["inputs"] = weight
    with pytest.raises(ValueError, match="cannot read packed integers"):
        load(closed(graph, arrays))


def pinned_model():
    """Side by side, so that no rounding of a float decides another layer's integer."""
    precisions = [
        Precision(Q.Fixed(8, 6, rounding="rnaz"), Q.XNOR()),
        Precision(Q.Fixed(3, 1, signed=False, overflow="wrap"), Q.Step()),
        Precision(Q.LearnedInteger(4, asymmetric=True), Q.LearnedInteger(3, "channel", asymmetric=True)),
        Precision.bitnet(),
        Precision(Q.Ternary("absmean"), Q.Fixed(8, 9, signed=False)),
        models.narrow(Q.LearnedInteger(4, narrow=True), Q.DoReFa(3), 6),
        models.narrow(Q.Sign(), Q.Integer(5, "channel"), 5, "saturate"),
        Precision.bfp(5, tile=8),
        Precision(*[Q.MX("int8", 8)] * 2),
    ]
    dense = minilow.ChainList(*(models.dense(9, precision) for precision in precisions))
    images = minilow.ChainList(*(models.conv(2, precisions[i], 2, pad=1) for i in (2, 6, 8)))
    rnn = L.RNN(None, 2, 1, "relu", batch_first=True, precision=precisions[3])

    def forward(m, x):
        return *(layer(x) for layer in (*m.dense, *m.images)), m.rnn(x.reshape(len(x), 1, -1))[0]

    return models.Lambda(forward, dense=dense, images=images, rnn=rnn)


def test_a_version_1_file_gives_what_it_gave(family):
    stored = np.load(FIXTURE)
    text = np.load(io.BytesIO(stored["frozen"]))["graph"].tobytes()
    assert all(word in text for word in b"IntegerWeight Fixed LearnedInteger absmean token exponents".split())
    assert {"wrap", "saturate"} == {
        each["overflow"]
        for step in json.loads(text)["steps"]
        if isinstance(each := step["settings"].get("accumulate"), dict)
    }
    outputs = inference.load(io.BytesIO(stored["frozen"]))(stored["input"])
    assert len(outputs) == len(stored) - 2
    for i, y in enumerate(outputs):
        release.assert_rounds_to(y, stored[f"output{i}"])


if __name__ == "__main__":
    minilow.random.seed(0)
    frozen = inference.freeze(models.trained(pinned_model(), x := normal(3, 10, 2, 1)), x)
    outputs = {f"output{i}": y for i, y in enumerate(frozen(x))}
    np.savez_compressed(FIXTURE, frozen=np.frombuffer(saved(frozen), np.uint8), input=x, **outputs)
