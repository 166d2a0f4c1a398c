"""The header of an exported model."""

from __future__ import annotations

import math
import string

import numpy as np

from minilow.core.specs import Spec
from minilow.inference.graph.nodes import Graph
from minilow.inference.metadata import channel_count, has_channels_last
from minilow.interchange.c.ends import End
from minilow.interchange.c.source import CFile, literal

_HEADER = """\
/* A neural network, written by minilow. It needs C99 or later.
 *
 * Flash: {flash:,} bytes of constants, and the code of {loops} loops.
 * RAM:   {ram:,} bytes in one static arena, and the stack of two calls. So only one call may run at a time.
 */
#ifndef {upper}_H_INCLUDED
#define {upper}_H_INCLUDED

#include <stdint.h>

#define {upper}_INPUT_SIZE {inputs}
#define {upper}_OUTPUT_SIZE {outputs}
#define {upper}_FLASH_BYTES {flash}
#define {upper}_RAM_BYTES {ram}
{ends}{metadata}
#ifdef __cplusplus
extern "C" {{
#endif

/* Takes one sample of shape {input_shape}, and writes its result of shape {output_shape}, both in C order. */
void {name}_run({arguments});

#ifdef __cplusplus
}}
#endif
#endif
"""
# The bytes that stand for themselves in a string. A question mark could begin a trigraph.
_PLAIN = frozenset((string.ascii_letters + string.digits + " !#%&'()+,-./:;<=>[]^_{|}~").encode())


def header_text(
    name: str, graph: Graph, source: CFile, input: tuple[Spec, End], output: tuple[Spec, End]
) -> str:
    """Return NAME.h. The specs are those of a batch of one."""
    upper = name.upper()
    input_shape, output_shape = input[0].shape[1:], output[0].shape[1:]
    return _HEADER.format(
        name=name,
        upper=upper,
        arguments=", ".join(source.arguments.values()),
        ends=_end(upper, "input", *input) + _end(upper, "output", *output),
        input_shape=input_shape,
        output_shape=output_shape,
        inputs=math.prod(input_shape),
        outputs=math.prod(output_shape),
        flash=source.constant_bytes,
        ram=source.arena_bytes,
        loops=len(source.calls),
        metadata=_pixels(upper, graph) + _classes(upper, graph),
    )


def _end(upper: str, word: str, spec: Spec, end: End) -> str:
    prefix = f"{upper}_{word.upper()}"
    return _layout(prefix, word, spec, end.channel_axis) + _scale(prefix, word, spec, end)


def _layout(prefix: str, word: str, spec: Spec, channel_axis: int | None) -> str:
    """Return the macros of an image or a signal. If no layer tells its channels, a picture's shape may."""
    shape = spec.shape[1:]
    if channel_axis is None and has_channels_last(shape):
        channel_axis = 3
    elif channel_axis is None and len(shape) == 3 and shape[0] in (1, 3):
        channel_axis = 1
    if len(shape) not in (2, 3) or channel_axis not in (1, len(shape)):
        return ""
    is_last = channel_axis != 1
    pixels = ["HEIGHT", "WIDTH"] if len(shape) == 3 else ["WIDTH"]
    axes = [*pixels, "CHANNELS"] if is_last else ["CHANNELS", *pixels]
    text = f"\n/* The {word} lies as [{']['.join(axes)}]. */\n"
    text += f"#define {prefix}_CHANNELS_LAST {int(is_last)}\n"
    for axis, length in zip(axes, shape):
        text += f"#define {prefix}_{axis} {length}\n"
    return text


def _scale(prefix: str, word: str, spec: Spec, end: End) -> str:
    if spec.dtype == "float32":
        return ""
    is_whole = abs(end.zero_point - round(end.zero_point)) < 1e-4
    zero = round(end.zero_point) if is_whole else literal(np.float32(end.zero_point))
    text = f"\n/* An element n of the {word} stands for SCALE * (n - ZERO_POINT). */\n"
    text += f"#define {prefix}_SCALE {literal(np.float32(end.scale))}\n"
    return text + f"#define {prefix}_ZERO_POINT ({zero})\n"


def _pixels(upper: str, graph: Graph) -> str:
    if graph.pixels is None:
        return ""
    channels = channel_count(graph.inputs[0].shape)
    text = (
        "\n/* The input values of a black and a white pixel, as initialisers with one for each channel. */\n"
    )
    text += f"#define {upper}_CHANNELS {channels}\n"
    for word, shade in zip(("BLACK", "WHITE"), graph.pixels):
        values = np.broadcast_to(np.array(shade, np.float32), channels)
        text += f"#define {upper}_{word} {{{', '.join(map(literal, values))}}}\n"
    return text


def _classes(upper: str, graph: Graph) -> str:
    if graph.classes is None:
        return ""
    text = "\n/* The labels' names in UTF-8, as an initialiser, which takes no flash unless it is used. */\n"
    text += f"#define {upper}_CLASS_COUNT {len(graph.classes)}\n"
    text += f"#define {upper}_CLASSES {{ \\\n"
    for name in graph.classes:
        text += f"    {_string(name)}, \\\n"
    return text + "}\n"


def _string(text: str) -> str:
    """Return a string literal. Octal escapes end after three digits, which hexadecimal ones do not."""
    characters = (chr(x) if x in _PLAIN else f"\\{x:03o}" for x in text.encode("utf-8", "replace"))
    return f'"{"".join(characters)}"'
