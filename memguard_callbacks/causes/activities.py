"""What a run does besides its steps, how each shows in a traceback, and what to do about it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memguard_callbacks.causes.stack import Call

NOT_THE_BATCH = "No batch size changes that."
FREE_MEMORY = (
    "Free memory first: delete arrays and models that you no longer need, and use fewer loader"
    " workers."
)
# A bare `save` or `load` counts only in these modules: compilers have such functions too.
_OF_CHECKPOINTS = r".*(serialization|saved_model|checkpoint|safetensors).*"
_SAVES = re.compile(rf".*\._?save_(weights|model|checkpoint|pretrained)|{_OF_CHECKPOINTS}\.save")
_LOADS = re.compile(
    rf".*\.(load_(weights|model|checkpoint|from_checkpoint|state_dict)|from_pretrained)"
    rf"|{_OF_CHECKPOINTS}\.load"
)
_LOADERS = (
    "torch.utils.data.",
    "keras.src.trainers.data_adapters.",
    "keras.src.trainers.epoch_iterator",
    "tf_keras.src.engine.data_adapter",
)


class Cause(NamedTuple):
    """A reason why memory ran out.

    Attributes:
        remedies: Best first.
        names_the_holder: The sentence says what fills the memory.
    """

    name: str
    sentence: str
    remedies: Sequence[str]
    names_the_holder: bool = False


Activity = Callable[[list[Call], bool], Cause | None]
"""Given the calls, and whether it was a device's memory, the cause if they show this activity."""


class Outputs(NamedTuple):
    """The predictions that the framework has gathered so far, and how to do without them."""

    value: object = None
    remedies: Sequence[str] = ()


@dataclass
class Scene:
    """What an adapter knows of its run.

    Attributes:
        activities: The most specific first.
        has_failed_step: Whether the error is that of an earlier step, which surfaced late.
    """

    activities: Sequence[Activity] = ()
    outputs: Callable[[], Outputs] = Outputs
    has_failed_step: Callable[[list[Call]], bool] = lambda calls: False


def cause_in(calls: list[Call], scene: Scene, on_device: bool) -> Cause | None:
    """Return the activity that a traceback shows, such as a save, or None for a step."""
    if not calls or scene.has_failed_step(calls):
        return None
    return next(filter(None, (activity(calls, on_device) for activity in scene.activities)), None)


def saving(*remedies: str) -> Activity:
    """Return a check for an OOM while saving a checkpoint, with a trainer's own remedies."""

    def activity(calls: list[Call], on_device: bool) -> Cause | None:
        if not _is_in(calls, _SAVES):
            return None
        sentence = f"It ran out while saving a checkpoint. {NOT_THE_BATCH}"
        return Cause("save", sentence, (*remedies, FREE_MEMORY))

    return activity


def loading(*remedies: str) -> Activity:
    """Return a check for an OOM while loading a checkpoint, with a trainer's own remedies."""

    def activity(calls: list[Call], on_device: bool) -> Cause | None:
        if not _is_in(calls, _LOADS):
            return None
        sentence = (
            "It ran out while loading a checkpoint, which takes room beside the model's own"
            f" weights. {NOT_THE_BATCH}"
        )
        is_torchs = on_device and any(call.module == "torch.serialization" for call in calls)
        to_host = ('Load it into host memory, with map_location="cpu".',) * is_torchs
        return Cause("load", sentence, (*to_host, FREE_MEMORY, *remedies))

    return activity


def reading_data(calls: list[Call], on_device: bool) -> Cause | None:
    # Keras's whole loop runs inside that one.
    if not any(c.module.startswith(_LOADERS) and c.name != "catch_stop_iteration" for c in calls):
        return None
    return Cause(
        "data",
        "It ran out while reading the data, before the batch reached the model.",
        (
            "Make each row smaller as it is read, or put fewer rows in a batch.",
            "Read the data as it is needed, with fewer workers and less prefetching.",
        ),
    )


def in_hook(hook: str) -> Cause:
    return Cause(
        "hook",
        f"It ran out in `{hook}`, which is not part of a step, so the guard can't split it.",
        ("Have that code work on a slice of its data at a time.",),
    )


def _is_in(calls: list[Call], functions: re.Pattern[str]) -> bool:
    names = (f"{call.module}.{call.name}" for call in calls if call.is_a_frameworks)
    return any(map(functions.fullmatch, names))
