"""The commands that inspect, run, time and convert a frozen model."""

from __future__ import annotations

import argparse
import math
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import minilow
from minilow import inference
from minilow.cli.common import for_json, is_imported, keep_inputs, with_options
from minilow.inference import profiling
from minilow.inference.freezing import as_frozen
from minilow.inference.frozen import FrozenModel
from minilow.inference.graph.nodes import Shade, leaves
from minilow.inference.inputs import read_input
from minilow.interchange.c import c_files
from minilow.kernels import gpu
from minilow.utils.arguments import require
from minilow.utils.files import atomic_write, write_files
from minilow.utils.tables import print_table

FORMATS = {".npz": "npz", ".onnx": "onnx", ".qonnx": "qonnx", ".gguf": "gguf", ".c": "c"}
_SHOWN = 3  # the best labels of a sample


def _open(path: str) -> FrozenModel:
    require(
        not Path(path).is_dir(),
        f"MODEL must be a file, got the folder {path}; a checkpoint goes through `minilow quantize` first",
    )
    return inference.import_onnx(path) if is_imported(path) else inference.load(path)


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
    model = with_options(_open(args.model), args)
    if args.out:
        keep_inputs(args, args.inputs, [args.out])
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
        return [row | {"outputs": [for_json(y) for y in row["outputs"]]} for row in rows]
    for row in rows:
        if "label" in row:
            shown = _best_labels(row["outputs"][0].ravel(), names)
        else:
            shown = " and ".join(_summary(y) for y in row["outputs"])
        print(f"{row['input']}{'' if len(rows) == len(firsts) else [row['sample']]}: {shown}")
    return None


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
    """Write a model as a frozen file, ONNX, QONNX, GGUF or C."""
    out = Path(args.out)
    kind = args.format or FORMATS.get(
        ".qonnx" if out.name.lower().endswith(".qonnx.onnx") else out.suffix.lower()
    )
    require(kind, f"OUT must end in one of {', '.join(FORMATS)}, or --format must be given; got {args.out}")
    require(
        kind == "c" or not (args.vectors or args.readmemh), f"--vectors and --readmemh go with C, not {kind}"
    )
    require(args.vectors or not args.readmemh, "--readmemh needs --vectors")
    model = with_options(_open(args.model), args)
    if kind == "c":
        _convert_to_c(args, model, out)
        return
    keep_inputs(args, [], [out])
    if kind == "npz":
        model.save(out)
    elif kind == "gguf":
        inference.export_gguf(model, out)
    else:
        inference.export_onnx(model, None, out, format=str(kind))


def _convert_to_c(args: argparse.Namespace, model: FrozenModel, out: Path) -> None:
    folder, name = (out.parent, out.stem) if out.suffix.lower() == ".c" else (out, "model")
    batches = [read_input(path, model) for path in args.vectors]
    example = np.concatenate(batches) if batches else None
    files = c_files(as_frozen(model, example), example, name, test=bool(batches), readmemh=args.readmemh)
    keep_inputs(args, args.vectors, [folder / file for file in files])
    write_files(folder, files)
