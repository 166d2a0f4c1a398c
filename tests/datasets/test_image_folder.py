import io
import os
import re
import sys
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

from minilow.datasets import ImageFolder
from minilow.iterators import concat_examples

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
PHOTO = Image.fromarray(PIXELS)
DEEP = np.random.default_rng(1).integers(0, 65536, (6, 10), np.uint16)


def put(root, name, image=PHOTO, **options):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image) if isinstance(image, bytes) else image.save(path, **options)
    return path


def encoded(format):
    PHOTO.save(stream := io.BytesIO(), format)
    return stream.getvalue()


def names(dataset, root):
    return [os.path.relpath(path, root).replace(os.sep, "/") for path in dataset.paths]


def test_examples(tmp_path):
    for name in ("dog/2.png", "dog/10.png", "cat/1.png"):
        put(tmp_path, name)
    dataset = ImageFolder(str(tmp_path))
    x, t = concat_examples(dataset[:])
    assert (dataset.classes, dataset.size, t.tolist()) == (["cat", "dog"], (6, 10), [0, 1, 1])
    assert (x.dtype, t.dtype) == (np.float32, np.int32) and len(list(dataset)) == 3
    np.testing.assert_array_equal(x[2], np.float32(PIXELS.transpose(2, 0, 1) / 255))
    grey = ImageFolder(tmp_path, channels=1)[0][0]
    np.testing.assert_allclose(grey, [PIXELS @ [0.299, 0.587, 0.114] / 255], atol=0.51 / 255)


def test_litter_is_passed_over(tmp_path):
    good = ["B/1.JPG", "a/1.Jpeg", "a/2.PNG", "a/x.png/1.bmp", "a/z/deep/1.TIF", "猫 1/ü.webp"]
    for name in good:
        put(tmp_path, name, encoded("PNG"))  # whatever the suffix says
    for name in [
        "a/Thumbs.db",
        "a/._1.Jpeg",
        "a/.DS_Store",
        "a/notes.txt",
        "a/1.jpg:Zone.Identifier",
        "t/a.txt",
    ]:
        put(tmp_path, name, b"litter")
    for name in [
        "__MACOSX/a/1.png",
        ".cache/1.png",
        "a/.ipynb_checkpoints/1.png",
        "a/@eaDir/1.png",
        "cover.png",
    ]:
        put(tmp_path, name)
    os.mkfifo(tmp_path / "a/pipe.png")
    dataset = ImageFolder(tmp_path)
    assert names(dataset, tmp_path) == good and dataset.classes == ["B", "a", "猫 1"]
    assert concat_examples(dataset[:])[1].tolist() == [0, 1, 1, 1, 1, 2]


def test_links_are_followed_but_not_in_circles(tmp_path):
    for name in ("train/a/1.png", "train/b/1.png", "store/c/1.png", "val/a/1.png"):
        put(tmp_path, name)
    links = {"a/self": ".", "a/up": "..", "a/above": "../..", "a/other": "../b", "a/knot": "knot", "all": "."}
    links |= {"c": "../store/c", "c/again": ".", "b/2.png": "../../store/c/1.png", "b/more": "../../store/c"}
    for name, target in links.items():
        (tmp_path / "train" / name).symlink_to(target)
    dataset = ImageFolder(tmp_path / "train")
    assert names(dataset, tmp_path / "train") == ["a/1.png", "b/1.png", "b/2.png", "c/1.png"]


def test_two_folders_share_labels(tmp_path):
    for name in ("train/ant", "train/café", "train/dog", unicodedata.normalize("NFD", "val/café"), "val/dog"):
        put(tmp_path, f"{name}/1.png")
    train = ImageFolder(tmp_path / "train")
    assert ImageFolder(tmp_path / "val", classes=train.classes).labels.tolist() == [1, 2]
    assert ImageFolder(tmp_path / "val", classes=["dog", "x", "café"]).labels.tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"has images in \['ant'\]"):
        ImageFolder(tmp_path / "train", classes=["café", "dog"])


@pytest.mark.parametrize("folders", [["train", "val"], ["Train"], ["extra", "test", "train"]])
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    for name in folders:
        put(tmp_path, f"{name}/cat/1.png")
    with pytest.raises(ValueError, match="pass one of them as root"):
        ImageFolder(tmp_path)
    assert ImageFolder(tmp_path, classes=folders).labels.tolist() == list(range(len(folders)))


@pytest.mark.parametrize(
    "make",
    [
        lambda bird: bird.mkdir(),
        lambda bird: (bird / "2019").mkdir(parents=True),
        lambda bird: put(bird, ".gitkeep", b""),
        lambda bird: put(bird, "Thumbs.db", b""),
        lambda bird: bird.symlink_to("gone"),
    ],
)
def test_an_empty_class_moves_no_label(tmp_path, make):
    for name in ("ant", "cat"):
        put(tmp_path, f"{name}/1.png")
    make(tmp_path / "bird")
    with pytest.raises(ValueError, match=r"\['bird'\] .* are empty.*classes="):
        ImageFolder(tmp_path)
    assert ImageFolder(tmp_path, classes=["ant", "bird", "cat"]).labels.tolist() == [0, 2]
    assert ImageFolder(tmp_path, classes=["ant", "cat"]).labels.tolist() == [0, 1]


def palette():
    image = Image.new("P", (10, 6), 1)
    image.putpalette([0, 0, 0, 255, 51, 0])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("1.png", Image.new("1", (10, 6), 1), {}, (255, 255, 255)),
        ("1.jpg", Image.new("L", (10, 6), 51), {}, (51, 51, 51)),
        ("1.gif", palette(), {}, (255, 51, 0)),
        ("1.gif", palette(), {"save_all": True, "append_images": [PHOTO]}, (255, 51, 0)),
        ("1.png", palette(), {"transparency": 1}, (255, 255, 255)),
        ("1.png", palette(), {"transparency": bytes([255, 51])}, (255, 214, 204)),
        ("1.png", Image.new("RGBA", (10, 6), (0, 255, 0, 51)), {}, (204, 255, 204)),
        ("1.png", Image.new("LA", (10, 6), (0, 51)), {}, (204, 204, 204)),
        ("1.jpg", Image.new("CMYK", (10, 6), (255, 0, 51, 0)), {}, (0, 255, 204)),
        ("1.tif", Image.new("CMYK", (10, 6), (0, 0, 0, 204)), {}, (51, 51, 51)),
        ("1.png", Image.new("I;16", (10, 6), 51 * 257), {}, (51, 51, 51)),
        ("1.png", Image.new("I;16", (10, 6), 999), {"transparency": 999}, (255, 255, 255)),
        ("1.tif", Image.new("RGB", (10, 6), (51, 51, 51)).convert("LAB"), {}, (51, 51, 51)),
        ("1.png", Image.new("L", (10, 6), 51), {"exif": b"Exif\0\0not TIFF data"}, (51, 51, 51)),
        ("1.png", Image.new("L", (10, 6), 51), {"exif": b"Exif\0\0II*\0"}, (51, 51, 51)),
        ("1.tif", Image.new("F", (10, 6), 0.2), {}, (51, 51, 51)),
    ],
)
@pytest.mark.parametrize("size", [None, 3])
def test_modes(tmp_path, name, image, options, colour, size):
    put(tmp_path, f"a/{name}", image, **options)
    x, grey = (ImageFolder(tmp_path, size, channels=channels)[0][0] for channels in (3, 1))
    assert abs(x.T * 255 - colour).max() < 1.01 and x.shape == (3, size or 6, size or 10)
    assert abs(grey * 255 - np.dot(colour, [0.299, 0.587, 0.114])).max() < 1.5


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("png", "<u2"), ("tif", "<u2"), ("tif", ">u2"), ("pgm", "<i4")]
)
def test_sixteen_bits_are_kept(tmp_path, suffix, dtype):
    put(tmp_path, f"a/1.{suffix}", Image.fromarray(DEEP.astype(dtype)))
    np.testing.assert_array_equal(ImageFolder(tmp_path)[0][0], np.float32([DEEP / 65535] * 3))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = put(tmp_path, f"a/1.{suffix}", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))))
    assert expected.shape == ((10, 6, 3) if 5 <= orientation <= 8 else (6, 10, 3))
    np.testing.assert_array_equal(ImageFolder(tmp_path)[0][0], np.float32(expected.transpose(2, 0, 1) / 255))


@pytest.mark.parametrize(
    ("sides", "side"), [([(9, 20), (30, 12), (40, 40)], 12), ([(300, 400), (500, 250)], 224)]
)
def test_mixed_sizes_make_a_batch(tmp_path, sides, side):
    for i, size in enumerate(sides):
        put(tmp_path, f"a/{i}.jpg", PHOTO.resize(size))
    assert concat_examples(ImageFolder(tmp_path)[:])[0].shape == (len(sides), 3, side, side)
    assert concat_examples(ImageFolder(tmp_path, (5, 8))[:])[0].shape == (len(sides), 3, 5, 8)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_the_middle_is_kept_and_not_squeezed(tmp_path, suffix):
    pixels = np.zeros((64, 256), np.uint8)
    pixels[:32, 64:192] = 255
    put(tmp_path, f"a/1.{suffix}", Image.fromarray(pixels))
    x = ImageFolder(tmp_path, 8)[0][0]
    assert x[:, :3].min() > 0.99 and x[:, 5:].max() < 0.01


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>404</html>",
        encoded("PNG")[:100],
        encoded("JPEG")[:-40],
        encoded("EPS"),
        Image.new("F", (2, 2), 9),
    ],
    ids=range(6),
)
def test_a_broken_image_is_named(tmp_path, content):
    path = put(tmp_path, "a/0.tif", content)
    with pytest.raises(ValueError, match=re.escape(str(path))):
        ImageFolder(tmp_path)[0]
    put(tmp_path, "a/1.png")
    dataset = ImageFolder(tmp_path)
    assert dataset[1][1] == 0
    with pytest.raises(ValueError, match=re.escape(str(path))):
        dataset[0]


def test_a_dangling_link_is_named(tmp_path):
    put(tmp_path, "a/1.png")
    (tmp_path / "a/2.png").symlink_to("gone.png")
    with pytest.raises(FileNotFoundError, match=r"2\.png"):
        ImageFolder(tmp_path)[1]


def test_a_root_without_classes(tmp_path):
    path = put(tmp_path, "1.png")
    for root, message in [(tmp_path, "a folder for each class"), (tmp_path / "no", "no'"), (path, r"1\.png")]:
        with pytest.raises(OSError, match=message):
            ImageFolder(root)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("root", None),
        ("size", 0),
        ("channels", 2),
        ("classes", "a"),
        ("classes", 10),
        ("classes", ["a", "a"]),
    ],
)
def test_bad_arguments(tmp_path, name, value):
    put(tmp_path, "a/1.png")
    with pytest.raises((TypeError, ValueError), match=f"{name} must"):
        ImageFolder(**{"root": tmp_path, name: value})


def test_a_missing_pillow_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match="'images' extra"):
        ImageFolder(tmp_path)
