"""What a `Trainer` does besides steps, as a traceback shows it."""

import functools
from collections.abc import Callable

from transformers import Trainer, TrainerCallback

from memguard_callbacks.causes import Cause, Scene
from memguard_callbacks.causes.activities import (
    NOT_THE_BATCH,
    Outputs,
    in_hook,
    loading,
    reading_data,
    saving,
)
from memguard_callbacks.causes.stack import Call

_KEEP_LESS = (
    "Keep less of each batch, with Trainer(preprocess_logits_for_metrics=lambda logits, labels:"
    " logits.argmax(-1)).",
    "Or keep no logits, and get only the loss, with prediction_loss_only=True.",
)
_SMALLER_FILE = "Leave out the optimizer's state with save_only_model=True."
_GATHERING = (
    "nested_concat",
    "get_arrays",
    "add",
    "to_cpu_and_numpy",
    "gather_for_metrics",
    "pad_across_processes",
)


def scene_of(trainer: Trainer, gathered: Callable[[], object]) -> Scene:
    """Describe a run whose evaluation has gathered what `gathered` returns."""

    def outputs() -> Outputs:
        return Outputs(gathered(), _KEEP_LESS)

    metrics = functools.partial(_metrics, trainer)
    activities = (_gathering, metrics, reading_data, saving(_SMALLER_FILE), loading(), _hook)
    return Scene(activities, outputs)


def _within_loop(calls: list[Call]) -> list[Call]:
    """List what the evaluation's loop has called, from the outermost."""
    loops = [at for at, call in enumerate(calls) if call.name == "evaluation_loop"]
    return calls[loops[-1] + 1 :] if loops else []


def _gathering(calls: list[Call], on_device: bool) -> Cause | None:
    names = {call.name for call in _within_loop(calls)}
    if "prediction_step" in names or names.isdisjoint(_GATHERING):
        return None
    sentence = (
        "It ran out while the trainer was gathering the logits of the whole evaluation set."
        f" {NOT_THE_BATCH}"
    )
    return Cause("outputs", sentence, _KEEP_LESS, names_the_holder=True)


def _metrics(trainer: Trainer, calls: list[Call], on_device: bool) -> Cause | None:
    code = getattr(trainer.compute_metrics, "__code__", None)
    if not any(call.frame.f_code is code for call in _within_loop(calls)):
        return None
    sentence = f"It ran out in compute_metrics, on the whole evaluation set. {NOT_THE_BATCH}"
    return Cause("metric", sentence, _KEEP_LESS, names_the_holder=True)


def _hook(calls: list[Call], on_device: bool) -> Cause | None:
    if any(call.name == "prediction_step" for call in calls):  # A callback may evaluate.
        return None
    hooks = (c for c in calls if c.name.startswith("on_") and c.package != "transformers")
    hook = next((call for call in hooks if isinstance(call.owner, TrainerCallback)), None)
    return in_hook(str(hook)) if hook else None
