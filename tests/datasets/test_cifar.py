"""Made-up archives, in the layout that TensorFlow Datasets reads."""

import gzip
import hashlib
import io
import pickle
import tarfile

import numpy as np
import pytest

from minilow.datasets import cifar, get_cifar10, get_cifar100

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 3, 32, 32), np.uint8)
LABELS = {10: np.arange(12) * 7 % 10, 100: np.arange(12) * 9}
GET = {10: get_cifar10, 100: get_cifar100}
FOLDERS = {10: "cifar-10-batches-bin", 100: "cifar-100-binary"}
both = pytest.mark.parametrize("classes", [10, 100])


def files(classes, folder=None):
    rows = [bytes([19] * (classes == 100) + [t]) + x.tobytes() for x, t in zip(IMAGES, LABELS[classes])]
    if classes == 100:
        parts = {"test.bin": rows[10:], "train.bin": rows[:10]}
    else:
        parts = {"test_batch.bin": rows[10:]}
        parts |= {f"data_batch_{i + 1}.bin": rows[2 * i : 2 * i + 2] for i in (3, 0, 4, 2, 1)}
    return {f"{folder or FOLDERS[classes]}/{name}": b"".join(part) for name, part in parts.items()}


def with_litter(contents):
    return contents | {name.replace("/", "/._"): b"Mac OS X" for name in contents} | {"readme.html": b"<p>"}


def tar(contents):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def packed(contents):
    return gzip.compress(tar(contents), mtime=0)


def write(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)


def assert_holds(sets, classes):
    x, t = map(np.array, zip(*sets[0], *sets[1]))
    assert (len(sets[0]), x.dtype, t.dtype, t.tolist()) == (
        10,
        np.float32,
        np.int32,
        LABELS[classes].tolist(),
    )
    np.testing.assert_array_equal(x, np.float32(IMAGES / 255))


@pytest.fixture(autouse=True)
def made_up_sources(monkeypatch, tmp_path):
    for classes, source in [(10, cifar.CIFAR10), (100, cifar.CIFAR100)]:
        monkeypatch.setattr(source, "mirrors", [(tmp_path / "no mirror").as_uri() + "/"])
        monkeypatch.setattr(source, "checksums", [hashlib.sha256(packed(files(classes))).hexdigest()])


@both
@pytest.mark.parametrize(
    "layout",
    [
        lambda n: with_litter(files(n)),
        lambda n: files(n, "."),
        lambda n: files(n, f"CIFAR{n}/{FOLDERS[n]}"),
        lambda n: files(n, f"cifar-{n}-binary/{FOLDERS[n]}"),
        lambda n: {name.upper(): content for name, content in files(n).items()},
        lambda n: {
            f"cifar-{n}-binary.tar.gz": packed(with_litter(files(n))),
            f"cifar-{n}-python.tar.gz": b"",
        },
        lambda n: {f"cifar{n}/cifar-{n}-binary.tar": tar(files(n))},
        lambda n: {f"cifar-{n}-binary.tar.gz": tar(files(n)), **dict(list(files(n).items())[1:])},
    ],
)
def test_files_as_people_have_them(tmp_path, classes, layout):
    write(tmp_path, layout(classes))
    assert_holds(GET[classes](download=False), classes)


def test_the_archive_as_root_and_other_formats(tmp_path):
    write(tmp_path, {"copy (1).tgz": packed(files(10))})
    train, test = get_cifar10(False, 1, 255, np.float16, root=tmp_path / "copy (1).tgz")
    assert train.dtype == np.float16 and (test == IMAGES[10:].reshape(2, 3072)).all()
    with pytest.raises(ValueError, match=r"is not cifar-100-binary\.tar\.gz: it lacks train\.bin"):
        get_cifar100(root=tmp_path / "copy (1).tgz")
    with pytest.raises(ValueError, match="ndim must be one of 1, 3"):
        get_cifar10(ndim=2)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file was unpickled",)


@pytest.mark.parametrize(
    ("classes", "name"), [(10, "cifar-10-batches-py/data_batch_1"), (100, "cifar-100-python/meta")]
)
def test_the_python_version_is_recognised_and_never_unpickled(tmp_path, classes, name):
    python = {name: pickle.dumps(Trap(), 2)}
    archive, renamed = f"a/cifar-{classes}-python.tar.gz", dict.fromkeys(files(classes, "d"), python[name])
    write(tmp_path, {archive: packed(python), f"c/cifar-{classes}-binary.tar.gz": packed(python), **renamed})
    write(tmp_path / "b", python)
    for root in (archive, "a", "b", f"b/{name.split('/')[0]}", "c", "d"):
        for download in (False, True):
            with pytest.raises(
                (ValueError, OSError), match=rf"Python version.*fetch .*-{classes}-binary\.tar\.gz"
            ):
                GET[classes](root=tmp_path / root, download=download)


@both
@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"\x14" + data[1:]]
)
def test_a_bad_file_is_named(tmp_path, classes, damage):
    contents = files(classes)
    name = next(iter(contents))
    contents[name] = damage(contents[name])
    write(tmp_path, {**contents, "packed": packed(contents)})
    for root in (tmp_path, tmp_path / "packed"):
        with pytest.raises(ValueError, match=rf"{name}.* is (truncated|damaged)"):
            GET[classes](root=root)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: b"<html>", lambda data: data[:9000], lambda data: data[:-8] + bytes(8)],
)
def test_a_bad_archive_is_named(tmp_path, damage):
    write(tmp_path, {"cifar-10-binary.tar.gz": damage(packed(files(10)))})
    with pytest.raises(ValueError, match=r"binary\.tar\.gz is truncated, damaged"):
        get_cifar10()


def test_missing_files_are_named(tmp_path):
    write(tmp_path, dict(list(files(10).items())[1:]))
    with pytest.raises(FileNotFoundError, match=r"batches-bin lacks test_batch\.bin"):
        get_cifar10(download=False)


@both
def test_a_download_is_checked_and_made_once(tmp_path, serve, classes):
    source, content = getattr(cifar, f"CIFAR{classes}"), lambda kind, name: packed(files(classes))
    requests = serve(source, ["cut", "portal"], content)
    with pytest.raises(OSError, match="checksum"):
        GET[classes]()
    assert not list(tmp_path.rglob("*.gz"))
    serve(source, ["absent", "good"], content)
    for _ in range(2):
        assert_holds(GET[classes](), classes)
    assert requests[2:] == [f"/{kind}/cifar-{classes}-binary.tar.gz" for kind in ("absent", "good")]
