"""Train a character-level LSTM on a text file, in float32 or in block floating point."""

import argparse
import codecs
import math
import sys
import time
import unicodedata

import numpy as np
from mnist_bnn import positive, run

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, cuda, optimizer_hooks, optimizers

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def guess_encoding(data):
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 2 + len(data) // 50:  # high bytes of spaces and Latin letters
        return "utf-16-be" if even > odd else "utf-16-le"
    # A few stray bytes among UTF-8 sequences mean damaged UTF-8, which is then reported as that.
    valid = data.decode("utf-8", "ignore")
    stray = len(data) - len(valid.encode())
    return "cp1252" if stray > sum(character > "\x7f" for character in valid) else "utf-8"


def read_text(path, encoding=None):
    """Return the text of a file with \\n for every line ending, and the encoding that it was read in."""
    with open(path, "rb") as file:
        data = file.read()
    guessed, encoding = encoding is None, encoding or guess_encoding(data)
    if guessed and encoding == "cp1252" and set(data) & set(b"\x81\x8d\x8f\x90\x9d"):
        encoding = "latin-1"  # Windows' extension of it lacks these five
    try:
        text = data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be read ({error}); name its encoding with --encoding") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text in {encoding}: it has NUL characters; try --encoding")
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # joined files have marks in the middle
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text), encoding


def python_manual():
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def add_text_options(parser):
    parser.add_argument("--text", metavar="FILE", help="default: the help topics that come with Python")
    parser.add_argument("--encoding", help="default: UTF-8, UTF-16, UTF-32 or Latin-1, whichever fits")


def load_characters(args):
    """Return the alphabet, and the positions in it of the text that trains and of that which validates."""
    text, source = (
        (python_manual(), "pydoc_data") if args.text is None else read_text(args.text, args.encoding)
    )
    if len(text) < 20:
        raise ValueError(f"{args.text} must have at least 20 characters, got {len(text)}")
    points, codes = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    alphabet = [chr(point) for point in points]
    train, validation = np.split(codes.astype(np.int32), [len(codes) * 9 // 10])
    print(f"text: {len(text)} characters of {len(alphabet)} kinds ({source}); the last tenth validates")
    return alphabet, train, validation


class CharModel(minilow.Chain):
    def __init__(self, alphabet, unit, layers, precision):
        self.embed = L.EmbedID(alphabet, 64)
        self.lstm = L.RNN(64, unit, layers, precision=precision)
        self.output = L.Linear(unit, alphabet, precision=precision)

    def forward(self, characters, state):
        """Return the scores of the next character, (time·batch, alphabet), and a state with no past."""
        y, state = self.lstm(self.embed(characters), state)
        return self.output(y.reshape(-1, y.shape[2])), tuple(part.array for part in state)


def losses(model, codes, batchsize, steps):
    """Yield the loss and size of each window of `batchsize` parallel streams, carrying the state along."""
    batchsize = min(batchsize, len(codes) - 1)
    length, state = (len(codes) - 1) // batchsize, None
    x, t = (codes[i : i + length * batchsize].reshape(batchsize, length).T.copy() for i in (0, 1))
    x, t = cuda.to_device(model.device, (x, t))
    for start in range(0, length, steps):
        scores, state = model(x[start : start + steps], state)
        yield F.softmax_cross_entropy(scores, t[start : start + steps].ravel()), len(scores)


def perplexity(model, codes, args):
    with minilow.using_config("train", False), minilow.no_backprop_mode():
        windows = [(loss.item(), size) for loss, size in losses(model, codes, args.batchsize, args.steps)]
    return math.exp(sum(loss * size for loss, size in windows) / sum(size for _, size in windows))


def sample(model, alphabet, code, length, seed):
    rng, state, text = np.random.default_rng(seed), None, ""
    with minilow.using_config("train", False), minilow.no_backprop_mode():
        for _ in range(length):
            scores, state = model(cuda.to_device(model.device, np.int32([[code]])), state)
            code = np.argmax(cuda.to_cpu(scores.array)[0] / 0.8 + rng.gumbel(size=len(alphabet)))
            text += alphabet[code]
    return text


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_options(parser)
    parser.add_argument("--precision", choices=("fp32", "bfp"), default="bfp")
    parser.add_argument("--mant-bits", type=positive, default=7, help="mantissa bits, without the sign")
    parser.add_argument(
        "--wide-bits", type=positive, help="those of the optimiser's copy (default: 15 or more)"
    )
    parser.add_argument("--scheme", choices=("tiled", "per_sample"), default="tiled")
    parser.add_argument("--unit", type=positive, default=256)
    parser.add_argument("--layers", type=positive, default=1)
    parser.add_argument("--steps", type=positive, default=64, help="length of back-propagation through time")
    parser.add_argument("--epoch", type=positive, default=3)
    parser.add_argument("--batchsize", type=positive, default=32)
    parser.add_argument("--sample", type=positive, default=300, help="characters to write at the end")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", type=int, default=-1, help="GPU number; -1 is the CPU")
    return parser.parse_args()


def main():
    args = parse_arguments()
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack some of the text's characters
    alphabet, train, validation = load_characters(args)

    minilow.random.seed(args.seed)
    optimizer, precision, rate = optimizers.Adam(), None, 1e-2
    if args.precision == "bfp":
        precision = Precision.bfp(args.mant_bits, args.scheme)
        optimizer = optimizers.BFPOptimizer(
            optimizer, args.mant_bits, args.wide_bits or max(15, args.mant_bits)
        )
    model = CharModel(len(alphabet), args.unit, args.layers, precision).to_device(args.gpu)
    optimizer.setup(model).add_hook(optimizer_hooks.GradientClipping(1.0))

    seen, start = 0, time.perf_counter()
    for epoch in range(1, args.epoch + 1):
        for loss, size in losses(model, train, args.batchsize, args.steps):
            optimizer.alpha = rate * (1 + math.cos(math.pi * seen / (args.epoch * len(train)))) / 2
            model.cleargrads()
            loss.backward()
            optimizer.update()
            seen += size
        score = perplexity(model, validation, args)
        print(
            f"epoch {epoch}: validation perplexity {score:.3f} ({time.perf_counter() - start:.0f} s)",
            flush=True,
        )
    print(f"sample:\n{sample(model, alphabet, validation[0], args.sample, args.seed)}")


if __name__ == "__main__":
    run(main)
