"""Golden vectors: a C program that checks itself, and files for Verilog's `$readmemh`."""

from __future__ import annotations

import re

import numpy as np

from minilow.interchange.c.source import comment, declaration

_PROGRAM = """\
#include "{name}.h"

#include <math.h>
#include <stdio.h>

{inputs}

/* What the frozen model gives. */
{expected}

int main(void) {{
    static float output[{upper}_OUTPUT_SIZE];
    int wrong = 0;
    for (int32_t sample = 0; sample < {count}; sample++) {{
        const float *wanted = expected + sample * {upper}_OUTPUT_SIZE;
        int differs = 0;
        {name}_run(inputs + sample * {upper}_INPUT_SIZE, output);
        for (int32_t i = 0; i < {upper}_OUTPUT_SIZE; i++) {{
            /* A float sum may be added in another order here. */
            differs |= output[i] != wanted[i] && !(fabsf(output[i] - wanted[i]) <= {tolerance:.2e}f);
        }}
        if (differs) printf("sample %ld differs\\n", (long)sample);
        wrong += differs;
    }}
    printf("%d of {count} samples are right\\n", {count} - wrong);
    return wrong != 0;
}}
"""


def test_program(name: str, x: np.ndarray, y: np.ndarray) -> str:
    arrays = {"inputs": declaration("inputs", x), "expected": declaration("expected", y)}
    tolerance = 1e-4 * abs(y[np.isfinite(y)]).max(initial=1e-30)
    return _PROGRAM.format(name=name, upper=name.upper(), count=len(x), tolerance=tolerance, **arrays)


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
