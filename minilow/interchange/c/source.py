"""The text of a C file: its constants, its buffers, and a function for each loop."""

from __future__ import annotations

import collections
import dataclasses
import re
import textwrap
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from minilow.inference.runtime.arena import lowest_gaps
from minilow.kernels.number_format import FLOAT32, NumberFormat
from minilow.kernels.window import Window

_KINDS = {"floats": "floats", "bits": "words", "integers": "bytes"}
_ITEM_BYTES = {"floats": 4, "words": 4, "bytes": 1}
_NO_FUSING = """\
/* A fused multiply-add rounds otherwise than the model did, which can change its bits and integers. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif"""
_HELPERS = {
    "ones": """\
/* The number of bits that are set. */
static int32_t ones(uint32_t x) {
    x -= (x >> 1) & 0x55555555u;
    x = (x & 0x33333333u) + ((x >> 2) & 0x33333333u);
    return (int32_t)((((x + (x >> 4)) & 0x0f0f0f0fu) * 0x01010101u) >> 24);
}""",
    "field": """\
/* Element i of a stream whose elements take 1, 2, 4 or 8 bits, the lowest bits first. */
static int32_t field(const uint8_t *stream, int32_t i, int32_t bits) {
    return (stream[i / (8 / bits)] >> (i % (8 / bits) * bits)) & ((1 << bits) - 1);
}""",
}


def c_type(dtype: DTypeLike) -> str:
    dtype = np.dtype(dtype)
    return "float" if dtype.kind == "f" else "uint8_t" if dtype.kind == "b" else f"{dtype.name}_t"


def literal(x: np.number) -> str:
    """Return a NumPy scalar in C, with the digits that give a float32 back."""
    if x.dtype.kind != "f":
        return f"{x:#010x}u" if x.dtype == np.uint32 else str(int(x))
    if not np.isfinite(x):
        return "NAN" if np.isnan(x) else "INFINITY" if x > 0 else "-INFINITY"
    return str(np.float32(x)) + "f"


def comment(text: str) -> str:
    """Only characters that can neither end a comment nor form a trigraph are kept."""
    return f"/* {re.sub(r'[^-A-Za-z0-9_/ .,:;#()+]', '_', text)} */"


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), "}"]


def loop(index: str, count: int, lines: Iterable[str]) -> list[str]:
    return block(f"for (int32_t {index} = 0; {index} < {count}; {index}++)", lines)


def over(window: Window, lines: list[str], in_padding: Iterable[str] = ()) -> list[str]:
    """Run `lines` for each tap t of window p, which lies on pixel q."""
    height, width = window.size
    places = []
    for name, divide, axis in (("row", "/", window.vertical), ("column", "%", window.horizontal)):
        place = (
            f"p {divide} {window.out_size[1]} * {axis.stride} + t {divide} {window.ksize[1]} * {axis.dilate}"
        )
        places.append(f"const int32_t {name} = {place} - {axis.pad};")
    outside = f"if (row < 0 || row >= {height} || column < 0 || column >= {width})"
    skip = block(outside, [*in_padding, "continue;"])
    return loop("t", window.tap_count, [*places, *skip, f"const int32_t q = row * {width} + column;", *lines])


def declaration(name: str, values: np.ndarray) -> str:
    items = textwrap.fill(", ".join(map(literal, values.ravel())), 100, break_on_hyphens=False)
    head = f"static const {c_type(values.dtype)} {name}[{values.size}] ="
    return "\n".join(block(head, items.splitlines())) + ";"


@dataclasses.dataclass(frozen=True)
class CArray:
    """One sample's value. The caller's arrays are channels-first, and those in the arena channels-last.

    Attributes:
        kind: The arena's 'floats', 'bytes' or 'words', which hold 32 channels' bits; '' for the caller's.
        format: What it holds. In the arena, bytes and bits count from the format's least integer.
    """

    name: str
    kind: str
    channels: int
    pixels: int
    format: NumberFormat = FLOAT32

    @property
    def pixel_size(self) -> int:
        return -(-self.channels // 32) if self.kind == "words" else self.channels

    def item(self, p: str, i: str) -> str:
        if not self.kind:
            return f"{self.name}[{i} * {self.pixels} + {p}]"
        return f"arena.{self.kind}[{self.name} + {p} * {self.pixel_size} + {i}]"

    def read(self, p: str, c: str) -> str:
        """Return the float, byte or bit at a pixel and a channel."""
        if self.kind == "words":
            return f"(int32_t)(({self.item(p, f'{c} / 32')} >> ({c} % 32)) & 1)"
        return self.item(p, c)

    def read_number(self, p: str, c: str) -> str:
        """Return the float there, or the integer less its zero point."""
        if self.kind in ("", "floats"):
            return self.read(p, c)
        gain = self.format.high - self.format.low if self.kind == "words" else 1
        return affine(self.read(p, c), gain, self.format.low - self.format.zero)

    def read_flat(self, index: str) -> str:
        """Return the element that has this number in C order."""
        if not self.kind:
            return f"{self.name}[{index}]"
        return self.read(f"({index}) % {self.pixels}", f"({index}) / {self.pixels}")

    def write(self, value: str) -> list[str]:
        """Set channel c of pixel p. The channels come in order."""
        if self.kind != "words":
            return [f"{self.item('p', 'c')} = {'(uint8_t)' * (self.kind == 'bytes')}{value};"]
        word = self.item("p", "c / 32")
        return [f"if (c % 32 == 0) {word} = 0;", f"{word} |= (uint32_t){value} << (c % 32);"]


def affine(text: str, gain: int, offset: int | str) -> str:
    scaled = text if gain == 1 else f"{gain} * {text}"
    return f"({scaled} + {offset})".replace("+ -", "- ") if offset not in (0, "0") else f"({scaled})"


class CFile:
    """Collects a model's parts, in the order in which they run."""

    def __init__(self, input_type: str) -> None:
        self.arguments = {"input": f"const {input_type} *input", "output": "float *output"}
        self.parts: list[str] = []
        self.calls: list[str] = []
        self.buffers: dict[str, CArray] = {}
        self.uses: dict[str, list[int]] = {}  # the first and the last function, by buffer
        self.counts = collections.Counter[str]()
        self.constant_bytes = 0

    def _name(self, stem: str) -> str:
        self.counts[stem] += 1
        return f"{stem}{self.counts[stem]}"

    def array(self, stem: str, values: np.ndarray) -> str:
        self.parts.append(declaration(name := self._name(stem), values))
        self.constant_bytes += values.nbytes
        return name

    def per_channel(self, stem: str, values: np.ndarray, column: str = "") -> str:
        """Return channel c's element of a vector, or a `column` of its row of a matrix."""
        values = np.atleast_1d(values)
        alike = (values == values[:1]).all()
        if values.ndim == 1:
            return literal(values[0]) if alike else f"{self.array(stem, values)}[c]"
        index = column if alike else f"c * {values.shape[1]} + {column}"
        return f"{self.array(stem, values[0] if alike else values)}[{index}]"

    def buffer(self, channels: int, pixels: int, format: NumberFormat = FLOAT32) -> CArray:
        buffer = CArray(self._name("X"), _KINDS[format.kind], channels, pixels, format)
        self.buffers[buffer.name] = buffer
        return buffer

    def function(self, title: str, lines: list[str]) -> None:
        names = set(re.findall(r"\w+", " ".join(lines)))
        for name in sorted(names & self.buffers.keys()):
            self.uses.setdefault(name, [len(self.calls)] * 2)[1] = len(self.calls)
        arguments = [name for name in self.arguments if name in names]
        name, declared = self._name("step"), ", ".join(self.arguments[each] for each in arguments)
        self.parts.append(
            "\n".join([comment(title), *block(f"static void {name}({declared or 'void'})", lines)])
        )
        self.calls.append(f"{name}({', '.join(arguments)});")

    def _sizes(self) -> dict[str, int]:
        return {name: x.pixels * x.pixel_size * _ITEM_BYTES[x.kind] for name, x in self.buffers.items()}

    def _starts(self) -> dict[str, int]:
        sizes = self._sizes()
        return lowest_gaps({name: (sizes[name], *uses) for name, uses in self.uses.items()})

    @property
    def arena_bytes(self) -> int:
        sizes = self._sizes()
        return -(-max((start + sizes[name] for name, start in self._starts().items()), default=0) // 4) * 4

    def text(self, name: str) -> str:
        head = [f'#include "{name}.h"', "#include <math.h>", _NO_FUSING]
        if size := self.arena_bytes:
            members = (
                f"float floats[{size // 4}];",
                f"uint32_t words[{size // 4}];",
                f"uint8_t bytes[{size}];",
            )
            head.append("\n".join(block("static union", members)) + " arena;")
            starts = (
                f"#define {x} {n // _ITEM_BYTES[self.buffers[x].kind]}" for x, n in self._starts().items()
            )
            title = "Where each value starts in the arena. It lies by pixels (p), then by channels (c)"
            head.append("\n".join([comment(title), *starts]))
        helpers = [
            text
            for helper, text in _HELPERS.items()
            if any(f"{helper}(" in part.rpartition("*/")[2] for part in self.parts)
        ]
        run = block(f"void {name}_run({', '.join(self.arguments.values())})", self.calls)
        return "\n\n".join([*head, *helpers, *self.parts, "\n".join(run)]) + "\n"
