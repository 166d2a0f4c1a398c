"""Data sets and image transforms. Anything with `len` and indexing will do as a data set."""

from minilow.datasets.cifar import get_cifar10, get_cifar100
from minilow.datasets.image_folder import ImageFolder
from minilow.datasets.mnist import get_fashion_mnist, get_mnist, get_mnist_sample
from minilow.datasets.tokenizer import Tokenizer
from minilow.datasets.transforms import CenterCrop, Compose, Normalize, RandomCrop, RandomFlip
from minilow.datasets.tuple_dataset import TupleDataset
from minilow.datasets.views import TransformDataset, split_dataset_random

__all__ = [
    "CenterCrop",
    "Compose",
    "ImageFolder",
    "Normalize",
    "RandomCrop",
    "RandomFlip",
    "Tokenizer",
    "TransformDataset",
    "TupleDataset",
    "get_cifar10",
    "get_cifar100",
    "get_fashion_mnist",
    "get_mnist",
    "get_mnist_sample",
    "split_dataset_random",
]
