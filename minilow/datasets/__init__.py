"""Data sets: anything with `len` and indexing will do, and MNIST and Fashion-MNIST are built in."""

from minilow.datasets.mnist import get_fashion_mnist, get_mnist, get_mnist_sample
from minilow.datasets.tuple_dataset import TupleDataset

__all__ = ["TupleDataset", "get_fashion_mnist", "get_mnist", "get_mnist_sample"]
