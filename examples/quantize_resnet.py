"""Teach a published ResNet a folder of images, take it to 4 bits, fine-tune it and freeze it."""

import argparse
import os

from mnist_bnn import keep_inputs, positive, run

import minilow
import minilow.functions as F
import minilow.links as L
from minilow import datasets, iterators, models, optimizers, serializers
from minilow.utils.arguments import import_extra
from minilow.utils.files import prepare_folder

# The published weights expect ImageNet's standardised channels.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BLACK = [-mean / std for mean, std in zip(MEAN, STD)]
WHITE = [(1 - mean) / std for mean, std in zip(MEAN, STD)]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", metavar="DIR", help="has a folder of images for each class")
    add("--weights", metavar="FILE", help="a .safetensors file; by default timm's, from Hugging Face")
    add("--depth", type=positive, default=18)
    add("--size", type=positive, default=224, help="the images are scaled to this side")
    add("--weight-bits", type=int, choices=range(2, 9), default=4)
    add("--input-bits", type=int, choices=range(2, 9), default=8)
    add("--epoch", type=positive, default=3, help="in floats")
    add("--tune", type=positive, default=1, help="epochs after quantising")
    add("--batchsize", type=positive, default=16)
    add("--out", metavar="DIR", default="result", help="folder for model.npz")
    return parser.parse_args()


def published_resnet(args, classes):
    """Return the network with all its published weights but those of its head."""
    path = args.weights
    if path is None:
        hub = import_extra("huggingface_hub", "hub", "fetching the weights, in place of --weights,")
        path = hub.hf_hub_download(f"timm/resnet{args.depth}.a1_in1k", "model.safetensors")
    model = models.ResNet(args.depth, classes)
    serializers.load_state_dict(path, model, ignore_names=lambda name: name.startswith("fc"))
    return model


def batches(dataset, size):
    standardize = datasets.Normalize(MEAN, STD)
    for batch in iterators.SerialIterator(dataset, size, repeat=False):
        x, t = iterators.concat_examples(batch)
        yield standardize(x), t


def train(model, dataset, size, epochs, alpha):
    """Train with Adam, whose rate falls from `alpha` towards 0."""
    classifier = L.Classifier(model)
    optimizer = optimizers.Adam(alpha).setup(classifier)
    updates = epochs * -(-len(dataset) // size)
    for _ in range(epochs):
        for x, t in batches(dataset, size):
            optimizer.alpha = alpha * (1 - optimizer.t / updates)
            optimizer.update(classifier, x, t)


def accuracy(predict, dataset):
    with minilow.using_config("train", False), minilow.no_backprop_mode():
        return sum(len(t) * F.accuracy(predict(x), t).item() for x, t in batches(dataset, 16)) / len(dataset)


def main():
    args = parse_arguments()
    keep_inputs([args.weights], args.out, "model.npz")
    minilow.random.seed(0)
    images = datasets.ImageFolder(args.data, args.size)
    if len(images) < 5:
        raise ValueError(f"{args.data} must have 5 images or more, to keep a fifth aside; got {len(images)}")
    test_set, train_set = datasets.split_dataset_random(images, len(images) // 5, seed=0)
    model = published_resnet(args, len(images.classes))
    prepare_folder(args.out)
    print(f"data: {len(train_set)} training and {len(test_set)} test images of {len(images.classes)} classes")

    train(model, train_set, args.batchsize, args.epoch, alpha=1e-3)
    print(f"float32     test accuracy {accuracy(model, test_set):.4f}")

    some = [x for x, _ in batches(train_set[:64], 16)]  # the split has shuffled them
    model = minilow.quantize(model, some, args.weight_bits, args.input_bits)
    print(f"quantised   test accuracy {accuracy(model, test_set):.4f}")

    train(model, train_set, args.batchsize, args.tune, alpha=1e-4)
    frozen = minilow.inference.freeze(model, some[0], pixels=(BLACK, WHITE), classes=images.classes)
    print(f"fine-tuned  test accuracy {accuracy(frozen, test_set):.4f}")

    path = os.path.join(args.out, "model.npz")
    frozen.save(path)
    print(f"{path} has {os.path.getsize(path):,} bytes")


if __name__ == "__main__":
    run(main)
