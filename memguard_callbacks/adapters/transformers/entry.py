"""Getting around a `Trainer`'s calls.

Its callbacks are given no trainer, and hear neither of an error nor of an evaluation's start. So
the class's methods are patched for good, and act only for a trainer that has a guard.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from memguard_callbacks.aliases import Nest, Output
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.run import NewRun
from memguard_callbacks.trainer_view import Task

if TYPE_CHECKING:
    from transformers import Trainer

NewRunOf = Callable[[object], NewRun | None]
"""For a callback that is a guard, how it makes a run."""

# A subclass's own `evaluate` or `predict` may go straight to the loop.
_TASKS: dict[str, Task | None] = {
    "train": "fit",
    "evaluate": "evaluate",
    "predict": "predict",
    "evaluation_loop": None,
}
_for_good = ExitStack()
_busy: set[int] = set()


@functools.cache
def install(new_run_of: NewRunOf) -> None:
    from transformers import Trainer

    for name, task in _TASKS.items():
        signature = inspect.signature(getattr(Trainer, name))
        around = functools.partial(_call, new_run_of, task, signature)
        _for_good.enter_context(patch(Trainer, name, around))


def is_any_guarded() -> bool:
    return bool(_busy)


def _call(
    new_run_of: NewRunOf,
    task: Task | None,
    signature: inspect.Signature,
    original: Function,
    trainer: "Trainer",
    /,
    *args: Nest,
    **kwargs: Nest,
) -> Output:
    new_run = next(filter(None, map(new_run_of, trainer.callback_handler.callbacks)), None)
    if new_run is None or id(trainer) in _busy:
        return original(trainer, *args, **kwargs)
    from memguard_callbacks.adapters.transformers.session import TransformersSession

    call = signature.bind(trainer, *args, **kwargs)
    task = task or ("predict" if call.arguments["description"] == "Prediction" else "evaluate")
    with ExitStack() as stack:
        _busy.add(id(trainer))
        stack.callback(_busy.remove, id(trainer))
        session = stack.enter_context(TransformersSession(trainer, task, new_run))
        session.start()
        if task == "fit":
            given, trial = map(call.arguments.get, ("resume_from_checkpoint", "trial"))
            call.arguments["resume_from_checkpoint"] = session.checkpoint_to_resume(given, trial)
        return original(*call.args, **call.kwargs)
