"""Language models token by token, against llama.cpp with its own quantisers.

The peer is llama-cpp-python, built for this CPU. Its library is called directly, so no Python of its own is
timed.
"""

import ctypes
import functools
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np

import minilow
from benchmarks.common import Workload, check, fastest
from minilow import Precision, inference, kernels, models

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, PROMPT, STEPS = 1024, 256, 32
FOLDER = tempfile.TemporaryDirectory()


@llama_cpp.llama_log_callback
def silence(level, text, data):
    pass


class Peer:
    """llama.cpp with the methods of a Decoder."""

    def __init__(self, path, flash_attention=True):
        llama_cpp.llama_log_set(silence, None)
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = CONTEXT
        settings.n_threads = settings.n_threads_batch = kernels.info()["threads"]
        settings.flash_attn_type = int(flash_attention)
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))

    def __del__(self):
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)

    def reset(self, keep=0):
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, keep, -1)

    def feed(self, ids):
        ids = np.ascontiguousarray(ids, np.int32)
        tokens = ids.ctypes.data_as(ctypes.POINTER(llama_cpp.llama_token))
        if llama_cpp.llama_decode(self.context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError("llama.cpp could not decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self.context, -1), (self.vocabulary,))


def quantized_by_peer(model, kind):
    """Return the path of the file that llama.cpp's own quantiser makes of the model's values."""
    floats, path = Path(FOLDER.name, "floats.gguf"), Path(FOLDER.name, f"{kind}.gguf")
    inference.export_gguf(model, floats)
    llama_cpp.llama_log_set(silence, None)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.allow_requantize = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), True
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(settings)):
        raise RuntimeError("llama.cpp could not quantise")
    return path


def help_passages(tokenizer, count):
    """Return passages from all over Python's own help, as (count, PROMPT)."""
    ids = tokenizer.encode(" ".join(topics.values()))
    passages = ids[: len(ids) // PROMPT * PROMPT].reshape(-1, PROMPT)
    return np.random.default_rng(0).permutation(passages)[:count]


@functools.cache
def pretrained(bits, group, kind):
    model = models.Transformer.from_pretrained(CHECKPOINT)
    passages = help_passages(model.tokenizer, 4)
    ours = minilow.quantize(model, [passages[3:]], bits, group=group)
    return inference.Decoder(ours).frozen, quantized_by_peer(model, kind), passages.ravel()


@functools.cache
def ternary():
    """Its weights are random. Its head stays in floats here, while the peer's quantiser narrows it."""
    minilow.random.seed(0)
    model = models.Transformer(
        2048, 1024, 8, 16, 2816, CONTEXT, precision=Precision.bitnet(), positions="rotary"
    )
    frozen = inference.Decoder(model).frozen
    return frozen, quantized_by_peer(frozen, "TQ2_0"), np.random.default_rng(0).integers(2048, size=CONTEXT)


def read(decoder, prompt):
    decoder.reset()
    return decoder.feed(prompt)


def write(decoder, ids, start):
    decoder.reset(start)
    for place in range(start, start + STEPS):
        decoder.feed(ids[place : place + 1])


def model_workloads(name, frozen, path, ids):
    ours, peers = inference.Decoder(frozen, CONTEXT), [Peer(path, flash) for flash in (True, False)]
    for peer in peers:
        check(np.corrcoef(read(ours, ids[:512]), read(peer, ids[:512]))[0, 1], 1, 0.1)
    for title, job in (
        (f"{STEPS} tokens after 512", functools.partial(write, ids=ids, start=512)),
        (f"{STEPS} tokens from the start", functools.partial(write, ids=ids, start=0)),
        (f"a prompt of {PROMPT}", functools.partial(read, prompt=ids[:PROMPT])),
    ):
        best = fastest([functools.partial(job, peer) for peer in peers])
        yield Workload(f"{name}, {title}", functools.partial(job, ours), {f"llama.cpp {path.stem}": best})


def workloads():
    yield from model_workloads("SmolLM2-135M at 4 bits", *pretrained(4, 32, "Q4_0"))
    yield from model_workloads("SmolLM2-135M at 8 bits", *pretrained(8, None, "Q8_0"))
    yield from model_workloads("ternary model", *ternary())
