"""Finding a data set's files on disk, and reading or downloading the four of an MNIST-like one."""

from __future__ import annotations

import dataclasses
import io
import os
import re
import sys
from pathlib import Path

import numpy as np

from minilow.datasets import idx
from minilow.utils.files import read_npz

# The four files, with their number of axes, and their names in Keras's archive.
FILES = {
    "train-images-idx3-ubyte": 3,
    "train-labels-idx1-ubyte": 1,
    "t10k-images-idx3-ubyte": 3,
    "t10k-labels-idx1-ubyte": 1,
}
_KERAS_KEYS = ("x_train", "y_train", "x_test", "y_test")


@dataclasses.dataclass
class Source:
    name: str  # of its folder and its archive
    mirrors: list[str]
    checksums: list[str]  # SHA-256; for an MNIST-like set, of each of FILES, uncompressed


MNIST = Source(
    "mnist",
    ["https://storage.googleapis.com/cvdf-datasets/mnist/", "https://ossci-datasets.s3.amazonaws.com/mnist/"],
    [
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ],
)
FASHION_MNIST = Source(
    "fashion-mnist",
    [
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",
    ],
    [
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ],
)


def root_folder(root: str | os.PathLike[str] | None) -> Path:
    """Return where to look for a data set."""
    return default_folder() if root is None else Path(root).expanduser()


def default_folder() -> Path:
    """Return MINILOW_DATA, or else the user's cache folder."""
    if folder := os.environ.get("MINILOW_DATA"):
        return Path(folder).expanduser()
    cache = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(cache) if cache else Path.home() / ".cache") / "minilow"


def load(source: Source, root: str | os.PathLike[str] | None, download: bool) -> list[np.ndarray]:
    """Return the training images and labels and the test images and labels, as uint8."""
    base = root_folder(root)
    if base.is_file():
        if base.suffix.lower() != ".npz":
            raise NotADirectoryError(f"root must be a folder or a .npz file, got the file {base}")
        return read_archive(base)

    named = [folder for entry in entries(base, source.name) for folder in (entry, *entries(entry, "raw"))]
    found = {}
    for folder in (*named, base, *entries(base, "raw")):
        files = _idx_files(folder)
        # The default folder serves both data sets, whose files have the same names.
        if files and root is None and folder not in named and not _belongs(source, files):
            files = {}
        found[folder] = files
        if len(files) == len(FILES):
            return _read_files(files)
        for archive in filter(Path.is_file, entries(folder, f"{source.name}.npz")):
            return read_archive(archive)

    folder = max(found, key=lambda f: len(found[f])) if any(found.values()) else base / source.name
    files = found.get(folder, {})
    missing = ", ".join(name for name in FILES if name not in files)
    if not download:
        places = folder if files else f"{base} or its folders {source.name}, {source.name}/raw and raw"
        raise FileNotFoundError(
            f"found neither {missing} (gzipped or not) nor {source.name}.npz in {places}: "
            "put the files there, or allow the download"
        )
    for name, path in files.items():
        if not _is_genuine(source, name, _read_file(name, path)):
            raise FileNotFoundError(
                f"{folder} lacks {missing}, and a download would not match: {path} is not {source.name}'s"
            )
    return _read_files({name: files.get(name) or _download_file(source, name, folder) for name in FILES})


def spelling(name: str) -> str:
    """Reduce a name to what all its spellings share: no case, no punctuation and no '.gz'."""
    return re.sub(r"\.gz$|[-_.]", "", name.lower())


def entries(folder: Path, name: str) -> list[Path]:
    """Return what `folder` holds under any spelling of `name`, the likeliest first."""
    everything = folder.iterdir() if folder.is_dir() else ()
    # macOS keeps the attributes of a file in another, whose name has '._' in front.
    found = (e for e in everything if spelling(e.name) == spelling(name) and not e.name.startswith("._"))
    return sorted(found, key=lambda entry: (_may_be_litter(entry), entry))  # uncompressed before '.gz'


def _may_be_litter(entry: Path) -> bool:
    """Return whether it is hidden, set aside with a mark in front, or the stub of a failed copy."""
    return not entry.name[0].isalnum() or not entry.exists() or (entry.is_file() and not entry.stat().st_size)


def _idx_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for name in FILES:
        # Some archivers unpack each file into a folder of its own name.
        for entry in entries(folder, name):
            for path in (entry, *entries(entry, name)):
                if path.is_file():
                    files.setdefault(name, path)
    return files


def _belongs(source: Source, files: dict[str, Path]) -> bool:
    """Decide whose the loose files of the default folder are: Fashion-MNIST's by checksum, else MNIST's."""
    name = min(files, key=FILES.__getitem__)  # labels are the quickest to read
    return _is_genuine(FASHION_MNIST, name, _read_file(name, files[name])) == (source is FASHION_MNIST)


def _is_genuine(source: Source, name: str, array: np.ndarray) -> bool:
    return idx.checksum(array) == source.checksums[list(FILES).index(name)]


def _download_file(source: Source, name: str, folder: Path) -> Path:
    from minilow.datasets.download import download  # urllib and ssl are slow to import

    def is_genuine(content: bytes) -> bool:
        return _is_genuine(source, name, idx.read(io.BytesIO(content), "the reply", FILES[name]))

    path = folder / f"{name}.gz"
    download(source.mirrors, path, is_genuine)
    return path


def _read_file(name: str, path: Path) -> np.ndarray:
    with path.open("rb") as stream:
        return idx.read(stream, path, FILES[name])


def _read_files(files: dict[str, Path]) -> list[np.ndarray]:
    return _consistent([_read_file(name, files[name]) for name in FILES], [str(files[n]) for n in FILES])


def read_archive(path: Path) -> list[np.ndarray]:
    """Return the four arrays of a file like Keras's mnist.npz."""
    archive = read_npz(path)
    if missing := [key for key in _KERAS_KEYS if key not in archive]:
        raise ValueError(f"{path} must hold {', '.join(missing)}; it holds {', '.join(archive) or 'nothing'}")
    arrays = [archive[key] for key in _KERAS_KEYS]
    names = [f"{key} of {path}" for key in _KERAS_KEYS]
    for array, name, ndim in zip(arrays, names, FILES.values()):
        if array.ndim != ndim or array.dtype.kind not in "iu" or not array.size:
            raise ValueError(f"{name} must be {ndim}-d integers, got {array.dtype} of shape {array.shape}")
        if array.min() < 0 or array.max() > 255:
            raise ValueError(f"{name} must lie between 0 and 255, got {array.min()} to {array.max()}")
    return _consistent([array.astype(np.uint8, copy=False) for array in arrays], names)


def _consistent(arrays: list[np.ndarray], names: list[str]) -> list[np.ndarray]:
    for i in (0, 2):
        if len(arrays[i]) != len(arrays[i + 1]):
            raise ValueError(
                f"{names[i]} has {len(arrays[i])} images, but {names[i + 1]} has {len(arrays[i + 1])} labels"
            )
    if arrays[0].shape[1:] != arrays[2].shape[1:]:
        raise ValueError(
            f"{names[0]} has images of shape {arrays[0].shape[1:]}, but {names[2]} has {arrays[2].shape[1:]}"
        )
    return arrays
