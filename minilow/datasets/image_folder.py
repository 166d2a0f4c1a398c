"""A folder of images for each class."""

import collections
import contextlib
import os
import statistics
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from minilow.datasets import images
from minilow.datasets.views import Dataset
from minilow.utils.arguments import choice, integer, pair

_LITTER = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_LITTER |= {"thumbs.db", "desktop.ini"}  # which Windows hides
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_SAMPLES = 16  # images that decide the default size
_LARGEST_SIDE = 224  # of the default for mixed sizes


class ImageFolder(Dataset):
    """The images under root/CLASS/, as (image, label). It needs the `images` extra.

    An image is float32 of shape (channels, height, width), from 0 to 1, and upright by its EXIF tag. What is
    transparent becomes white. Files are decoded when they are asked for, and a broken one then raises a
    ValueError that names it. Hidden files and files of other kinds are passed over, and so is a folder
    that has only files of other kinds.

    Args:
        root: The folder that has a folder for each class. Images may lie at any depth in those.
        size: A side, or (height, width). Each image is scaled to cover it, and cut around the middle. By
            default 16 images spread over the data set decide: their size if they agree, and else a square of
            their median shorter side, at most 224.
        classes: The folders' names in the order of their labels; by default, sorted. Give a validation
            folder the `classes` and `size` of the training folder. Without it, a ValueError names an empty
            folder, and folders that look like splits.
        channels: 3 for RGB, or 1 for grey.

    Attributes:
        classes: The name of each label.
        size: The (height, width) of every example.
        paths: The file of each example, by class and then by path.
        labels: The int32 label of each example.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        size: int | tuple[int, int] | None = None,
        *,
        classes: Iterable[str] | None = None,
        channels: int = 3,
    ) -> None:
        if not isinstance(root, (str, os.PathLike)):
            raise TypeError(f"root must be the path of a folder, got {root!r}")
        self._formats = images.formats()
        self._channels = choice("channels", integer("channels", channels), (1, 3))
        size = None if size is None else pair("size", size, 1)
        files = _files_by_class(Path(root).expanduser().absolute())
        if classes is None:
            self.classes = _found_classes(files, root)
        else:
            self.classes = _checked_classes(classes, files, root)
        self.paths = [path for name in self.classes for path in files.get(name, ())]
        counts = [len(files.get(name, ())) for name in self.classes]
        self.labels = np.arange(len(counts), dtype=np.int32).repeat(counts)
        self.size = size or self._usual_size()

    def __len__(self) -> int:
        return len(self.paths)

    def _example(self, index: int) -> tuple[np.ndarray, np.int32]:
        return images.read(self.paths[index], self._formats, self._channels, self.size), self.labels[index]

    def _usual_size(self) -> tuple[int, int]:
        sizes = []
        for index in np.linspace(0, len(self) - 1, min(len(self), _SAMPLES)).astype(int):
            with contextlib.suppress(ValueError, OSError):  # a broken image is named when it is asked for
                sizes.append(images.upright_size(self.paths[index], self._formats))
        if len(set(sizes)) > 1:
            side = min(statistics.median_low(map(min, sizes)), _LARGEST_SIDE)
            return side, side
        return sizes[0] if sizes else images.upright_size(self.paths[0], self._formats)  # which raises


def _found_classes(files: dict[str, list[str]], root: object) -> list[str]:
    """Return the folders' sorted names, unless it is unclear that they are the classes."""
    names = sorted(files)
    splits = [name for name in names if name.lower() in _SPLITS]
    if len(splits) > 1 or splits == names:
        raise ValueError(
            f"the folders {splits} of {root} look like splits, not classes: pass one of them as root, "
            "or name the classes with classes="
        )
    if empty := [name for name in names if not files[name]]:
        raise ValueError(
            f"the folders {empty} of {root} are empty, so the labels' numbers are unclear: "
            "add their images, remove them, or name the classes with classes="
        )
    return names


def _checked_classes(classes: Iterable[str], files: dict[str, list[str]], root: object) -> list[str]:
    names = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, (str, set)) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"classes must be a list of folder names, got {classes!r}")
    names = [_composed(name) for name in names]
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"classes must name each class once, but repeats {repeated}")
    if unknown := sorted(name for name in files.keys() - set(names) if files[name]):
        raise ValueError(f"{root} has images in {unknown}, which classes does not name")
    return names


def _composed(name: str) -> str:
    """Return one spelling for a name: macOS may store 'é' as 'e' and an accent."""
    return unicodedata.normalize("NFC", name)


def _files_by_class(root: Path) -> dict[str, list[str]]:
    """Return the images of each folder that has some, or that is empty."""
    above = {str(folder) for place in (root, root.resolve()) for folder in (place, *place.parents)}
    above = set(map(os.path.realpath, above))
    folders = [e for e in _entries(root) if _is_folder(e) and os.path.realpath(e) not in above]
    # A link that leads up or into another class would give images a wrong label.
    barred = above | {os.path.realpath(folder) for folder in folders}
    files: dict[str, list[str]] = {}
    for folder in folders:
        found = list(_files_under(folder.path, barred))
        paths = [entry.path for entry in found if _is_image(entry)]
        if paths or not found:
            files.setdefault(_composed(folder.name), []).extend(paths)
    for entry in _entries(root):
        if not os.path.exists(entry) and not Path(entry).suffix:  # a link to a folder that has gone
            files.setdefault(_composed(entry.name), [])
    if not any(files.values()):
        raise FileNotFoundError(
            f"found no image in the folders of {root}: root must have a folder for each class, "
            f"as in {root / 'cat' / '1.jpg'}, with files that end in {', '.join(images.SUFFIXES)}"
        )
    return files


def images_under(folder: str) -> list[str]:
    """Return the images at any depth in a folder, whether or not they are sorted into classes."""
    return [entry.path for entry in _files_under(folder, set()) if _is_image(entry)]


def _files_under(top: str, barred: set[str]) -> Iterator[os.DirEntry[str]]:
    """Yield each folder's files and then its subfolders', in an order that no file system changes."""
    seen = set()
    stack = [top]
    while stack:
        folder = stack.pop()
        real = os.path.realpath(folder)
        if real in seen or (real in barred and folder != top):
            continue
        seen.add(real)
        entries = _entries(folder)
        yield from (entry for entry in entries if not _is_folder(entry))
        stack += [entry.path for entry in reversed(entries) if _is_folder(entry)]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith((".", "~$")) and e.name.lower() not in _LITTER]
    return sorted(kept, key=lambda entry: (_composed(entry.name), entry.name))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # `is_dir` raises on a loop


def _is_image(entry: os.DirEntry[str]) -> bool:
    if not entry.name.lower().endswith(images.SUFFIXES):
        return False
    # A link that leads nowhere is a missing image, to be named like a broken one.
    return (os.path.isfile(entry) or not os.path.exists(entry)) if entry.is_symlink() else entry.is_file()
