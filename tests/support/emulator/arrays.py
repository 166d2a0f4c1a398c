"""A strict stand-in for `cupy.ndarray`. It wraps a NumPy array and is not one."""

import contextlib
import functools
import threading
from types import SimpleNamespace

import numpy as np

from tests.support.emulator import names

DEVICE_COUNT = 2
_KEEP_ORDER = {*names.UPLOADERS, "astype", "copy", "empty", "full", "ones", "zeros"}


class Fault(AssertionError):
    """Something that a GPU would get wrong silently, or that the test has forbidden."""


class _State(threading.local):
    device = 0
    may_synchronise = True


state = _State()


@contextlib.contextmanager
def no_sync():
    """Inside the block, a transfer between host and device, or a wait for the device, is a Fault."""
    before, state.may_synchronise = state.may_synchronise, False
    try:
        yield
    finally:
        state.may_synchronise = before


def synchronise(cause):
    if not state.may_synchronise:
        raise Fault(f"{cause} makes the host wait for the GPU")


class Device:
    compute_capability = "90"
    attributes = {"MultiProcessorCount": 1}  # so that small arrays go round a grid-stride loop more than once

    def __init__(self, device=None):
        self.id = state.device if device is None else int(device)
        self._previous = []

    def use(self):
        if not 0 <= self.id < DEVICE_COUNT:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        state.device = self.id

    def synchronize(self):
        synchronise("synchronize()")

    def __enter__(self):
        self._previous.append(state.device)
        self.use()
        return self

    def __exit__(self, *error):
        state.device = self._previous.pop()

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id


def check_device(array):
    if array._device != state.device:
        raise ValueError(f"the array is on device {array._device}, but the current device is {state.device}")


class ndarray:
    __slots__ = ("_host", "_device", "base", "__weakref__")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host, base=None):
        self._host, self.base = host, base
        self._device = state.device if base is None else base._device

    shape = property(lambda self: self._host.shape)
    strides = property(lambda self: self._host.strides)
    dtype = property(lambda self: self._host.dtype)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    itemsize = property(lambda self: self._host.itemsize)
    nbytes = property(lambda self: self._host.nbytes)
    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))
    device = property(lambda self: Device(self._device))
    data = property(lambda self: SimpleNamespace(ptr=self._host.ctypes.data))

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(
            c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous, owndata=self.base is None
        )

    def get(self, stream=None, order="C"):
        synchronise("get()")
        return self._host.copy(order)

    def set(self, arr):
        synchronise("set()")
        if (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError("set() needs an array of the same shape and dtype")
        self._host[...] = arr

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if ufunc.__name__ not in FUNCTIONS:
            return NotImplemented
        return getattr(FUNCTIONS[ufunc.__name__], method)(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function.__name__ not in FUNCTIONS:
            return NotImplemented
        return FUNCTIONS[function.__name__](*args, **kwargs)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __reduce__(self):
        return ndarray, (self.get(),)

    def __repr__(self):
        return f"device {self._host!r}"

    def __getitem__(self, index):
        with _indexing(index) as parts:
            return _wrap(self._host[parts], [self])

    def __setitem__(self, index, value):
        # CuPy fills the elements under one mask with a scalar without counting them.
        fills = isinstance(index, ndarray) and index.dtype == bool and np.isscalar(value)
        check_device(self)
        if isinstance(value, ndarray):
            value = value.astype(self.dtype, copy=False)
        with _indexing(index._host if fills else index, checked=fills) as parts, np.errstate(all="ignore"):
            self._host[parts] = _operand(value, [])


@contextlib.contextmanager
def _indexing(index, checked=False):
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, (list, tuple, np.ndarray)) and not checked:
            synchronise("an index on the host")
        elif isinstance(part, ndarray):
            part = part._host
            if part.dtype == bool:
                synchronise("a boolean mask")
        parts.append(part)
    if not any(part is Ellipsis for part in parts):
        parts.append(Ellipsis)  # a single element is a view too
    try:
        yield tuple(parts)
    except IndexError as error:
        if "out of bounds" in str(error) and any(isinstance(part, (list, np.ndarray)) for part in parts):
            raise Fault(f"CuPy would wrap this index round silently: {error}") from None
        raise


def _unwrap(value, seen):
    if isinstance(value, ndarray):
        seen.append(value)
        return value._host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(_unwrap(item, seen) for item in value) if type(value) in (list, tuple) else value


def _operand(value, seen):
    if not isinstance(value, (ndarray, bool, int, float, np.generic)):
        raise TypeError(f"Unsupported type {type(value)}")
    return _unwrap(value, seen)


def _root(host):
    while getattr(host, "base", None) is not None:
        host = host.base
    return host


def _wrap(result, sources, keep_order=True):
    """Return NumPy's result as CuPy would: the argument itself, a view of it, or a new array."""
    if isinstance(result, (tuple, list)):
        return type(result)(_wrap(item, sources, keep_order) for item in result)
    if result is None:
        return None
    result = np.asarray(result)
    if result.dtype.kind not in "biuf" or result.itemsize > 8:
        raise ValueError(f"Unsupported dtype {result.dtype}")
    for source in sources:
        if result is source._host:
            return source
    for source in sources:
        if _root(result) is _root(source._host):
            return ndarray(result, source if source.base is None else source.base)
    for source in sources:
        check_device(source)
    return ndarray(result if keep_order else np.asarray(result, order="C"))


def _flushed(x):
    """CuPy compiles with -ftz=true, so its arithmetic sees float32 subnormals as zeros."""
    if not isinstance(x, (np.ndarray, np.generic)) or x.dtype != np.float32:
        return x
    tiny = (abs(x) < np.finfo(np.float32).tiny) & (x != 0)
    return np.where(tiny, np.copysign(np.float32(0), x), x) if tiny.any() else x


def _misrounded(y):
    """Flip the last bit of every fraction, so that no test counts on the host's exp or tanh."""
    y = np.asarray(y)
    if y.dtype in (np.float32, np.float64):
        y.view(f"u{y.itemsize}")[np.isfinite(y) & (y != np.rint(y))] ^= 1
    return y


def _backwards(name, operands, keywords):
    """Reverse the terms of a sum, so that no test counts on the host's order of addition."""
    if name == "matmul" and all(x.ndim for x in operands):
        return [np.flip(x, -min(k, x.ndim)).copy() for k, x in zip((1, 2), operands)] + operands[2:]
    if name in ("sum", "mean") and operands[0].ndim:
        axis = operands[1] if operands[1:] else keywords.get("axis")
        return [np.flip(operands[0], axis).copy(), *operands[1:]]
    return operands


def _check_keywords(name, keywords, allowed):
    for keyword in keywords:
        if keyword not in allowed or keyword in names.REFUSED_KEYWORDS.get(name, "").split():
            raise TypeError(f"{name}() got an unexpected keyword argument '{keyword}'")


class Ufunc:
    def __init__(self, name):
        self.__name__, self._ufunc = name, getattr(np, name)

    def __call__(self, *args, **kwargs):
        _check_keywords(self.__name__, kwargs, names.UFUNC_KEYWORDS)
        seen, count = [], self._ufunc.nin
        operands = [_operand(x, seen) for x in args]
        keywords = {key: _unwrap(value, seen) for key, value in kwargs.items()}
        for array in seen:
            check_device(array)
        flush = self.__name__ not in ("signbit", "copysign")
        with np.errstate(all="ignore"):
            inputs = [_flushed(x) if flush else x for x in operands[:count]]
            result = self._ufunc(*inputs, *operands[count:], **keywords)
            if self.__name__ in names.INEXACT:
                result = _misrounded(result)
            if flush and (flushed := _flushed(result)) is not result:
                result = np.asarray(result)
                result[...] = flushed
        return _wrap(result, seen, keep_order=False)

    def at(self, a, indices, b):
        if self.__name__ != "add" or a.dtype.kind == "b" or (a.dtype.kind != "f" and a.itemsize < 4):
            raise TypeError(f"{self.__name__}.at does not support {a.dtype}")
        check_device(a)
        with _indexing(indices) as parts:
            self._ufunc.at(a._host, parts, _operand(b, []))


def _converted(x, dtype, order="K", copy=True):
    """`astype` as on a GPU: subnormals are flushed, and floats saturate when they become integers."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x.astype(dtype, order, copy=copy)
    result = x.astype(dtype, order)
    result[...] = _flushed(_flushed(x).astype(dtype))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        result[x >= limits.max], result[x <= limits.min], result[x != x] = limits.max, limits.min, 0
    return result


def function(name, implementation, needs_array=True):
    """Return a NumPy function or method as CuPy offers it."""

    def call(*args, **kwargs):
        _check_keywords(name, kwargs, names.KEYWORDS)
        seen = []
        operands = [_unwrap(x, seen) for x in args]
        keywords = {key: _unwrap(value, seen) for key, value in kwargs.items()}
        first = args[0] if type(args[0]) in (list, tuple) else args[:1]
        if needs_array and not all(isinstance(x, ndarray) for x in first):
            raise TypeError(f"{name}() needs a device array, got {type(args[0])}")
        if name in names.SYNCHRONISING or (name == "where" and len(args) == 1):
            synchronise(f"{name}()")
        if name in ("max", "min", "amax", "amin", "argmax", "argmin", "sum", "mean", "clip"):
            operands[0] = _flushed(operands[0])
        with np.errstate(all="ignore"):
            result = implementation(*_backwards(name, operands, keywords), **keywords)
        if name in ("empty", "empty_like"):
            result[...] = np.nan if result.dtype.kind == "f" else np.array(-91).astype(result.dtype)
        return _wrap(result, seen, name in _KEEP_ORDER or name.endswith("_like"))

    return call


def _uploader(name):
    on_device = function(name, getattr(np, name))

    def call(a, *args, **kwargs):
        items = a if type(a) in (list, tuple) and a else [a]
        if not all(isinstance(x, ndarray) for x in items):
            synchronise(f"{name}() of host data")
            a = ndarray(np.array(a, order="F" if np.isfortran(np.asarray(a)) else "C"))
        elif isinstance(a, ndarray) and a._device != state.device:
            a = a.copy()
        return on_device(a, *args, **kwargs)

    return call


FUNCTIONS = {
    **{name: Ufunc(name) for name in names.UFUNCS},
    **{name: function(name, getattr(np, name)) for name in names.FUNCTIONS + names.SYNCHRONISING},
    **{name: function(name, getattr(np, name), needs_array=False) for name in names.CREATORS},
    **{name: _uploader(name) for name in names.UPLOADERS},
    "ravel": lambda a, order="C": a.ravel(order),
    "ndim": lambda a: a.ndim,
    "shape": lambda a: a.shape,
    "result_type": lambda *args: np.result_type(*_unwrap(args, [])),
    "may_share_memory": lambda a, b: np.may_share_memory(a._host, b._host),
}


def _operator(name, reflected=False, in_place=False):
    def call(self, *other):
        if other and getattr(other[0], "__array_ufunc__", True) is None:
            return NotImplemented
        operands = (*other, self) if reflected else (self, *other)
        return FUNCTIONS[name](*operands, **({"out": self} if in_place else {}))

    return call


def _reader(name):
    def call(self, *args):
        synchronise(name)
        return getattr(self._host, name)(*args)

    return call


def _add_methods():
    add = functools.partial(setattr, ndarray)
    for name in names.METHODS:
        add(name, function(name, _converted if name == "astype" else getattr(np.ndarray, name)))
    add("copy", lambda self, order="C": ndarray(self._host.copy(order)))  # to the current device, from any
    add("ravel", lambda self, order="C": self.reshape(-1, order=order))  # may keep gaps, unlike NumPy's
    for name in ("item", "tolist", "tobytes", "__bool__", "__float__", "__int__", "__format__"):
        add(name, _reader(name))
    arithmetic = (
        "add:add sub:subtract mul:multiply truediv:divide floordiv:floor_divide mod:remainder pow:power "
        "matmul:matmul and:bitwise_and or:bitwise_or xor:bitwise_xor lshift:left_shift rshift:right_shift"
    )
    for short, name in (pair.split(":") for pair in arithmetic.split()):
        add(f"__{short}__", _operator(name))
        add(f"__r{short}__", _operator(name, reflected=True))
        add(f"__i{short}__", _operator(name, in_place=True))
    others = (
        "lt:less le:less_equal gt:greater ge:greater_equal eq:equal ne:not_equal "
        "neg:negative pos:positive abs:absolute invert:invert"
    )
    for short, name in (pair.split(":") for pair in others.split()):
        add(f"__{short}__", _operator(name))


_add_methods()
