"""Train one MLP on MNIST in float32, FP8, MX and BFP, and plot its accuracy against the width of a value."""

import json
import os

from mnist_bnn import keep_inputs, last_accuracy, load_digits, make_parser, make_trainer, positive, run

import minilow
import minilow.functions as F
import minilow.links as L
import minilow.quantizers as Q
from minilow import Precision, optimizers
from minilow.training import extensions
from minilow.utils.files import atomic_write


def mx(element):
    return Precision(input=Q.MX(element), weight=Q.MX(element), grad_output=Q.MX(element))


# A name's first part is its family, which is one line of the plot.
FORMATS = {
    "float32": None,
    "fp8-hybrid": Precision.fp8("hybrid"),
    "fp8-e5m2": Precision.fp8("e5m2"),
    **{f"mx-{element}": mx(element) for element in ("e4m3", "e2m3", "e2m1")},
    **{f"bfp-{bits}": Precision.bfp(bits) for bits in (7, 5, 3, 2, 1)},
}


def train_in(name, args, train, test):
    """Return the test accuracy. Every format starts from the same weights."""
    minilow.random.seed(args.seed)
    layers = L.Linear(784, args.unit), F.relu, L.Linear(args.unit, args.unit), F.relu, L.Linear(args.unit, 10)
    model = L.Classifier(minilow.Sequential(*layers)).to_device(args.gpu)
    minilow.set_precision(model, FORMATS[name])
    optimizer = optimizers.Adam(alpha=2e-3).setup(model)
    if name.startswith("fp8"):
        optimizer.loss_scaling()
    trainer = make_trainer(args, optimizer, train, test, subfolder=name)
    trainer.run()
    return last_accuracy(trainer)


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for family, style in {"bfp": "o-", "mx": "s-", "fp8": "^"}.items():
        chosen = [r for r in results if r["format"].startswith(family)]
        for line in [[r] for r in chosen] if family == "fp8" else [chosen] * bool(chosen):
            points = sorted((r["bits"], 100 * r["accuracy"]) for r in line)
            axes.plot(*zip(*points), style, label=line[0]["format"] if family == "fp8" else family)
    for result in results:
        if result["format"] == "float32":
            axes.axhline(100 * result["accuracy"], color="gray", linestyle="--", label="float32")
    axes.set(xlabel="bits per value, with the sign", ylabel="test accuracy (%)", xticks=range(2, 9))
    axes.legend()
    figure.savefig(path)


def main():
    parser = make_parser(__doc__, epoch=8, batchsize=128)
    parser.add_argument("--unit", type=positive, default=256, help="width of the MLP")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    args = parser.parse_args()
    keep_inputs([args.data], args.out, "formats.*")
    train, test = load_digits(args, 1)

    results = []
    for name in args.formats:
        bits, accuracy = FORMATS[name].weight.bits if FORMATS[name] else 32, train_in(name, args, train, test)
        results.append({"format": name, "bits": bits, "accuracy": accuracy})
        print(f"{name:12}{bits:3} bits   test accuracy {accuracy:.4f}", flush=True)
    with atomic_write(os.path.join(args.out, "formats.json")) as file:
        file.write(json.dumps(results, indent=1).encode())
    if extensions.PlotReport.available():
        plot(results, path := os.path.join(args.out, "formats.png"))
        print(f"plot: {path}")
    else:
        print("no plot: install minilow's 'plot' extra")


if __name__ == "__main__":
    run(main)
