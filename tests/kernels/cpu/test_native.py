"""Every native kernel of every family against its reference."""

import numpy as np
import pytest

from minilow.kernels.window import Axis, Window
from tests.support.families import NATIVE, using
from tests.support.kernel_cases import KERNEL_CASES, REFERENCES, assert_matches_reference, prepared, run


def test_every_kernel_has_a_case():
    assert set(KERNEL_CASES) == REFERENCES - {"arrange", "arrange_codes"}


@pytest.mark.parametrize("name", KERNEL_CASES)
@pytest.mark.parametrize("family", NATIVE)
def test_matches_reference(family, name):
    with using(family, threads=3) as native:
        for seed in range(40):
            assert_matches_reference(name, seed, run(native, name, seed))


@pytest.mark.parametrize("name", KERNEL_CASES)
@pytest.mark.parametrize("family", NATIVE[:-1])
def test_families_give_the_same_bits(family, name):
    for seed in range(10):
        with using(family, threads=1) as native:
            got = run(native, name, seed)
        with using("portable", threads=4) as native:
            for ours, theirs in zip(got, run(native, name, seed)):
                np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", KERNEL_CASES)
@pytest.mark.parametrize("family", NATIVE[:1])
def test_every_array_is_checked(family, name):
    """A wrong dtype, rank or shape, in any one argument, raises instead of reaching memory."""
    with using(family) as native:
        arguments = prepared(native, name, list(KERNEL_CASES[name](np.random.default_rng(1))))
        for index, array in enumerate(arguments):
            if not isinstance(array, np.ndarray):
                continue
            resized = np.zeros([40 * n + 4100 * (array.ndim < 3) for n in array.shape[-1:]], array.dtype)
            wrongs = [np.zeros(array.shape, np.int16), array[None], array.tolist()]
            if array.ndim > 1 or array.dtype != np.int32:  # the length of offset_row is free
                wrongs.append(np.broadcast_to(resized, (*(n + 1 for n in array.shape[:-1]), len(resized))))
            for wrong in wrongs:
                with pytest.raises((TypeError, ValueError)):
                    getattr(native, name)(*arguments[:index], wrong, *arguments[index + 1 :])


@pytest.mark.parametrize("family", NATIVE[:1])
def test_axes_strides_and_read_only_outputs_are_checked(family):
    x, out = np.ones((1, 1, 2, 2), np.float32), np.ones((1, 1, 4), np.float32)
    window = Window.make((1, 2), (1, 2), 1, 0)
    with using(family) as native:
        for wrong in (
            *({name: 0} for name in set(Axis._fields) - {"pad"}),
            {"pad": -(2**63)},
            {"stride": 2**62},
        ):
            with pytest.raises(ValueError, match="an axis must"):
                native.im2col(x, (window.vertical, window.horizontal._replace(**wrong)), out)
        with pytest.raises(ValueError, match="no transposed axis"):
            native.sum_pool(x, (window.vertical, window.horizontal.mirrored()), 1, out[:, :, :2])
        with pytest.raises(ValueError, match="out must be contiguous"):
            native.im2col(x, window.axes, out[..., ::-1])
        out.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            native.im2col(x, window.axes, out)


@pytest.mark.parametrize("family", NATIVE)
def test_no_rows_cannot_be_normalised(family):
    x, vector = np.zeros((0, 3), np.float32), np.ones(3, np.float32)
    with using(family) as native, pytest.raises(ValueError, match="x must have a row"):
        native.normalize_columns(x, vector, vector, 0.1, 0.9, None, None, vector, np.zeros((2, 3)), x)
