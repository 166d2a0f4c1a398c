"""Golden vectors: a C program that checks itself, and files for Verilog's `$readmemh`."""

from __future__ import annotations

import re

import numpy as np

from minilow.interchange.c.source import c_type, comment, declaration

_PROGRAM = """\
#include "{name}.h"

{includes}
{inputs}

/* What the frozen model gives. */
{expected}

int main(void) {{
    static {type} output[{upper}_OUTPUT_SIZE];
    int wrong = 0;
    for (int32_t sample = 0; sample < {count}; sample++) {{
        const {type} *wanted = expected + sample * {upper}_OUTPUT_SIZE;
        {difference} most = 0;
        int32_t place = 0;
        {name}_run(inputs + sample * {upper}_INPUT_SIZE, output);
        for (int32_t i = 0; i < {upper}_OUTPUT_SIZE; i++) {{
            const {difference} error = output[i] > wanted[i] ? output[i] - wanted[i] : wanted[i] - output[i];
            if (output[i] == wanted[i] || error <= most) continue;
            most = error;
            place = i;
            if (!(error >= 0)) break; /* NaN, which a later error must not replace */
        }}
        if (most <= {tolerance}) continue;
        printf("sample %ld differs by up to {form}, at output %ld\\n", (long)sample, most, (long)place);
        wrong++;
    }}
    printf("%d of {count} samples are right\\n", {count} - wrong);
    return wrong != 0;
}}
"""


def test_program(name: str, x: np.ndarray, y: np.ndarray) -> str:
    """Integers must be equal. Floats have a tolerance, since a few layers add them in another order."""
    arrays = {"inputs": declaration("inputs", x), "expected": declaration("expected", y)}
    is_finite = np.isfinite(x).all() and np.isfinite(y).all()
    includes = "#include <stdio.h>\n" if is_finite else "#include <math.h>\n#include <stdio.h>\n"
    comparison = {"difference": "int", "form": "%d", "tolerance": "0"}
    if y.dtype.kind == "f":
        tolerance = 1e-4 * abs(y[np.isfinite(y)]).max(initial=1e-30)
        comparison = {"difference": "double", "form": "%g", "tolerance": f"{tolerance:.2e}"}
    ends = {"type": c_type(y.dtype), "count": len(x), "includes": includes}
    return _PROGRAM.format(name=name, upper=name.upper(), **ends, **comparison, **arrays)


def memories(arrays: dict[str, np.ndarray]) -> dict[str, str]:
    """Return a file for each array, under a name that is made from its key."""
    files: dict[str, str] = {}
    for key, x in arrays.items():
        stem = re.sub(r"[^a-z0-9]+", "_", key.lower()).strip("_")[-100:]
        files[f"{stem}.{len(files)}.mem" if f"{stem}.mem" in files else f"{stem}.mem"] = _memory(key, x)
    return files


def _memory(key: str, x: np.ndarray) -> str:
    codes: np.ndarray
    if x.dtype.kind == "f":
        bits, meaning, codes = 32, "IEEE float", x.astype(np.float32).view(np.uint32)
    elif x.dtype == np.int8 and (abs(x) == 1).all():
        bits, meaning, codes = 1, "1 is +1, and 0 is -1", x > 0
    else:
        bits = 1 if x.dtype == bool else min(8 * x.itemsize, 32 if abs(x).max() < 2**31 else 64)
        meaning = "signed" if x.dtype.kind == "i" else "unsigned"
        codes = x.astype(np.int64).view(np.uint64) & np.uint64(2**bits - 1)
    title = comment(f"{key}: shape {x.shape} in C order; {x.size} words of {bits} bits; {meaning}")
    return "\n".join([title, *(f"{code:0{-(-bits // 4)}x}" for code in codes.ravel().tolist())]) + "\n"
