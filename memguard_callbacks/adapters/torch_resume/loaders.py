"""Follows a fit's `DataLoader`s, so that they can go on where they were without reading.

A worker's RNG state depends on all that it has loaded. So with `resume`, each worker leaves its
state in shared memory after each batch, and the worker that takes its place starts from that.
"""

import itertools
import multiprocessing
import pickle
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from memguard_callbacks.aliases import Batch
from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.rescue.attributes import Attributes
from memguard_callbacks.rescue.hyperparameters import Hyperparameters
from memguard_callbacks.rescue.identity import data_digest, digest
from memguard_callbacks.rescue.state import Generators, State
from memguard_callbacks.rescue.streams import Stream
from memguard_callbacks.run import Run

_STOCK = ("torch.", "accelerate.", "transformers.", "lightning", "pytorch_lightning.", "keras.")
_HEADER = struct.Struct("qq")
_SLOT_BYTES = 32 << 10


class Loaders:
    """The training loaders of one fit, and its other loaders whose workers persist.

    Args:
        place_of: Returns a training loader's place among them, and None for any other loader.
        window: How many batches a save may go back, as in gradient accumulation.

    Attributes:
        streams: Those of the training loaders, by their place.
        hyperparameters: Those of the data sets. Workers keep the values that they started with.
    """

    def __init__(
        self, run: Run, place_of: Callable[[DataLoader], int | None], window: int = 1
    ) -> None:
        self.streams: dict[int, Stream] = {}
        self.hyperparameters = Hyperparameters({})
        self._run, self._place_of, self._window = run, place_of, window
        self._followed: dict[object, _Followed] = {}
        self._expected: dict[object, State] = {}
        run.cleanup.callback(self._let_go)
        run.cleanup.enter_context(patch(DataLoader, "__iter__", self._iterate))

    @staticmethod
    def sampler_attributes(loader: DataLoader) -> Attributes:
        """Return the state of the user's own samplers, which may shuffle a list of theirs."""
        inner = getattr(loader.batch_sampler, "sampler", None)
        samplers = loader.sampler, loader.batch_sampler, inner
        own = (each for each in samplers if not type(each).__module__.startswith(_STOCK))
        return Attributes(own, keeps_all=True)

    def capture(self) -> dict[object, State]:
        """Return each loader's state, as of its stream's mark."""
        now = {key: followed.capture() for key, followed in self._followed.items()}
        return {**now, **self._expected}

    def expect(
        self, state: dict[object, State], training: Iterable[object], others: Iterable[object] = ()
    ) -> None:
        """Have each loader's next pass go on from `state`.

        Args:
            state: What `capture` has returned.
            training: The training loaders, in their places.
            others: Any others whose workers may have started.
        """
        self._expected = dict(state)
        for key, loader in (*enumerate(training), *((None, loader) for loader in others)):
            if isinstance(loader, DataLoader):
                known = self._key_of(loader, None) if key is None else key
                if known in state:
                    loader._iterator = None  # Workers that have started have another RNG state.
                    sampler = state[known].get("sampler", {})
                    self._follower(known, loader).attributes.restore(sampler)

    def _let_go(self) -> None:
        """Break the reference cycle with the fit: workers left to the GC take seconds to end."""
        self._followed, self.streams, self._place_of = {}, {}, lambda loader: None
        self.hyperparameters = Hyperparameters({})

    def _key_of(self, loader: DataLoader, place: int | None) -> object:
        """Return what names a loader in every run, or None if it need not be followed."""
        if place is not None:
            return place
        if loader.persistent_workers and self._run.settings.resume:
            return data_digest(loader.dataset), loader.batch_size
        return None

    def _follower(self, key: object, loader: DataLoader) -> "_Followed":
        if key not in self._followed or self._followed[key].loader is not loader:
            followed = self._followed[key] = _Followed(self._run, loader, self._window)
            if isinstance(key, int):
                self.streams[key] = followed.stream
        return self._followed[key]

    def _iterate(self, original: Function, loader: DataLoader) -> Iterator[Batch]:
        followed = None
        with self._run.feature("resuming the data's order"):
            if (key := self._key_of(loader, self._place_of(loader))) is not None:
                followed = self._follower(key, loader)
        if followed is None:
            return original(loader)
        saved = self._expected.pop(key, None)
        return followed.iterate(original, saved, isinstance(key, int), self.hyperparameters)


class _Followed:
    """One loader's position, with the state of its sampler and workers."""

    def __init__(self, run: Run, loader: DataLoader, window: int) -> None:
        self.loader = loader
        self.stream = Stream(run, Generators(loader))
        self.attributes = Loaders.sampler_attributes(loader)
        self._has_indices = not isinstance(loader.dataset, IterableDataset)
        is_ordered = self._has_indices and getattr(loader, "in_order", True)
        self._hears_workers = run.settings.resume and is_ordered and loader.num_workers > 0
        self._window = window
        self._indices: _Indices | None = None
        self._workers: _Workers | None = None
        self._tuned: State = {}
        """The hyperparameters that had changed when the workers took their copy of the data."""
        self._began: State = {}
        self._at_mark: State = {}

    def capture(self) -> State:
        if self.stream.is_past_the_mark():
            return self._at_mark
        now, count = self.stream.capture(), self.loader.num_workers
        state = {**self._began, "pass": now, "tuned": self._tuned}
        if now is None:
            state["sampler"] = self.attributes.capture()
        if self._indices:
            state["first_indices"] = self._indices.first
        if self._workers and self._indices:
            # Workers take batches in turn, so a pass goes on from the start of a round.
            start = now.done - now.done % count if now else self._indices.drawn
            if states := self._workers.states_after(self._indices, start):
                state.update(workers=states, start=start if now else 0)
        return state

    def iterate(
        self,
        original: Function,
        saved: State | None,
        trains: bool,
        hyperparameters: Hyperparameters,
    ) -> Iterator[Batch]:
        """Begin a pass over the loader, from where `saved` says if that is given."""
        loader, saved = self.loader, saved or {}
        self._at_mark = self.capture() if self.stream.mark.of else {}
        self.stream.expected = now = saved.get("pass")
        if now:
            self.attributes.restore(saved.get("sampler", {}))
        if loader.persistent_workers and "created" in saved and (saved["is_reused"] or not now):
            with self.stream.generators.set_to(saved["created"]):
                self._create(original, saved, hyperparameters, is_idle=True)
        is_reused = getattr(loader, "_iterator", None) is not None
        created = self._began.get("created") if is_reused else None
        self._began = {
            "created": saved.get("created") or created or self.stream.generators.capture(False),
            "is_reused": is_reused,
            "sampler": self.attributes.capture(),
        }
        start = saved.get("start", 0) if loader.num_workers else now.done if now else 0

        def begin() -> Iterator[Batch]:
            if not is_reused:  # The workers of a new pass are seeded anew.
                return self._create(original, saved if now else {}, hyperparameters, start)
            if self._indices:
                self._indices.prepare(start, saved.get("first_indices") if now else None)
            return original(loader)

        def skip(batches: Iterator[Batch], done: int) -> int:
            assert self._indices
            if self._indices.catch_up():
                return start
            self.stream.report_new_order()
            return 0

        if not trains:
            return begin()
        can_skip = self._has_indices and (self._indices or not is_reused)
        return self.stream.follow(begin, skip if can_skip else None)

    def _create(
        self,
        original: Function,
        saved: State,
        hyperparameters: Hyperparameters,
        start: int = 0,
        is_idle: bool = False,
    ) -> Iterator[Batch]:
        """Make the loader's iterator, which keeps the sampler and functions that it has then."""
        loader = self.loader
        with ExitStack() as stack:
            if self._has_indices:
                name = "sampler" if loader.batch_sampler is None else "batch_sampler"
                self._indices = _Indices(getattr(loader, name), loader.num_workers)
                self._indices.is_idle = is_idle
                first = saved.get("first_indices") if saved.get("pass") else None
                self._indices.prepare(start, first)
                stack.enter_context(replaced(loader, name, self._indices))
                stack.callback(setattr, self._indices, "is_idle", False)
            if loader.num_workers and "tuned" in saved:
                self._tuned = saved["tuned"]
                stack.enter_context(hyperparameters.set_to(self._tuned))
            elif loader.num_workers:
                with log_errors("noting the data's hyperparameters"):
                    self._tuned = hyperparameters.capture()
            if self._hears_workers:
                self._workers = workers = _Workers(loader, self._window, saved.get("workers"))
                stack.enter_context(replaced(loader, "collate_fn", workers.collate))
                stack.enter_context(replaced(loader, "worker_init_fn", workers.start))
            return original(loader)


class _Indices:
    """Stands in for a loader's sampler, to skip its first batches and count the others.

    Attributes:
        drawn: The batches of this pass that have been handed out or skipped.
        first: A digest of the first of them.
        is_idle: Hand out nothing, for workers that start only to be reused.
    """

    def __init__(self, sampler: Iterable[object], workers: int) -> None:
        self.drawn = self._start = 0
        self.first: str | None = None
        self.is_idle = self._has_caught_up = False
        self._sampler = sampler
        self._expected: str | None = None
        self._source: Iterator[object] = iter(())
        self._loaded = [0] * workers

    def __len__(self) -> int:
        return len(self._sampler)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[object]:
        self._source = iter(()) if self.is_idle else iter(self._sampler)
        self._has_caught_up = False
        return self._hand_out()

    def prepare(self, start: int, expected: str | None) -> None:
        """Have the next pass begin at `start`, if its first batch has the `expected` digest."""
        self._loaded = [self.loaded_by(w, self.drawn) for w in range(len(self._loaded))]
        self.drawn, self._start, self._expected = 0, start, expected

    def loaded_by(self, worker: int, batches: int) -> int:
        """Return a worker's total of loaded batches, once this pass has reached `batches`."""
        return self._loaded[worker] + len(range(self._start + worker, batches, len(self._loaded)))

    def catch_up(self) -> bool:
        """Skip the sampler to the pass's start, and return whether its order is as expected."""
        if not self._has_caught_up:
            self._has_caught_up = True
            head = list(itertools.islice(self._source, 1))
            self.first, self._source = digest(head), itertools.chain(head, self._source)
            self._start *= self._expected in (None, self.first)
            deque(itertools.islice(self._source, self._start), maxlen=0)
            self.drawn = self._start
        return self._expected in (None, self.first)

    def _hand_out(self) -> Iterator[object]:
        self.catch_up()
        for indices in self._source:
            self.drawn += 1
            yield indices


class _Workers:
    """Carries the workers' RNG states. `start` and `collate` run in a worker."""

    def __init__(self, loader: DataLoader, window: int, states: list[bytes] | None) -> None:
        count = loader.num_workers
        self._start, self._collate = loader.worker_init_fn, loader.collate_fn
        self._first_states = states or [b""] * count
        self._slots = loader.prefetch_factor + window // count + 4
        self._shared = multiprocessing.RawArray("c", count * self._slots * _SLOT_BYTES)
        self._worker = self._loaded = 0
        self._generators: Generators | None = None

    def start(self, worker: int) -> None:
        if self._start:
            self._start(worker)
        self._worker, self._generators = worker, self._find_generators()
        if self._first_states[worker]:
            self._generators.restore(pickle.loads(self._first_states[worker]))

    def collate(self, samples: Any) -> Batch:
        batch = self._collate(samples)
        self._loaded += 1
        with suppress(Exception):  # Without a state, a resumed pass is read from its start.
            if self._loaded == 1 and len(self._find_generators()) != len(self._generators or ()):
                self._generators = None  # One is made on first use, and can't be set before.
            if self._generators is not None:
                state = pickle.dumps(self._generators.capture(with_devices=False))
                slot = self._slot(self._worker, self._loaded)
                slot[_HEADER.size : _HEADER.size + len(state)] = state
                _HEADER.pack_into(slot, 0, self._loaded, len(state))
        return batch

    def states_after(self, indices: _Indices, batches: int) -> list[bytes] | None:
        """Return each worker's RNG state after `batches` of this pass, or None if one is lost.

        An empty state means that the worker is still as it was seeded.
        """
        states = list(self._first_states)
        for worker in range(len(states)):
            if loaded := indices.loaded_by(worker, batches):
                slot = self._slot(worker, loaded)
                number, size = _HEADER.unpack_from(slot)
                if number != loaded:
                    return None
                states[worker] = bytes(slot[_HEADER.size : _HEADER.size + size])
        return states

    def _find_generators(self) -> Generators:
        return Generators(get_worker_info().dataset, self._collate)

    def _slot(self, worker: int, loaded: int) -> memoryview:
        offset = (worker * self._slots + loaded % self._slots) * _SLOT_BYTES
        return memoryview(self._shared).cast("B")[offset : offset + _SLOT_BYTES]
