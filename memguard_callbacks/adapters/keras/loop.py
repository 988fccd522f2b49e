"""Follows Keras's own loop where no callback does: out by an error, or through `predict`'s join.

Keras's way of joining would need the predictions' memory twice.
"""

import functools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any

import numpy as np

from memguard_callbacks.aliases import Array, Nest
from memguard_callbacks.causes.stack import Call, callers
from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.probes.heap import trim_heap
from memguard_callbacks.probes.host import available
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB, format_size

_TRIM_BYTES = 32 * MIB


def is_keras_own(loop: FrameType) -> bool:
    """Return whether a frame is that of Keras's own `fit`, `evaluate` or `predict`."""
    call = Call(loop)
    return call.package in ("keras", "tf_keras") and call.name in ("fit", "evaluate", "predict")


def watch_for_errors(run: Run, loop: FrameType) -> None:
    """Close the run when an error leaves Keras's loop, as seen by its traceback filter."""
    utils = sys.modules[f"{Call(loop).package}.src.utils.traceback_utils"]
    handler = loop.f_back

    def tidying(original: Function, *args: Any) -> Any:
        if _calling_frame() is handler:
            run.close(sys.exc_info()[1])
        return original(*args)

    run.cleanup.enter_context(patch(utils, "_process_traceback_frames", tidying))


def follow_join(run: Run, loop: FrameType, then: Callable[[BaseException | None], object]) -> None:
    """Make `predict` join its outputs in little memory, which it does after its last hook.

    Args:
        run: The prediction, or the fit within which it runs.
        loop: The frame of Keras's `predict`.
        then: Is called after the join, with its error if it has failed.
    """
    patches, calls = ExitStack(), _joining_calls(loop, run.backend)

    def joining(name: str, original: Function, *args: Any, **kwargs: Any) -> Nest:
        if _calling_frame() is not loop:
            return original(*args, **kwargs)
        if name == "map_structure_up_to":
            args = args[0], functools.partial(_joined, run, args[1]), *args[2:]
        elif name == "map_structure":
            args = functools.partial(_as_numpy, run.backend, args[0]), *args[1:]
        try:
            joined = original(*args, **kwargs)
        except BaseException as error:
            patches.close()
            then(error)
            raise
        if name == calls[-1][1]:
            patches.close()
            then(None)
        return joined

    for owner, name in calls:
        patches.enter_context(patch(owner, name, functools.partial(joining, name)))
    run.cleanup.enter_context(patches)


def _joining_calls(loop: FrameType, backend: str) -> list[tuple[object, str]]:
    """List what `predict` calls after its last hook, in order."""
    names = loop.f_globals
    if Call(loop).package == "tf_keras":
        nest = names["tf"].__internal__.nest
        return [(nest, "map_structure_up_to"), (names["tf_utils"], "sync_to_numpy_or_python_type")]
    join, to_numpy = (names["tree"], "map_structure_up_to"), (names["tree"], "map_structure")
    return [join, to_numpy] if backend == "tensorflow" else [to_numpy, join]


def _calling_frame() -> FrameType | None:
    return next((frame for frame in callers(sys._getframe()) if not Call(frame).is_ours), None)


def _as_numpy(backend: str, to_numpy: Function, array: Array) -> Array:
    """Convert to NumPy without a copy where possible.

    TensorFlow converts after the join, and torch before it.
    """
    if backend == "torch":
        with suppress(TypeError, RuntimeError, AttributeError):  # NumPy can't share its memory.
            return array.numpy()
    return array if isinstance(array, np.ndarray) else to_numpy(array)


def _joined(run: Run, concatenate: Function, batches: list[Array]) -> Array:
    size = 0
    with log_errors("measuring the predictions"):
        size = _size_if_too_large(run, batches)
    if not size:
        return concatenate(batches)
    shape = sum(batch.shape[0] for batch in batches), *batches[0].shape[1:]
    dtype = np.asarray(batches[0][:0]).dtype
    try:
        joined = np.empty(shape, dtype)  # Its pages take memory only as they are filled.
    except MemoryError:  # A limit counts them all the same.
        if shutil.disk_usage(tempfile.gettempdir()).free < size:
            raise
        joined = _through_a_file(batches, shape, dtype)
        message = f"{format_size(size)} of predictions didn't fit twice, so a file joined them."
        run.record_once("join", "offload", message, phase="prediction", resource="host_memory")
        return joined
    start = 0
    for batch in _emptying(batches):
        joined[start : (start := start + len(batch))] = batch
    return joined


def _size_if_too_large(run: Run, batches: list[Array]) -> int:
    """Return the joined bytes if Keras's copies would not fit, or else 0."""
    first = batches[0]
    if not hasattr(first, "__array__") or hasattr(first, "row_splits") or not len(first.shape):
        return 0
    if len({(tuple(batch.shape[1:]), batch.dtype) for batch in batches}) > 1:
        return 0
    rows = sum(batch.shape[0] for batch in batches)
    if (
        rows * np.prod(tuple(first.shape[1:])) < MIB
        or (row := np.asarray(first[:1])).dtype == object
    ):
        return 0
    rooms = [available(), HostLimit(run.settings.host_limit).headroom()]
    rooms += (d.limit - d.used for d in device_memory(run.backend) if d.limit)
    # On TensorFlow and JAX, the way to NumPy is one more copy.
    return rows * row.nbytes if 3 * rows * row.nbytes > min(rooms) else 0


def _emptying(batches: list[Array]) -> Iterator[np.ndarray]:
    """Yield the batches and drop them from the list, the only place where Keras holds them."""
    batches.reverse()
    freed = 0
    while batches:
        yield (batch := np.asarray(batches.pop()))
        if (freed := freed + batch.nbytes) > _TRIM_BYTES or not batches:
            freed = 0
            trim_heap()


def _through_a_file(batches: list[Array], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        for batch in _emptying(batches):
            file.write(np.ascontiguousarray(batch).reshape(-1).view(np.uint8).data)
        del batch
        file.seek(0)
        try:
            return np.fromfile(file, dtype).reshape(shape)
        except MemoryError:  # The freed memory is in holes of the heap. No limit counts a file's.
            return np.asarray(np.memmap(file, dtype, "r+", shape=shape))
