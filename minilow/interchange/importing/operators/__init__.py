"""ONNX's operators as minilow's functions.

Each takes Variables, and then the inputs that are settings, such as axes or a scale, as arrays. Its keywords
are named as ONNX's attributes, many of which later opsets turned into inputs.
"""

from collections.abc import Callable
from typing import Any

from minilow.interchange.importing.operators import (
    einsum,
    elementwise,
    layers,
    levels,
    moves,
    reductions,
    resizing,
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **einsum.OPERATORS,
    **elementwise.OPERATORS,
    **layers.OPERATORS,
    **levels.OPERATORS,
    **moves.OPERATORS,
    **reductions.OPERATORS,
    **resizing.OPERATORS,
}

# The position of each operator's first input that is a setting, and so must not depend on the data.
FIRST_SETTING = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Gather", "Pad", "Reshape", "Slice", "Split", "Squeeze", "Tile"), 1),
    **dict.fromkeys(("Clip", "CumSum", "Dropout", "Resize", "Trilu", "Unsqueeze", "Upsample"), 1),
    **dict.fromkeys(("FloatQuant", "QuantizeLinear", "Trunc", *reductions.OVER_AXES), 1),
    "minilow.Attention": 4,
}
