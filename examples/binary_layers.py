"""Train one MNIST MLP with each kind of binary dense layer, and with Bop, and print a table of accuracies."""

import functools

from mnist_bnn import last_accuracy, load_digits, make_parser, make_trainer, positive, run

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import optimizers
from minilow.training import extensions

LAYERS = {
    "BinaryLinear": L.BinaryLinear,
    "BinaryLinear, Bop": L.BinaryLinear,
    "BNNLinear": L.BNNLinear,
    "BGEMMLinear": L.BGEMMLinear,
    "BiRealLinear": L.BiRealLinear,
    "ElasticLinear": L.ElasticLinear,
    # These take the original's estimator for the gradients.
    "ElasticLinear, original": functools.partial(L.ElasticLinear, chain_rule=False),
    "ElasticLinear, slow sw": functools.partial(L.ElasticLinear, chain_rule=False),
    "ElasticLinear, row_mean": functools.partial(L.ElasticLinear, chain_rule=False, scale_init="row_mean"),
}


def hardtanh(x):
    return F.clip(x, -1.0, 1.0)  # keeps every sign, and stops gradients that 'identity' would let through


def mlp(layer, unit):
    """Every layer binarises its input, the pixels included."""
    layer = functools.partial(layer, nobias=True)  # batch norm would only take a bias out again
    return minilow.Sequential(
        layer(784, unit), L.BatchNormalization(unit), hardtanh,
        layer(unit, unit), L.BatchNormalization(unit), hardtanh,
        layer(unit, 10), L.BatchNormalization(10),
    )  # fmt: skip


def main():
    parser = make_parser(__doc__, epoch=5, batchsize=256)
    parser.add_argument("--unit", type=positive, default=1024, help="width of the MLP")
    parser.add_argument("--only", nargs="+", choices=LAYERS, default=LAYERS, metavar="NAME")
    args = parser.parse_args()
    train, test = load_digits(args, 1)

    rows = []
    for name in args.only:
        print(name)
        minilow.random.seed(args.seed)
        model = L.Classifier(mlp(LAYERS[name], args.unit)).to_device(args.gpu)
        optimizer = optimizers.Adam(alpha=3e-3)
        if "Bop" in name:
            optimizer = optimizers.Bop(threshold=1e-7, gamma=2e-3, others=optimizer)
        subfolder = name.replace(",", "").replace(" ", "_")
        trainer = make_trainer(args, optimizer.setup(model), train, test, subfolder)
        if "slow sw" in name:  # sw starts near 1e-5, so one ordinary step could change its sign
            for layer in model.predictor[::3]:
                layer.sw.update_rule.hyperparam.alpha = 1e-8
        if "Bop" in name:
            trainer.extend(extensions.CosineShift("gamma"))
            trainer.extend(
                extensions.FlipRatio("flip_ratio.png" if extensions.PlotReport.available() else None)
            )
        trainer.run()
        rows.append(f"| {name} | {last_accuracy(trainer):.2%} |")
    print("\n| layer | test accuracy |\n|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    run(main)
