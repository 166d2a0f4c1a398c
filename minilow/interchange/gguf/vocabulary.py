"""A Hugging Face tokenizer as llama.cpp's vocabulary, which names its ways of splitting a text.

A tokenizer.json has two layouts: that of version 1.0, and that of 2.0, which `tokenizers` 1 writes.
"""

import json
import re
from typing import Any

from minilow.datasets.tokenizer import Tokenizer
from minilow.utils.arguments import require

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# llama.cpp's name for each series of splits.
_SPLITS = {
    (_GPT2,): "gpt-2",
    ("each digit", _GPT2): "smollm",
    (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORDS.replace("DIGITS", r"\p{N}"),): "qwen2",
}
_SPACE = "▁"  # as SentencePiece marks it
_PREPEND = {"type": "Prepend", "prepend": _SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}


def add_vocabulary(gguf: Any, writer: Any, tokenizer: Tokenizer | None, size: int) -> None:
    """Add the tokenizer's entries for a model of so many tokens."""
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    _add_marks(writer, tokenizer, size)  # which also checks the definition
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    require("merges" in model, f"its tokenizer must be BPE, got {model.get('type')}")
    for name in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        require(not model.get(name), f"llama.cpp does not apply its tokenizer's {name}")
    merges = [pair if isinstance(pair, list) else pair.split(" ") for pair in model["merges"]]
    tokens, kinds = _tokens(gguf.TokenType, definition, size)
    if model.get("byte_fallback"):
        _add_sentencepiece(writer, definition, tokens, merges)
        require(kinds.count(gguf.TokenType.BYTE) == 256, "its tokenizer's byte_fallback needs all 256 bytes")
    else:
        _add_byte_pairs(writer, definition, merges)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_marks(writer: Any, tokenizer: Tokenizer, size: int) -> None:
    """Add the tokens that start and end a text, and whether encoding adds them."""
    start = [] if tokenizer.start_id is None else [tokenizer.start_id]
    ends = list(tokenizer.end_ids)
    require(ends, "its tokenizer must have end_ids (eos_token_id), or llama.cpp ends at an ordinary token")
    require(
        max(start + ends) < size, f"its tokenizer has the id {max(start + ends)}, but it has {size} tokens"
    )
    added = tokenizer.encode("").tolist()
    front = added[:1] if added[:1] == tokenizer.encode("a")[:1].tolist() else []
    back = added[len(front) :]
    require(
        front in ([], start) and back in ([], ends[:1]),
        f"its tokenizer may add only its start_id and its first end id to a text, but adds {added}",
    )
    if start:
        writer.add_bos_token_id(*start)
    for add, token in zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends):
        add(token)
    writer.add_add_bos_token(bool(front))
    writer.add_add_eos_token(bool(back))


def _tokens(kind: Any, definition: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """Return each id's text and kind."""
    model = definition["model"]
    entries = {}
    for text, number in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        entries[number] = text, kind.BYTE if is_byte else kind.NORMAL
    for added in definition.get("added_tokens") or ():
        for name in ("single_word", "lstrip", "rstrip"):
            require(not added.get(name), f"llama.cpp does not apply {name} to the token {added['content']}")
        entries[added["id"]] = added["content"], kind.CONTROL if added["special"] else kind.USER_DEFINED
    require(max(entries) < size, f"its tokenizer has the id {max(entries)}, but it has {size} tokens")
    found = [entries.get(number, (f"[PAD{number}]", kind.UNUSED)) for number in range(size)]
    return [text for text, _ in found], [int(each) for _, each in found]


def _parts(definition: dict[str, Any], *stages: str) -> list[dict[str, Any]]:
    """Return the steps of some stages, such as 'normalizer' and 'pre_tokenizer'."""
    parts = []
    for stage in stages:
        if whole := definition.get(stage):
            parts += whole.get(f"{stage.replace('_', '')}s", [whole])  # if it is a Sequence
    return parts


def _add_byte_pairs(writer: Any, definition: dict[str, Any], merges: list[list[str]]) -> None:
    name = _name_of_splits(definition)
    require(merges, "its tokenizer must have merges")
    # llama.cpp ties to the splits whether a word in the vocabulary is taken whole.
    takes_words = name == "llama-bpe"
    require(
        bool(definition["model"].get("ignore_merges")) == takes_words,
        f"its tokenizer splits text as {name}, so ignore_merges must be {json.dumps(takes_words)}",
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in merges])


def _name_of_splits(definition: dict[str, Any]) -> str:
    parts = _parts(definition, "pre_tokenizer", "piece_normalizer")
    splits = []
    for part in parts:
        if part["type"] == "ByteLevel" and not part["add_prefix_space"]:
            splits += [_GPT2] * part.get("use_regex", True)
        elif part["type"] == "Digits" and part["individual_digits"]:
            splits.append("each digit")
        elif part["type"] == "Split" and part.get("behavior", "Isolated") == "Isolated":
            regex = part["pattern"].get("Regex")
            splits.append(regex["pattern"] if isinstance(regex, dict) else regex)
        else:
            splits.append(part["type"])
    is_of_bytes = definition["model"].get("byte_level") or (parts and parts[-1]["type"] == "ByteLevel")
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
    prepends = _prepends_space(definition)
    _check_merges(definition, merges)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(prepends)


def _prepends_space(definition: dict[str, Any]) -> bool:
    """Return whether a text gets a space in front. Marking spaces must be all that is done to it."""
    parts = _parts(definition, "normalizer", "pre_tokenizer", "piece_normalizer")
    if parts in ([_PREPEND, _REPLACE], [_REPLACE]):
        return _PREPEND in parts
    step = parts[0] if len(parts) == 1 else {}
    is_metaspace = step.get("type") == "Metaspace" and step["replacement"] == _SPACE
    keeps_whole = step.get("split") is False or step.get("whitespace_match") == "only_space"
    require(
        is_metaspace and keeps_whole,
        f"its tokenizer must only mark spaces, as Llama 2's does, got {json.dumps(parts)}",
    )
    return "never" not in (step.get("prepend_scheme"), step.get("prepend"))


def _check_merges(definition: dict[str, Any], merges: list[list[str]]) -> None:
    """As SentencePiece does, llama.cpp joins any two tokens that spell a third."""
    model = definition["model"]
    require(not model.get("ignore_merges"), "llama.cpp does not apply its tokenizer's ignore_merges")
    tokens = model["vocab"].keys() - {added["content"] for added in definition.get("added_tokens") or ()}
    pairs = {(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))}
    lacking = sorted(pair for pair in pairs - set(map(tuple, merges)) if tokens.issuperset(pair))
    if lacking:
        raise ValueError(f"its tokenizer's merges lack {lacking[0]}, which llama.cpp would join")
