"""examples/predict.py, on real digits saved as people have them."""

import io
import sys

import numpy as np
import pytest

import minilow
import minilow.links as L
from minilow import inference

Image = pytest.importorskip("PIL.Image")
from examples import predict  # noqa: E402


def on_paper(digit, size=(300, 170), side=120, at=(150, 20)):
    page = Image.new("L", size)
    page.paste(digit.resize((side, side), Image.Resampling.BICUBIC), at)
    return page


def dark(digit):
    return on_paper(digit).point(lambda v: 230 - 0.8 * v)


def transparent(digit, colour, mode):
    image = Image.new("RGBA", (300, 170), colour)
    image.putalpha(on_paper(digit))
    return image.convert(mode)


def rotated(digit, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    dark(digit).transpose(Image.Transpose.ROTATE_90).save(path, "JPEG", exif=exif)


def deep(digit):
    return Image.fromarray(20_000 + 100 * np.asarray(dark(digit), np.uint16))


def framed(image, width=1, shade=0):
    return Image.fromarray(np.pad(image, width, constant_values=shade))


def specked(image):
    pixels = np.array(image)
    pixels[8:11, 9:12] = pixels[-9:-5, 200:204] = 0
    return Image.fromarray(pixels)


def lit(image, light):
    """`light` is a function of the place across and down the page, each from 0 to 1."""
    places = np.meshgrid(*(np.linspace(0, 1, side) for side in image.size))
    return Image.fromarray((np.asarray(image) * light(*places)).astype(np.uint8))


def pencil(digit):
    return on_paper(digit).point(lambda v: 230 - 0.35 * v)


FORMS = {
    "border.png": lambda d, path: framed(dark(d)).save(path),
    "small with a border.png": lambda d, path: framed(d.point(lambda v: 255 - v)).save(path),
    "scanner's lid.png": lambda d, path: framed(dark(d), ((0, 9), (14, 0)), 20).save(path),
    "white border.png": lambda d, path: framed(on_paper(d), 3, 255).save(path),
    "specks.png": lambda d, path: specked(pencil(d)).save(path),
    "falling light.png": lambda d, path: lit(dark(d), lambda x, y: 1 - x / 2).save(path),
    "lamp.png": lambda d, path: lit(pencil(d), lambda x, y: 1 - (x - 0.5) ** 2 - (y - 0.5) ** 2).save(path),
    "shadow.png": lambda d, path: lit(dark(d), lambda x, y: 1 - 0.4 * (x > 0.7)).save(path),
    "bad scan.jpg": lambda d, path: framed(lit(specked(dark(d)), lambda x, y: 0.5 + y / 2)).save(path),
    "plain.png": lambda d, path: d.save(path),
    "small.bmp": lambda d, path: d.resize((20, 20), Image.Resampling.LANCZOS).save(path),
    "large.png": lambda d, path: on_paper(d, (500, 700), 400, (0, 290)).save(path),
    "one bit.png": lambda d, path: dark(d).convert("1", dither=Image.Dither.NONE).save(path),
    "palette.gif": lambda d, path: dark(d).convert("P").save(path),
    "colour.jpg": lambda d, path: Image.merge("RGB", [dark(d), dark(d), dark(d).point(lambda v: 200)]).save(
        path
    ),
    "cmyk.jpg": lambda d, path: dark(d).convert("CMYK").save(path),
    "black on clear.png": lambda d, path: transparent(d, "black", "RGBA").save(path),
    "white on clear.png": lambda d, path: transparent(d, "white", "LA").save(path),
    "clear palette.png": lambda d, path: transparent(d, "navy", "RGBA").quantize(16).save(path),
    "opaque.png": lambda d, path: dark(d).convert("RGBA").save(path),
    "16 bits.png": lambda d, path: deep(d).save(path),
    "float.tif": lambda d, path: Image.fromarray(np.asarray(on_paper(d), np.float32) / 255).save(path),
    "rotated.jpg": rotated,
}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """Ten digits, and a file of the model that finds the nearest of them."""
    x = minilow.iterators.concat_examples(minilow.datasets.get_mnist_sample(scale=2)[1][:])
    x = np.stack([x[0][x[1] == label][0] for label in range(10)]) - 1
    path = tmp_path_factory.mktemp("predict") / "model.npz"
    nearest = L.Linear(784, 10, initialW=x, initial_bias=-(x * x).sum(axis=1) / 2)
    inference.freeze(nearest, x, pixels=(-1, 1), classes=predict.DIGITS).save(path)
    return [Image.fromarray(np.rint(127.5 * (row + 1)).astype(np.uint8).reshape(28, 28)) for row in x], path


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["predict.py", *map(str, arguments)])
    with pytest.raises(SystemExit) as stop:
        predict.main()
    return stop.value.code


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_image(form, digits, tmp_path, monkeypatch, capsys):
    paths = [tmp_path / f"{label} {form}" for label in range(10)]
    for digit, path in zip(digits[0], paths):
        FORMS[form](digit, path)
    assert run(monkeypatch, digits[1], *paths) == 0
    assert capsys.readouterr().out.splitlines() == [f"{path}: {label}" for label, path in enumerate(paths)]


def test_bad_files_are_named_and_the_rest_go_on(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (40, 40), "white").save("blank.png")
    Image.new("RGBA", (1, 1)).save("clear.png")
    (tmp_path / "text.png").write_text("no image")
    digits[0][7].save("7.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "7.png").read_bytes()[:80])
    bad = ["blank.png", "clear.png", "missing.png", "text.png", "cut.png", "."]
    assert run(monkeypatch, digits[1], *bad, "7.png") == 1
    out, err = capsys.readouterr()
    assert out == "7.png: 7\n"
    assert [line.split(": ")[1] for line in err.splitlines()] == bad
    assert "cannot load 7.png" in run(monkeypatch, "7.png", "7.png")
    inference.freeze(L.Linear(3, 2), np.ones((1, 3), np.float32)).save("other.npz")
    assert "must take 28×28" in run(monkeypatch, "other.npz", "7.png")


def test_the_range_of_pixels_is_never_guessed(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    digits[0][7].save("7.png")
    mean = L.Linear(784, 2, initialW=np.float32([[1], [0]]).repeat(784, 1) / 784)  # 0 if that is positive
    inference.freeze(mean, np.ones((1, 784), np.float32)).save("bare.npz")
    assert "give --pixels BLACK WHITE" in run(monkeypatch, "bare.npz", "7.png")
    for black, label in ((-1, 1), (0, 0)):
        assert run(monkeypatch, "bare.npz", "7.png", "--pixels", black, 1) == 0
        assert capsys.readouterr().out == f"7.png: {label}\n"


def test_a_picture_for_other_classes_is_not_cleaned_as_a_digit(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (28, 28)).save("blank.png")
    inference.load(digits[1]).with_metadata(classes=list("abcdefghij")).save("letters.npz")
    assert run(monkeypatch, "letters.npz", "blank.png") == 0
    assert capsys.readouterr().out[-2] in "abcdefghij"


def test_nan_scores_are_an_error(digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    digits[0][7].save("7.png")
    roots = minilow.Sequential(minilow.functions.sqrt)
    inference.freeze(roots, np.ones((1, 784), np.float32), pixels=(-1, 1)).save("roots.npz")
    assert run(monkeypatch, "roots.npz", "7.png") == 1
    out, err = capsys.readouterr()
    assert not out and "7.png: the scores hold NaN" in err


def test_a_name_that_the_console_cannot_show_is_escaped(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits[0][7].save("七é.png")
    monkeypatch.setattr(
        sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    )
    assert run(monkeypatch, digits[1], "七é.png") == 0
    assert console.buffer.getvalue().decode("cp1252").strip() == r"\u4e03é.png: 7"
