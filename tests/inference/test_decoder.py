"""Decoding token by token, against the frozen model on the whole sequence.

The fixture was written by `python -m tests.inference.test_decoder`.
"""

import io

import numpy as np
import pytest

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, inference
from minilow.inference.runtime import program, runner
from tests.inference.models import evaluate, reloaded, saved
from tests.support import release
from tests.support.llamas import IDS, LLAMA, TEXT, byte_tokenizer, transformer

FIXTURE = release.FIXTURES / "frozen_language_v4.npz"
KINDS = ["float", "bitnet", (8, None), (4, 32), (3, 64), (2, 128)]
PIECES = 1, 2, 40, 1, 9, 1, 16


def fed_in_pieces(decoder):
    return np.stack([decoder.feed(piece) for piece in np.split(IDS[0], np.cumsum(PIECES)[:-1])])


@pytest.mark.parametrize("options", [{}, LLAMA], ids=["learned", "llama"])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_its_scores_are_the_whole_sequences(kind, options):
    model = transformer(kind, **options)
    decoder = inference.Decoder(reloaded(inference.Decoder(model).frozen))
    whole = decoder.frozen(IDS[:2])
    np.testing.assert_array_equal(whole, evaluate(model, IDS[:2]))
    found, expected = fed_in_pieces(decoder), whole[0, np.cumsum(PIECES) - 1]
    if minilow.kernels.info()["isa"].startswith("avx"):  # elsewhere, BLAS has some of the sums
        np.testing.assert_array_equal(found, expected)
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("options", [{}, LLAMA], ids=["learned", "llama"])
def test_every_family_decodes(family, options):
    decoder = inference.Decoder(transformer(**options))
    expected = decoder.frozen(IDS[:1])[0, np.cumsum(PIECES) - 1]
    np.testing.assert_allclose(fed_in_pieces(decoder), expected, atol=1e-4)


def test_a_token_is_one_native_program_that_is_planned_once(monkeypatch):
    if minilow.kernels.info()["isa"] in ("portable", "reference"):
        pytest.skip("attention runs through NumPy")
    decoder = inference.Decoder(transformer((4, 32), **LLAMA))
    decoder.feed(IDS[0, :40])
    assert [type(run) for run, _ in decoder._programs.kept.values()] == [runner.Runner] * 2
    monkeypatch.setattr(program.Compiler, "program", None)
    monkeypatch.setattr(type(decoder.frozen), "_sized", None)
    for count in (1, 7, 20):
        decoder.feed(IDS[1, :count])


def test_a_tied_table_is_stored_once_and_no_weight_is_copied():
    decoder = inference.Decoder(transformer((4, 32), **LLAMA))
    stored = [node.arrays for node in decoder.frozen._graph.nodes if node.op == "IntegerWeight"]
    assert len(stored) == 2 * 7 + 1
    decoder.feed([1])
    laid_out = [w.strips for w in decoder.frozen._compiler().weights.values() if hasattr(w, "strips")]
    assert {id(strips) for strips in laid_out} <= {id(arrays["strips"]) for arrays in stored}
    assert decoder.frozen.tensors()["/embed/scales"].dtype == np.float16


def test_a_refusal_adds_nothing():
    decoder = inference.Decoder(transformer(**LLAMA), context=5)
    decoder.feed([1, 2, 3])
    for ids, words in [
        ([1, 2, 3], "context is 5 tokens, and this would make 6"),
        ([1, 50], "from 0 to 49, got 50"),
        ([-1], "from 0 to 49"),
        ([[1]], "one axis"),
        ([], "hold a token"),
        ([1.0], "integers"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            decoder.feed(ids)
    np.testing.assert_allclose(
        decoder.feed([4, 5]), decoder.frozen(np.int32([[1, 2, 3, 4, 5]]))[0, -1], atol=1e-5
    )
    with pytest.raises(ValueError, match="context must be"):
        inference.Decoder(decoder.frozen, context=71)
    assert inference.Decoder(decoder.frozen).context == 70


def test_what_it_generates_joins_the_sequence():
    decoder = inference.Decoder(transformer(positions="rotary"), context=12)
    ids = [3, 1, *decoder.generate([3, 1], 4), 7]
    ids += decoder.generate([7], 3)
    best = decoder.frozen(np.int32([ids]))[0].argmax(axis=1).tolist()
    assert len(decoder) == 10 and ids[2:6] == best[1:5] and ids[7:] == best[6:9]
    with pytest.raises(ValueError, match="context is 12"):
        list(decoder.generate([], 4))
    decoder.reset(keep=2)
    assert list(decoder.generate(ids[2:3], 3)) == ids[3:6]
    decoder.reset()
    assert list(decoder.generate([3, 1], 2, temperature=9, top_p=1e-9)) == ids[2:4]


def test_it_goes_on_from_a_prompt_that_it_has_read():
    decoder = inference.Decoder(transformer(positions="rotary"))
    with pytest.raises(ValueError, match="hold a token"):
        decoder.generate([], 4)
    decoder.feed(IDS[0, :9])
    first = list(decoder.generate([], 4))
    decoder.reset(keep=9)
    assert list(decoder.generate([], 4)) == first and len(decoder) == 13
    decoder.reset()
    assert list(decoder.generate(IDS[0, :9], 4)) == first


def test_a_model_in_float64_is_refused():
    model = transformer()
    for parameter in model.params():
        parameter.array = parameter.array.astype(np.float64)
    model.position = None
    with pytest.raises(ValueError, match="Attention.* must be in float32, got float64"):
        inference.Decoder(model)


def test_fine_tuning_keeps_the_head_tied(tmp_path):
    model = transformer((4, 32), **LLAMA)
    optimizer = minilow.optimizers.Adam(1e-3).setup(model)

    def loss():
        return F.softmax_cross_entropy(model(IDS[:, :-1]).reshape(-1, 50), IDS[:, 1:].ravel())

    before = loss().item()
    for _ in range(5):
        optimizer.update(loss)
    assert loss().item() < before
    minilow.serializers.save_npz(tmp_path / "m.npz", model)
    minilow.serializers.load_npz(tmp_path / "m.npz", again := transformer((4, 32), **LLAMA))
    frozen = inference.Decoder(again).frozen
    np.testing.assert_array_equal(frozen(IDS), evaluate(model, IDS))
    assert sum(node.op == "IntegerWeight" for node in frozen._graph.nodes) == 2 * 7 + 1


@pytest.mark.parametrize(
    "temperature, top_p, chances",
    [
        (1, 1, [0.1, 0.5, 0.1, 0.3]),
        (0.5, 1, [1 / 36, 25 / 36, 1 / 36, 9 / 36]),
        (1, 0.7, [0, 5 / 8, 0, 3 / 8]),
    ],
)
def test_the_chances_of_a_draw(temperature, top_p, chances):
    model = minilow.Sequential(L.EmbedID(4, 4, np.tile(np.log([0.1, 0.5, 0.1, 0.3]), (4, 1))))
    decoder, draws = inference.Decoder(model), []
    for _ in range(2):
        minilow.random.seed(1)
        decoder.reset()
        draws.append(list(decoder.generate([0], 2000, temperature, top_p)))
    assert draws[0] == draws[1]
    np.testing.assert_allclose(np.bincount(draws[0], minlength=4) / 2000, chances, atol=0.03)


def attention_to_all(x):
    heads = x.reshape(*x.shape[:2], 1, 4).transpose(0, 2, 1, 3)
    return F.attention(heads, heads, heads).transpose(0, 2, 1, 3).reshape(x.shape)


@pytest.mark.parametrize(
    "layer, name",
    [
        (attention_to_all, "Attention"),
        (lambda x: x - F.mean(x, axis=1, keepdims=True), "Mean"),
        (lambda x: x[:, ::-1], "GetItem"),
        (lambda x: Q.Integer(8, "channel")(x), "Quantize"),
    ],
)
def test_tokens_that_meet_otherwise_are_refused(layer, name):
    with pytest.raises(ValueError, match=f"only in causal attention, but they can in {name}"):
        inference.Decoder(minilow.Sequential(L.EmbedID(5, 4), layer))


def test_a_frozen_model_of_one_length_is_refused():
    with pytest.raises(ValueError, match=r"dynamic=\(1,\)"):
        inference.Decoder(inference.freeze(transformer(), IDS))


def test_a_binary_model_decodes():
    decoder = inference.Decoder(
        minilow.models.Transformer(50, 32, 1, 2, context=70, precision=Precision.binary())
    )
    np.testing.assert_allclose(fed_in_pieces(decoder)[0], decoder.frozen(IDS[:1, :1])[0, 0], atol=1e-5)


def test_a_llama_also_takes_its_keys_and_values():
    model, past = transformer(**LLAMA), np.zeros((1, 2, 2, 1, 16), np.float32)
    step = inference.freeze(model, (IDS[:1, :2], past, past), dynamic=[(1,), (3,), (3,)])
    _, keys, values = step(IDS[:1, :5], past[:, :, :, :0], past[:, :, :, :0])
    np.testing.assert_allclose(
        step(IDS[:1, 5:9], keys, values)[0], evaluate(model, IDS[:1, :9])[:, 5:], atol=1e-5
    )


@pytest.mark.parametrize("kind", ["float", (8, None)], ids=str)
def test_a_llama_exports_to_onnx(kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    inference.export_onnx(model := transformer(kind, **LLAMA), IDS[:1], tmp_path / "m.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"input": IDS})
    assert np.median(abs(y - evaluate(model, IDS))) < 1e-2


@pytest.mark.parametrize(
    "name, change, words",
    [
        ("strips", lambda x: x | np.uint32(0xFF), "codes must be from"),
        ("strips", lambda x: x[:, 1:], "strips must be"),
        ("scales", lambda x: x * np.float16(np.inf), "scales must be finite"),
        ("scales", lambda x: x[1:], "scales must be"),
        ("tokenizer_settings", lambda x: x[1:], "tokenizer is damaged"),
    ],
)
def test_a_damaged_file_is_refused(name, change, words):
    arrays = dict(np.load(io.BytesIO(np.load(FIXTURE)["frozen"])))
    key = next(key for key in arrays if key.endswith(name))
    np.savez(file := io.BytesIO(), **arrays | {key: change(arrays[key])})
    with pytest.raises(ValueError, match=words):
        inference.load(file)


def test_the_stored_file_gives_what_it_gave():
    stored = np.load(FIXTURE)
    frozen = inference.load(io.BytesIO(stored["frozen"]))
    np.testing.assert_allclose(inference.Decoder(frozen).feed(IDS[0, :1]), stored["scores"], atol=1e-5)
    assert frozen.tokenizer.end_ids == (0,) and frozen.tokenizer.decode(frozen.tokenizer.encode(TEXT)) == TEXT


if __name__ == "__main__":
    model = transformer((4, 32), 262, 64, 40, **LLAMA)
    model.tokenizer = byte_tokenizer()
    decoder = inference.Decoder(model)
    frozen = np.frombuffer(saved(decoder.frozen), np.uint8)
    np.savez_compressed(FIXTURE, frozen=frozen, scores=decoder.feed(IDS[0, :1]))
