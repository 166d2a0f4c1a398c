"""The `minilow` command: its options, and how it reports results and errors."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import minilow
from minilow.cli.commands import FORMATS, bench, convert, info, inspect, run
from minilow.cli.language import generate
from minilow.cli.quantizing import quantize
from minilow.inference.graph.nodes import Shade
from minilow.quantizers.grouped import GROUPS

_FILES = "an .onnx, .qonnx or .tflite file"
_CHECKPOINTS = "a language model's folder or Hugging Face name"
_MODELS = {quantize: f"{_FILES}, or {_CHECKPOINTS}", generate: f"a frozen model, or {_CHECKPOINTS}"}


def _shade(text: str) -> Shade:
    """Read one number, or one for each channel with commas between them."""
    try:
        values = tuple(float(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number, or numbers with commas, got {text!r}") from None
    return values if len(values) > 1 else values[0]


class _OneLineParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Before Python 3.14, argparse takes a value such as -2.1,-2,-1.8 for an option.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _OneLineParser(prog="minilow", description="Quantise, inspect, run, time and convert models.")
    parser.add_argument("--version", action="version", version=minilow.__version__)
    parser.set_defaults(command=info, json=False)
    commands = parser.add_subparsers(metavar="COMMAND")
    adders = {}
    for command in (info, quantize, inspect, run, generate, bench, convert):
        own = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own.set_defaults(command=command)
        adders[command] = add = own.add_argument
        if command is not info:
            add("model", metavar="MODEL", help=_MODELS.get(command, f"a frozen model, or {_FILES}"))
        if command not in (convert, generate):
            add("--json", action="store_true", help="print JSON")
        if command in (quantize, run, convert):
            add(
                "--pixels",
                type=_shade,
                nargs=2,
                metavar=("BLACK", "WHITE"),
                help="the range that the model takes, in place of its own; commas give one for each channel",
            )
            add("--classes", metavar="FILE", help="the labels' names, one on each line, in UTF-8")
    add = adders[quantize]
    add(
        "data",
        metavar="DATA",
        nargs="+",
        help="a folder of images or an .npy file for each input, or text files",
    )
    add("out", metavar="OUT", help="the frozen model, an .npz file; or for a language model a .gguf file")
    add("--weight-bits", type=int, default=8, metavar="BITS", help="8 by default")
    add("--input-bits", type=int, default=8, metavar="BITS", help="8 by default")
    add("--group", type=int, choices=GROUPS, help="weights to a step; 32 for a language model below 8 bits")
    add("--samples", type=int, metavar="COUNT", help="the most to calibrate on: 128, or 32 passages of text")
    add("--integer-only", action="store_true", help="round shortcuts and averages too, for a microcontroller")
    add("--exclude", metavar="LAYER", action="append", default=[], help="leave this layer as it is")
    add = adders[run]
    add("inputs", metavar="INPUT", nargs="+", help="an image, or an .npy file with a sample or a batch")
    add("--out", metavar="FILE", help="save the first output of all the samples there, as .npy")
    add = adders[generate]
    add("prompt", metavar="PROMPT", help="the text to go on from")
    add("--count", type=int, default=200, help="the most tokens to write; 200 by default")
    add("--temperature", type=float, default=0, help="0, the default, always takes the likeliest token")
    add(
        "--top-p",
        type=float,
        default=1,
        help="draw among the likeliest tokens, which have this chance in all",
    )
    add("--seed", type=int, help="of the draws")
    add = adders[bench]
    add("--batch", type=int, default=1)
    add("--seconds", type=float, default=2, help="how long to measure")
    add = adders[convert]
    add("out", metavar="OUT", help="a file that ends in .npz, .onnx, .qonnx, .gguf or .c")
    formats = [*FORMATS.values(), "qdq", "finn"]
    add("--format", choices=formats, help="in place of the suffix; with c, OUT may be a folder")
    add("--vectors", metavar="INPUT", nargs="+", default=[], help="write a C test program for these inputs")
    add("--readmemh", action="store_true", help="also write the layers' arrays for Verilog")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(arguments)
    if hasattr(sys.stdout, "reconfigure"):  # a name may have letters that the console lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        result = args.command(args)
        if args.json:
            print(json.dumps(result, allow_nan=False))
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (OSError, ValueError, TypeError, IndexError, ImportError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
