"""The remedies for a Keras step, in the order in which they are tried."""

from typing import Any

from memguard_callbacks.adapters.keras.engine import KerasStep
from memguard_callbacks.adapters.keras.reschedule import Reschedule
from memguard_callbacks.recovery.ladder import OomHistory, Remedy
from memguard_callbacks.recovery.microbatching.driver import SplitStep


def ladder(engine: Any, ooms: OomHistory) -> list[Remedy[KerasStep]]:
    """Return the remedies to try for a Keras step, in order, given its backend's engine.

    The imports are deferred, since they load Keras 3 or torch.
    """
    if not engine.can_split:
        return [Reschedule(ooms)]
    from memguard_callbacks.adapters.keras.microbatching.microbatcher import KerasMicrobatcher

    run, split_step = ooms.attempts.run, SplitStep(ooms, KerasMicrobatcher(engine))
    exact: list[Remedy[KerasStep]] = [Reschedule(ooms)]
    if run.backend == "torch":
        from memguard_callbacks.adapters.keras.torch.engine import Restart

        exact = [Restart(ooms, engine)]
    return [split_step, exact[-1]] if run.settings.split_step == "first" else [*exact, split_step]
