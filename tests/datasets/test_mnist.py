import gzip
import hashlib
import struct
import sys

import numpy as np
import pytest

from minilow.datasets import download, get_fashion_mnist, get_mnist, get_mnist_sample, sources

NAMES = list(sources.FILES)


def made_up(seed):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, 256, shape, np.uint8) for shape in [(6, 28, 28), (6,), (3, 28, 28), (3,)]]


DIGITS, CLOTHES, OTHER = made_up(0), made_up(1), made_up(2)


def idx(array):
    return struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write(folder, arrays=DIGITS, spell=str, pack=bytes):
    for name, array in zip(NAMES, arrays):
        path = folder / spell(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx(array)))


def write_archive(path, arrays=DIGITS, **changes):
    np.savez(path, **dict(zip(["x_train", "y_train", "x_test", "y_test"], arrays)) | changes)


def assert_holds(sets, arrays):
    for dataset, images, labels in zip(sets, arrays[::2], arrays[1::2], strict=True):
        np.testing.assert_array_equal(dataset._datasets[0], np.float32(images.reshape(len(images), -1) / 255))
        np.testing.assert_array_equal(dataset._datasets[1], labels)


@pytest.fixture(autouse=True)
def made_up_sources(monkeypatch):
    """DIGITS and CLOTHES stand in for the genuine data sets."""
    for source, arrays in [(sources.MNIST, DIGITS), (sources.FASHION_MNIST, CLOTHES)]:
        monkeypatch.setattr(source, "mirrors", [])
        monkeypatch.setattr(source, "checksums", [hashlib.sha256(idx(a)).hexdigest() for a in arrays])


@pytest.fixture
def mirrors(serve):
    def content(kind, name):
        arrays = {"clothes": CLOTHES, "other": OTHER}.get(kind, DIGITS)
        return gzip.compress(idx(arrays[NAMES.index(name.removesuffix(".gz"))]))

    return lambda *kinds, source=sources.MNIST: serve(source, kinds, content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "spell",
    [
        str,
        "{}.gz".format,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"{name}.gz".upper(),
        "MNIST/raw/{}".format,
        "mnist/{}.gz".format,
        "raw/{}".format,
        lambda name: f"{name}/{name.replace('-idx', '.idx')}",
    ],
)
def test_files_as_people_have_them(tmp_path, spell, pack):
    write(tmp_path / "data", OTHER, spell, pack)
    assert_holds(get_mnist(root=str(tmp_path / "data"), download=False), OTHER)


def test_keras_archive(tmp_path):
    write_archive(tmp_path / "mnist.npz")
    assert_holds(get_mnist(root=tmp_path), DIGITS)
    assert_holds(get_mnist(root=tmp_path / "mnist.npz"), DIGITS)
    with pytest.raises(FileNotFoundError):
        get_fashion_mnist(download=False)


def test_other_image_sizes(tmp_path):
    write(tmp_path, [a[:, :5, :7] if a.ndim == 3 else a for a in DIGITS])
    assert get_mnist(False, 3, root=tmp_path)[0].shape == (6, 1, 5, 7)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:10], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "too long"),
        (lambda data: data[:4] + b"\xff" * 12 + data[16:], "truncated"),
        (lambda data: data[:4] + bytes(12), "no data"),
        (lambda data: gzip.compress(data)[:-20], "truncated"),
        (lambda data: gzip.compress(data)[:-8] + bytes(8), "damaged"),
        (lambda data: b"<html>404</html>", "not an IDX file of images"),
        (lambda data: idx(DIGITS[3]), "not an IDX file of images"),
        (lambda data: idx(DIGITS[0]), "6 images, but"),
        (lambda data: idx(DIGITS[2][:, :9]), "images of shape"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    write(tmp_path)
    (tmp_path / NAMES[2]).write_bytes(damage(idx(DIGITS[2])))
    with pytest.raises(ValueError, match=message) as error:
        get_mnist(root=tmp_path)
    assert str(tmp_path / NAMES[2]) in str(error.value)


@pytest.mark.parametrize(
    "x_test", [DIGITS[2] / 255, DIGITS[2][:2], DIGITS[2][:, 0], DIGITS[2] * np.int32(2), np.array([None])]
)
def test_a_bad_archive_is_named(tmp_path, x_test):
    write_archive(tmp_path / "mnist.npz", x_test=x_test)
    with pytest.raises(ValueError, match=r"mnist\.npz"):
        get_mnist(root=tmp_path)


def test_an_incomplete_or_truncated_archive_is_named(tmp_path):
    path = tmp_path / "mnist.npz"
    write_archive(path, DIGITS[:3])
    with pytest.raises(ValueError, match=r"mnist\.npz must hold y_test"):
        get_mnist()
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=r"mnist\.npz"):
        get_mnist()


def test_missing_files_are_named_and_nothing_is_made(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"{NAMES[0]}.*mnist.npz in .*nowhere"):
        get_mnist(root=tmp_path / "nowhere", download=False)
    assert not list(tmp_path.iterdir())
    write(tmp_path, DIGITS[:3])
    with pytest.raises(FileNotFoundError, match=f"neither {NAMES[3]} "):
        get_mnist(download=False)
    with pytest.raises(NotADirectoryError, match="root must be a folder"):
        get_mnist(root=tmp_path / NAMES[0])


@pytest.mark.parametrize(
    ("arrays", "owner", "stranger"),
    [
        (DIGITS, get_mnist, get_fashion_mnist),
        (OTHER, get_mnist, get_fashion_mnist),
        (CLOTHES, get_fashion_mnist, get_mnist),
    ],
)
def test_loose_files_in_the_default_folder_have_one_owner(tmp_path, arrays, owner, stranger):
    write(tmp_path, arrays)
    assert_holds(owner(download=False), arrays)
    with pytest.raises(FileNotFoundError):
        stranger(download=False)
    assert_holds(stranger(root=tmp_path), arrays)


def test_torchvision_folder_with_both(tmp_path):
    write(tmp_path / "MNIST" / "raw", DIGITS)
    write(tmp_path / "FashionMNIST" / "raw", CLOTHES)
    assert_holds(get_mnist(), DIGITS)
    assert_holds(get_fashion_mnist(), CLOTHES)


def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("MINILOW_DATA")
    monkeypatch.setenv("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME", str(tmp_path))
    write(tmp_path / "minilow" / "mnist")
    assert_holds(get_mnist(download=False), DIGITS)


def test_both_download_once_into_one_root(tmp_path, mirrors, capsys):
    requests = mirrors("digits")
    mirrors("clothes", source=sources.FASHION_MNIST)
    for _ in range(2):
        assert_holds(get_mnist(root=tmp_path / "new"), DIGITS)
        assert_holds(get_fashion_mnist(root=tmp_path / "new"), CLOTHES)
    assert len(requests) == 8
    log = capsys.readouterr().err
    assert log.count("downloading") == 8 and "\r" not in log


def test_a_terminal_gets_a_progress_bar(mirrors, capsys, monkeypatch):
    mirrors("digits")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    get_mnist()
    assert f"{NAMES[0]}.gz: 100%" in capsys.readouterr().err


def test_only_the_missing_file_is_fetched_from_the_first_good_mirror(tmp_path, mirrors):
    write(tmp_path, DIGITS[:3])
    kinds = ["absent", "portal", "cut", "other", "digits"]
    requests = mirrors(*kinds, "clothes")
    assert_holds(get_mnist(root=tmp_path), DIGITS)
    assert requests == [f"/{kind}/{NAMES[3]}.gz" for kind in kinds]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("absent", "404"), ("other", "checksum"), ("cut", "truncated"), ("portal", "not an IDX")],
)
def test_a_failed_download_says_why_and_leaves_no_file(tmp_path, mirrors, kind, reason):
    mirrors(kind)
    with pytest.raises(OSError, match=f"/{kind}/{NAMES[0]}.gz: .*{reason}"):
        get_mnist()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("kind", "limit", "value", "reason"),
    [("silent", "TIMEOUT", 0.05, "timed out"), ("digits", "MAX_BYTES", 100, "longer than 100")],
)
def test_download_limits(mirrors, monkeypatch, kind, limit, value, reason):
    mirrors(kind)
    monkeypatch.setattr(download, limit, value)
    with pytest.raises(OSError, match=reason):
        get_mnist()


def test_a_download_never_completes_another_data_set(tmp_path, mirrors):
    write(tmp_path, OTHER[:3])
    requests = mirrors("digits")
    with pytest.raises(FileNotFoundError, match="would not match"):
        get_mnist(root=tmp_path)
    assert not requests


def test_the_sample():
    train, test = get_mnist_sample()
    for labels, runs in ((train._datasets[1], 400), (test._datasets[1], 100)):
        assert np.sort(labels.reshape(-1, 10)).tolist() == [list(range(10))] * runs
        # `scatter_dataset` deals examples in turn, and batch norm needs all digits on every rank.
        assert all(len(set(labels[rank::size])) == 10 for size in range(2, 11) for rank in range(size))
    image, label = train[0]
    assert (image.shape, image.dtype, label.dtype, image.max()) == ((784,), np.float32, np.int32, 1)
    assert len({image.tobytes() for image, _ in [*train, *test]}) == 5000
    # The labels go with the images: the nearest mean digit is mostly the right one.
    means = np.array([train._datasets[0][train._datasets[1] == digit].mean(axis=0) for digit in range(10)])
    nearest = np.linalg.norm(test._datasets[0][:, None] - means, axis=2).argmin(axis=1)
    assert (nearest == test._datasets[1]).mean() > 0.75


@pytest.mark.parametrize(
    ("ndim", "rgb", "shape"), [(1, False, (784,)), (2, False, (28, 28)), (3, True, (3, 28, 28))]
)
def test_formats(tmp_path, ndim, rgb, shape):
    write(tmp_path)
    image, label = get_mnist(True, ndim, 255, np.float16, np.int64, rgb)[0][1]
    assert (image.shape, image.dtype, label.dtype) == (shape, np.float16, np.int64)
    assert (image.reshape(-1, 28, 28) == DIGITS[0][1]).all()


@pytest.mark.parametrize(
    ("name", "value"),
    [("ndim", 4), ("rgb_format", True), ("dtype", "u1"), ("label_dtype", bool), ("withlabel", "folder")],
)
def test_bad_arguments_are_refused_before_any_download(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        get_mnist(**{name: value})


@pytest.mark.parametrize(
    "litter", ["._{}", ".{}", "_{}", "~${}", "{}.part", "{}:Zone.Identifier", "__MACOSX/._{}"]
)
@pytest.mark.parametrize("kind", ["idx", "gz", "npz"])
def test_litter_beside_good_files_is_passed_over(tmp_path, kind, litter):
    if kind == "npz":
        write_archive(tmp_path / "mnist.npz")
    else:
        write(tmp_path, spell=lambda name: name + ".gz" * (kind == "gz"), pack=gzip.compress)
    for path in list(tmp_path.iterdir()):
        (other := tmp_path / litter.format(path.name)).parent.mkdir(exist_ok=True)
        other.write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
        if kind == "gz":
            path.with_suffix("").touch()  # from an unpacking that failed
    for root in (tmp_path, None):
        assert_holds(get_mnist(root=root, download=False), DIGITS)


def test_litter_alone_is_not_a_data_set(tmp_path):
    write(tmp_path, spell=lambda name: f"._{name}")
    with pytest.raises(FileNotFoundError, match="found neither"):
        get_mnist(download=False)
