"""GGUF files, read back by the gguf package, and run by llama.cpp where that is installed."""

import dataclasses
import json

import numpy as np
import pytest

import minilow
import minilow.links as L
from minilow import inference
from tests.inference.models import evaluate
from tests.support.llamas import LLAMA, TEXT, byte_tokenizer, transformer

gguf = pytest.importorskip("gguf")


def exported(model, path):
    inference.export_gguf(model, path / "m.gguf")
    file = gguf.GGUFReader(path / "m.gguf")
    return {name: field.contents() for name, field in file.fields.items()}, {x.name: x for x in file.tensors}


@pytest.mark.parametrize(
    "kind, width, name, error",
    [
        ((4, 32), 64, "Q4_0", 0),
        ((3, 128), 192, "Q4_0", 0),
        ((8, 64), 64, "Q8_0", 0),
        ((8, None), 64, "Q8_0", 2**-11),
        ("bitnet", 256, "TQ2_0", 2**-11),
        ("bitnet", 64, "Q4_0", 2**-11),
        ("float", 64, "F32", 0),
    ],
    ids=str,
)
def test_the_weights_keep_their_integers(kind, width, name, error, tmp_path):
    model = transformer(kind, width=width, **LLAMA)
    fields, tensors = exported(model, tmp_path)
    assert "output.weight" not in tensors and tensors["blk.1.ffn_down.weight"].tensor_type.name == "F32"
    for theirs, layer in (("ffn_up", model.blocks[1].up), ("attn_k", model.blocks[1].key)):
        tensor, W = tensors[f"blk.1.{theirs}.weight"], layer.W
        W = (layer.precision.weight(W) if layer.precision else W).array
        if theirs == "attn_k":
            W = W[[16 * head + i + half for head in range(2) for i in range(8) for half in (0, 8)]]
        assert tensor.tensor_type.name == name
        np.testing.assert_allclose(gguf.dequantize(tensor.data, tensor.tensor_type), W, rtol=error)
    assert fields["llama.attention.head_count_kv"] == 2 and fields["llama.context_length"] == 70
    assert fields["tokenizer.ggml.model"] == "none"


def with_tokenizer(kind="float", **changes):
    model, tokenizer = transformer(kind, 270, 64, 96, **LLAMA), byte_tokenizer()
    model.tokenizer = dataclasses.replace(
        tokenizer, definition=json.dumps(json.loads(tokenizer.definition) | changes)
    )
    return model


def test_the_tokenizer_goes_along(tmp_path):
    fields, _ = exported(with_tokenizer(), tmp_path)
    tokens, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    assert (tokens[0], tokens[261], tokens[269]) == ("<end>", "Ġbe", "[PAD269]") and kinds[
        0
    ] == gguf.TokenType.CONTROL
    assert fields["tokenizer.ggml.pre"] == "gpt-2" and fields["tokenizer.ggml.merges"][2] == "Ġt he"
    assert (
        fields["tokenizer.chat_template"] == "{{ messages }}" and not fields["tokenizer.ggml.add_bos_token"]
    )


def with_bias():
    model = transformer(**LLAMA)
    model.blocks[1].up = L.Linear(96, 100)
    return model


@pytest.mark.parametrize(
    "make, words",
    [
        (transformer, "positions='rotary'"),
        (with_bias, "Linear /blocks/1/up in place of blk.1.ffn_up"),
        (lambda: minilow.Sequential(L.EmbedID(4, 4)), "no attention"),
        (lambda: with_tokenizer(normalizer={"type": "Lowercase"}), "normalizer, Lowercase"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(make, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        inference.export_gguf(make(), tmp_path / "m.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["float", (4, 32), "bitnet"], ids=str)
def test_llama_cpp_gives_the_ids_and_the_scores(kind, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")  # which takes minutes to build
    inference.export_gguf(model := with_tokenizer(kind), tmp_path / "m.gguf")
    theirs = llama_cpp.Llama(str(tmp_path / "m.gguf"), n_ctx=64, n_threads=1, logits_all=True, verbose=False)
    ids = model.tokenizer.encode(TEXT)
    assert theirs.tokenize(TEXT.encode()) == ids.tolist()
    theirs.eval(ids[:60])
    assert np.corrcoef(theirs.scores[:60].ravel(), evaluate(model, ids[None, :60]).ravel())[0, 1] > 0.995
