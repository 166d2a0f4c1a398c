"""Llama checkpoints and their tokenizers.

The fixture is a random model, with the scores that the transformers library gives it. That library wrote it,
under `python -m tests.models.test_checkpoints`.
"""

import copy
import json

import numpy as np
import pytest

from minilow import inference
from minilow.models import Transformer
from tests.inference.models import evaluate, reloaded
from tests.support import release
from tests.support.llamas import IDS, TEXT, byte_tokenizer, write_checkpoint

pytest.importorskip("safetensors")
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
        ({"num_key_value_heads": 1}, "key.weight"),
        ({"tie_word_embeddings": False}, "head.weight"),
    ],
)
def test_weights_that_do_not_fit_are_named(changes, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        Transformer.from_pretrained(write_checkpoint(tmp_path, **changes))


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
