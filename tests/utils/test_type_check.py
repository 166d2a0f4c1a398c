import re

import numpy as np
import pytest

from minilow.utils import type_check

ARRAYS = np.zeros((2, 3, 4), np.float32), np.zeros((5, 12), np.int32)


def check(conditions):
    type_check.run("Layer", lambda in_types: type_check.expect(*conditions(*in_types)), ARRAYS)


def test_a_check_as_chainer_functions_write_it():
    def check_type_forward(in_types):
        n_in = in_types.size()
        type_check.expect(2 <= n_in, n_in <= 3)  # noqa: SIM300
        x, w = in_types[:2]
        type_check.expect(
            x.dtype.kind == "f",
            x.dtype != w.dtype,
            w.dtype == np.int32,
            x.ndim > w.ndim,
            type_check.prod(x.shape[1:]) == w.shape[1],
            x.shape[-1] % 2 == 0,
            np.int64(1) + x.shape[0] * 2 == w.shape[w.ndim - 2],
            x.shape == (2, 3, w.shape[1] // 3),
            type_check.make_variable(1, "axis") < x.ndim,
        )
        seen.extend([n_in.eval(), type_check.eval(x.shape), type_check.eval(7), bool(n_in == 3)])

    seen = []
    type_check.run("Layer", check_type_forward, ARRAYS)
    assert seen == [2, (2, 3, 4), 7, False]


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        (
            lambda x, w: [x.ndim == 4, x.shape[3] == 1],
            "Layer expected in_types[0].ndim == 4, got in_types[0].ndim = 3",
        ),
        (lambda x, w: [w.dtype.kind == "f"], "got in_types[1].dtype.kind = i"),
        (
            lambda x, w: [x.shape[1] == w.shape[1]],
            "got in_types[0].shape[1] = 3 and in_types[1].shape[1] = 12",
        ),
        (lambda x, w: [type_check.prod(x.shape) < 5], "got prod(in_types[0].shape) = 24"),
        (lambda x, w: [w.shape[2] == 1], "too few axes"),
        (lambda x, w: [True, False], "condition 1"),
    ],
)
def test_the_message_says_what_was_expected_and_what_came(conditions, message):
    with pytest.raises(type_check.InvalidType, match=re.escape(message)):
        check(conditions)
