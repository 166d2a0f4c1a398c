"""Train a float CNN on MNIST (or load one), then binarise its activations and, later, its weights."""

import os

from mnist_bnn import keep_inputs, last_accuracy, load_digits, make_parser, make_trainer, pool, run

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import Precision, optimizers, serializers


class CNN(minilow.Chain):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = L.Convolution2D(1, 32, 3, pad=1), L.BatchNormalization(32)
        self.conv2, self.norm2 = L.Convolution2D(32, 64, 3, pad=1), L.BatchNormalization(64)
        self.conv3, self.norm3 = L.Convolution2D(64, 64, 3, pad=1), L.BatchNormalization(64)
        self.fc = L.Linear(64 * 7 * 7, 10)

    def forward(self, x):
        x = F.relu(self.norm1(pool(self.conv1(x))))
        x = F.relu(self.norm2(pool(self.conv2(x))))
        return self.fc(F.relu(self.norm3(self.conv3(x))))


def main():
    parser = make_parser(f"{__doc__} Each stage lasts --epoch epochs.", epoch=1, batchsize=64)
    parser.add_argument("--weights", choices=("xnor", "dorefa"), default="xnor")
    parser.add_argument("--float-model", metavar="FILE", help="the float.npz of an earlier run")
    args = parser.parse_args()
    stages = ["activations", "weights"] if args.float_model else ["float", "activations", "weights"]
    for name in stages:
        keep_inputs([args.data, args.float_model], args.out, f"{name}.npz", f"{name}/log", f"{name}/*.png")
    train, test = load_digits(args, 3)
    minilow.random.seed(args.seed)
    network = CNN().to_device(args.gpu)

    def stage(name):
        print(f"stage: {name}")
        trainer = make_trainer(args, optimizers.Adam().setup(L.Classifier(network)), train, test, name)
        trainer.run()
        serializers.save_npz(os.path.join(args.out, f"{name}.npz"), network)
        return last_accuracy(trainer)

    if args.float_model:
        serializers.load_npz(args.float_model, network)
    else:
        stage("float")

    # The first and last layers are small, and cost the most accuracy, so they stay float.
    precision = Precision.xnor() if args.weights == "xnor" else Precision.dorefa()
    minilow.set_precision(network, precision, exclude=["/conv1", "/fc"])
    network.conv2.quantize_weight = network.conv3.quantize_weight = False
    stage("activations")
    network.conv2.quantize_weight = network.conv3.quantize_weight = True
    print(f"test accuracy: {stage('weights'):.4f}")


if __name__ == "__main__":
    run(main)
