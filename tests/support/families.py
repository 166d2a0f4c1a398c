"""Forcing a CPU kernel family or a thread count."""

import contextlib

from minilow import kernels
from minilow.kernels.conv import table, tiles
from minilow.kernels.device import dispatch

FAMILIES = kernels.info()["available"]
NATIVE = [name for name in FAMILIES if name != "reference"]


@contextlib.contextmanager
def using(family=None, threads=None):
    before = kernels.info()
    dispatch.cpu().select(family or before["isa"])
    kernels.set_num_threads(threads or before["threads"])
    try:
        yield dispatch.cpu().kernels
    finally:
        dispatch.cpu().select(before["isa"])
        kernels.set_num_threads(before["threads"])


def without_planners(monkeypatch, *planners):
    """Take these out of the table of convolutions, so that the next candidates run."""
    rows = {
        key: [candidate for candidate in candidates if candidate.planner not in planners]
        for key, candidates in table.KERNELS.rows.items()
    }
    monkeypatch.setattr(table, "KERNELS", table.Table(rows))


def use_tiles_of(monkeypatch, size):
    """Make tiles of `size` bytes on every device, within small images too."""
    monkeypatch.setattr(tiles, "TILE_BYTES", dict.fromkeys(tiles.TILE_BYTES, size))
    monkeypatch.setattr(tiles, "IMAGE_BYTES", 0)
