"""Optimisers. Each applies `Parameter.bounds` after its update."""

from minilow.optimizers._bfp import BFPOptimizer
from minilow.optimizers._bop import Bop
from minilow.optimizers._rules import SGD, Adam, AdamW, MomentumSGD

__all__ = ["SGD", "Adam", "AdamW", "BFPOptimizer", "Bop", "MomentumSGD"]
