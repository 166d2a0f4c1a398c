"""A Hugging Face tokenizer as llama.cpp's vocabulary, which names its ways of splitting a text."""

import json
import re
from typing import Any

from minilow.datasets.tokenizer import Tokenizer
from minilow.utils.arguments import require

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# llama.cpp's name for each series of splits.
_SPLITS = {
    ("as GPT-2",): "gpt-2",
    ("each digit", "as GPT-2"): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
}


def add_vocabulary(gguf: Any, writer: Any, tokenizer: Tokenizer | None, size: int) -> None:
    """Add the tokenizer's entries for a model of so many tokens."""
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    marks = tokenizer.encode("a").tolist()  # which also checks the definition
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    require(model.get("type") == "BPE", f"its tokenizer must be BPE, got {model.get('type')}")
    merges = [pair if isinstance(pair, list) else pair.split(" ") for pair in model["merges"]]
    tokens, kinds = _tokens(gguf.TokenType, definition, size)
    if model.get("byte_fallback"):
        _add_sentencepiece(writer, definition, tokens, merges)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_name_of_splits(definition))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if tokenizer.start_id is not None:
        writer.add_bos_token_id(tokenizer.start_id)
    for add, token in zip((writer.add_eos_token_id, writer.add_eot_token_id), tokenizer.end_ids):
        add(token)
    writer.add_add_bos_token(marks[0] == tokenizer.start_id)
    writer.add_add_eos_token(marks[-1] in tokenizer.end_ids)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _tokens(kind: Any, definition: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """Return each id's text and kind."""
    model = definition["model"]
    entries = {}
    for text, number in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        entries[number] = text, kind.BYTE if is_byte else kind.NORMAL
    for added in definition.get("added_tokens") or ():
        entries[added["id"]] = added["content"], kind.CONTROL if added["special"] else kind.USER_DEFINED
    require(max(entries) < size, f"its tokenizer has the id {max(entries)}, but it has {size} tokens")
    found = [entries.get(number, (f"[PAD{number}]", kind.UNUSED)) for number in range(size)]
    return [text for text, _ in found], [int(each) for _, each in found]


def _parts(definition: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    """Return the steps of the 'normalizer' or the 'pre_tokenizer'."""
    whole = definition.get(stage)
    if whole is None:
        return []
    return whole[f"{stage.replace('_', '')}s"] if whole["type"] == "Sequence" else [whole]


def _name_of_splits(definition: dict[str, Any]) -> str:
    parts = _parts(definition, "pre_tokenizer")
    splits = []
    for part in parts:
        if part["type"] == "ByteLevel" and not part["add_prefix_space"]:
            splits += ["as GPT-2"] * part.get("use_regex", True)
        elif part["type"] == "Digits" and part["individual_digits"]:
            splits.append("each digit")
        else:
            splits.append(part.get("pattern", {}).get("Regex"))
    is_of_bytes = any(part["type"] == "ByteLevel" for part in parts)
    changes = [part["type"] for part in _parts(definition, "normalizer") if part["type"] != "NFC"]
    require(not changes, f"llama.cpp does not apply its tokenizer's normalizer, {', '.join(changes)}")
    require(
        is_of_bytes and tuple(splits) in _SPLITS,
        f"its tokenizer must split text as GPT-2, SmolLM, Llama 3 or Qwen 2 do, got {json.dumps(parts)}",
    )
    return _SPLITS[tuple(splits)]


def _add_sentencepiece(
    writer: Any, definition: dict[str, Any], tokens: list[str], merges: list[list[str]]
) -> None:
    """llama.cpp joins the pair whose token has the best score, so an earlier merge gets a better one."""
    parts = _parts(definition, "normalizer") + _parts(definition, "pre_tokenizer")
    others = {part["type"] for part in parts} - {"Prepend", "Replace", "Metaspace"}
    require(
        parts and not others,
        f"its tokenizer must only mark spaces, as Llama 2's does, got {json.dumps(parts)}",
    )
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    prepends = [part["type"] != "Replace" and part.get("prepend_scheme") != "never" for part in parts]
    writer.add_add_space_prefix(any(prepends))
