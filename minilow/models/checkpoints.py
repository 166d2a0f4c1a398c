"""Reading a Llama-family checkpoint in Hugging Face's layout."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from minilow.core.containers import Chain
from minilow.datasets.tokenizer import Tokenizer
from minilow.serializers import safetensors_files
from minilow.serializers.state_dicts import load_state_dict
from minilow.utils.arguments import import_extra, require

_FAMILY = ("llama", "mistral")
_SIZES = {
    "vocab_size": "vocabulary",
    "hidden_size": "width",
    "num_hidden_layers": "depth",
    "num_attention_heads": "heads",
    "intermediate_size": "hidden",
    "max_position_embeddings": "context",
}
# The values of a setting that are implemented.
_ONLY: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0, None),
    "rope_interleaved": (False,),
    "rope_type": ("default",),
    "partial_rotary_factor": (1, None),
    "sliding_window": (None,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
    "architectures": (None, ["LlamaForCausalLM"], ["MistralForCausalLM"]),
}
# Settings that do not change the scores.
_IDLE = re.compile(
    r"_.*|.*_token_id|.*_version|(torch_)?dtype|initializer_range|is_llama_config|pretraining_tp|use_cache"
    r"|transformers\.js_config|unsloth_fixed|output_attentions|output_hidden_states|return_dict|id2label"
    r"|label2id|problem_type|chunk_size_feed_forward|max_length|max_sequence_length|tokenizer_class"
    # Before version 5, transformers also wrote those of generating, and some that a Llama never reads.
    r"|do_sample|temperature|top_k|top_p|typical_p|min_length|early_stopping|num_beams|num_beam_groups"
    r"|(diversity|length|repetition|exponential_decay_length)_penalty|(encoder_)?no_repeat_ngram_size"
    r"|bad_words_ids|(begin_)?suppress_tokens|num_return_sequences|remove_invalid_values|output_scores"
    r"|return_dict_in_generate|prefix|finetuning_task|task_specific_params|is_decoder|tie_encoder_decoder"
    r"|cross_attention_hidden_size|tf_legacy_loss|torchscript|use_bfloat16|gradient_checkpointing"
)
_NAMES = {
    "model.embed_tokens": "embed",
    "model.layers": "blocks",
    "model.norm": "norm",
    "lm_head": "head",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "gate_norm",
    "self_attn.q_proj": "query",
    "self_attn.k_proj": "key",
    "self_attn.v_proj": "value",
    "self_attn.o_proj": "output",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj": "down",
}


def folder_of(name_or_folder: str | os.PathLike[str]) -> Path:
    """Return a local folder. A model's name is downloaded, its weights only once its settings are known."""
    name = os.fspath(name_or_folder)
    if os.path.isdir(name):
        return Path(name)
    is_name = isinstance(name_or_folder, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)
    if not is_name or os.path.exists(name):
        raise FileNotFoundError(f"{name} is neither a folder nor a Hugging Face name such as 'owner/model'")
    hub = import_extra("huggingface_hub", "hub", "downloading a model")
    try:
        settings_in(Path(hub.hf_hub_download(name, "config.json")).parent)
        wanted = [
            "config.json",
            "generation_config.json",
            "tokenizer*.json",
            "*.jinja",
            "model*.safetensors*",
        ]
        return Path(hub.snapshot_download(name, allow_patterns=wanted))
    except OSError as error:
        raise OSError(f"{name} is no folder, and cannot be fetched from Hugging Face: {error}") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error})") from None
    require(isinstance(content, dict), f"{path} must hold a JSON object")
    return content


def settings_in(folder: Path) -> dict[str, Any]:
    """Return the arguments of `Transformer` that config.json gives, or name all that it cannot do."""
    path = folder / "config.json"
    config = _read_json(path)
    kind = config.pop("model_type", None)
    require(kind in _FAMILY, f"model_type in {path} must be {' or '.join(_FAMILY)}, got {kind!r}")
    lacking = [name for name in _SIZES if type(config.get(name)) is not int or config[name] < 1]
    require(not lacking, f"{path} must give {', '.join(lacking)} as positive integers")
    for name in ("rope_parameters", "rope_scaling"):
        rope = config.pop(name, None) or {}
        is_plain = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in (None, "default")
        config |= {key: rope[key] for key in rope.keys() - {"type"}} if is_plain else {name: rope}

    settings = {ours: config.pop(theirs) for theirs, ours in _SIZES.items()}
    is_mistral = kind == "mistral"  # whose defaults differ
    settings["kv_heads"] = config.pop("num_key_value_heads", 8 if is_mistral else None)
    settings["tie_head"] = config.pop("tie_word_embeddings", False)
    settings["rotary_base"] = config.pop("rope_theta", 10000.0)
    settings["eps"] = config.pop("rms_norm_eps", 1e-6)
    window = config.setdefault("sliding_window", 4096 if is_mistral else None)
    if isinstance(window, int) and window >= settings["context"]:  # it never hides a key
        del config["sliding_window"]

    only = _ONLY | {"head_dim": (None, settings["width"] / settings["heads"])}
    refused = [
        f"{name}={json.dumps(value)}"
        for name, value in config.items()
        if value not in only.get(name, ()) and not _IDLE.fullmatch(name)
    ]
    require(not refused, f"{path} has settings that minilow does not implement: {', '.join(refused)}")
    return settings | {"positions": "rotary"}


def weights_in(folder: Path) -> dict[str, np.ndarray]:
    """Return the checkpoint's arrays under the names of `Transformer`'s links."""
    known = re.compile("|".join(map(re.escape, _NAMES)))
    return {
        known.sub(lambda match: _NAMES[match[0]], name): array
        for name, array in safetensors_files.read(folder).items()
        if not name.endswith("rotary_emb.inv_freq")  # which follows from the base
    }


def check_sizes(settings: dict[str, Any], weights: dict[str, np.ndarray]) -> None:
    """Check the sizes before a model is allocated, since a damaged one could be vast."""
    # A tied table is stored under either of its names.
    table = "head.weight" if settings["tie_head"] and "head.weight" in weights else "embed.weight"
    last = f"blocks.{settings['depth'] - 1}.up.weight"
    for name, rows in ((table, settings["vocabulary"]), (last, settings["hidden"])):
        shape = rows, settings["width"]
        fits = name in weights and weights[name].shape == shape
        require(fits, f"its weights have no {name} of shape {shape}")


def move_weights(weights: dict[str, np.ndarray], model: Chain) -> None:
    """Load a Transformer a block at a time, since loading takes two more copies of what it is given."""
    for number, block in enumerate(model["blocks"]):
        path = f"blocks.{number}"
        names = [name for name in weights if name.startswith(f"{path}.")]
        load_state_dict({name: weights.pop(name) for name in names}, Chain(**{path: block}))
    load_state_dict(weights, Chain(embed=model["embed"], norm=model["norm"], head=model["head"]))


def tokenizer_in(folder: Path) -> Tokenizer | None:
    """Return the folder's tokenizer, if it has a tokenizer.json."""
    if not (folder / "tokenizer.json").exists():
        return None
    # Lengths that are left over from training must not cut or pad a text.
    content = _read_json(folder / "tokenizer.json") | {"truncation": None, "padding": None}
    definition = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    about: dict[str, Any] = {}
    for name in ("tokenizer_config.json", "config.json", "generation_config.json"):
        if (folder / name).exists():
            about |= {key: value for key, value in _read_json(folder / name).items() if value is not None}
    template = about.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text("utf-8")
    starts = _ids_of("bos_token", about, content)
    ends = _ids_of("eos_token", about, content)
    return Tokenizer(definition, next(iter(starts), None), ends, template if type(template) is str else None)


def _ids_of(role: str, about: dict[str, Any], definition: dict[str, Any]) -> tuple[int, ...]:
    """Return the tokenizer's token for a role, and then the model's, which fine-tuning may leave stale."""
    token = about.get(role)
    text = token.get("content") if isinstance(token, dict) else token
    own = [added["id"] for added in definition.get("added_tokens") or () if added["content"] == text]
    given = about.get(f"{role}_id", [])
    others = given if isinstance(given, list) else [given]
    return (*own, *(number for number in others if number not in own))
