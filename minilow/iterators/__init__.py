"""Cutting a data set into batches."""

from minilow.iterators.multithread import MultithreadIterator
from minilow.iterators.serial import SerialIterator
from minilow.iterators.stacking import concat_examples

__all__ = ["MultithreadIterator", "SerialIterator", "concat_examples"]
