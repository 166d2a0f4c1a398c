"""A kernel backend whose calls run in driver.cpp, which describes the messages."""

import contextlib
import functools
import struct
import subprocess
import tempfile

import numpy as np

GAP = 0xA5  # fills the memory between the elements of a strided array


def numbers(*values):
    return struct.pack(f"={len(values)}Q", *(int(value) % 2**64 for value in values))


def flattened(values):
    for value in values:
        yield from flattened(value) if isinstance(value, tuple) else [value]


class Image:
    """A copy of an array with the same strides, in the least memory that holds it."""

    def __init__(self, array):
        self.array = array
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides)] if array.size else []
        self.first = -sum(min(reach, 0) for reach in reaches)
        self.memory = np.full(sum(map(abs, reaches)) + array.itemsize * bool(array.size), GAP, np.uint8)
        self.view(self.memory)[...] = array

    def view(self, memory):
        strides = self.array.strides if self.array.size else None
        return np.ndarray(self.array.shape, self.array.dtype, memory, self.first, strides)

    def encode(self):
        x = self.array
        return numbers(x.itemsize, x.ndim, *x.shape, *x.strides, self.first, self.memory.size) + bytes(
            self.memory
        )

    def update(self, data):
        memory = np.frombuffer(data, np.uint8).copy()
        if not np.array_equal(memory, self.memory):
            self.array[...] = self.view(memory)
            self.view(memory)[...] = self.view(self.memory)
            assert np.array_equal(memory, self.memory), "the kernel wrote between the elements of an array"


class Replay:
    """Has the kernels of `family` as methods. If the driver dies, a call fails with what it printed."""

    def __init__(self, command, family, threads):
        self._command = [*command, family, str(threads)]
        self._process = None

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def arrange(self, words):
        rows, size = map(int, self._ask("panel", numbers(words.shape[2])).split())
        panels = np.full((len(words), -(-words.shape[1] // rows), size), 77, np.uint32)
        self.arrange_into(words, panels)
        return panels

    def arrange_codes(self, codes, span, edges):
        stack, rows, length = codes.shape
        own = np.r_[np.arange(0, length or 1, 4608 if length <= 4608 else 1024), length]
        lines = (-(-np.diff(own if edges is None else edges) // 4) + 1).sum()
        strips = np.full((stack, -(-rows // 16), 16 * lines), 77, np.uint32)
        self.arrange_codes_into(codes, span, edges, strips)
        return strips

    def close(self):
        if self._process:
            process, self._process = self._process, None
            process.communicate()
            with self._log as log:
                log.seek(0)
                assert process.returncode == 0, f"the driver exited with {process.returncode}:\n{log.read()}"

    def _ask(self, name, message):
        if not self._process:
            self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
            self._process = subprocess.Popen(self._command, **pipes)
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{name}\n".encode() + message)
            self._process.stdin.flush()
        if not (line := self._process.stdout.readline()):
            self.close()
            raise AssertionError("the driver ended without an answer")
        return line.decode().strip()

    def _call(self, name, *arguments):
        images, parts = [], []
        for value in flattened(arguments):
            if isinstance(value, np.ndarray):
                images.append(Image(value))
                parts.append(b"a" + images[-1].encode())
            elif value is None:
                parts.append(b"-")
            elif isinstance(value, float | np.floating):
                parts.append(b"f" + struct.pack("=d", value))
            else:
                parts.append(b"i" + numbers(value))
        if error := self._ask(name, b"".join(parts) + b"."):
            raise ValueError(error)
        for image in images:
            image.update(self._process.stdout.read(image.memory.size))
