"""The `minilow` command."""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import minilow
from minilow import inference
from minilow.datasets import images
from minilow.inference import profiling
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph import leaves, require
from minilow.inference.tables import print_table
from minilow.kernels import gpu
from minilow.utils.files import atomic_write

_FORMATS = {".npz": "npz", ".onnx": "onnx", ".qonnx": "qonnx", ".c": "c"}
_SHOWN = 3  # the best labels of a sample


def _is_onnx(path: str) -> bool:
    return _FORMATS.get(Path(path).suffix.lower()) in ("onnx", "qonnx")


def _open(path: str) -> FrozenModel:
    return inference.import_onnx(path) if _is_onnx(path) else inference.load(path)


def _lengths(shape: Sequence[int | None]) -> str:
    return "x".join("any" if n is None else str(n) for n in shape) or "1"


def info(args: argparse.Namespace) -> Any:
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


def inspect(args: argparse.Namespace) -> Any:
    """List a model's inputs, outputs and steps."""
    found = profiling.describe(_open(args.model))
    if args.json:
        return found
    for kind in ("input", "output"):
        for end in found[f"{kind}s"]:
            print(f"{kind}: {end['dtype']} {_lengths(end['shape'])}")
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


def _read_array(path: str, shape: Sequence[int | None], dtype: np.dtype) -> np.ndarray:
    """Read a sample or a batch. Its dtype changes only if no value is lost but to float rounding."""
    try:
        x = np.array(np.lib.format.open_memmap(path, "r"))  # which checks the size before it reads
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or no .npy file of numbers ({error})") from None
    if x.dtype.kind not in "biuf" or (x.dtype.kind == "f") != (dtype.kind == "f"):
        raise ValueError(f"{path} must hold {dtype}, got {x.dtype}")
    require(dtype.kind == "f" or (x.astype(dtype) == x).all(), f"the values in {path} must fit {dtype}")
    return x.astype(dtype)[None] if x.ndim == len(shape) else x.astype(dtype)


def _read_image(path: str, shape: Sequence[Any], dtype: np.dtype, ends: Sequence[float]) -> np.ndarray:
    """A model that takes a square number of features gets a grey square."""
    side = math.isqrt(shape[0] or 0) if len(shape) == 1 else 0
    channels, *size = (1, side, side) if side and side**2 == shape[0] else shape or (0,)
    require(
        channels in (1, 3) and len(size) == 2,
        f"to read the image {path}, the model must take (1 or 3, height, width), but it takes {tuple(shape)}",
    )
    if None in size:
        size = [n or own for n, own in zip(size, images.upright_size(path, images.formats()))]
    x = images.read(path, images.formats(), channels, (size[0], size[1])) * (ends[1] - ends[0]) + ends[0]
    x = (x if dtype.kind == "f" else np.rint(x)).astype(dtype)
    return x[None] if len(shape) == 3 else x.reshape(1, -1)


def _read(args: argparse.Namespace, path: str, shape: Sequence[int | None], dtype: np.dtype) -> np.ndarray:
    if path.lower().endswith(".npy"):
        return _read_array(path, shape, dtype)
    usual = (0, 255) if dtype == np.uint8 else (0, 1) if _is_onnx(args.model) else (-1, 1)
    return _read_image(path, shape, dtype, args.pixels or usual)


def run(args: argparse.Namespace) -> Any:
    """Run a model on .npy files and images, and show the best labels."""
    model = _open(args.model)
    count, names = (
        len(model.input_shapes),
        Path(args.classes).read_text("utf-8-sig").rstrip().splitlines() if args.classes else None,
    )
    require(
        len(args.inputs) % count == 0,
        f"the model takes {count} inputs at a time, got {len(args.inputs)} files",
    )
    rows, firsts = [], []
    for paths in zip(*[iter(args.inputs)] * count):
        inputs = [_read(args, *each) for each in zip(paths, model.input_shapes, model.input_dtypes)]
        try:
            outputs = [np.atleast_1d(y) for y in leaves(model(*inputs))]
        except ValueError as error:
            raise ValueError(f"{', '.join(paths)}: {error}") from None
        firsts.append(outputs[0])
        rows += [_result(paths[0], i, sample, names) for i, sample in enumerate(zip(*outputs))]
    if args.out:
        with atomic_write(args.out) as file:
            np.save(file, np.concatenate(firsts))
    if args.json:
        return [row | {"outputs": [y.tolist() for y in row["outputs"]]} for row in rows]
    for row in rows:
        scores = row["outputs"][0].ravel()
        best = (
            f"{names[i] if names else i} ({scores[i]:.4g})"
            for i in np.argsort(-1.0 * scores, kind="stable")[:_SHOWN]
        )
        shown = ", ".join(best) if "label" in row else " and ".join(_summary(y) for y in row["outputs"])
        print(f"{row['input']}{'' if len(rows) == len(firsts) else [row['sample']]}: {shown}")


def _summary(y: np.ndarray) -> str:
    return f"{y.item():.6g}" if y.size == 1 else f"{y.dtype} {_lengths(y.shape)}"


def _result(path: str, number: int, outputs: Sequence[np.ndarray], names: list[str] | None) -> dict[str, Any]:
    row, scores = {"input": path, "sample": number, "outputs": outputs}, outputs[0].squeeze()
    if names is not None and scores.shape != (len(names),):
        raise ValueError(f"--classes must have a line for each of {scores.size} scores, got {len(names)}")
    if scores.ndim == 1:
        row["label"] = names[scores.argmax()] if names else int(scores.argmax())
    return row


def bench(args: argparse.Namespace) -> Any:
    """Time a model on random inputs, and each of its layers alone."""
    require(args.batch > 0, f"--batch must be at least 1, got {args.batch}")
    require(0 <= args.seconds < math.inf, f"--seconds must be 0 or more, got {args.seconds}")
    model, kernels = _open(args.model), minilow.kernels.info()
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
    require(
        not (out.exists() and os.path.samefile(args.model, out)), f"OUT must not be the model itself, {out}"
    )
    model = _open(args.model)
    if kind == "npz":
        model.save(out)
    elif kind == "c":
        x = [_read(args, path, model.input_shapes[0], model.input_dtypes[0]) for path in args.vectors]
        directory, name = (out.parent, out.stem) if out.suffix.lower() == ".c" else (out, "model")
        inference.export_c(
            model, np.concatenate(x) if x else None, directory, name, test=bool(x), readmemh=args.readmemh
        )
    else:
        inference.export_onnx(model, None, out, format=str(kind))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("minilow", description="Inspect, run, time and convert frozen models.")
    parser.add_argument("--version", action="version", version=minilow.__version__)
    parser.set_defaults(command=info, json=False)
    commands, adders = parser.add_subparsers(metavar="COMMAND"), {}
    for command in (info, inspect, run, bench, convert):
        own = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        own.set_defaults(command=command)
        adders[command] = add = own.add_argument
        if command is not info:
            add("model", metavar="MODEL", help="a frozen model, or an .onnx or .qonnx file")
        if command is not convert:
            add("--json", action="store_true", help="print JSON")
        if command in (run, convert):
            add(
                "--pixels",
                type=float,
                nargs=2,
                metavar=("BLACK", "WHITE"),
                help="an image's range: by default 0 255 for uint8, 0 1 for ONNX, and else -1 1",
            )
    add = adders[run]
    add("inputs", metavar="INPUT", nargs="+", help="an image, or an .npy file with a sample or a batch")
    add("--classes", metavar="FILE", help="the labels' names, one on each line")
    add("--out", metavar="FILE", help="save the first output of all the samples there, as .npy")
    add = adders[bench]
    add("--batch", type=int, default=1)
    add("--seconds", type=float, default=2, help="how long to measure")
    add = adders[convert]
    add("out", metavar="OUT", help="a file that ends in .npz, .onnx, .qonnx or .c")
    add("--format", choices=_FORMATS.values(), help="in place of the suffix; with c, OUT may be a folder")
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
            print(json.dumps(result))
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (OSError, ValueError, TypeError, IndexError, ImportError, MemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
