"""The file format: what it holds, how small it is, and that a damaged file is refused."""

import contextlib
import io
import json
import random
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from examples import mnist_bnn
from minilow import Precision, Sequential, inference
from minilow.inference.graph.nodes import leaves
from minilow.kernels.device import dispatch
from tests.inference import models
from tests.inference.models import build, evaluate, normal, on_purpose, saved

pytestmark = on_purpose
FIXTURE = Path(__file__).parents[1] / "fixtures" / "frozen_v1.npz"


def opened(content):
    arrays = dict(np.load(io.BytesIO(content)))
    return json.loads(arrays.pop("graph").tobytes()), arrays


def closed(graph, arrays, save=np.savez):
    save(file := io.BytesIO(), graph=np.frombuffer(json.dumps(graph).encode(), np.uint8), **arrays)
    return file.getvalue()


def load(content):
    """Load with the kernels taken away, so that a call to any of them fails the test."""
    state = dispatch.cpu()
    kernels, state.kernels = state.kernels, Untouchable()
    try:
        return inference.load(io.BytesIO(content))
    finally:
        state.kernels = kernels


class Untouchable:
    def __getattr__(self, name):
        pytest.fail(f"loading reached the kernel {name}")


def test_a_version_1_file_gives_what_it_gave():
    x = (np.arange(2 * 216, dtype=np.float32) * 37 % 19 - 9).reshape(2, *models.IMAGE) / 8
    expected = [[-4.851233, -3.238571, -1.227201], [-3.704773, -2.91028, -0.853997]]
    np.testing.assert_allclose(inference.load(FIXTURE)(x), expected, rtol=1e-5, atol=1e-5)


def test_the_mlp_is_under_450_kb_and_the_summary_agrees(tmp_path, capsys):
    model, x = mnist_bnn.mlp(), normal(1, 784)
    inference.freeze(model, x).save(tmp_path / "mlp")
    size = (tmp_path / "mlp").stat().st_size
    assert 363_776 < size < 450_000
    minilow.summary(model, x)
    assert f"frozen file: {size:,} bytes" in capsys.readouterr().out


def test_numpy_alone_can_run_a_layer_from_the_file():
    model, x = build("mlp")
    model = model[2:5]
    x = normal(50, 40)
    graph, arrays = opened(saved(inference.freeze(Sequential(*model), x)))
    assert [step["op"] for step in graph["steps"]] == ["Pack", "BitLinear", "BitLinear"]
    W = 2 * np.unpackbits(arrays["1.weight"], axis=1, count=40, bitorder="little").astype(int) - 1
    bits = (np.where(x >= 0, 1, -1) @ W.T >= arrays["1.threshold"]) ^ arrays["1.flip"]
    assert np.array_equal(bits, evaluate(Sequential(*model[:2]), x) >= 0)


@pytest.mark.parametrize(
    "quantizer",
    [
        *(Q.BFP(3, "tile"), Q.BFP(11), Q.Float("e4m3"), Q.Float("e5m2", "stochastic", "tensor")),
        *(Q.Float("bfloat16"), Q.MX("e2m3"), Q.Ternary(), Q.DoReFa(3), Q.Integer(4, "channel"), Q.XNOR()),
        *(Q.MX("int8"), Q.Fixed(5, 8), Q.Ternary("absmean"), Q.DoReFa(8), Q.Sign(zero=0)),
    ],
    ids=repr,
)
def test_weights_are_stored_at_their_width(quantizer):
    layer, x = L.Linear(1000, 30, True, precision=Precision(weight=quantizer)), normal(3, 1000)
    content = saved(inference.freeze(layer, x))
    assert 0 < len(content) - 30_000 * quantizer.bits / 8 < 3500
    assert np.array_equal(load(content)(x), evaluate(layer, x))


def test_files_of_other_kinds_and_versions(tmp_path):
    model, x = build("mlp")
    graph, arrays = opened(saved(inference.freeze(model, x)))
    assert np.array_equal(load(closed(graph, arrays, np.savez_compressed))(x), evaluate(model, x))
    minilow.serializers.save_npz(tmp_path / "weights.npz", model)
    for content, message in [
        (b"", "truncated, damaged or not"),
        ((tmp_path / "weights.npz").read_bytes(), "serializers.load_npz"),
        (closed(graph, arrays | {"minilow_frozen": 5}), "version 5, newer than 4"),
        (closed(graph, arrays | {"0.weight": np.array([print], object)}), "pickled"),
        (closed(graph, arrays | {"extra": x}), "no node uses its array 'extra'"),
        (
            closed(graph | {"steps": [graph["steps"][0] | {"op": "eval"}, *graph["steps"][1:]]}, arrays),
            "no such op",
        ),
    ]:
        (tmp_path / "bad.npz").write_bytes(content)
        with pytest.raises(ValueError, match=f"cannot load .*bad.npz.*{message}"):
            inference.load(tmp_path / "bad.npz")
    with pytest.raises(FileNotFoundError):
        inference.load(tmp_path / "missing.npz")


def test_a_constant_in_the_other_byte_order():
    x = normal(2, 3)
    graph, arrays = opened(saved(inference.freeze(Sequential(lambda h: F.maximum(h, x[0])), x)))
    swapped = arrays | {"0.value": arrays["0.value"].astype(x.dtype.newbyteorder())}
    assert np.array_equal(load(closed(graph, swapped))(x), np.maximum(x, x[0]))


def test_stated_sizes_are_refused_before_anything_is_allocated():
    graph, arrays = opened(saved(inference.freeze(*build("float"))))
    bomb = closed(graph, arrays | {"0.weight": np.zeros(2**25, np.uint8)}, np.savez_compressed)
    with zipfile.ZipFile(lying := io.BytesIO(closed(graph, arrays)), "a") as archive:
        archive.writestr("9.weight.npy", b"")
        archive.getinfo("9.weight.npy").file_size = 2**40
    wide = json.loads(json.dumps(graph).replace('"pad": [1, 1]', '"pad": [9000, 9000]'))
    tall = graph | {"inputs": [{"shape": [3, 10**6, 10**6], "dtype": "float32", "dynamic": []}]}
    contents = bomb, lying.getvalue(), closed(wide, arrays), closed(tall, arrays)
    tracemalloc.start()
    try:
        for content in contents:
            with pytest.raises(ValueError, match="limit"):
                load(content)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def resized(model, x, shape):
    """Return the file of `model`, made to state another shape of input."""
    graph, arrays = opened(saved(inference.freeze(model, x)))
    return closed(graph | {"inputs": [{"shape": shape, "dtype": "float32", "dynamic": []}]}, arrays)


@pytest.mark.parametrize("layer", [L.Convolution2D, L.BinaryConvolution2D])
def test_the_limits_are_above_real_use(layer):
    model, x = layer(32, 32, 3, pad=1), normal(1, 32, 4, 4)
    assert load(resized(model, x, [32, 4096, 4096])).input_shapes == ((32, 4096, 4096),)
    with pytest.raises(ValueError, match=f"limit of {2**30}"):
        load(resized(model, x, [32, 8192, 8192]))
    with pytest.raises(ValueError, match=f"limit of {2**30}"):
        inference.freeze(model, np.broadcast_to(np.float32(0), (1, 32, 2**16, 2**16)))
    pooled = Sequential(layer(1, 64, 3, pad=1), lambda h: F.mean(h, axis=(2, 3)))
    assert load(resized(pooled, x[:, :1], [1, 4096, 4096])).input_shapes == ((1, 4096, 4096),)


def test_32_channels_at_1024_by_1024_freeze_and_run():
    model, x = L.BinaryConvolution2D(1, 32, 3, pad=1), normal(1, 1, 1024, 1024)
    assert np.array_equal(load(saved(inference.freeze(model, x)))(x), evaluate(model, x))


def test_a_tiny_file_cannot_ask_for_vast_values_or_windows():
    x = normal(1, 1, 2, 2)
    graph, arrays = opened(saved(inference.freeze(Sequential(lambda h: F.max_pooling_2d(h, 2)), x)))
    for settings, message in [
        ({"ksize": 2**16, "pad": 2**15, "stride": 2**16}, "ksize, stride, pad or dilate"),
        ({"ksize": 2**10, "pad": 2**10, "stride": 1}, "taps in all"),
    ]:
        graph["steps"][0]["settings"] |= settings
        with pytest.raises(ValueError, match=message):
            load(closed(graph, arrays))
    model = Sequential(lambda h: F.sum(F.average_pooling_2d(h, 1, 1, 7), axis=(2, 3)))
    graph, arrays = opened(saved(inference.freeze(model, x)))
    graph["steps"][0]["settings"]["pad"] = 5000
    with pytest.raises(ValueError, match="inputs, outputs and constants so small"):
        load(closed(graph, arrays))


def test_truncated_files_and_changed_bytes():
    model, x = build("pool, norm", 2)
    content, expected, rng = saved(inference.freeze(model, x)), evaluate(model, x), random.Random(0)
    for size in range(0, len(content), 97):
        with pytest.raises(ValueError, match="cannot load"):
            load(content[:size])
    for _ in range(400):
        changed = bytearray(content)
        changed[rng.randrange(len(changed))] ^= 1 << rng.randrange(8)
        try:
            frozen = load(bytes(changed))
        except ValueError as error:
            assert "cannot load" in str(error)
        else:  # a time stamp, say: checksums cover the rest
            assert np.array_equal(frozen(x), expected)


ODD_VALUES = [
    *(
        0,
        1,
        2,
        3,
        -1,
        -2,
        5,
        33,
        10**5,
        2**31,
        2**63,
        10**400,
        -(10**9),
        0.5,
        1.0,
        float("nan"),
        float("inf"),
    ),
    *(
        None,
        True,
        False,
        "",
        "signs",
        "steps",
        "float16",
        "float64",
        "int32",
        "bool",
        "object",
        "...",
        "ordered",
    ),
    *([], [0], [1, 1], [2, 10**9], [[]], [None] * 3, {}, {"name": "Sign"}, {"name": "MX", "format": "e2m1"}),
    *("integers", "token", "channel", [-128, 127], [0, 255], {"bits": 8, "overflow": "saturate"}),
]


def places(tree):
    """Yield (container, key) for everything in a JSON tree."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)) and key != "tau":
            yield from places(tree[key])


def mutate(graph, arrays, rng):
    container, key = rng.choice(list(places(graph)))
    name, kind = rng.choice(list(arrays)), rng.randrange(10)
    if kind < 4:
        container[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))
    elif kind < 6 and type(container[key]) is int:
        container[key] += rng.choice([-1, 1])
    elif kind < 7:
        other, other_key = rng.choice([place for place in places(graph) if place[1] == key])
        container[key] = json.loads(json.dumps(other[other_key]))
    elif kind < 8:
        del container[key]
    else:
        a = np.asarray(arrays[name])
        noise = np.frombuffer(rng.randbytes(a.nbytes), a.dtype).reshape(a.shape)
        dtype = rng.choice(["f2", "f8", ">f4", "i8", "u1", "?", "c8", "S2"])
        arrays[name] = rng.choice([a.ravel()[1:], a[None], a.T, a.ravel()[:0], noise, noise, a.astype(dtype)])


def check_mutations(name, count, seed=0):
    """Each mutated file must be refused with a ValueError, or give a model that runs as it says."""
    made = models.frozen_at_any_size(name)[0] if name in models.DYNAMIC else inference.freeze(*build(name, 2))
    content, rng, refused = saved(made), random.Random(seed), 0
    for _ in range(count):
        graph, arrays = opened(content)
        with np.errstate(all="ignore"):
            mutate(graph, arrays, rng)
            try:
                frozen = load(closed(graph, arrays))
            except ValueError as error:
                assert "cannot load" in str(error)
                refused += 1
                continue
            inputs = [np.ones((2, *x.shape), x.dtype) for x in frozen._graph.inputs]
            assert all(isinstance(y, np.ndarray) for y in leaves(frozen(*inputs)))
            for y, value in zip(leaves(frozen(*(x[:1] for x in inputs))), leaves(frozen._graph.outputs)):
                assert (y.shape, y.dtype) == frozen._specs[value][:2]
            with contextlib.suppress(ValueError):  # other lengths need not fit
                lengths = ([n or rng.randrange(12) for n in shape] for shape in frozen.input_shapes)
                frozen(*(np.ones((3, *shape), x.dtype) for shape, x in zip(lengths, inputs)))
    return refused


MUTATED = [
    *("mlp", "convolved xnor", "groups", "attention", "rearranged", "dorefa bits", "bfp", "lstm"),
    *("pixels", "zero points", "saturating", "wrapping products", "tiles", "mxint8", "integer lstm"),
    *("residual", "real inputs", "int8", "bitnet", "packed", "joined", "pyramid", "transformer"),
]


@pytest.mark.parametrize("name", MUTATED)
def test_inconsistent_files(name):
    assert check_mutations(name, 40) > 20
