"""Peak memory of a CNN training step, and how its time and memory grow with the batch."""

import resource
import subprocess
import sys

from benchmarks import steps
from benchmarks.common import measure, ratio


def peak_so_far():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def step_memory(library, times):
    """Return by how many bytes three steps raise the peak resident size of a fresh process."""
    # Linux hands a process's peak on through exec, so a small shell stands between.
    command = [
        "sh",
        "-c",
        '"$0" -m benchmarks.memory "$1" "$2"; exit $?',
        sys.executable,
        library,
        str(times),
    ]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)


def rows():
    """Yield (name, measured, target) for the table."""
    ours, tenfold, theirs = step_memory("minilow", 1), step_memory("minilow", 10), step_memory("torch", 1)
    sizes = f"{ours / 1e6:.0f} MB against {theirs / 1e6:.0f} MB"
    yield "peak memory, as a share of PyTorch float32's", f"{ours / theirs:.2f} ({sizes})", "≤ 0.5"
    yield "peak memory at ten times the batch", f"{tenfold / ours:.1f}×", "≤ 11×"
    small, large = measure(
        [steps.our_step(steps.network("CNN"), *steps.batch("CNN", n)) for n in (1, 10)], burst=1
    )
    yield "time at ten times the batch", f"{ratio(large, small):.1f}×", "≤ 11×"


def main(library, times):
    model, (x, t) = steps.network("CNN"), steps.batch("CNN", int(times))
    make = steps.our_step
    if library == "torch":
        model, make = steps.torch_twin(model, binary=False), steps.torch_step
    make(model, x[:2], t[:2])()  # loads code and starts threads, which are not the step's memory
    step, before = make(model, x, t), peak_so_far()
    for _ in range(3):
        step()
    print(peak_so_far() - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
