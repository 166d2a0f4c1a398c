"""Between a list of examples and arrays with a batch axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minilow import cuda


def concat_examples(batch: Sequence[Any], device: int | str | None = None, padding: Any = None) -> Any:
    """Stack a list of examples along a new first axis: the default converter of updaters and evaluators.

    Examples that are tuples or dicts give a tuple or dict of arrays.

    Args:
        batch: The examples.
        device: Where the arrays go: -1 for the CPU, or a GPU's number. None leaves them where they are.
        padding: Fill examples of unequal shapes up to the largest with this number, or with one per field.
    """
    if not len(batch):
        raise ValueError("batch must have at least one example, got none")
    first = batch[0]
    if not isinstance(first, (tuple, dict)):
        return _stack(batch, device, padding)
    if len(set(map(len, batch))) > 1:
        raise ValueError(f"every example must have {len(first)} fields, as the first has")
    keys = first if isinstance(first, dict) else range(len(first))
    per_field = isinstance(padding, (tuple, list, dict))
    fields = {
        key: _stack([example[key] for example in batch], device, padding[key] if per_field else padding)
        for key in keys
    }
    return fields if isinstance(first, dict) else tuple(fields.values())


@cuda.on_device_of_arguments
def _stack(items: Sequence[cuda.Array], device: int | str | None, padding: float | None) -> cuda.Array:
    xp = cuda.get_array_module(items[0])
    if padding is not None:
        items = [xp.asarray(item) for item in items]
        shape = [max(sizes) for sizes in zip(*(item.shape for item in items))]
        array = xp.full((len(items), *shape), padding, items[0].dtype)
        for i, item in enumerate(items):
            array[(i, *map(slice, item.shape))] = item
    else:
        try:
            array = np.array(items) if xp is np else xp.stack(items)
        except ValueError as error:
            raise ValueError(f"the examples of a batch must have one shape, or be padded: {error}") from None
    return array if device is None else cuda.to_device(device, array)


def split_examples(arrays: Any) -> list[object]:
    """Undo `concat_examples`, without copying."""
    if isinstance(arrays, dict):
        fields = tuple(arrays.values())
    else:
        fields = arrays if isinstance(arrays, tuple) else (arrays,)
    shapes = [field.shape if cuda.is_array(field) else type(field).__name__ for field in fields]
    lengths = {len(field) if cuda.is_array(field) and field.ndim else 0 for field in fields}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"batch_transform must return one or more arrays of one length, got {shapes}")
    if isinstance(arrays, dict):
        return [dict(zip(arrays, example)) for example in zip(*fields)]
    return list(zip(*fields) if isinstance(arrays, tuple) else arrays)
