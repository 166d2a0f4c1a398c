"""Reading IDX files of bytes, the format of MNIST."""

import gzip
import hashlib
import io
import math
import struct
import zlib

import numpy as np

_CHUNK = 1 << 20
_UNSIGNED_BYTE = b"\0\0\x08"


def read(stream: io.BufferedIOBase, name: object, ndim: int) -> np.ndarray:
    """Return the uint8 array of `ndim` axes in a seekable stream, gzipped or not. Errors call it `name`."""
    gzipped = stream.read(2) == b"\x1f\x8b"
    stream.seek(0)
    try:
        return _parse(gzip.GzipFile(fileobj=stream) if gzipped else stream, name, ndim)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name} is truncated or damaged: {error}") from None


def _parse(stream: io.BufferedIOBase, name: object, ndim: int) -> np.ndarray:
    magic = _UNSIGNED_BYTE + bytes([ndim])
    header = stream.read(4 + 4 * ndim)
    if not magic.startswith(header[:4]):
        kind = "labels" if ndim == 1 else "images"
        raise ValueError(f"{name} is not an IDX file of {kind}: it must start with {magic!r}, got {header!r}")
    if len(header) < 4 + 4 * ndim:
        raise ValueError(f"{name} is truncated: it ends after {len(header)} bytes, inside the header")
    shape = struct.unpack(f">{ndim}I", header[4:])
    size = math.prod(shape)
    if not size:
        raise ValueError(f"{name} holds no data: its header gives the shape {shape}")
    # In pieces, so that memory follows what the file holds and not what its header claims.
    data = bytearray()
    while len(data) <= size and (chunk := stream.read(_CHUNK)):
        data += chunk
    if len(data) < size:
        raise ValueError(f"{name} is truncated: shape {shape} needs {size} bytes of data, got {len(data)}")
    if len(data) > size:
        raise ValueError(f"{name} is too long: shape {shape} needs {size} bytes of data, got more")
    return np.frombuffer(data, np.uint8).reshape(shape)


def checksum(array: np.ndarray) -> str:
    """Return the SHA-256 of the uncompressed IDX file that holds `array`."""
    digest = hashlib.sha256(_UNSIGNED_BYTE + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape))
    digest.update(array.tobytes())
    return digest.hexdigest()
