"""What Keras 3 and tf-keras do besides steps, as a traceback shows it."""

import itertools
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from memguard_callbacks import nests
from memguard_callbacks.aliases import Output
from memguard_callbacks.causes import Cause, Scene
from memguard_callbacks.causes.activities import NOT_THE_BATCH, in_data_or_checkpoint, in_hook
from memguard_callbacks.causes.stack import Call, callers
from memguard_callbacks.frameworks.keras import loaded_libraries
from memguard_callbacks.probes.holdings import bytes_in
from memguard_callbacks.sizes import MIB, format_size

_PREDICT_IN_SLICES = (
    "Predict slice by slice, and reduce each slice's outputs or write them to disk before the"
    " next: model.predict(x[start : start + 1000]).",
    "Or have the model return less, such as the argmax and not every score.",
)
_WEIGHTS_ONLY = (
    'Save with ModelCheckpoint("name.weights.h5", save_weights_only=True): a .keras file is put'
    " together in memory first."
)
_JOINS = ("map_structure", "sync_to_numpy")
_MANY_OUTPUTS = 16 * MIB
_RUNS_A_MODEL = ("__call__", "call", "predict_on_batch", "test_on_batch")


def scene_of(loop: FrameType | None) -> Scene:
    """Describe a Keras run. `loop` is the frame of its `fit`, `evaluate` or `predict`."""
    return Scene(_cause_in, lambda: _gathered(Call(loop)) if loop else None, _PREDICT_IN_SLICES)


def _cause_in(calls: list[Call], on_device: bool) -> Cause | None:
    if _has_failed_step(calls):
        return None
    is_archive = any(_is_keras(c, "save_model") and c.module.endswith("saving_lib") for c in calls)
    return (
        _joining(calls)
        or _metric(calls)
        or in_data_or_checkpoint(calls, on_device, [_WEIGHTS_ONLY] if is_archive else [])
        or _hook(calls)
    )


def _is_keras(call: Call, *names: str) -> bool:
    return call.name in names and call.package in ("keras", "tf_keras")


def _is_a(value: object, kind: Callable[[ModuleType], type]) -> bool:
    return isinstance(value, tuple(map(kind, loaded_libraries())))


def _gathered(call: Call) -> Output:
    return call.local("outputs") if _is_keras(call, "predict") else None


def _has_failed_step(calls: list[Call]) -> bool:
    """Return whether a step has failed unseen in this run's loops, and not in a callback's."""
    within = itertools.takewhile(lambda call: call.is_ours or call.package == "keras", calls)
    return any(map(_holds_a_failure, [*map(Call, callers(calls[0].frame)), *within]))


def _holds_a_failure(call: Call) -> bool:
    """Return whether a loop holds the result of a failed step, which JAX raises only when read."""
    if not _is_keras(call, "fit", "evaluate", "predict"):
        return False
    try:
        for _, array in nests.leaves([call.local("logs"), _gathered(call)]):
            if hasattr(array, "block_until_ready") and not array.is_deleted():
                array.block_until_ready()
    except Exception:
        return True
    return False


def _joining(calls: list[Call]) -> Cause | None:
    """Return the cause if `predict` ran out of memory while concatenating its outputs."""
    # The guard catches the error of its own run's join below `predict`.
    caller = next(call for call in map(Call, callers(calls[0].frame)) if not call.is_ours)
    for call, callee in itertools.pairwise(call for call in (caller, *calls) if not call.is_ours):
        is_join = _is_keras(call, "predict") and callee.name.startswith(_JOINS)
        if is_join and not _holds_a_failure(call):
            size = format_size(bytes_in(_gathered(call)))
            sentence = (
                f"Every batch fitted, and then `predict` ran out joining their outputs ({size}),"
                f" which takes a second copy of them. {NOT_THE_BATCH}"
            )
            return Cause("outputs", sentence, _PREDICT_IN_SLICES, names_the_holder=True)
    return None


def _metric(calls: list[Call]) -> Cause | None:
    for call in reversed(calls):  # The outer ones are Keras's containers of metrics.
        metric: Any = call.owner if call.name == "result" else None
        if _is_keras(call, "get_metrics_result"):  # In tf-keras, AutoGraph drops `result`'s frame.
            metric = call.local("metric")
        if _is_a(metric, lambda keras: keras.metrics.Metric):
            kind = type(metric).__name__
            sentence = f"It ran out in `result` of the metric `{metric.name}` ({kind})."
            remedy = (
                "Give the metric a small state of fixed size, such as sums or a histogram, as"
                " keras.metrics.AUC has."
            )
            return Cause("metric", f"{sentence} {NOT_THE_BATCH}", (remedy,))
    return None


def _hook(calls: list[Call]) -> Cause | None:
    calls = [call for call in calls if not call.is_ours]
    for at, (call, hook) in enumerate(itertools.pairwise(calls)):
        is_listed = _is_a(call.owner, lambda keras: keras.callbacks.CallbackList)
        is_callback = _is_a(hook.owner, lambda keras: keras.callbacks.Callback)
        is_users = hook.package not in ("keras", "tf_keras", "tensorflow")
        if is_listed and hook.owner is not call.owner and (is_callback or is_users):
            return _running_model(str(hook), calls[at + 1 :]) or in_hook(str(hook))
    return None


def _running_model(hook: str, calls: list[Call]) -> Cause | None:
    for call in calls:
        if _is_keras(call, "predict", "evaluate"):
            return _inner_run(hook, call)
        if call.name in _RUNS_A_MODEL and _is_a(call.owner, lambda keras: keras.Model):
            sentence = f"It ran out where `{hook}` runs the model itself, outside any step."
            remedy = "Run it in batches: model.predict(x, batch_size=32)."
            return Cause("model_call", sentence, (remedy,))
    return None


def _inner_run(hook: str, call: Call) -> Cause:
    sentence = f"It ran out in the `{call.name}` that `{hook}` calls."
    if (size := bytes_in(_gathered(call))) >= _MANY_OUTPUTS:
        sentence += f" The outputs that it has gathered take {format_size(size)}."
        remedies = (*_PREDICT_IN_SLICES, "If one batch is most of that, use a smaller batch_size.")
        return Cause("model_call", sentence, remedies, names_the_holder=True)
    smaller = "Give that call a smaller batch_size."
    if _is_covered(call):
        return Cause("model_call", sentence, (smaller,))
    sentence += " That call is unguarded, since it is not of the model that is being fitted."
    return Cause("model_call", sentence, ("Guard that model too: guard.protect(model).", smaller))


def _is_covered(call: Call) -> bool:
    attributes = getattr(call.local("callbacks"), "__dict__", {})
    return "_memguard" in attributes or "_memguard_covered" in attributes
