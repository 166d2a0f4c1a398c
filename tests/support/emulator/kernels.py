"""`cupy.RawModule` on the CPU: compiles CUDA source with the host's compiler and runs it under checks."""

import ctypes
import functools
import mmap
import re

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.support.emulator.arrays import Fault, check_device, ndarray
from tests.support.emulator.build import FOLDER, build

CHECKS = (
    "-fsanitize=bounds,alignment,shift,signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
    "-fno-strict-aliasing",
    "-fno-semantic-interposition",
    "-Wl,-Bsymbolic",  # a kernel may share its name with a function of the C library
)
ALIGNMENT = 16  # of the widest load
JUNK = (0xFF, 0x5A)  # one for each pass, so that a result which depends on junk differs between them
PAGE = mmap.PAGESIZE


class Launch(ctypes.Structure):
    _fields_ = [
        ("kernel", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p),
        ("shared", ctypes.c_void_p),
        ("shared_bytes", ctypes.c_long),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("descending", ctypes.c_int),
        ("junk", ctypes.c_int),
    ]


@functools.cache
def _runtime():
    # PyDLL keeps the GIL, and so one launch runs at a time.
    library = ctypes.PyDLL(build((FOLDER / "runtime.cpp").read_text()), ctypes.RTLD_GLOBAL)
    library.run_launch.restype = ctypes.c_char_p
    library.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return library


def _model_call(statement):
    """Turn an `asm` statement into a call of the model of its instruction."""
    literals, rest = re.fullmatch(r'\s*((?:"[^"]*"\s*)+)(.*)', statement[1], re.S).groups()
    opcode, _, operands = "".join(re.findall(r'"([^"]*)"', literals)).rstrip(";").partition(" ")
    bound = re.findall(r'"[=+]?\w"\(((?:[^()]|\([^()]*\))*)\)', rest)
    arguments = [bound[int(x[1:])] if x[0] == "%" else x for x in re.findall(r"%?\d+", operands)]
    return f"ptx_{opcode.replace('.', '_')}({', '.join(arguments)});" + "\n" * statement[0].count("\n")


@functools.cache
def _compile(code):
    _runtime()
    code = re.sub(r"//.*", "", code)
    code = re.sub(r"\basm(?: volatile)?\((.*?)\);", _model_call, code, flags=re.S)
    names = re.findall(r"^(?:KERNEL|extern \"C\" __global__)[^;{]*?(\w+)\([^()]*\)\s*{", code, re.M)
    exports = "".join(f"EXPORT_KERNEL({name})\n" for name in names)
    library = ctypes.CDLL(build(f'#include "cuda.h"\n{code}\n{exports}', *CHECKS))
    library.shared_start.restype = ctypes.c_void_p
    library.shared_bytes.restype = ctypes.c_long
    return library


class RawModule:
    def __init__(self, *, code, options=()):
        self.code = code

    def get_function(self, name):
        return RawKernel(_compile(self.code), name)


class RawKernel:
    def __init__(self, library, name):
        self.library, self.name = library, name
        types = np.zeros((64, 4), np.intc)
        count = library[f"describe_{name}"](ctypes.c_void_p(types.ctypes.data))
        self.types = types[:count].tolist()
        self.entry = ctypes.cast(library[f"call_{name}"], ctypes.c_void_p)

    def __call__(self, grid, block, args):
        """Run twice, in ascending and descending order of blocks, warps and lanes; the results must agree."""
        if len(args) != len(self.types):
            raise Fault(f"{self.name} takes {len(self.types)} arguments, got {len(args)}")
        values = [self._checked(i, value) for i, value in enumerate(args)]
        spans = _spans([x for x, (pointer, *_) in zip(values, self.types) if pointer and x is not None])
        first, second = (self._run(grid, block, values, spans, descending) for descending in (0, 1))
        if first != second:
            raise Fault(
                f"{self.name}: the result depends on the order of threads, or on uninitialised memory"
            )
        for (start, _), contents in zip(spans, first):
            ctypes.memmove(start, contents, len(contents))

    def _checked(self, index, value):
        pointer, _, kind, size = self.types[index]
        if pointer and value is None:
            return None
        if isinstance(value, ndarray) != bool(pointer):
            raise Fault(f"{self.name}: argument {index} mixes up host and device")
        if pointer:
            check_device(value)
        array = value._host if pointer else np.asarray(value)
        if (array.dtype.kind, array.itemsize) != (chr(kind), size):
            raise Fault(f"{self.name}: argument {index} must be {chr(kind)}{size}, got {array.dtype}")
        if not pointer and array.size != 1:
            raise Fault(f"{self.name}: argument {index} is a host array")
        return array

    def _run(self, grid, block, values, spans, descending):
        buffers = [_Guarded(start, stop, descending) for start, stop in spans]
        cells = []
        for value, (pointer, *_) in zip(values, self.types):
            if pointer:
                address = None if value is None else value.ctypes.data
                moved = (b.address + address - b.start for b in buffers if b.start <= address <= b.stop)
                value = np.array(0 if value is None else next(moved), np.uintp)
            cells.append(value)
        arguments = (ctypes.c_void_p * len(cells))(*[cell.ctypes.data for cell in cells])
        launch = Launch(
            self.entry,
            ctypes.addressof(arguments),
            self.library.shared_start(),
            self.library.shared_bytes(),
            (*grid, 1, 1)[:3],
            (*block, 1, 1)[:3],
            descending,
            JUNK[descending],
        )
        if complaint := _runtime().run_launch(ctypes.byref(launch)):
            raise Fault(f"{self.name}: {complaint.decode()}")
        if not all(buffer.margins_intact() for buffer in buffers):
            raise Fault(f"{self.name}: access outside every array (a write next to one)")
        return [ctypes.string_at(buffer.address, buffer.stop - buffer.start) for buffer in buffers]


def _spans(arrays):
    """Return the ranges of memory that `arrays` cover; those that overlap stay together."""
    spans = []
    for start, stop in sorted(byte_bounds(x) if x.size else (x.ctypes.data,) * 2 for x in arrays):
        if spans and start <= spans[-1][1]:
            spans[-1][1] = max(spans[-1][1], stop)
        else:
            spans.append([start, stop])
    return spans


class _Guarded:
    """A copy of a range of memory, equally aligned, against a page that cannot be touched."""

    def __init__(self, start, stop, at_front):
        self.start, self.stop, self.junk = start, stop, JUNK[at_front]
        size = stop - start
        room = -(-(size + ALIGNMENT) // PAGE) * PAGE
        self.pages = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
        for guard in (0, PAGE + room):
            _runtime().mprotect(self.pages.ctypes.data + guard, PAGE, 0)
        inside = self.pages[PAGE:-PAGE]
        inside[:] = self.junk
        offset = start % ALIGNMENT if at_front else room - size - -stop % ALIGNMENT
        self.margins = inside[:offset], inside[offset + size :]
        self.address = inside.ctypes.data + offset
        ctypes.memmove(self.address, start, size)

    def margins_intact(self):
        return all((margin == self.junk).all() for margin in self.margins)
