"""Keeping a `DataLoader`'s workers from filling /dev/shm, through which they pass their batches.

The loader draws its indices and picks its workers as ever. Only the moment at which a worker hears
of a batch is put off, so the batches, their order and all random numbers stay the same.
"""

import functools
import math
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from multiprocessing.queues import Queue

import torch
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as LoaderIterator

from memguard_callbacks import nests
from memguard_callbacks.adapters.torch_shared.private_names import PRIVATE_NAMES
from memguard_callbacks.aliases import Batch, Nest
from memguard_callbacks.events import EventLog
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.probes.sampling import shared_memory
from memguard_callbacks.probes.tensors import buffers_of, size_of
from memguard_callbacks.sizes import GIB, format_size

_FEATURE = "the watch over loader workers"
# With less room, the first batches might fill it together, so one goes ahead to show its size.
_AMPLE_ROOM = 2 * GIB
# The batch in use, the one before it, and one that a trainer may have fetched ahead.
_HELD_BY_TRAINER = 3
# Later batches may be larger. Beyond this many times the need, they are not measured.
_SAFE_MULTIPLE = 4


class _Gate:
    """Holds back the tasks of one pass that are too far ahead.

    Attributes:
        room: The bytes of /dev/shm that this loader may take.
        batch_bytes: Those of its largest batch so far; 0 before the first.
        in_flight: How many batches it asks for ahead.
    """

    def __init__(self, iterator: LoaderIterator, loader: Nest, room: int, batch_bytes: int) -> None:
        self.loader, self.room, self.batch_bytes = loader, room, batch_bytes
        self.in_flight: int = loader.num_workers * loader.prefetch_factor
        self._iterator = weakref.ref(iterator)  # Its workers end when it is freed.
        self._queues: list[Queue[Nest]] = iterator._index_queues
        self._held: deque[tuple[Queue[Nest], Nest]] = deque()

    @property
    def capacity(self) -> float:
        """Return how many batches /dev/shm can hold in flight."""
        if not self.batch_bytes:
            return math.inf if self.room >= _AMPLE_ROOM else 0
        return max(self.room // self.batch_bytes - _HELD_BY_TRAINER, 0)

    @property
    def window(self) -> float:
        return max(self.capacity, 1)

    @property
    def is_safe(self) -> bool:
        return bool(self.batch_bytes) and self.capacity >= _SAFE_MULTIPLE * self.in_flight

    def close(self, iterator: LoaderIterator) -> None:
        iterator._index_queues = [_GatedQueue(queue, self._put) for queue in self._queues]

    def open(self, iterator: LoaderIterator) -> None:
        iterator._index_queues = self._queues
        while self._held and not iterator._shutdown:
            queue, task = self._held.popleft()
            queue.put(task)

    def let_through(self) -> None:
        """Send the tasks within the window, which begins with the batch that is awaited."""
        iterator = self._iterator()
        while (
            iterator is not None
            and self._held
            and self._held[0][1][0] < iterator._rcvd_idx + self.window
        ):
            queue, task = self._held.popleft()
            queue.put(task)

    def _put(self, queue: "Queue[Nest]", message: Nest) -> None:
        if type(message) is tuple:
            self._held.append((queue, message))
            self.let_through()
        else:  # It tells the worker to end, or to begin a pass.
            self._held = deque(held for held in self._held if held[0] is not queue)
            queue.put(message)


class _GatedQueue:
    """A worker's queue of tasks, whose `put` goes through a gate."""

    def __init__(self, queue: "Queue[Nest]", put: Callable[["Queue[Nest]", Nest], None]) -> None:
        self.put = functools.partial(put, queue)
        self.cancel_join_thread, self.close = queue.cancel_join_thread, queue.close


class Prefetching:
    """Follows the loaders whose workers start from now on.

    Args:
        cleanup: Ends that.
        feature: Like `Run.feature`.
    """

    def __init__(
        self,
        log: EventLog,
        cleanup: ExitStack,
        feature: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._log, self._feature = log, feature
        self._gates = weakref.WeakKeyDictionary[LoaderIterator, _Gate]()
        self._batch_bytes = weakref.WeakKeyDictionary[torch.utils.data.DataLoader, int]()
        with feature(_FEATURE):
            PRIVATE_NAMES.check("loader workers")
            for name, around in (("_reset", self._reset), ("_get_data", self._get_data)):
                cleanup.enter_context(patch(LoaderIterator, name, around, this_thread=True))
            cleanup.callback(self._open_all)

    def _reset(
        self,
        original: Function,
        iterator: LoaderIterator,
        loader: Nest,
        *args: Nest,
        **kwargs: Nest,
    ) -> None:
        """Begin a loader's pass, gating its workers' tasks unless /dev/shm is known to be ample.

        Persistent workers first get the tasks that the last pass held back.
        """
        with self._feature(_FEATURE):
            if earlier := self._gates.pop(iterator, None):
                earlier.open(iterator)
            # That of a protected model may be following it already.
            if type(iterator._index_queues[0]) is not _GatedQueue and (shm := shared_memory()):
                room = (shm.limit - shm.used) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
                room = max(room, earlier.room) if earlier else room
                gate = _Gate(iterator, loader, room, self._batch_bytes.get(loader, 0))
                if not gate.is_safe:
                    self._gates[iterator] = gate
                    gate.close(iterator)
        original(iterator, loader, *args, **kwargs)

    def _get_data(self, original: Function, iterator: LoaderIterator) -> tuple[object, Batch]:
        if (gate := self._gates.get(iterator)) is None:
            return original(iterator)
        gate.let_through()
        index, batch = original(iterator)
        with self._feature(_FEATURE):
            size = _shared_bytes(batch) if type(index) is int else 0
            if size > gate.batch_bytes:
                gate.batch_bytes = self._batch_bytes[gate.loader] = size
                self._warn_if_short(gate)
            if gate.is_safe:
                self._gates.pop(iterator).open(iterator)
        return index, batch

    def _warn_if_short(self, gate: _Gate) -> None:
        loader, size = gate.loader, gate.batch_bytes
        told = (event.details["in_flight"] for event in self._log.events if event.kind == "shm_low")
        if gate.capacity >= gate.in_flight or gate.in_flight in told:
            return
        workers = int(gate.capacity // loader.prefetch_factor)
        message = (
            f"/dev/shm has {format_size(gate.room)} free, and {loader.num_workers} loader workers"
            f" would fill it: they keep {gate.in_flight} batches of {format_size(size)} in flight,"
            f" beside those in use. The guard lets {gate.window} through at a time, which may slow"
            f" the loading but changes no batch. num_workers={workers} fits, or else enlarge it"
            " (docker's --shm-size)."
        )
        self._log.record(
            "shm_low",
            message,
            batch_bytes=size,
            in_flight=gate.in_flight,
            free_bytes=gate.room,
            num_workers=workers,
        )

    def _open_all(self) -> None:
        for iterator, gate in list(self._gates.items()):
            gate.open(iterator)
        self._gates.clear()


def _shared_bytes(batch: Batch) -> int:
    """Return a batch's bytes in /dev/shm: its tensors, since all else comes through a pipe."""
    leaves = [leaf for _, leaf in nests.leaves(batch)]
    leaves += (
        x for leaf in leaves[:] for _, x in nests.leaves(dict(getattr(leaf, "__dict__", {})))
    )
    return max(size_of(buffers_of(filter(torch.is_tensor, leaves))), 1)
