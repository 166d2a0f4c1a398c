"""Llama checkpoints and their tokenizers.

The fixture is a random model, with the scores that the transformers library gives it. That library wrote it,
under `python -m tests.models.test_checkpoints`.
"""

import copy
import json
import tracemalloc

import numpy as np
import pytest

from minilow import inference
from minilow.models import Transformer
from tests.inference.models import evaluate, reloaded
from tests.support import release
from tests.support.llamas import IDS, TEXT, byte_tokenizer, sentencepiece_tokenizer, write_checkpoint

safetensors = pytest.importorskip("safetensors.numpy")
FOLDER = release.FIXTURES / "tiny_llama"


def test_the_scores_are_those_of_transformers():
    model, expected = Transformer.from_pretrained(FOLDER), np.load(FOLDER / "scores.npy")
    np.testing.assert_allclose(evaluate(model, IDS[:1]), expected, atol=2e-5)
    np.testing.assert_allclose(inference.Decoder(model).feed(IDS[0]), expected[0, -1], atol=2e-5)
    assert model.tokenizer is None and model.head.W is not model.embed.W


def test_a_tied_checkpoint_keeps_its_tokenizer_when_frozen(tmp_path):
    model = Transformer.from_pretrained(
        write_checkpoint(tmp_path, rope_theta=500, rope_scaling=None, head_dim=16)
    )
    assert model.head.W is model.embed.W and model.blocks[0].rotary_base == 500
    assert reloaded(inference.Decoder(model).frozen).tokenizer == model.tokenizer
    assert model.tokenizer.end_ids == (0,)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"rope_type": "llama3", "factor": 8}},
        {"rope_scaling": {"type": "linear", "factor": 2}},
        {"rope_parameters": {"rope_type": "yarn"}},
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"head_dim": 8},
        {"sliding_window": 16},
        {"quantization_config": {"bits": 4}},
        {"something_new": False},
        {"model_type": "qwen2"},
        {"hidden_size": "32"},
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_named(changes, tmp_path):
    with pytest.raises(ValueError, match=next(iter(changes))):
        Transformer.from_pretrained(write_checkpoint(tmp_path, **changes))


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"vocab_size": 10**12}, "no embed.weight of shape"),
        ({"num_hidden_layers": 10**9}, "no blocks"),
        ({"num_key_value_heads": 1}, "blocks.0.key.weight"),
        ({"tie_word_embeddings": False}, "head.weight"),
    ],
)
def test_weights_that_do_not_fit_are_named(changes, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        Transformer.from_pretrained(write_checkpoint(tmp_path, **changes))


def test_the_settings_of_generating_that_old_configs_hold_are_passed_over(tmp_path):
    old = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "length_penalty": 1.0, "pruned_heads": {}}
    Transformer.from_pretrained(write_checkpoint(tmp_path, **old))
    with pytest.raises(ValueError, match="pruned_heads"):
        Transformer.from_pretrained(write_checkpoint(tmp_path, pruned_heads={"0": [1]}))


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    weights = safetensors.load_file(path)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    safetensors.save_file(weights, path)
    model = Transformer.from_pretrained(tmp_path)
    assert model.head.W is model.embed.W and (model.embed.W.array == weights["lm_head.weight"]).all()


def test_loading_holds_little_more_than_two_copies_of_the_weights(tmp_path):
    path = write_checkpoint(tmp_path, num_hidden_layers=16, intermediate_size=1024) / "model.safetensors"
    weights = safetensors.load_file(path)
    for name in [name for name in weights if ".0." in name]:
        array = weights[name]
        wide = np.resize(array, [1024 if length == 64 else length for length in array.shape])
        weights |= {name.replace(".0.", f".{number}."): wide for number in range(16)}
    safetensors.save_file(weights, path)
    tracemalloc.start()
    try:
        Transformer.from_pretrained(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * path.stat().st_size


@pytest.mark.parametrize("token", ["<end>", {"content": "<end>"}], ids=["text", "object"])
def test_the_tokenizers_own_end_token_comes_first(token, tmp_path):
    write_checkpoint(tmp_path, bos_token_id=None, eos_token_id=[7, 0])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": token, "eos_token": token}))
    tokenizer = Transformer.from_pretrained(tmp_path).tokenizer
    assert (tokenizer.start_id, tokenizer.end_ids) == (0, (0, 7))


def test_a_missing_folder_and_a_damaged_config(tmp_path):
    with pytest.raises(FileNotFoundError, match="neither a folder nor"):
        Transformer.from_pretrained(tmp_path / "absent")
    config = write_checkpoint(tmp_path) / "config.json"
    config.write_text(config.read_text(), "utf-8-sig")
    Transformer.from_pretrained(tmp_path)
    config.write_text("{")
    with pytest.raises(ValueError, match="config.json is not JSON"):
        Transformer.from_pretrained(tmp_path)


def test_a_tokenizer_streams_whole_characters():
    tokenizer = byte_tokenizer()
    ids = tokenizer.encode(TEXT + "<end>")
    assert ids.dtype == np.int32 and ids[-1] == 0 and len(ids) < len(TEXT.encode())
    pieces = list(copy.deepcopy(tokenizer).stream(ids[2:], after=ids[:2]))
    assert "".join(pieces) == TEXT[2:] and "—" in pieces
    assert list(tokenizer.stream(tokenizer.encode("a—")[:2])) == ["a", "\ufffd"]


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_a_stream_goes_on_from_any_prompt(make):
    tokenizer, text = make(), " the  日本語の本 😀😀😀 to"
    ids = tokenizer.encode(text).tolist()
    for cut in range(1, len(text)):
        prompt = tokenizer.encode(text[:cut]).tolist()
        if prompt == ids[: len(prompt)]:
            assert "".join(tokenizer.stream(ids[len(prompt) :], prompt)) == text[cut:]


def test_a_tokenizer_names_bad_input():
    tokenizer = byte_tokenizer()
    with pytest.raises(ValueError, match="text must be valid Unicode"):
        tokenizer.encode("caf\udce9")
    with pytest.raises(ValueError, match="an id must be at least 0"):
        tokenizer.decode([-1])
    with pytest.raises(TypeError, match="an id must be an integer"):
        tokenizer.decode([1.5])


def test_lengths_from_training_do_not_cut_a_text(tmp_path):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    limit = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": limit}))
    assert len(Transformer.from_pretrained(tmp_path).tokenizer.encode(TEXT)) > 4


if __name__ == "__main__":
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "rope_theta": 300.0, "rms_norm_eps": 0.01}
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter.copy_(torch.randn_like(parameter).bfloat16() / 2)
        scores = theirs(torch.from_numpy(IDS[:1]).long()).logits.numpy()
    theirs.bfloat16().save_pretrained(FOLDER)
    np.save(FOLDER / "scores.npy", scores)
