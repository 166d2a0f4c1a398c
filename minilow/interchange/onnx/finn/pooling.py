"""Max pooling as FINN builds it: windows that lie side by side and cover the whole image."""

from __future__ import annotations

from minilow.interchange.onnx.finn.chain import ChainNode
from minilow.interchange.onnx.finn.layers import FinnLayer, overhang, pads_of
from minilow.kernels.window import Window

POOLINGS = ("MaxPooling2D", "BitPooling")


class Pooling:
    """A max pooling of the sums of the layer `source`, or of the model's input if that is None.

    If its windows leave out the last rows or columns, `source` is cropped so that it does not compute them.
    """

    def __init__(self, node: ChainNode, source: FinnLayer | None) -> None:
        self.node = node
        self.window = node.window()
        self._check()
        self._crop(source)

    @property
    def is_row(self) -> bool:
        """Whether it pools an image of one row or one column."""
        return any(ksize == count == 1 for ksize, count in zip(self.window.ksize, self.window.out_size))

    @property
    def is_padded(self) -> bool:
        return any(pads_of(self.window))

    def _check(self) -> None:
        window = self.window
        self.node.require(
            window.stride == window.ksize and not window.has_empty_window,
            "FINN's windows must lie side by side. Make the stride equal to ksize, and pad less than that",
        )
        is_square = window.ksize[0] == window.ksize[1] and window.out_size[0] == window.out_size[1]
        self.node.require(
            is_square or self.is_row,
            f"FINN's hardware pools squares and single rows, but this has windows of {window.ksize} on an "
            f"image of {window.size}. Make both square, or use a strided convolution",
        )

    def _crop(self, source: FinnLayer | None) -> None:
        vertical = self.window.vertical
        horizontal = self.window.horizontal
        rows = vertical.size + min(overhang(vertical), 0)
        columns = horizontal.size + min(overhang(horizontal), 0)
        if (rows, columns) == self.window.size:
            return
        self.node.require(source, "its windows leave out some of the input. Crop that beforehand")
        assert source is not None
        source.crop((rows, columns))
        self.window = Window(vertical._replace(size=rows), horizontal._replace(size=columns))
