"""What a `Trainer` does besides steps, as a traceback shows it."""

from collections.abc import Callable

from transformers import Trainer, TrainerCallback

from memguard_callbacks.causes import Cause, Scene
from memguard_callbacks.causes.activities import NOT_THE_BATCH, in_data_or_checkpoint, in_hook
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

    def cause_in(calls: list[Call], on_device: bool) -> Cause | None:
        return (
            _after_evaluation_step(trainer, calls)
            or in_data_or_checkpoint(calls, on_device, [_SMALLER_FILE])
            or _hook(calls)
        )

    return Scene(cause_in, gathered, _KEEP_LESS)


def _after_evaluation_step(trainer: Trainer, calls: list[Call]) -> Cause | None:
    """Return the cause if an evaluation ran out of memory in gathering or scoring its logits."""
    loops = [at for at, call in enumerate(calls) if call.name == "evaluation_loop"]
    within = calls[loops[-1] + 1 :] if loops else []
    names = {call.name for call in within}
    if "prediction_step" not in names and names.intersection(_GATHERING):
        sentence = (
            "It ran out while the trainer was gathering the logits of the whole evaluation set."
            f" {NOT_THE_BATCH}"
        )
        return Cause("outputs", sentence, _KEEP_LESS, names_the_holder=True)
    code = getattr(trainer.compute_metrics, "__code__", None)
    if any(call.frame.f_code is code for call in within):
        sentence = f"It ran out in compute_metrics, on the whole evaluation set. {NOT_THE_BATCH}"
        return Cause("metric", sentence, _KEEP_LESS, names_the_holder=True)
    return None


def _hook(calls: list[Call]) -> Cause | None:
    if any(call.name == "prediction_step" for call in calls):  # A callback may evaluate.
        return None
    hooks = (c for c in calls if c.name.startswith("on_") and c.package != "transformers")
    hook = next((call for call in hooks if isinstance(call.owner, TrainerCallback)), None)
    return in_hook(str(hook)) if hook else None
