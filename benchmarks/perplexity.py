"""Measure a language model's perplexity after `minilow.quantize`, and that of its GGUF file in llama.cpp."""

import argparse
import io
import resource
import time
from pathlib import Path

import numpy as np

import minilow
from benchmarks import language
from minilow import inference, models

CHUNKS, LENGTH = 6, 256


def perplexity(scores_of, chunks):
    """Over the second half of each chunk, as llama.cpp's own tool takes it."""
    losses = []
    for ids in chunks:
        scores = scores_of(ids)[LENGTH // 2 : -1].astype(np.float64)
        chosen = scores[np.arange(len(scores)), ids[LENGTH // 2 + 1 :]]
        losses.append(np.logaddexp.reduce(scores, axis=1) - chosen)
    return np.exp(np.mean(losses))


def in_llama_cpp(path, chunks):
    peer = language.llama_cpp.Llama(str(path), n_ctx=LENGTH, logits_all=True, verbose=False)

    def scores_of(ids):
        peer.reset()
        peer.eval(ids)
        return peer.scores

    return f"{perplexity(scores_of, chunks):.2f}, {path.stat().st_size / 1e6:.1f} MB"


def in_minilow(frozen, chunks):
    frozen.save(file := io.BytesIO())
    return f"{perplexity(lambda ids: frozen(ids[None])[0], chunks):.2f}, {file.tell() / 1e6:.1f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a file, of whose last 100,000 characters the start is scored")
    parser.add_argument("--model", default=language.CHECKPOINT)
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 8], help="below 8, in groups of 32")
    args = parser.parse_args()
    model = models.Transformer.from_pretrained(args.model)
    ids = model.tokenizer.encode(Path(args.text).read_text("utf-8")[-100_000:])
    chunks = ids[: CHUNKS * LENGTH].reshape(CHUNKS, LENGTH)
    batches = np.split(language.help_passages(model.tokenizer, 32), 8)
    for bits in args.bits:
        start = time.perf_counter()
        frozen = inference.Decoder(
            minilow.quantize(model, batches, bits, group=32 if bits < 8 else None)
        ).frozen
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{bits} bits, made in {time.perf_counter() - start:.0f} s; the peak so far is {peak:.1f} GB")
        print(f"  in minilow: {in_minilow(frozen, chunks)}")
        inference.export_gguf(frozen, path := Path(language.FOLDER.name, "ours.gguf"))
        print(f"  in llama.cpp: {in_llama_cpp(path, chunks)}", flush=True)
    print(f"llama.cpp's own Q4_0: {in_llama_cpp(language.quantized_by_peer(model, 'Q4_0'), chunks)}")
    print(f"floats: {in_minilow(inference.Decoder(model).frozen, chunks)}")


if __name__ == "__main__":
    main()
