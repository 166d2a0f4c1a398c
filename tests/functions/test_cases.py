"""What holds for every case of the table."""

import inspect
import json

import numpy as np
import pytest

from minilow import Variable, no_backprop_mode
from minilow.core.function import traced_by
from minilow.gradient_check import check_backward
from tests.support import function_cases, layer_cases, product_cases
from tests.support.cases import DTYPES, TOLERANCE, output_gradients

CASES = function_cases.CASES + layer_cases.CASES + product_cases.CASES

every_case = pytest.mark.parametrize("case", CASES, ids=str)
smooth_cases = pytest.mark.parametrize("case", [case for case in CASES if case.smooth], ids=str)


def assert_close(actual, expected, dtype):
    assert actual.shape == np.shape(expected)
    scale = max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE[dtype] * scale)


def test_ids_are_unique():
    assert len({str(case) for case in CASES}) == len(CASES)


@every_case
def test_values_and_dtypes(case):
    for dtype in DTYPES:
        arrays = case.inputs(dtype)
        for x in arrays:
            x.flags.writeable = False
        for y, expected in zip(case.run(arrays)[0], case.expected(arrays), strict=True):
            assert type(y) is np.ndarray and y.dtype == (case.dtype or dtype)
            assert_close(y, expected, dtype)


@smooth_cases
def test_gradients_match_finite_differences(case):
    arrays = case.inputs(np.float64)
    gradients = output_gradients(case.forward(*map(Variable, arrays)))
    check_backward(case.forward, arrays, gradients, eps=1e-6, atol=1e-7, rtol=1e-6)


@smooth_cases
def test_narrow_gradients_match_float64(case):
    for dtype in (np.float16, np.float32):
        arrays = case.inputs(dtype)
        wide = [x.astype(np.float64) if x.dtype == dtype else x for x in arrays]
        for x, actual, expected in zip(arrays, case.run(arrays)[1], case.run(wide)[1]):
            if x.dtype == dtype:
                assert type(actual) is np.ndarray and actual.dtype == dtype
                assert_close(actual, expected, dtype)


@every_case
def test_strides_do_not_matter(case):
    arrays = case.inputs(np.float64)
    views = [np.flip(np.flip(x).copy(order="F")) if x.ndim else x for x in arrays]
    for results, expected in zip(case.run(views), case.run(arrays)):
        for a, b in zip(results, expected):
            if b is not None:
                assert_close(a, b, np.float64)


@every_case
def test_no_graph_without_backprop(case):
    with no_backprop_mode():
        assert all(y.creator is None for y in case.forward(*map(Variable, case.inputs(np.float32))))


@smooth_cases
def test_nan_shows(case):
    arrays = [np.full_like(x, np.nan) if x.dtype.kind == "f" else x for x in case.inputs(np.float32)]
    assert any(np.isnan(y.array).any() for y in case.forward(*map(Variable, arrays)))


@pytest.mark.parametrize("case", function_cases.CASES, ids=str)
def test_functions_can_be_rebuilt_from_their_public_attributes(case):
    """Freezing a model relies on this."""
    steps = []

    class Recorder:
        def call(self, function, inputs, run):
            with traced_by(None):
                y = run(function, *inputs)
            steps.append((function, inputs, y if isinstance(y, tuple) else [y]))
            return y

    with traced_by(Recorder()):
        case.forward(*map(Variable, case.inputs(np.float32)))
    for function, inputs, outputs in steps:
        settings = {name: getattr(function, name) for name in inspect.signature(type(function)).parameters}
        if function.label != "GetItem":  # an index may hold slices and arrays
            settings = json.loads(json.dumps(settings))
        again = type(function)(**settings)(*inputs)
        for a, b in zip(again if isinstance(again, tuple) else [again], outputs, strict=True):
            np.testing.assert_array_equal(a.array, b.array)
