"""The tests of mutated files, as test_builds.py runs them on an extension with the sanitizers."""

import sys
import warnings

import numpy as np

from minilow.inference.runtime.arena import Arena
from minilow.kernels.device.dispatch import cpu
from tests.inference.test_file import MUTATED, check_mutations
from tests.support.families import NATIVE, using


def main(folder):
    assert cpu().native.__file__.startswith(folder), "the usual extension was loaded"
    warnings.simplefilter("ignore")
    # Within one arena, a kernel could run from one buffer into the next unseen.
    Arena.buffers = lambda self, plan: {i: np.empty(plan.sizes[i], np.uint8) for i in plan.starts}
    for seed, name in enumerate(MUTATED * 2):
        with using(NATIVE[seed % len(NATIVE)], threads=2):
            assert check_mutations(name, 40, seed) < 40


if __name__ == "__main__":
    main(sys.argv[1])
