"""GGUF files, read back by the gguf package, and run by llama.cpp where that is installed."""

import dataclasses
import json

import numpy as np
import pytest

import minilow
import minilow.links as L
from minilow import inference
from tests.inference.models import evaluate
from tests.support.llamas import LLAMA, TEXT, byte_tokenizer, sentencepiece_tokenizer, transformer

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


def changed(tokenizer, model=None, **stages):
    definition = json.loads(tokenizer.definition) | stages
    definition["model"] |= model or {}
    return dataclasses.replace(tokenizer, definition=json.dumps(definition))


def with_tokenizer(kind="float", **changes):
    model = transformer(kind, 270, 64, 96, **LLAMA)
    model.tokenizer = changed(byte_tokenizer(), **changes)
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


def split_as(digits, behavior="Isolated", **model):
    """As Llama 3 and Qwen 2 do, which differ in their runs of digits."""
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    others = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    parts = [
        {
            "type": "Split",
            "pattern": {"Regex": words + digits + others},
            "behavior": behavior,
            "invert": False,
        },
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
    ]
    return changed(byte_tokenizer(), model, pre_tokenizer={"type": "Sequence", "pretokenizers": parts})


def metaspace(scheme, split=False):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return changed(sentencepiece_tokenizer(), normalizer=None, pre_tokenizer=step)


def edited(tokenizer, old, new):
    return dataclasses.replace(tokenizer, definition=tokenizer.definition.replace(old, new))


def as_the_library_saves_it(tokenizer):
    """From version 1 on, that is another layout."""
    engine = pytest.importorskip("tokenizers").Tokenizer.from_str(tokenizer.definition)
    return dataclasses.replace(tokenizer, definition=engine.to_str())


def model_with(tokenizer):
    model = transformer("float", 270, 32, 32, **LLAMA)
    model.tokenizer = tokenizer
    return model


TOKENIZERS = [
    (lambda: edited(byte_tokenizer(), '"type": "BPE", ', ""), {"pre": "gpt-2", "add_bos_token": False}),
    (lambda: split_as(r"\p{N}{1,3}", ignore_merges=True), {"pre": "llama-bpe"}),
    (lambda: split_as(r"\p{N}"), {"pre": "qwen2"}),
    (sentencepiece_tokenizer, {"model": "llama", "add_space_prefix": True, "add_bos_token": True}),
    (lambda: metaspace("first"), {"add_space_prefix": True, "add_eos_token": False}),
    (lambda: metaspace("never"), {"add_space_prefix": False}),
    (
        lambda: dataclasses.replace(byte_tokenizer(), end_ids=(0, 1, 2)),
        {"eot_token_id": 1, "eom_token_id": 2},
    ),
]


@pytest.mark.parametrize("make, expected", TOKENIZERS)
def test_each_kind_of_tokenizer_is_known_in_either_layout(make, expected, tmp_path):
    for tokenizer in (make(), as_the_library_saves_it(make())):
        fields, _ = exported(model_with(tokenizer), tmp_path)
        assert {name: fields[f"tokenizer.ggml.{name}"] for name in expected} == expected


@pytest.mark.parametrize("make", [make for make, _ in TOKENIZERS])
def test_llama_cpp_gives_the_ids_of_each_kind(make, tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")
    inference.export_gguf(model := model_with(make()), tmp_path / "m.gguf")
    theirs = llama_cpp.Llama(str(tmp_path / "m.gguf"), vocab_only=True, verbose=False)
    assert theirs.tokenize(TEXT.encode()) == model.tokenizer.encode(TEXT).tolist()


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: split_as(r"\p{N}{1,3}"), "ignore_merges must be true"),
        (lambda: split_as(r"\p{N}", ignore_merges=True), "ignore_merges must be false"),
        (lambda: split_as(r"\p{N}", "Contiguous"), "must split text as"),
        (lambda: changed(byte_tokenizer(), {"merges": []}), "must have merges"),
        (lambda: changed(byte_tokenizer(), {"dropout": 0.1}), "dropout"),
        (lambda: edited(byte_tokenizer(), '"rstrip": false', '"rstrip": true'), "rstrip to the token <end>"),
        (lambda: dataclasses.replace(byte_tokenizer(), end_ids=()), "must have end_ids"),
        (lambda: dataclasses.replace(byte_tokenizer(), end_ids=(270,)), "has the id 270"),
        (lambda: dataclasses.replace(sentencepiece_tokenizer(), start_id=None), "may add only its start_id"),
        (lambda: metaspace("first", split=True), "must only mark spaces"),
        (
            lambda: edited(sentencepiece_tokenizer(), '"String": " "', '"String": "-"'),
            "must only mark spaces",
        ),
        (lambda: changed(sentencepiece_tokenizer(), {"merges": [["▁", "t"], ["h", "e"]]}), "merges lack"),
        (lambda: edited(sentencepiece_tokenizer(), "<0xFF>", "<last>"), "(?i)byte"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(make, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        inference.export_gguf(model_with(make()), tmp_path / "m.gguf")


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
