"""The `minilow` command."""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import minilow
from minilow import inference
from minilow.inference import profiling
from minilow.inference.freezing import as_frozen
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.nodes import Shade, leaves
from minilow.inference.inputs import read_input, with_classes_from
from minilow.interchange import importing
from minilow.interchange.c import c_files
from minilow.kernels import gpu
from minilow.utils.arguments import require
from minilow.utils.files import atomic_write, refuse_to_overwrite, write_files
from minilow.utils.tables import print_table

_FORMATS = {".npz": "npz", ".onnx": "onnx", ".qonnx": "qonnx", ".c": "c"}
_SHOWN = 3  # the best labels of a sample


def _is_imported(path: str) -> bool:
    return Path(path).suffix.lower() in (".onnx", ".qonnx", ".tflite")


def _open(path: str) -> FrozenModel:
    return inference.import_onnx(path) if _is_imported(path) else inference.load(path)


def _open_with_options(args: argparse.Namespace) -> FrozenModel:
    """Return the model with any --pixels and --classes in place of its own."""
    model = _open(args.model).with_metadata(pixels=args.pixels)
    return model if args.classes is None else with_classes_from(args.classes, model)


def _keep_inputs(args: argparse.Namespace, samples: Sequence[str], outputs: Sequence[str | Path]) -> None:
    """Refuse outputs that would overwrite any file that the command reads."""
    model_files = importing.files_of(args.model) if _is_imported(args.model) else [args.model]
    refuse_to_overwrite([*model_files, args.classes, *samples], outputs)


def _lengths(shape: Sequence[int | None]) -> str:
    return "x".join("any" if n is None else str(n) for n in shape) or "1"


def info(args: argparse.Namespace) -> object:
    """Show the versions, the kernels, the threads and the GPU."""
    kernels = minilow.kernels.info()
    try:
        card = gpu.describe()
    except (ImportError, RuntimeError, ValueError) as error:
        card = f"none: {error}"
    facts = {
        "minilow": minilow.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "NumPy": np.__version__,
        "kernels": kernels["isa"],
        "threads": kernels["threads"],
        "GPU": card,
    }
    if args.json:
        return facts | {"available": kernels["available"]}
    facts["kernels"] += f" (available: {', '.join(kernels['available'])})"
    for name, fact in facts.items():
        print(f"{name:8} {fact}")
    return None


def inspect(args: argparse.Namespace) -> object:
    """List a model's inputs, outputs, pixels, classes and steps."""
    found = profiling.describe(_open(args.model))
    if args.json:
        return found
    for kind in ("input", "output"):
        for end in found[f"{kind}s"]:
            print(f"{kind}: {end['dtype']} {_lengths(end['shape'])}")
    if found["pixels"]:
        black, white = found["pixels"]
        print(f"pixels: {_shade_text(black)} (black) to {_shade_text(white)} (white)")
    if found["classes"]:
        print(f"classes: {', '.join(found['classes'])}")
    rows = [
        step
        | {
            "shape": _lengths(step["shape"]),
            "weight bits": step["weight bits"] or "",
            "planned": "yes" if step["planned"] else "no",
        }
        for step in found["steps"]
    ]
    if rows:
        print_table([list(rows[0]), *(list(row.values()) for row in rows)], (0, 5, 6))
    print(f"constants: {sum(step['bytes'] for step in found['steps']):,} bytes")
    return None


def _shade_text(shade: Shade) -> str:
    return ",".join(f"{value:g}" for value in np.ravel(shade))


def run(args: argparse.Namespace) -> object:
    """Run a model on .npy files and images, and show the best labels."""
    model = _open_with_options(args)
    if args.out:
        _keep_inputs(args, args.inputs, [args.out])
    count = len(model.input_shapes)
    require(
        len(args.inputs) % count == 0,
        f"the model takes {count} inputs at a time, got {len(args.inputs)} files",
    )
    names = model.classes
    rows = []
    firsts = []
    for start in range(0, len(args.inputs), count):
        paths = args.inputs[start : start + count]
        inputs = [read_input(path, model, number) for number, path in enumerate(paths)]
        try:
            with np.errstate(all="ignore"):  # a NaN is an error below
                outputs = [np.atleast_1d(y) for y in leaves(model(*inputs))]
            rows += [_result(paths[0], i, sample, names) for i, sample in enumerate(zip(*outputs))]
        except ValueError as error:
            raise ValueError(f"{', '.join(paths)}: {error}") from None
        firsts.append(outputs[0])
    if args.out:
        with atomic_write(args.out) as file:
            np.save(file, np.concatenate(firsts))
    if args.json:
        return [row | {"outputs": [_for_json(y) for y in row["outputs"]]} for row in rows]
    for row in rows:
        if "label" in row:
            shown = _best_labels(row["outputs"][0].ravel(), names)
        else:
            shown = " and ".join(_summary(y) for y in row["outputs"])
        print(f"{row['input']}{'' if len(rows) == len(firsts) else [row['sample']]}: {shown}")
    return None


def _for_json(y: np.ndarray) -> object:
    """Return an array as lists. JSON has no infinite numbers, so those become strings."""
    values = np.asarray(y).astype(object)
    values[np.isposinf(y)] = "Infinity"
    values[np.isneginf(y)] = "-Infinity"
    return values.tolist()


def _best_labels(scores: np.ndarray, names: list[str] | None) -> str:
    best = np.argsort(-1.0 * scores, kind="stable")[:_SHOWN]
    return ", ".join(f"{names[i] if names else i} ({scores[i]:.4g})" for i in best)


def _summary(y: np.ndarray) -> str:
    return f"{y.item():.6g}" if y.size == 1 else f"{y.dtype} {_lengths(y.shape)}"


def _result(path: str, number: int, outputs: Sequence[np.ndarray], names: list[str] | None) -> dict[str, Any]:
    if any(np.isnan(y).any() for y in outputs):
        raise ValueError(f"the output for sample {number} holds NaN: check the input and the model's weights")
    row = {"input": path, "sample": number, "outputs": outputs}
    scores = outputs[0].squeeze()
    if scores.ndim == 1:
        if names and len(names) != len(scores):  # their number may follow a dynamic axis
            raise ValueError(f"the model has {len(names)} classes, but gives {len(scores)} scores")
        row["label"] = names[scores.argmax()] if names else int(scores.argmax())
    return row


def bench(args: argparse.Namespace) -> object:
    """Time a model on random inputs, and each of its layers alone."""
    require(args.batch > 0, f"--batch must be at least 1, got {args.batch}")
    require(0 <= args.seconds < math.inf, f"--seconds must be 0 or more, got {args.seconds}")
    model = _open(args.model)
    kernels = minilow.kernels.info()
    inputs = profiling.some_inputs(model, args.batch)
    seconds = profiling.latency(lambda: model(*inputs), args.seconds / 2)
    layers = profiling.time_layers(model, inputs, args.seconds / 2)
    if args.json:
        return {
            "batch": args.batch,
            "kernels": kernels["isa"],
            "threads": kernels["threads"],
            "seconds": seconds,
            "layers": layers,
        }
    total = sum(row["seconds"] for row in layers)
    rows = [
        [
            row["layer"],
            f"{1e3 * row['seconds']:.3f}",
            f"{row['seconds'] / total:.0%}",
            ", ".join(row["operations"]),
        ]
        for row in layers
    ]
    print_table([["layer", "ms alone", "share", "operations"], *rows], (1, 2))
    where = f"{kernels['threads']} thread(s) of {kernels['isa']}"
    print(f"latency: {1e3 * seconds:.3f} ms at batch {args.batch}, on {where}")
    return None


def convert(args: argparse.Namespace) -> None:
    """Write a model as a frozen file, ONNX, QONNX or C."""
    out = Path(args.out)
    kind = args.format or _FORMATS.get(
        ".qonnx" if out.name.lower().endswith(".qonnx.onnx") else out.suffix.lower()
    )
    require(kind, f"OUT must end in one of {', '.join(_FORMATS)}, or --format must be given; got {args.out}")
    require(
        kind == "c" or not (args.vectors or args.readmemh), f"--vectors and --readmemh go with C, not {kind}"
    )
    require(args.vectors or not args.readmemh, "--readmemh needs --vectors")
    model = _open_with_options(args)
    if kind == "c":
        _convert_to_c(args, model, out)
        return
    _keep_inputs(args, [], [out])
    if kind == "npz":
        model.save(out)
    else:
        inference.export_onnx(model, None, out, format=str(kind))


def _convert_to_c(args: argparse.Namespace, model: FrozenModel, out: Path) -> None:
    folder, name = (out.parent, out.stem) if out.suffix.lower() == ".c" else (out, "model")
    batches = [read_input(path, model) for path in args.vectors]
    example = np.concatenate(batches) if batches else None
    files = c_files(as_frozen(model, example), example, name, test=bool(batches), readmemh=args.readmemh)
    _keep_inputs(args, args.vectors, [folder / file for file in files])
    write_files(folder, files)


def _shade(text: str) -> Shade:
    """Read one number, or one for each channel with commas between them."""
    try:
        values = tuple(float(part) for part in text.split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a number, or numbers with commas, got {text!r}") from None
    return values if len(values) > 1 else values[0]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Before Python 3.14, argparse takes a value such as -2.1,-2,-1.8 for an option.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="minilow", description="Inspect, run, time and convert frozen models.")
    parser.add_argument("--version", action="version", version=minilow.__version__)
    parser.set_defaults(command=info, json=False)
    commands = parser.add_subparsers(metavar="COMMAND")
    adders = {}
    for command in (info, inspect, run, bench, convert):
        own = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own.set_defaults(command=command)
        adders[command] = add = own.add_argument
        if command is not info:
            add("model", metavar="MODEL", help="a frozen model, or an .onnx, .qonnx or .tflite file")
        if command is not convert:
            add("--json", action="store_true", help="print JSON")
        if command in (run, convert):
            add(
                "--pixels",
                type=_shade,
                nargs=2,
                metavar=("BLACK", "WHITE"),
                help="the range that the model takes, in place of its own; commas give one for each channel",
            )
            add("--classes", metavar="FILE", help="the labels' names, one on each line, in UTF-8")
    add = adders[run]
    add("inputs", metavar="INPUT", nargs="+", help="an image, or an .npy file with a sample or a batch")
    add("--out", metavar="FILE", help="save the first output of all the samples there, as .npy")
    add = adders[bench]
    add("--batch", type=int, default=1)
    add("--seconds", type=float, default=2, help="how long to measure")
    add = adders[convert]
    add("out", metavar="OUT", help="a file that ends in .npz, .onnx, .qonnx or .c")
    formats = [*_FORMATS.values(), "qdq"]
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
