"""The commands for language models: `minilow generate`, and `minilow quantize` on a text."""

import argparse
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import minilow
from minilow import inference, models
from minilow.cli.common import print_weakest, weakest_layers
from minilow.datasets.tokenizer import Tokenizer
from minilow.interchange.gguf import check_tokenizer
from minilow.utils.arguments import integer, require
from minilow.utils.files import prepare_folder, refuse_to_overwrite

_PASSAGE = 256  # tokens
_PASSAGES, _MOST_ASIDE = 32, 8
_PIECE = 2048  # characters that are drawn together
_GROUP = 32


def _tokenizer_of(model: models.Transformer | inference.Decoder, name: str) -> Tokenizer:
    tokenizer = model.frozen.tokenizer if isinstance(model, inference.Decoder) else model.tokenizer
    if tokenizer is None:
        raise ValueError(f"{name} has no tokenizer: it must come from a checkpoint with a tokenizer.json")
    return tokenizer


def generate(args: argparse.Namespace) -> None:
    """Go on from a prompt with a language model, and print the text as it comes."""
    integer("--count", args.count, 0)
    if args.seed is not None:
        minilow.random.seed(integer("--seed", args.seed, 0))
    suffix = Path(args.model).suffix.lower()
    require(
        suffix not in (".gguf", ".safetensors", ".json") or os.path.isdir(args.model),
        f"MODEL must be a frozen .npz file, or a checkpoint's folder or name, got {args.model}",
    )
    is_file = os.path.isfile(args.model) or suffix == ".npz"
    decoder = inference.Decoder(
        inference.load(args.model) if is_file else models.Transformer.from_pretrained(args.model)
    )
    tokenizer = _tokenizer_of(decoder, args.model)
    prompt = tokenizer.encode(args.prompt).tolist() or [tokenizer.start_id]
    require(prompt[0] is not None, "PROMPT must hold some text")
    count = min(args.count, max(decoder.context + 1 - len(prompt), 0))
    ids = decoder.generate(prompt, count, args.temperature, args.top_p)
    for text in tokenizer.stream(itertools.takewhile(lambda n: n not in tokenizer.end_ids, ids), prompt):
        print(text, end="", flush=True)
    print()
    require(
        len(decoder) <= decoder.context or count == args.count,
        f"the context of {decoder.context} tokens is full",
    )


def quantize_on_text(args: argparse.Namespace) -> dict[str, Any]:
    """Quantise a language model on some passages of a text, and compare it with the original on others."""
    suffix = Path(args.out).suffix.lower()
    require(
        suffix in (".npz", ".gguf") and not os.path.isdir(args.out),
        f"OUT must be a file that ends in .npz or .gguf, got {args.out}",
    )
    require(args.pixels is args.classes is None, "--pixels and --classes do not go with a language model")
    text = "\n".join(map(_read_text, args.data))
    refuse_to_overwrite(args.data, [args.out])
    model = models.Transformer.from_pretrained(args.model)
    tokenizer = _tokenizer_of(model, args.model)
    if suffix == ".gguf":  # before the long part
        check_tokenizer(tokenizer, len(model.embed.W))
    given, aside = _passages(text, tokenizer, min(_PASSAGE, model.context), args.samples or _PASSAGES)
    prepare_folder(os.path.dirname(args.out))

    group = args.group or (_GROUP if args.weight_bits < 8 else None)
    batches = np.split(given, range(4, len(given), 4))
    quantized = minilow.quantize(
        model, batches, args.weight_bits, args.input_bits, group=group, exclude=args.exclude
    )
    frozen = inference.Decoder(quantized).frozen
    with minilow.using_config("train", False), minilow.no_backprop_mode():
        before = [_predictions(model(ids[None]).array[0], ids) for ids in aside]
    after = [_predictions(frozen(ids[None])[0], ids) for ids in aside]
    weakest = weakest_layers(quantized, (aside[:1, :64],), model)
    if suffix == ".gguf":
        inference.export_gguf(frozen, args.out)
    else:
        frozen.save(args.out)

    (old_losses, old_best), (losses, best) = (np.concatenate(each, axis=1) for each in (before, after))
    found = {
        "bytes": os.path.getsize(args.out),
        "parameters": model.count_params(),
        "calibrated_on": given.size,
        "compared_on": aside.size,
        "agreement": float(np.mean(best == old_best)),
        "perplexity": float(np.exp(losses.mean())),
        "original_perplexity": float(np.exp(old_losses.mean())),
    }
    if not args.json:
        print(f"{args.out}: {found['bytes']:,} bytes, for {found['parameters']:,} parameters")
        print(f"calibrated on {given.size:,} tokens, and compared with the original on {aside.size:,} others")
        print(f"the same next token: {found['agreement']:.1%}")
        print(f"perplexity: {found['perplexity']:.2f}, from {found['original_perplexity']:.2f}")
        print_weakest(weakest)
    return found | {"weakest": weakest}


def _read_text(path: str) -> str:
    require(not os.path.isdir(path), f"DATA must be a text file for a language model, got the folder {path}")
    try:
        text = Path(path).read_text("utf-8-sig")
        require("\0" not in text, "it holds NUL")
    except ValueError as error:
        raise ValueError(f"{path} must be text in UTF-8: save it so ({error})") from None
    return text


def _passages(text: str, tokenizer: Tokenizer, length: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Return passages from all over the text, for calibration and kept aside. No more is tokenised."""
    pieces: list[np.ndarray] = [np.empty(0, np.int32)]
    count = 0
    for number in np.random.default_rng(0).permutation(len(text) // _PIECE + 1):
        pieces.append(tokenizer.encode(text[number * _PIECE : (number + 1) * _PIECE]))
        count += len(pieces[-1])
        if count >= (most + _MOST_ASIDE) * length:
            break
    require(
        count >= 2 * length, f"DATA must have {2 * length} tokens or more, to keep some aside; got {count}"
    )
    passages = np.concatenate(pieces)[: count // length * length].reshape(-1, length)
    aside = min(_MOST_ASIDE, -(-len(passages) // 4))
    return passages[:-aside][:most], passages[-aside:]


def _predictions(scores: np.ndarray, ids: np.ndarray) -> Sequence[np.ndarray]:
    """Return the loss of each next token, and the best one."""
    scores = scores[:-1] - scores[:-1].max(axis=1, keepdims=True)
    losses = np.log(np.exp(scores).sum(axis=1)) - scores[np.arange(len(scores)), ids[1:]]
    return losses, scores.argmax(axis=1)
