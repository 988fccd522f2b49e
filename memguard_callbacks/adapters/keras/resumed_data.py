"""Follows the data of a Keras 3 `fit`, so that a new process can take it up at the same batch."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from memguard_callbacks.frameworks import loaded
from memguard_callbacks.patching import Function, patch, replaced
from memguard_callbacks.rescue.attributes import Attributes
from memguard_callbacks.rescue.state import Generators, State
from memguard_callbacks.rescue.streams import Pass, Stream
from memguard_callbacks.run import Run

if TYPE_CHECKING:
    from keras.src.trainers.epoch_iterator import EpochIterator
    from tensorflow.data import Dataset

    from memguard_callbacks.adapters.torch_resume.loaders import Loaders

_COUNTERS = ("_steps_seen", "_num_batches")
_PY_DATASETS = ("_finite_generator", "_infinite_generator")
_QUEUES = ("_finite_enqueuer_generator", "_infinite_enqueuer_generator")


class KerasData:
    """The passes over a fit's data. With `steps_per_epoch`, one pass may span several epochs.

    Attributes:
        is_reproducible: False for a `tf.data` pipeline that is shuffled without a seed.
    """

    def __init__(self, run: Run, data: EpochIterator, given: object) -> None:
        self._run, self._data, self._adapter = run, data, data.data_adapter
        self._stream = Stream(run, Generators(given), has_own_thread=run.backend == "tensorflow")
        self._loaders: Loaders | None = None
        self._loader: object = None
        self._pipeline: _Pipeline | None = None
        self._pipeline_rng: State | None = None
        self._passes: list[int] = []
        """The batches that each pass has given to the steps."""
        self._epoch_of_pass = 0
        self._expected: tuple[Pass | None, int] | None = None
        own = getattr(self._adapter, "py_dataset", None)
        self._attributes = Attributes([own] if own is not None else [])
        self._follow_source(given)
        self.is_reproducible = not self._pipeline or self._pipeline.is_reproducible
        run.cleanup.enter_context(patch(data, "_get_iterator", self._new_pass))

    def note_position(self, batches: int) -> None:
        """Note how many batches of this pass have been trained on."""
        if self._passes:
            self._passes[-1] = batches
        if not batches:
            self._epoch_of_pass = getattr(self._adapter, "_epoch", 0)
        for stream in self._streams():
            stream.note_position(batches)

    def capture(self) -> State:
        return {
            "counters": {name: getattr(self._data, name) for name in _COUNTERS},
            "epochs": (self._epoch_of_pass, getattr(self._adapter, "_epoch", 0)),
            "is_open": self._data._current_iterator is not None,
            "passes": list(self._passes),
            "attributes": self._attributes.capture(),
            "pass": self._stream.capture(),
            "loaders": self._loaders.capture() if self._loaders else {},
            "pipeline": self._pipeline and self._pipeline.rng,
        }

    def restore(self, state: State, begin_epoch: Callable[[], object] | None) -> None:
        """Bring the data to where it was.

        Args:
            begin_epoch: Has Keras begin the epoch and make its iterator, unless it was over.
        """
        data, (*earlier, done) = self._data, state["passes"] or [0]
        is_needed = begin_epoch or (state["is_open"] and data.steps_per_epoch)
        self._set_epoch(state["epochs"][1])
        data._num_batches = state["counters"]["_num_batches"]
        if self._pipeline:
            # A pass that is over still counts among those that move the shuffle on.
            self._pipeline.repeat(earlier if is_needed else state["passes"], data._get_iterator)
            self._pipeline.to_skip = done if is_needed and self.is_reproducible else 0
            self._pipeline_rng = state["pipeline"]
        if self._loaders:
            loaders = state["loaders"]
            if not is_needed and 0 in loaders:
                loaders = {**loaders, 0: {**loaders[0], "pass": None}}
            self._loaders.expect(loaders, [self._loader])
        self._passes, data._current_iterator = earlier if is_needed else state["passes"], None
        if is_needed:
            self._expected = state["pass"], state["epochs"][0]
            self._set_epoch(state["epochs"][not (done and self._loaders)])
            if begin_epoch:
                begin_epoch()
            else:
                data._current_iterator = iter(data._get_iterator())
            self._set_epoch(state["epochs"][1])
            self._passes[-1] = done
        self._attributes.restore(state["attributes"])
        data._steps_seen = state["counters"]["_steps_seen"]
        if is_needed and data._num_batches and done >= data._num_batches:
            # A pass skips its batches when it is first read, and no step is left to read this one.
            next(data._current_iterator, None)

    def position_of_0_3_0(self, epochs_done: int, batch: int) -> State:
        """Build the data's state for a checkpoint of format 1, which has only a batch count."""
        data = self._data
        done = batch + epochs_done * (data.steps_per_epoch or 0)
        done %= data._num_batches if data.steps_per_epoch and data._num_batches else done + 1
        state = self.capture()
        state["counters"]["_steps_seen"] = done + data.steps_per_execution
        epoch = state["epochs"][1] + epochs_done
        state.update(passes=[done], loaders={0: {"pass": Pass(done)}}, epochs=(epoch, epoch))
        return {**state, "pass": Pass(done)}

    def after_restoring_generators(self) -> None:
        """Rewind Python's and NumPy's RNG to the pass's start, for a pipeline that calls Python."""
        if self._pipeline and (rng := self._pipeline_rng):
            self._pipeline.rng = rng
            Generators().restore({name: rng[name] for name in ("python", "numpy")})

    def stop(self) -> None:
        """End the workers of a `PyDataset`, which `fit` leaves running in a halted epoch."""
        if enqueuer := getattr(self._adapter, "enqueuer", None):
            enqueuer.stop()

    def _new_pass(self, original: Function) -> Any:
        self._passes.append(0)
        for stream in self._streams():
            stream.forget()
        if self._expected:
            (self._stream.expected, self._epoch_of_pass), self._expected = self._expected, None
        return self._pipeline.open(original) if self._pipeline else original()

    def _streams(self) -> list[Stream]:
        return list(self._loaders.streams.values()) if self._loaders else [self._stream]

    def _set_epoch(self, epoch: int) -> None:
        if hasattr(self._adapter, "_epoch"):  # Newer releases shuffle by it.
            self._adapter._epoch = epoch

    # Each kind of source

    def _follow_source(self, given: object) -> None:
        adapter, enter, backend = self._adapter, self._run.cleanup.enter_context, self._run.backend
        kind = type(adapter).__name__
        if kind == "PyDatasetAdapter":
            for name in _PY_DATASETS:
                enter(patch(adapter, name, self._follow_py_dataset))
            for name in _QUEUES:
                enter(patch(adapter, name, self._follow_unchecked))
        elif kind == "GeneratorDataAdapter":
            enter(patch(adapter, "generator", self._follow))
        elif kind == "TorchDataLoaderAdapter" or (kind, backend) == ("ArrayDataAdapter", "torch"):
            from memguard_callbacks.adapters.torch_resume.loaders import Loaders

            self._loader = given
            self._loaders = Loaders(self._run, lambda loader: 0 if loader is self._loader else None)
            enter(patch(adapter, "get_torch_dataloader", self._note_loader))
        elif backend == "tensorflow":
            self._pipeline = _Pipeline(self._run, self._data, "_distributed_dataset")
        elif kind == "TFDatasetAdapter":
            self._pipeline = _Pipeline(self._run, adapter, "_dataset")
        elif kind == "ArrayDataAdapter":
            enter(patch(adapter, "_get_iterator", self._follow_arrays))
        else:
            name = "get_jax_iterator" if backend == "jax" else f"get_{backend}_dataloader"
            enter(patch(adapter, name, self._follow))

    def _note_loader(self, original: Function) -> object:
        self._loader = original()
        return self._loader

    def _follow(self, original: Function, *args: Any, **options: Any) -> Iterator[object]:
        yield from self._stream.follow(lambda: iter(original(*args, **options)))

    def _follow_unchecked(self, original: Function) -> Iterator[object]:
        yield from self._stream.follow(original, is_checked=False)

    def _follow_py_dataset(self, original: Function) -> Iterator[object]:
        blank = _Blank(self._adapter.py_dataset.num_batches)
        skip = functools.partial(self._skip, replaced(self._adapter, "py_dataset", blank))
        yield from self._stream.follow(original, skip)

    def _follow_arrays(
        self, original: Function, take: Function, arrays: object
    ) -> Iterator[object]:
        taker = SimpleNamespace(take=take)
        skip = functools.partial(self._skip, replaced(taker, "take", lambda *_, **__: None))
        yield from self._stream.follow(
            lambda: original(lambda *args, **options: taker.take(*args, **options), arrays), skip
        )

    def _skip(self, not_reading: replaced, batches: Iterator[object], count: int) -> int:
        with not_reading, replaced(self._adapter, "_epoch", self._epoch_of_pass):
            deque(itertools.islice(batches, count), maxlen=0)
        return count


class _Blank:
    """Stands in for a `PyDataset` whose batches are being skipped."""

    def __init__(self, num_batches: int | None) -> None:
        self.num_batches = num_batches

    def __getitem__(self, index: int) -> dict[str, object]:
        return {}


class _Pipeline:
    """A `tf.data` pipeline. Its random state is out of reach, so earlier passes are made again.

    Attributes:
        rng: Python's and NumPy's RNG state as this pass began, if the pipeline calls Python.
        to_skip: The batches that the next pass is to leave out.
    """

    def __init__(self, run: Run, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        dataset = getattr(owner, name)
        stages = list(_stages(getattr(dataset, "_original_dataset", dataset)))
        graphs = (f.function.graph for stage in stages for f in stage._functions())
        operations = {name for graph in graphs for name in _stateful_operations(graph)}
        has_seed = loaded("tensorflow.python.eager.context").global_seed() is not None
        seeds = [(s._seed, s._seed2) for s in stages if "Shuffle" in type(s).__name__]
        self.is_reproducible = all(any(map(int, pair)) for pair in seeds) and (
            has_seed or not any("Shuffle" in name for name in operations)
        )
        self._calls_python = any("PyFunc" in name for name in operations)
        # A shuffle moves on when a pass begins. These move on with each element, or keep a pass.
        self._has_state = any("Cache" in type(stage).__name__ for stage in stages) or any(
            "Random" in name or "Assign" in name for name in operations
        )
        self.rng: State | None = None
        self.to_skip = 0
        self._skipping = run.cleanup.enter_context(ExitStack())

    def repeat(self, passes: list[int], get_iterator: Callable[[], Any]) -> None:
        """Make earlier passes again, as far as is needed to move the random state on."""
        for count in passes if self.is_reproducible else ():
            count = count + bool(count) if self._has_state else min(count, 1)
            deque(itertools.islice(get_iterator(), count), maxlen=0)

    def open(self, get_iterator: Function) -> Any:
        """Begin a pass, and return its iterator."""
        self._skipping.close()
        self.rng = Generators().capture(with_devices=False) if self._calls_python else None
        count, self.to_skip = self.to_skip, 0
        dataset = getattr(self._owner, self._name)
        if count and hasattr(dataset, "skip"):
            rest = _without_first(dataset, count)
            self._skipping.enter_context(replaced(self._owner, self._name, rest))
        elif count:  # It is distributed.
            batches = iter(get_iterator())
            deque(itertools.islice(batches, count), maxlen=0)
            return batches
        return get_iterator()


def _without_first(dataset: Dataset, count: int) -> Dataset:
    """Return `dataset` without its first `count` elements, skipped before they are loaded.

    The skip goes as early in the pipeline as still gives the same elements.
    """
    kind, source = type(dataset).__name__.lstrip("_"), getattr(dataset, "_input_dataset", None)
    if kind == "PrefetchDataset":
        return _without_first(source, count).prefetch(int(dataset._buffer_size))
    if kind == "OptionsDataset":
        return _without_first(source, count).with_options(dataset.options())
    if kind in ("BatchDataset", "ParallelBatchDataset"):
        size = dataset._batch_size
        return _without_first(source, count * int(size)).batch(size, dataset._drop_remainder)
    if kind in ("MapDataset", "ParallelMapDataset"):
        mapping = dataset._map_func
        if not _stateful_operations(mapping.function.graph):
            calls = getattr(dataset, "_num_parallel_calls", None)
            return _without_first(source, count).map(mapping._func, calls)
    return dataset.skip(count)


def _stages(dataset: Dataset) -> Iterator[Dataset]:
    if hasattr(dataset, "_inputs"):
        yield dataset
        for earlier in dataset._inputs():
            yield from _stages(earlier)


def _stateful_operations(graph: Any) -> list[str]:
    return [op.type for op in graph.get_operations() if op.op_def.is_stateful]
