"""A Llama as a GGUF file, for llama.cpp."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from minilow.core.link import Link
from minilow.datasets.tokenizer import Tokenizer
from minilow.inference.decoding import frozen_language_model
from minilow.inference.frozen import FrozenModel, graph_of
from minilow.interchange.gguf.blocks import tensor_of
from minilow.interchange.gguf.llama import Llama, llama_of
from minilow.interchange.gguf.vocabulary import add_vocabulary
from minilow.utils.arguments import import_extra
from minilow.utils.files import atomic_write


def export_gguf(model: Link | FrozenModel, path: str | os.PathLike[str]) -> None:
    """Write a `models.Transformer` with rotary positions, or its frozen form, for llama.cpp.

    Integer weights keep their integers: as TQ2_0 if they are ternary and a row is a multiple of 256, else as
    Q4_0 up to 4 bits, and as Q8_0 up to 8. Those types have float16 scales, so the steps of
    `Q.GroupedInteger` stay exact, and any other is rounded to 11 significant bits. Other weights, such as
    unsigned ones, and rows that are no multiple of 32, are written as their float32 values. llama.cpp rounds
    the layers' inputs in its own way, whatever their quantisers.

    The model's `tokenizer` goes with it. Without one, the file takes only ids. A ValueError names a layer
    that a Llama lacks, or a tokenizer that llama.cpp would not follow. The file is written atomically, and it
    needs the `hub` extra.
    """
    gguf = import_extra("gguf", "hub", "export_gguf")
    graph = graph_of(frozen_language_model(model))
    with atomic_write(path) as file, tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "model.gguf")  # the writer takes only a path
        writer = gguf.GGUFWriter(draft, "llama")
        try:
            llama = llama_of(graph)
            _add_model(gguf, writer, llama)
            add_vocabulary(gguf, writer, graph.tokenizer, llama.vocabulary)
        except ValueError as error:
            raise ValueError(f"cannot export GGUF: {error}") from None
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        with open(draft, "rb") as written:
            shutil.copyfileobj(written, file)


def check_tokenizer(tokenizer: Tokenizer, vocabulary: int) -> None:
    """Raise what `export_gguf` would for the tokenizer of a model with so many tokens."""
    gguf = import_extra("gguf", "hub", "export_gguf")
    try:
        add_vocabulary(gguf, gguf.GGUFWriter(None, "llama"), tokenizer, vocabulary)
    except ValueError as error:
        raise ValueError(f"cannot export GGUF: {error}") from None


def _add_model(gguf: Any, writer: Any, llama: Llama) -> None:
    writer.add_vocab_size(llama.vocabulary)
    writer.add_context_length(llama.context)
    writer.add_embedding_length(llama.width)
    writer.add_block_count(llama.depth)
    writer.add_feed_forward_length(llama.hidden)
    writer.add_head_count(llama.heads)
    writer.add_head_count_kv(llama.kv_heads)
    writer.add_key_length(llama.head_size)
    writer.add_value_length(llama.head_size)
    writer.add_rope_dimension_count(llama.head_size)
    writer.add_rope_freq_base(llama.rotary_base)
    writer.add_layer_norm_rms_eps(llama.eps)
    kinds = []
    for name, weight in llama.weights.items():
        kind, rows = tensor_of(name, weight)
        if name.endswith(("attn_q", "attn_k")) and not llama.interleaved:
            # llama.cpp turns neighbours, so each head's two halves are interleaved.
            halves = rows.reshape(-1, 2, llama.head_size // 2, rows.shape[1])
            rows = halves.swapaxes(1, 2).reshape(rows.shape)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=gguf.GGMLQuantizationType[kind])
        kinds += [kind] * (rows.ndim - 1)
    usual = max(kinds, key=kinds.count)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == "F32" else f"MOSTLY_{usual}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
