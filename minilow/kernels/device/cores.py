"""How many cores this process can keep busy: its affinity, its cgroup's quota and the other ranks."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/")

# The number of ranks on this host. Slurm's comes last, because mpiexec may run inside one of its steps.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "PALS_LOCAL_SIZE",  # Cray
    "LOCAL_WORLD_SIZE",  # torchrun
    "SLURM_STEP_TASKS_PER_NODE",  # srun; SLURM_TASKS_PER_NODE is set for a lone batch script too
)


def available() -> int:
    """Return this process's share of the cores, at least 1."""
    own = _affinity(0) or os.cpu_count() or 1
    variable, ranks = _local_ranks()
    # The ranks share the launcher's cores. Dividing a rank's own would count a binding twice.
    common = max(own, _affinity(_launcher(variable))) if ranks > 1 else own
    return max(1, min(own, math.floor(min([common, *_quotas()]) / ranks)))


def _affinity(pid: int) -> int:
    """Return the number of cores that a process may run on, or 0 if the system does not tell."""
    with contextlib.suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(pid))
    return 0


def _local_ranks() -> tuple[str, int]:
    """Return the launcher's variable and the number of ranks on this host."""
    for variable in _LOCAL_RANKS:
        text, node = os.environ.get(variable, "").strip(), os.environ.get("SLURM_NODEID", "")
        position, count = int(node) if node.isdecimal() else 0, 0
        for part in text.split(","):  # Slurm lists all hosts: '4(x2),3' is 4, 4 and 3
            if position >= 0 and (match := re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", part)):
                position, count = position - int(match[2] or 1), int(match[1])
        if count:
            return variable, count
    return "", 1


def _launcher(variable: str) -> int:
    """Return the nearest ancestor that is not part of this rank, as a wrapper script would be."""
    pid = os.getppid()
    while f"\0{variable}=" in "\0" + _text(ROOT / f"proc/{pid}/environ"):
        parent = re.search(r"^PPid:\s*([1-9]\d*)", _text(ROOT / f"proc/{pid}/status"), re.M)
        if parent is None:
            break
        pid = int(parent[1])
    return pid


def _quotas() -> Iterator[float]:
    """Yield, in cores, the CPU quotas of the process's cgroup and of those above it."""
    for folder in _cgroups():
        version_1 = f"{_text(folder / 'cpu.cfs_quota_us')} {_text(folder / 'cpu.cfs_period_us')}"
        # No limit is 'max' in version 2 and -1 in version 1.
        if match := re.fullmatch(r"(\d+)\s+([1-9]\d*)\s*", _text(folder / "cpu.max") or version_1):
            yield int(match[1]) / int(match[2])


def _cgroups() -> Iterator[Path]:
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", _text(ROOT / "proc/self/mountinfo"), re.M
    )
    for controllers, path in re.findall(r"^\d+:([^:]*):(/.*)$", _text(ROOT / "proc/self/cgroup"), re.M):
        for top, place, kind, options in mounts:
            has_cpu = "cpu" in controllers.split(",") and "cpu" in options.split(",")
            if has_cpu if controllers else kind == "cgroup2":
                # A container may have only its own part of the tree mounted.
                own = PurePosixPath(path)
                below = own.relative_to(top) if own.is_relative_to(top) else PurePosixPath()
                yield from (ROOT / place.lstrip("/") / group for group in (below, *below.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
