"""Optimisers. Each applies `Parameter.bounds` after its update."""

from minilow.optimizers.bfp import BFPOptimizer
from minilow.optimizers.bop import Bop
from minilow.optimizers.rules import SGD, Adam, AdamW, MomentumSGD, RMSprop

__all__ = ["SGD", "Adam", "AdamW", "BFPOptimizer", "Bop", "MomentumSGD", "RMSprop"]
