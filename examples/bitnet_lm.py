"""Train a character-level transformer on a text file, with ternary weights (BitNet b1.58) or in float32."""

import argparse
import math
import os
import sys
import time

import numpy as np
from char_lstm_bfp import add_text_options, load_characters
from mnist_bnn import positive, run

import minilow
import minilow.functions as F
from minilow import Precision, cuda, inference, models, optimizers
from minilow.utils.files import refuse_to_overwrite


def loss_on(model, codes, starts, tokens):
    """Return the mean loss over the windows of `tokens` characters that begin at `starts`."""
    windows = codes[starts[:, None] + np.arange(tokens + 1)]
    x, t = cuda.to_device(model.device, (windows[:, :-1].copy(), windows[:, 1:].ravel()))
    return F.softmax_cross_entropy(model(x).reshape(len(t), -1), t)


def perplexity(model, codes, batchsize):
    """Over windows that follow each other, each of which starts without a past."""
    tokens = min(model.context, len(codes) - 1)
    starts = np.arange(0, len(codes) - tokens, tokens)
    with minilow.using_config("train", False), minilow.no_backprop_mode():
        batches = np.split(starts, range(batchsize, len(starts), batchsize))
        total = sum(loss_on(model, codes, batch, tokens).item() * len(batch) for batch in batches)
    if not total / len(starts) < 100:
        raise ValueError("training has diverged: lower --rate")
    return math.exp(total / len(starts))


def sample(frozen, code, length):
    """When the context is full, it starts again from its later half."""
    decoder, codes = inference.Decoder(frozen), [code]
    while len(codes) <= length:
        prompt = codes[-decoder.context // 2 :]
        decoder.reset()
        codes += decoder.generate(prompt, decoder.context - len(prompt), temperature=0.8)
    return "".join(frozen.classes[code] for code in codes[1 : length + 1])


def learning_rate(step, args):
    """A straight rise, and then half a cosine down to 0."""
    warmup = min(100, args.iterations // 10)
    if step < warmup:
        return args.rate * (step + 1) / warmup
    return args.rate * (1 + math.cos(math.pi * (step - warmup) / (args.iterations - warmup))) / 2


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_options(parser)
    parser.add_argument("--precision", choices=("bitnet", "fp32"), default="bitnet")
    parser.add_argument(
        "--gradient-bits", type=positive, default=8, help="of BitNet's backward products; 32 is float"
    )
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--depth", type=positive, default=4)
    parser.add_argument("--heads", type=positive, default=4)
    parser.add_argument("--context", type=positive, default=64, help="characters in a sequence")
    parser.add_argument("--batchsize", type=positive, default=16)
    parser.add_argument("--iterations", type=positive, default=1500)
    parser.add_argument("--rate", type=float, default=5e-3, help="Adam's greatest learning rate")
    parser.add_argument("--sample", type=positive, default=300, help="characters to write at the end")
    parser.add_argument(
        "--frozen", metavar="FILE", help="save the frozen model there, and write the sample from that file"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", type=int, default=-1, help="GPU number; -1 is the CPU")
    return parser.parse_args()


def main():
    args = parse_arguments()
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack some of the text's characters
    if args.context < 8:
        raise ValueError(f"--context must be at least 8, got {args.context}")
    if args.seed < 0:
        raise ValueError(f"--seed must be at least 0, got {args.seed}")
    if args.frozen and not os.path.isdir(os.path.dirname(args.frozen) or "."):
        raise FileNotFoundError(f"--frozen must lie in a folder that exists, got {args.frozen}")
    if args.frozen:
        refuse_to_overwrite([args.text], [args.frozen])
    alphabet, train, validation = load_characters(args)
    if len(train) <= args.context:
        raise ValueError(
            f"--context must be less than the {len(train)} characters that train, got {args.context}"
        )

    minilow.random.seed(args.seed)
    precision = Precision.bitnet(gradient_bits=args.gradient_bits) if args.precision == "bitnet" else None
    model = models.Transformer(
        len(alphabet), args.width, args.depth, args.heads, context=args.context, precision=precision
    )
    optimizer = optimizers.Adam(args.rate).setup(model.to_device(args.gpu))

    rng, start = np.random.default_rng(args.seed), time.perf_counter()
    reports = {math.ceil(args.iterations * part / 3) for part in (1, 2, 3)}
    for step in range(args.iterations):
        optimizer.alpha = learning_rate(step, args)
        starts = rng.integers(len(train) - args.context, size=args.batchsize)
        optimizer.update(loss_on, model, train, starts, args.context)
        if step + 1 in reports:
            score, seconds = perplexity(model, validation, args.batchsize), time.perf_counter() - start
            print(f"iteration {step + 1}: validation perplexity {score:.3f} ({seconds:.0f} s)", flush=True)
    frozen = inference.Decoder(model).frozen.with_metadata(classes=alphabet)
    if args.frozen:
        frozen.save(args.frozen)
        frozen = inference.load(args.frozen)
    print(f"sample:\n{sample(frozen, validation[0], args.sample)}")


if __name__ == "__main__":
    run(main)
