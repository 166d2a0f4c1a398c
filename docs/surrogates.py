"""Draws surrogates.png from the gradients that minilow computes: python docs/surrogates.py"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import minilow.quantizers as Q

x = np.linspace(-4.5, 4.5, 901)
figure = Figure(figsize=(11, 1.9), layout="constrained")
names = ("identity", "clip", "linear", "quadratic", "exp", "gaussian", "sech2")
for name, axes in zip(names, figure.subplots(1, len(names), sharey=True)):
    axes.plot(x, Q.Sign(name).gradient(x, np.ones_like(x)))
    axes.set(title=name, xticks=(-4, -1, 1, 4))
    axes.grid(alpha=0.3)
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
