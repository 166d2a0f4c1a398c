"""The text of a C file: its constants, its buffers, and a function for each loop."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
import textwrap
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from minilow.interchange.c import library
from minilow.interchange.c.placing import Life, placed
from minilow.kernels.window import Window

TILE = 4  # the most pixels that a loop works on at once
_ITEM_BYTES = {"floats": 4, "words": 4, "bytes": 1}
_ITEM_TYPES = {"floats": "float", "words": "uint32_t", "bytes": "uint8_t"}
_MATH_FUNCTIONS = {"fmaf", "powf", "expf", "logf", "log1pf", "tanhf", "floorf", "ceilf", "roundf"}
_NO_FUSING = """\
/* A fused multiply-add rounds otherwise than the model did, which can change its bits and integers. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif"""


def c_type(dtype: DTypeLike) -> str:
    dtype = np.dtype(dtype)
    return {"f": "float", "b": "uint8_t"}.get(dtype.kind, f"{dtype.name}_t")


def literal(x: np.number) -> str:
    """Return a NumPy scalar in C, with the digits that give a float32 back."""
    if x.dtype.kind != "f":
        return f"{x:#010x}u" if x.dtype == np.uint32 else str(int(x))
    if np.isnan(x):
        return "NAN"
    if np.isinf(x):
        return "INFINITY" if x > 0 else "-INFINITY"
    return str(np.float32(x)) + "f"


def comment(text: str) -> str:
    """Only characters that can neither end a comment nor form a trigraph are kept."""
    return f"/* {re.sub(r'[^-A-Za-z0-9_/ .,:;#()+]', '_', text)} */"


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"    {line}" for line in lines), "}"]


def loop(index: str, count: int | str, lines: Iterable[str]) -> list[str]:
    return block(f"for (int32_t {index} = 0; {index} < {count}; {index}++)", lines)


def over(window: Window, lines: list[str], in_padding: Iterable[str] = ()) -> list[str]:
    """Run `lines` for each tap (ty, tx) of window p, which lies on pixel q."""
    height, width = window.size
    down, across = window.vertical, window.horizontal
    places = [
        f"const int32_t row = p / {across.count} * {down.stride} + ty * {down.dilate} - {down.pad};",
        f"const int32_t column = p % {across.count} * {across.stride} + tx * {across.dilate} - {across.pad};",
    ]
    if has_padding(window):
        outside = f"if (row < 0 || row >= {height} || column < 0 || column >= {width})"
        places += block(outside, [*in_padding, "continue;"])
    body = [*places, f"const int32_t q = row * {width} + column;", *lines]
    return loop("ty", down.ksize, loop("tx", across.ksize, body))


def has_padding(window: Window) -> bool:
    """Return whether any tap lies outside the image."""
    return any(
        axis.pad > 0
        or (axis.count - 1) * axis.stride + (axis.ksize - 1) * axis.dilate - axis.pad >= axis.size
        for axis in (window.vertical, window.horizontal)
    )


def first_pixels(window: Window) -> np.ndarray:
    """Return for each window a pixel before which neither it nor any later one reads."""
    rows, columns = (
        np.maximum(np.arange(axis.count) * axis.stride - axis.pad, 0)
        for axis in (window.vertical, window.horizontal)
    )
    corners = np.add.outer(rows * window.size[1], columns).ravel()
    return np.minimum.accumulate(corners[::-1])[::-1]


def declaration(name: str, values: np.ndarray) -> str:
    items = textwrap.fill(", ".join(map(literal, values.ravel())), 100, break_on_hyphens=False)
    head = f"static const {c_type(values.dtype)} {name}[{values.size}] ="
    return "\n".join(block(head, items.splitlines())) + ";"


@dataclasses.dataclass(frozen=True)
class CArray:
    """One sample's value, in the arena or in the caller's `input` or `output`.

    Attributes:
        kind: 'floats', 'bytes', or 'words', which hold 32 channels' bits.
        span: The least and the greatest integer that it holds. Only the caller's may be negative.
        channels_first: Whether it lies by channels and then by pixels. In the arena none does.
        among: None, or the first of its channels within a wider array, and that array's channels.
    """

    name: str
    kind: str
    channels: int
    pixels: int
    span: tuple[int, int] = (0, 0)
    channels_first: bool = False
    among: tuple[int, int] | None = None

    @property
    def is_callers(self) -> bool:
        return self.name in ("input", "output")

    @property
    def pixel_size(self) -> int:
        return -(-self.channels // 32) if self.kind == "words" else self.channels

    @property
    def pixel_bytes(self) -> int:
        return self.pixel_size * _ITEM_BYTES[self.kind]

    @property
    def nbytes(self) -> int:
        return _in_whole_words(self.pixels * self.pixel_bytes)

    @property
    def pointer(self) -> str:
        """The address of its bytes or words."""
        return f"(const uint8_t *){self.name}" if self.is_callers else f"arena.{self.kind} + {self.name}"

    def item(self, p: str, i: str) -> str:
        first, pitch = self.among or (0, self.pixel_size)
        index = f"{i} * {self.pixels} + {p}" if self.channels_first else f"{p} * {pitch} + {i}"
        index += f" + {first}" if first else ""
        return f"{self.name}[{index}]" if self.is_callers else f"arena.{self.kind}[{self.name} + {index}]"

    def read(self, p: str, c: str) -> str:
        """Return the float, byte or bit at a pixel and a channel."""
        if self.kind == "words":
            return f"(int32_t)(({self.item(p, f'{c} / 32')} >> ({c} % 32)) & 1)"
        return self.item(p, c)

    def read_flat(self, index: str) -> str:
        """Return the element that has this number among the channels, one after the other."""
        if self.channels_first:
            return f"{self.name}[{index}]"
        return self.read(f"({index}) % {self.pixels}", f"({index}) / {self.pixels}")

    def write(self, value: str) -> list[str]:
        """Set channel c of pixel p to a float, or to a code that counts from 0. Channels come in order."""
        if self.kind == "floats":
            return [f"{self.item('p', 'c')} = {value};"]
        if self.kind == "bytes":
            cast = "int8_t" if self.span[0] else "uint8_t"
            return [f"{self.item('p', 'c')} = ({cast}){affine(value, 1, self.span[0])};"]
        word = self.item("p", "c / 32")
        return [f"if (c % 32 == 0) {word} = 0;", f"{word} |= (uint32_t){value} << (c % 32);"]


# The arrays that a loop reads in order. Each has, for each pixel p, the first that it still needs by then.
Passes = Mapping[CArray, np.ndarray]


def _in_whole_words(size: int) -> int:
    return 4 * math.ceil(size / 4)


def affine(text: str, gain: int, offset: int | str) -> str:
    scaled = text if gain == 1 else f"{gain} * {text}"
    if offset in (0, "0"):
        return scaled if gain == 1 else f"({scaled})"
    return f"({scaled} + {offset})".replace("+ -", "- ")


class CFile:
    """Collects a model's parts, in the order in which they run."""

    def __init__(self, input_type: str, output_type: str) -> None:
        self.arguments = {"input": f"const {input_type} *input", "output": f"{output_type} *output"}
        self.parts: list[str] = []
        self.calls: list[str] = []
        self.names: set[str] = set()  # that the functions use
        self.constant_bytes = 0
        self._unused: dict[str, tuple[str, int]] = {}  # the text and the bytes of constants not used yet
        self._buffers: dict[str, CArray] = {}
        self._uses: dict[str, tuple[int, int]] = {}  # the first and the last function, by buffer
        self._leads: dict[str, dict[str, int]] = {}  # the buffers that each may overwrite, as in a Life
        self._counts = collections.Counter[str]()

    def name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem]}"

    def array(self, stem: str, values: np.ndarray) -> str:
        name = self.name(stem)
        self._unused[name] = declaration(name, values), values.nbytes
        return name

    def structure(self, kind: str, fields: Iterable[object]) -> str:
        """Return the address of a constant of one of the library's structures."""
        name = self.name(kind.lower())
        self._unused[name] = f"static const {kind} {name} = {{{', '.join(map(str, fields))}}};", 0
        return f"&{name}"

    def per_channel(self, stem: str, values: np.ndarray) -> str:
        """Return channel c's element of a vector."""
        values = np.atleast_1d(values)
        return literal(values[0]) if (values == values[0]).all() else f"{self.array(stem, values)}[c]"

    def row(self, stem: str, values: np.ndarray) -> str:
        """Return the address of channel c's row of a matrix."""
        if (values == values[:1]).all():
            return self.array(stem, values[0])
        return f"({self.array(stem, values)} + c * {values.shape[1]})"

    def buffer(
        self, kind: str, channels: int, pixels: int = 1, top: int = 0, passes: Passes | None = None
    ) -> CArray:
        """Return a new one, for integers up to `top`. It may overwrite what its loop `passes` over."""
        y = CArray(self.name("X"), kind, channels, pixels, (0, top))
        self._buffers[y.name] = y
        self._leads[y.name] = {}
        # While a loop reads for pixel p, it may have written all of p's tile.
        written = (np.arange(pixels) + TILE).clip(max=pixels) * y.pixel_bytes
        for x, needed in (passes or {}).items():
            if x.kind == kind or "bytes" in (x.kind, kind):  # a compiler takes floats and words to be apart
                lead = (written - needed * x.pixel_bytes).max(initial=0)
                self._leads[y.name][x.name] = _in_whole_words(lead)
        return y

    def function(self, title: str, lines: list[str]) -> None:
        names = library.names_in("\n".join(lines))
        self._declare(names)
        number = len(self.calls)
        for name in sorted(names & self._buffers.keys(), key=list(self._buffers).index):
            first, _ = self._uses.get(name, (number, number))
            self._uses[name] = first, number
        arguments = [name for name in self.arguments if name in names]
        name = self.name("step")
        declared = ", ".join(self.arguments[each] for each in arguments) or "void"
        self.parts.append("\n".join([comment(title), *block(f"APART void {name}({declared})", lines)]))
        self.calls.append(f"{name}({', '.join(arguments)});")

    def _declare(self, names: set[str]) -> None:
        """Add the constants that have these names, each after those that it points to."""
        self.names |= names
        for name in sorted(names & self._unused.keys()):
            text, size = self._unused.pop(name)
            if not size:  # a structure, which may point to an array
                self._declare(library.names_in(text))
            self.parts.append(text)
            self.constant_bytes += size

    @functools.cached_property
    def _starts(self) -> dict[str, int]:
        """Where each buffer lies, once all the functions are there."""
        lives: dict[str, Life] = {}
        for name, (first, last) in self._uses.items():
            leads = self._leads[name]
            spent = [x for x in leads if x in lives and self._uses[x][1] == first]
            under = min(spent, key=leads.__getitem__, default="")
            lives[name] = Life(self._buffers[name].nbytes, first, last, under, leads.get(under, 0))
        return placed(lives)

    @property
    def arena_bytes(self) -> int:
        return max((start + self._buffers[x].nbytes for x, start in self._starts.items()), default=0)

    def text(self, name: str) -> str:
        kernels = library.pieces_for(self.names | {"APART"})
        names = self.names | library.names_in("\n".join(kernels))
        has_math_macros = any("INFINITY" in part or "NAN" in part for part in self.parts)  # arrays too
        head = [f'#include "{name}.h"']
        if names & _MATH_FUNCTIONS or has_math_macros:
            head.append("#include <math.h>")
        if "float" in names:
            head.append(_NO_FUSING)
        head += kernels
        if self.arena_bytes:
            head += [self._arena(), self._start_macros()]
        run = block(f"void {name}_run({', '.join(self.arguments.values())})", self.calls)
        return "\n\n".join([*head, *self.parts, "\n".join(run)]) + "\n"

    def _arena(self) -> str:
        kinds = {self._buffers[each].kind for each in self._uses} | {"words"}  # words align it
        members = [
            f"{item_type} {kind}[{self.arena_bytes // _ITEM_BYTES[kind]}];"
            for kind, item_type in _ITEM_TYPES.items()
            if kind in kinds
        ]
        return "\n".join(block("static union", members)) + " arena;"

    def _start_macros(self) -> str:
        lines = [comment("Where each value starts in the arena. It lies by pixels (p), then by channels (c)")]
        for name, start in self._starts.items():
            lines.append(f"#define {name} {start // _ITEM_BYTES[self._buffers[name].kind]}")
        return "\n".join(lines)
