"""Tiny language models, their tokenizers, and checkpoints of them."""

import json

import numpy as np
import pytest

import minilow
from minilow import Precision, datasets, models

TEXT = "To be, or not to be: 12 naïve cafés — that's the question.\n  Whether 'tis nobler in the mind? "
IDS = np.random.default_rng(0).integers(50, size=(4, 70), dtype=np.int32)
LLAMA = {"positions": "rotary", "kv_heads": 2, "tie_head": True}


def transformer(kind="float", vocabulary=50, width=96, hidden=100, **options):
    """`kind` is 'float', 'bitnet', or the (bits, group) of `quantize`."""
    minilow.random.seed(0)
    precision = Precision.bitnet() if kind == "bitnet" else None
    model = models.Transformer(vocabulary, width, 2, width // 16, hidden, 70, precision=precision, **options)
    return model if isinstance(kind, str) else minilow.quantize(model, [IDS], kind[0], group=kind[1])


def byte_tokenizer():
    """GPT-2's kind, with the 256 bytes, a few merges and an end token."""
    pytest.importorskip("tokenizers")
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*map(chr, shown), *map(chr, range(256, 256 + 256 - len(shown)))]
    merges = [["Ġ", "t"], ["h", "e"], ["Ġt", "he"], ["Ġ", "b"], ["Ġb", "e"]]
    tokens = ["<end>", *letters, *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    of_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<end>", "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": of_bytes,
        "post_processor": None,
        "decoder": of_bytes,
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(tokens)}, "merges": merges},
    }
    return datasets.Tokenizer(json.dumps(definition), 0, (0,), "{{ messages }}")


def sentencepiece_tokenizer():
    """Llama 2's kind, which spells unknown characters in bytes and puts its start token in front."""
    pytest.importorskip("tokenizers")
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"]]
    octets = [f"<0x{number:02X}>" for number in range(256)]
    tokens = ["<s>", "</s>", *octets, *"▁theo", *map("".join, merges)]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    unmark = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    template = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": tokens[i], "special": True, **flags} for i in (0, 1)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, mark]},
        "pre_tokenizer": None,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": template,
            "pair": [*template, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}, strip],
        },
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {text: i for i, text in enumerate(tokens)},
            "merges": merges,
        },
    }
    return datasets.Tokenizer(json.dumps(definition), 0, (1,))


def write_checkpoint(folder, **changes):
    """Write a random Llama with `byte_tokenizer`, as Hugging Face lays it out."""
    safetensors = pytest.importorskip("safetensors.numpy")
    config = {
        "model_type": "llama",
        "vocab_size": 270,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "max_position_embeddings": 40,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    block = {f"self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    block |= {"mlp.gate_proj": (64, 32), "mlp.up_proj": (64, 32), "mlp.down_proj": (32, 64)}
    block |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {"embed_tokens": (270, 32), "norm": (32,)} | {f"layers.0.{name}": x for name, x in block.items()}
    rng = np.random.default_rng(0)
    weights = {f"model.{name}.weight": rng.standard_normal(x, np.float32) / 2 for name, x in shapes.items()}
    folder.mkdir(exist_ok=True)
    safetensors.save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "tokenizer.json").write_text(byte_tokenizer().definition)
    return folder
