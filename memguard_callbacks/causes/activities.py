"""What a run does besides its steps, how each shows in a traceback, and what to do about it."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from memguard_callbacks.causes.stack import Call

NOT_THE_BATCH = "No batch size changes that."
_READ_LESS = (
    "Make each row smaller as it is read, or put fewer rows in a batch.",
    "Read the data as it is needed, with fewer workers and less prefetching.",
)
_FREE_MEMORY = (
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


class Scene(NamedTuple):
    """What an adapter knows of its run.

    Attributes:
        cause_in: Given a traceback's calls, and whether a device's memory ran out, names the
            activity that they show, such as a save. Returns None for a step.
        outputs: Gives the predictions that the framework has gathered so far.
        output_remedies: How to do without those.
    """

    cause_in: Callable[[list[Call], bool], Cause | None] = lambda calls, on_device: None
    outputs: Callable[[], object] = lambda: None
    output_remedies: Sequence[str] = ()


def in_data_or_checkpoint(
    calls: list[Call], on_device: bool, for_saves: Sequence[str] = (), for_loads: Sequence[str] = ()
) -> Cause | None:
    """Return the cause of an OOM while reading the data, or saving or loading a checkpoint.

    Args:
        calls: Those that were under way.
        on_device: It was a device's memory that ran out.
        for_saves, for_loads: The trainer's own remedies.
    """
    # Keras's whole loop runs inside that one.
    if any(c.module.startswith(_LOADERS) and c.name != "catch_stop_iteration" for c in calls):
        sentence = "It ran out while reading the data, before the batch reached the model."
        return Cause("data", sentence, _READ_LESS)
    functions = [f"{call.module}.{call.name}" for call in calls if call.is_a_frameworks]
    if any(map(_SAVES.fullmatch, functions)):
        sentence = f"It ran out while saving a checkpoint. {NOT_THE_BATCH}"
        return Cause("save", sentence, (*for_saves, _FREE_MEMORY))
    if any(map(_LOADS.fullmatch, functions)):
        sentence = (
            "It ran out while loading a checkpoint, which takes room beside the model's own"
            f" weights. {NOT_THE_BATCH}"
        )
        is_torchs = on_device and any(call.module == "torch.serialization" for call in calls)
        to_host = ['Load it into host memory, with map_location="cpu".'] if is_torchs else []
        return Cause("load", sentence, (*to_host, _FREE_MEMORY, *for_loads))
    return None


def in_hook(hook: str) -> Cause:
    """Return the cause of an OOM in the user's hook of this name."""
    return Cause(
        "hook",
        f"It ran out in `{hook}`, which is not part of a step, so the guard can't split it.",
        ("Have that code work on a slice of its data at a time.",),
    )
