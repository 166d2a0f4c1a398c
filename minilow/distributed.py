"""Data-parallel training over MPI: wrap the optimiser, split the data sets, and start with `mpiexec`."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from minilow import cuda, random, serializers
from minilow.core.link import Link, persistent_names
from minilow.core.serializer import Serializer
from minilow.core.variable import Parameter
from minilow.cuda import Array
from minilow.datasets.views import Examples, Subset, check_dataset
from minilow.optimizers.group import Group, T
from minilow.optimizers.optimizer import GradientMethod, Wrapper
from minilow.utils.arguments import import_extra

__all__ = ["DataParallel", "scatter_dataset"]

_MOST_PER_MESSAGE = 2**30  # before MPI 4, and so in Open MPI, a message's count has 32 bits


class DataParallel(Wrapper):
    """Has `optimizer` follow the mean of all ranks' gradients, which go in one all-reduce per step.

    Every rank starts from rank 0's model, lazily shaped and data-initialised values included, and the models
    stay equal bit for bit. Floating-point persistent arrays, such as running statistics, are averaged with
    the gradients. Ranks draw different dropout noise, but the same numbers inside the optimiser. A trainer
    averages its metrics over the ranks, and writes and prints on rank 0 only. An uncaught exception on one
    rank ends the whole job.

    Args:
        optimizer: Any optimiser, set up or not.
        comm: An mpi4py communicator; by default, all processes.

    Attributes:
        comm: The communicator, whose `rank` tells a script which process it is.
    """

    def __init__(self, optimizer: GradientMethod, comm: Any = None) -> None:
        super().__init__("optimizer", optimizer)
        if isinstance(self.process_group, _Ranks):
            raise ValueError("optimizer is data-parallel already: wrap it once")
        self._comm = _communicator(comm)
        if self._comm.size > 1:
            self.process_group = _Ranks(self._comm)
            if self.target is not None:
                self.process_group.start(self.target)

    @property
    def comm(self) -> Any:
        return self._comm


def scatter_dataset(dataset: Any, comm: Any = None) -> Subset:
    """Return this rank's share of `dataset`: examples rank, rank + size, rank + 2·size...

    Every rank passes the same data set, or all but rank 0 pass None and are sent their share. Each example is
    in exactly one share. A repeating `SerialIterator` over a share that is one short takes one example twice
    in each epoch, so that epochs end together on all ranks.
    """
    comm = _communicator(comm)
    if dataset is not None:
        check_dataset(dataset)
    group = _Ranks(comm)
    lengths = group.gather("splitting a data set", None if dataset is None else len(dataset))
    total = lengths[0]
    if total is None or set(lengths) - {total, None}:
        raise ValueError(f"dataset must be rank 0's on every rank, or None there; the lengths are {lengths}")
    shares = [range(rank, total, comm.size) for rank in range(comm.size)]
    indices = shares[comm.rank]
    if None in lengths:
        parts = [[dataset[i] for i in share] for share in shares] if comm.rank == 0 else None
        dataset = _of_any_size(comm).scatter(parts)
        indices = range(len(dataset))
    return _Share(dataset, indices, len(shares[0]) - len(indices), group)


class _Share(Subset):
    """One rank's examples."""

    def __init__(self, dataset: Examples, indices: range, shortfall: int, group: Group) -> None:
        super().__init__(dataset, indices)
        self.epoch_shortfall = shortfall  # SerialIterator makes it up
        self.process_group = group  # Evaluator averages over it


def _communicator(comm: Any) -> Any:
    mpi = import_extra("mpi4py.MPI", "mpi", "data-parallel training")
    if comm is not None and not hasattr(comm, "Allreduce"):
        raise TypeError(f"comm must be an mpi4py communicator, got {type(comm).__name__}")
    comm = mpi.COMM_WORLD if comm is None else comm
    if comm.size > 1:
        _abort_on_uncaught_exception(mpi)
        atexit.register(_announce_exit, mpi, comm)
    return comm


def _of_any_size(comm: Any) -> Any:
    """Return `comm` with pickling collectives that take more than 2 GiB, at the price of more messages."""
    pkl5 = importlib.import_module("mpi4py.util.pkl5")
    return pkl5.Intracomm(comm) if isinstance(comm, sys.modules["mpi4py.MPI"].Intracomm) else comm


@functools.cache
def _abort_on_uncaught_exception(mpi: ModuleType) -> None:
    previous = sys.excepthook

    def hook(*details: Any) -> None:
        try:
            previous(*details)
            print(f"Rank {mpi.COMM_WORLD.rank} failed, which ends the job.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(0.2)  # mpiexec drops output that is still on its way
        finally:
            mpi.COMM_WORLD.Abort(1)

    sys.excepthook = hook


def _announce_exit(mpi: ModuleType, comm: Any) -> None:
    """Let ranks that still wait for this one fail, instead of hanging, after a `sys.exit` here."""
    if not mpi.Is_finalized() and comm != mpi.COMM_NULL:
        comm.allgather(("exiting", None))


class _Ranks(Group):
    """Processes that keep one model equal.

    Inside a step `minilow.random` follows a stream common to all ranks. Between steps each rank has a stream
    of its own, derived from the common one, which is therefore all that an optimiser has to save.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self.rank = comm.rank
        self.size = comm.size
        self._common = random.get_state()
        self._known: list[object] | None = None

    def gather(self, purpose: str, value: T) -> list[T]:
        small = len(pickle.dumps(value)) * self.size < _MOST_PER_MESSAGE
        purposes, boxes = zip(*self._comm.allgather((purpose, [value] if small else [])))
        for rank, other in enumerate(purposes):
            if other != purpose:
                raise RuntimeError(
                    f"rank {self.rank} is {purpose} while rank {rank} is {other}: "
                    "all ranks must take the same steps and have the same evaluators, logs and snapshots"
                )
        return [box[0] for box in boxes] if all(boxes) else _of_any_size(self._comm).allgather(value)

    def start(self, link: Link) -> None:
        self._known = None
        self._common = self.gather("setting up", random.get_state())[0]
        self._broadcast(link, [False] * self.size)
        random.set_state(self._common)
        # Lazy weights are drawn in the first forward pass, so for that one all stay on the common stream.
        if all(param.array is not None for param in link.params()):
            self._part_streams()

    def _part_streams(self) -> None:
        self._common = random.get_state()
        random.seed(random.next_key() * self.size + self.rank)

    @contextlib.contextmanager
    def step(self, link: Link) -> Iterator[None]:
        params = list(link.params())
        scales = [param.grad_loss_scale for param in params if param.grad is not None]
        mine = (_landmarks(link) != self._known, [param.grad is not None for param in params], scales[:1])
        changed, has_grads, all_scales = zip(*self.gather("updating", mine))
        if any(changed):  # a forward pass has made or initialised something, on some rank
            self._broadcast(link, changed)
            self._known = _landmarks(link)
        params = [param for param, *has in zip(params, *has_grads) if any(has)]
        for param in params:
            if param.grad is None:
                param.zerograd()
                param.grad_loss_scale = sum(all_scales, [])[0]
        statistics = [value for _, _, value in _persistents(link) if _is_averaged(value)]
        self._average([param.grad for param in params] + statistics)
        random.set_state(self._common)
        try:
            yield
        finally:
            self._part_streams()

    def _average(self, arrays: list[Array]) -> None:
        """Replace `arrays` by their means over the ranks, in one all-reduce on the host."""
        if not arrays:
            return
        mpi = sys.modules["mpi4py.MPI"]
        xp = cuda.get_array_module(*arrays)
        dtype = np.result_type(np.float32, *(array.dtype for array in arrays))
        device = max(map(cuda.device_of, arrays))
        flat = [cuda.to_device(device, array).reshape(-1).astype(dtype, copy=False) for array in arrays]
        buffer = cuda.to_cpu(xp.concatenate(flat))
        for start in range(0, buffer.size, _MOST_PER_MESSAGE):
            self._comm.Allreduce(mpi.IN_PLACE, buffer[start : start + _MOST_PER_MESSAGE])
        buffer /= self.size
        buffer = cuda.to_device(device, buffer)
        start = 0
        for array in arrays:
            cuda.assign(array, buffer[start : start + array.size].reshape(array.shape))
            start += array.size

    def _broadcast(self, link: Link, changed: Sequence[bool]) -> None:
        """Give every value of `link` that of one rank that has it: the lowest whose model `changed`, if any.

        After a change, the statistics that are about to be averaged stay each rank's own.
        """
        slots: list[tuple[str, Parameter | Link, str, Array]]
        slots = [(path, param, "array", param.array) for path, param in link.namedparams()]
        slots += [(f"{type(owner).__name__}.{name}", owner, name, v) for owner, name, v in _persistents(link)]
        layouts = self.gather("comparing models", [(label, _shape(value)) for label, _, _, value in slots])
        _check_layouts(layouts)
        comm = _of_any_size(self._comm)
        for (_, owner, name, value), *views in zip(slots, *layouts):
            holders = [rank for rank, (_, shape) in enumerate(views) if shape is not None]
            holders.sort(key=lambda rank: not changed[rank])
            if not holders:
                continue
            on_host = cuda.to_cpu(value) if cuda.is_array(value) else value
            agreed = comm.bcast(on_host if self.rank == holders[0] else None, root=holders[0])
            if not cuda.is_array(agreed):
                setattr(owner, name, agreed)
            elif not cuda.is_array(value):
                setattr(owner, name, cuda.to_device(owner.device, agreed))
            elif isinstance(owner, Parameter) or not (any(changed) and _is_averaged(value)):
                cuda.assign(value, agreed)

    def serialize(self, serializer: Serializer) -> None:
        self._common = serializer("random_state", self._common)
        if serializers.is_loading(serializer):
            random.set_state(self._common)
            self._part_streams()


def _persistents(link: Link) -> list[tuple[Link, str, Array]]:
    return [(each, name, getattr(each, name)) for each in link.links() for name in persistent_names(each)]


def _is_averaged(value: Array) -> bool:
    return cuda.is_array(value) and value.dtype.kind == "f"


def _shape(value: Array | float | None) -> tuple[int, ...] | None:
    return None if value is None else getattr(value, "shape", ())


def _landmarks(link: Link) -> list[object]:
    """Return what changes when a layer initialises itself: shapes, and persistent flags and numbers."""
    marks: list[object] = [_shape(param.array) for param in link.params()]
    for _, _, value in _persistents(link):
        if _is_averaged(value):
            marks.append(value.shape)
        else:
            marks.append(cuda.to_cpu(value).tobytes() if cuda.is_array(value) else value)
    return marks


def _check_layouts(layouts: list[list[tuple[str, tuple[int, ...] | None]]]) -> None:
    names = [[name for name, _ in layout] for layout in layouts]
    for rank, own in enumerate(names):
        if own != names[0]:
            raise ValueError(f"all ranks must build the same model: rank 0 has {names[0]}, rank {rank} {own}")
    for views in zip(*layouts):
        shapes = [shape for _, shape in views]
        if len(set(shapes) - {None}) > 1:
            raise ValueError(f"all ranks must build the same model: {views[0][0]} has the shapes {shapes}")
