import numpy as np
import pytest

from minilow import cuda, random
from minilow.datasets import CenterCrop, Compose, Normalize, RandomCrop, RandomFlip

X = np.arange(1, 1 + 400 * 3 * 5 * 7, dtype=np.float32).reshape(400, 3, 5, 7)
X.flags.writeable = False
ALL = [RandomCrop((4, 6), (1, 2)), CenterCrop(3), RandomFlip(), Normalize([1, 2, 3], 2)]


@pytest.mark.parametrize(("size", "pad"), [((5, 7), (1, 2)), ((3, 4), (0, 0)), ((7, 7), (1, 0))])
def test_a_random_crop_takes_every_window_and_no_other(size, pad):
    padded = np.pad(X, [(0, 0), (0, 0), pad[:1] * 2, pad[1:] * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))
    matches = (windows == RandomCrop(size, pad)(X)[:, :, None, None]).all(axis=(1, 4, 5))
    assert (matches.sum(axis=(1, 2)) == 1).all() and matches.mean(axis=0).min() > 0.5 / matches[0].size


def test_a_centre_crop():
    np.testing.assert_array_equal(CenterCrop((2, 3))(X), X[:, :, 1:3, 2:5])


def test_about_half_are_flipped():
    y = RandomFlip()(X)
    kept, flipped = ((y == x).all(axis=(1, 2, 3)) for x in (X, X[..., ::-1]))
    assert (kept != flipped).all() and 160 < flipped.sum() < 240


@pytest.mark.parametrize(
    ("given", "made"), [("f2", "f2"), ("f4", "f4"), ("f8", "f8"), ("u1", "f4"), ("i8", "f4")]
)
def test_normalising(given, made):
    y = Normalize([1, 40, 90], np.array([2, 4, 8]).reshape(3, 1, 1))(X[:2].astype(given))
    assert y.dtype == made
    np.testing.assert_array_equal(y, (X[:2] - [[[1]], [[40]], [[90]]]) / [[[2]], [[4]], [[8]]])


@pytest.mark.parametrize("transform", ALL)
def test_an_image_a_tuple_and_an_empty_batch(transform):
    batch = transform(X[:1])
    random.seed(0)
    image, label, note = transform((X[0], 3, "note"))
    np.testing.assert_array_equal(image, batch[0])
    assert (label, note) == (3, "note") and not np.shares_memory(image, X)
    assert transform(X[:0]).shape == (0, *image.shape)


def test_composed_transforms_follow_the_saved_generator_on_any_device(device):
    transform, state = Compose(*ALL, lambda batch: (batch[0], batch[1] + 1)), random.get_state()
    expected = X[:9]
    for each in ALL:
        expected = each(expected)
    random.set_state(state)
    y, label = transform((cuda.to_device(device, X[:9]), 1))
    assert cuda.device_of(y) == device and label == 2
    np.testing.assert_array_equal(cuda.to_cpu(y), expected)
    assert (transform((X[:9], 1))[0] != expected).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: RandomCrop(0), "size must be at least 1"),
        (lambda: RandomCrop(3, -1), "pad must be at least 0"),
        (lambda: RandomCrop(8, 1)(X), r"size must fit .* \(7, 9\)"),
        (lambda: CenterCrop((5, 8))(X), "size must fit"),
        (lambda: RandomFlip()(X[0, 0]), "ndim=3"),
        (lambda: RandomFlip()([(X[0], 1)]), "got list"),
        (lambda: Normalize(0, [1, 0, 1]), "std must be positive"),
        (lambda: Normalize(np.nan, 1), "mean must be finite"),
        (lambda: Normalize("imagenet", 1), "mean must be a number"),
        (lambda: Normalize([0, 0, 0], 1)(X[:, :1]), "mean has 3 channels"),
        (lambda: Compose([RandomFlip()]), "each of transforms must"),
        (lambda: Compose(RandomFlip), r"RandomFlip\(\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
