"""What the stand-in lets through. Add a name here to allow it: a test checks each against real CuPy."""

# ruff: noqa: SIM905

UFUNCS = """
abs absolute add arccos arcsin arctan arctan2 arctanh bitwise_and bitwise_count bitwise_or bitwise_xor ceil
copysign cos cosh divide equal exp exp2 expm1 floor floor_divide fmax fmin fmod frexp greater greater_equal
hypot invert isfinite isinf isnan ldexp left_shift less less_equal log log10 log1p log2 logaddexp
logical_and logical_not logical_or logical_xor maximum minimum mod multiply negative nextafter not_equal
positive power reciprocal remainder right_shift rint sign signbit sin sinh sqrt square subtract tan tanh
true_divide trunc
""".split()

# Those that CUDA rounds otherwise than the host's library.
INEXACT = """
arccos arcsin arctan arctan2 arctanh cos cosh exp exp2 expm1 hypot log log10 log1p log2 logaddexp power sin
sinh tan tanh
""".split()

# Functions whose first argument is a device array, or a sequence of them.
FUNCTIONS = """
all allclose amax amin any argmax argmin argsort array_equal array_split atleast_1d atleast_2d
broadcast_arrays broadcast_to clip concatenate copy copyto count_nonzero cumsum diag diagonal dot empty_like
expand_dims flip full_like hstack isclose matmul max mean min moveaxis nan_to_num ones_like outer pad
partition prod put_along_axis ravel repeat reshape roll rollaxis round searchsorted sort split squeeze stack
std sum swapaxes take take_along_axis tensordot tile trace transpose tril triu var vdot vstack where
zeros_like
""".split()

# Functions whose result has a size that the host must wait for.
SYNCHRONISING = "argwhere bincount flatnonzero nonzero unique".split()

# Functions that need no array.
CREATORS = "arange einsum empty eye full identity linspace ones zeros".split()

# Functions that also take host data, which they upload.
UPLOADERS = "array asarray ascontiguousarray asfortranarray".split()

METHODS = """
all any argmax argmin argsort astype clip copy cumsum diagonal dot fill flatten max mean min prod ravel
repeat reshape round squeeze std sum swapaxes take transpose var view
""".split()

# NumPy's own objects, which CuPy exports unchanged.
SHARED = """
bool_ broadcast_shapes dtype e finfo float16 float32 float64 floating iinfo inf int16 int32 int64 int8
integer intp issubdtype nan newaxis pi promote_types uint16 uint32 uint64 uint8
""".split()

# The keywords that may be passed, wherever NumPy takes them, but for the exceptions.
KEYWORDS = """
atol axes axis axis1 axis2 casting constant_values copy ddof dtype equal_nan fill_value k keepdims mode nan
neginf order out posinf rtol shape side
""".split()
UFUNC_KEYWORDS = "casting dtype out".split()
REFUSED_KEYWORDS = {
    "argsort": "order",
    "astype": "casting",
    "clip": "casting dtype order",
    "count_nonzero": "keepdims",
    "partition": "order",
    "reshape": "copy shape",
    "sort": "order",
    "take": "mode",
}
