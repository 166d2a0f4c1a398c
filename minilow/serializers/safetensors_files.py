"""Reading a .safetensors checkpoint: one file, or shards with an index."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from minilow.utils.arguments import import_extra

_DTYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_DTYPES |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}


def read(path: Path) -> dict[str, np.ndarray]:
    """Return the arrays of a file, an index or a folder that has either, with bfloat16 as float32."""
    if path.is_dir():
        path = _checkpoint_in(path)
    if path.suffix.lower() != ".json":
        return _read_file(path)
    arrays: dict[str, np.ndarray] = {}
    for shard, names in _shards(path).items():
        held = _read_file(shard)
        if lacking := [name for name in names if name not in held]:
            raise ValueError(f"{shard} lacks {lacking[0]}, which {path.name} places there")
        arrays |= {name: held[name] for name in names}
    return arrays


def _checkpoint_in(folder: Path) -> Path:
    for suffix in (".safetensors.index.json", ".safetensors"):
        found = sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))
        usual = folder / f"model{suffix}"
        if usual in found:
            return usual
        if len(found) == 1:
            return found[0]
        if found:
            raise ValueError(
                f"{folder} holds {', '.join(path.name for path in found)}: name the one to load. "
                "The shards of one checkpoint need their .safetensors.index.json"
            )
    raise FileNotFoundError(f"{folder} holds no .safetensors file, and no index of any")


def _shards(index: Path) -> dict[Path, list[str]]:
    """Return the names of the arrays that each shard holds."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        files = {name: PurePosixPath(file) for name, file in weight_map.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(
            f"{index} is no index of a sharded checkpoint, which has a 'weight_map' from names to files. "
            "Pass the .safetensors file, its .safetensors.index.json, or their folder"
        ) from None
    shards: dict[Path, list[str]] = {}
    for name, file in files.items():
        if file.is_absolute() or ".." in file.parts:
            raise ValueError(f"{index} names {file}, which lies outside its folder")
        shards.setdefault(index.parent / file, []).append(name)
    if absent := [shard.name for shard in shards if not shard.is_file()]:
        raise FileNotFoundError(f"{index} needs {', '.join(absent)} beside it")
    return shards


def _read_file(path: Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        start = file.read(9)
        if start[8:] != b"{" and start.startswith((b"PK", b"\x80")):
            raise ValueError(
                f"{path} is a pickle or a zip archive, as torch.save writes, and minilow never unpickles. "
                "Fetch the model's .safetensors file, or convert this one: safetensors.torch.save_file("
                "torch.load(path, weights_only=True), 'model.safetensors'). An .npz file goes to load_npz"
            )
        safetensors = import_extra("safetensors", "safetensors", "reading a .safetensors file")
        try:
            tensors = safetensors.deserialize(start + file.read())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, damaged or not a .safetensors file ({error})") from None
    return {name: _decoded(f"{name} in {path}", tensor) for name, tensor in sorted(tensors)}


def _decoded(name: str, tensor: dict[str, Any]) -> np.ndarray:
    if tensor["dtype"] not in _DTYPES:
        raise ValueError(f"{name} must have one of the dtypes {', '.join(_DTYPES)}, got {tensor['dtype']}")
    array = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.reshape(tensor["shape"])
