"""Sees how Keras's own loop ends where no callback does: by an error of its own, or in the join
that follows `predict`'s last hook.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from memguard_callbacks.adapters.keras import predictions
from memguard_callbacks.causes.stack import Call, callers
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.run import Run


def is_keras_own(loop: FrameType) -> bool:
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
    """Make `predict` join its outputs in little memory, then call `then` with any error."""
    patches = ExitStack()

    def joining(name: str, is_last: bool, original: Function, *args: Any, **kwargs: Any) -> Any:
        if _calling_frame() is not loop:
            return original(*args, **kwargs)
        try:
            joined = original(*predictions.frugal(run, name, args), **kwargs)
        except BaseException as error:
            patches.close()
            then(error)
            raise
        if is_last:
            patches.close()
            then(None)
        return joined

    calls = _joining_calls(loop, run.backend)
    for call in calls:
        patches.enter_context(patch(*call, functools.partial(joining, call[1], call is calls[-1])))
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
