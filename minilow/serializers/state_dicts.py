"""PyTorch's state dicts: finding where each of their arrays belongs in a model."""

import collections
import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minilow import cuda
from minilow.core.containers import ChainList
from minilow.core.link import Link, persistent_names
from minilow.core.variable import Parameter
from minilow.cuda import Array
from minilow.links.convolution import DepthwiseConvolution2D
from minilow.quantizers.slots import quantizers_in
from minilow.serializers import safetensors_files
from minilow.serializers.loading import Check, IgnoredNames, name_filter
from minilow.serializers.visitors import Contents
from minilow.utils.files import file_name

_LAYER_NAMES = {"W": "weight", "b": "bias"}
_NORM_NAMES = {"gamma": "weight", "beta": "bias", "avg_mean": "running_mean", "avg_var": "running_var"}
_NORM_NAMES |= {"N": "num_batches_tracked"}
_Numbers = dict[str, dict[str, bool]]  # such as {'layer1.': {'0': True}}; false if all its names are ignored


def load_state_dict(
    source: Mapping[str, Array] | str | os.PathLike[str], model: Link, *, ignore_names: IgnoredNames = None
) -> None:
    """Load PyTorch's weights into `model`, on the device where it is. Lazy shapes come from `source`.

    The parameter '/layer1/0/bn1/gamma' takes 'layer1.0.bn1.weight'. In minilow's links, W and gamma are
    'weight', b and beta 'bias', and batch norm's avg_mean, avg_var and N 'running_mean', 'running_var' and
    'num_batches_tracked'. Any other attribute keeps its name. A Sequential's layers are matched in order.
    `source` may lack all but one name of a tied weight. It may lack the state of quantisers too: steps that
    data had set for other weights then start again.

    If `source` does not fit, a ValueError names every missing, unexpected and misshapen entry and every tied
    weight with two values, or else the first value that cannot be used. Nothing has then changed. Nothing is
    ever unpickled.

    Args:
        source: A dict of arrays, or the path of a .safetensors file, of the index of a sharded one, or of a
            folder that holds either. Files need the `safetensors` extra. float16, bfloat16 and float64 are
            converted to the model's dtypes.
        ignore_names: PyTorch's names to pass over, on both sides, given as for `load_npz`.
    """
    if not isinstance(model, Link):
        raise TypeError(f"model must be a Link, got {type(model).__name__}")
    skipped = name_filter(ignore_names)
    arrays = _read(source)
    found = places(model, arrays, skipped)
    entries = {place.path: place.converted(arrays[place.name]) for place in found if place.name in arrays}
    names = {place.path: place.name for place in found}
    for name in sorted(arrays.keys() - names.values()):
        key = f"/{name}"  # no path starts with a slash, so it is unexpected
        entries[key] = arrays[name]
        names[key] = name

    def ignored(key: str) -> bool:
        return key not in names or skipped(names[key])

    origin = file_name(source) if isinstance(source, (str, os.PathLike)) else "the state dict"
    check = Check(model.serialize, Contents(entries, ignored=ignored, names=names), "", strict=True)
    check.load(f"{origin} does not fit this {type(model).__name__}; nothing was loaded")


def _read(source: Mapping[str, Array] | str | os.PathLike[str]) -> dict[str, np.ndarray]:
    if isinstance(source, Mapping):
        return {name: _array(name, value) for name, value in source.items()}
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(
            f"source must be the path of a .safetensors file or a dict of arrays, got {type(source).__name__}"
        )
    return safetensors_files.read(Path(source))


def _array(name: object, value: object) -> np.ndarray:
    if not isinstance(name, str):
        raise TypeError(f"the keys of source must be names such as 'fc.weight', got {name!r}")
    try:
        array = np.asarray(cuda.to_cpu(value) if cuda.is_array(value) else value)
        if array.dtype.name == "bfloat16":  # that of ml_dtypes
            return array.astype(np.float32)
        if array.dtype.kind not in "biuf":
            raise TypeError("it does not hold real numbers")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"source[{name!r}] must be an array, got {type(value).__name__} ({error}). Pass the state dict "
            "itself, and convert a tensor with .detach().float().cpu().numpy()"
        ) from None
    return array.copy()


class Place(NamedTuple):
    """A parameter or persistent value of a model."""

    path: str  # in minilow's files
    name: str  # in PyTorch's
    link: Link
    attribute: str

    @property
    def identity(self) -> Hashable:
        """What is equal for all the places of a tied weight or a shared link."""
        value = getattr(self.link, self.attribute)
        return id(value) if isinstance(value, Parameter) else (id(self.link), self.attribute)

    def converted(self, array: np.ndarray) -> np.ndarray:
        """Return PyTorch's array in minilow's layout. The loader names one that does not fit."""
        value = getattr(self.link, self.attribute)
        if isinstance(value, Parameter) and value.known_shape == () and array.shape == (1,):
            return array.reshape(())  # a PReLU's single slope
        if self.name.endswith(_NORM_NAMES["N"]) and array.dtype.kind == "f":
            # `.half()` on every entry converts the count too, and one above 65,504 becomes infinite.
            return np.nan_to_num(array, posinf=65_504).astype(np.int64)
        if isinstance(self.link, DepthwiseConvolution2D) and self.attribute == "W" and array.ndim == 4:
            multiplier = self.link.channel_multiplier
            if array.shape[1] == 1 and len(array) % multiplier == 0:  # (channels·multiplier, 1, kh, kw)
                by_channel = array.reshape(len(array) // multiplier, multiplier, *array.shape[2:])
                return by_channel.swapaxes(0, 1).copy()
        return array


def places(
    model: Link, names: Collection[str], ignored: Callable[[str], bool] = lambda name: False
) -> list[Place]:
    """Return the places that the arrays called `names` fill, and the others that they ought to.

    Quantisers, batch norm's count, and a tied weight that is there under another name need no array.
    """
    numbers: _Numbers = collections.defaultdict(dict)
    for name in names:
        parts = name.split(".")
        for i, part in enumerate(parts):
            if part.isdecimal():
                wanted = numbers[".".join([*parts[:i], ""])]
                wanted[part] = wanted.get(part, False) or not ignored(name)
    optional = {id(link) for quantizer in quantizers_in(model) for link in quantizer.links()}
    found = list(_walk(model, "", "", numbers, optional))
    filled = {place.identity for place in found if place.name in names}

    def is_needed(place: Place) -> bool:
        is_count = place.name.endswith(_NORM_NAMES["N"])
        return not (is_count or id(place.link) in optional or place.identity in filled)

    return [place for place in found if place.name in names or is_needed(place)]


def _walk(link: Link, path: str, name: str, numbers: _Numbers, optional: set[int]) -> Iterator[Place]:
    attributes = _own(link)
    renamed = {}
    if any(kind.__module__.startswith("minilow.links.") for kind in type(link).__mro__):
        renamed = _LAYER_NAMES if "W" in attributes else _NORM_NAMES
    for attribute in attributes:
        yield Place(path + attribute, name + renamed.get(attribute, attribute), link, attribute)
    children = {key[1:]: child for key, child in link.namedlinks(skipself=True) if key.count("/") == 1}
    theirs = _numbering(link, numbers[name], optional) if isinstance(link, ChainList) else {}
    for key, child in children.items():
        yield from _walk(child, f"{path}{key}/", f"{name}{theirs.get(key, key)}.", numbers, optional)


def _own(link: Link) -> list[str]:
    parameters = [name for name, value in vars(link).items() if isinstance(value, Parameter)]
    return [*parameters, *persistent_names(link)]


def _numbering(layers: ChainList, stored: dict[str, bool], optional: set[int]) -> dict[str, str]:
    """Return PyTorch's number for each of minilow's, which counts links but not functions.

    The layers that need arrays pair up in order with the `stored` numbers, so either side may have its own
    ReLUs and dropout. If their counts differ even without the ignored ones, a layer's number is its position.
    """
    positions = [i for i, layer in enumerate(layers) if isinstance(layer, Link)]
    numbering = {str(ours): str(i) for ours, i in enumerate(positions)}
    needy = [
        str(ours)
        for ours, i in enumerate(positions)
        if any(_own(link) and id(link) not in optional for link in layers[i].links())
    ]
    theirs = [number for number, wanted in stored.items() if wanted or len(stored) == len(needy)]
    if len(needy) == len(theirs):
        numbering.update(zip(needy, sorted(theirs, key=int)))
    return numbering
