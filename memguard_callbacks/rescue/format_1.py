"""Rescue checkpoints of format 1, which 0.3.0 wrote.

Such a checkpoint has notes, and no record or state beside it. It knows its fit by that fit's number
in the process, and by the layout of its model and optimizer.
"""

from memguard_callbacks.frameworks import loaded
from memguard_callbacks.rescue.state import State
from memguard_callbacks.trainer_view import FitLength


def has_layout(notes: State, layout: State) -> bool:
    """Return whether a checkpoint is of this model and optimizer."""
    return all(_agree(notes[part], phrases) for part, phrases in layout.items())


def is_within(notes: State, length: FitLength) -> bool:
    """Return whether a fit of this length gets as far as a checkpoint. A smoke run doesn't."""
    all_steps = length.epochs * length.epoch_steps
    has_epoch = notes["epoch"] < length.epochs or notes["steps"] == all_steps
    return has_epoch and notes["steps"] <= min(length.steps, all_steps)


def rng_state(saved: State) -> State:
    """Convert the RNG state in a checkpoint's notes to what `Generators.restore` takes."""
    version, keys, gauss = saved["python"]
    state: State = {"python": (version, tuple(keys), gauss)}
    if "numpy" in saved:
        state["numpy"] = tuple(saved["numpy"])
    if "torch" in saved and (torch := loaded("torch")):
        state["torch"] = torch.ByteTensor(saved["torch"])
        if "cuda" in saved:
            state["devices"] = [torch.ByteTensor(saved["cuda"])]
    return state


def _agree(saved: list[str], present: list[str]) -> bool:
    """Compare two layouts. "?" ends a phrase, and "..." a layout, whose rest isn't known yet."""
    if present[-1:] == ["..."]:
        saved, present = saved[: len(present) - 1], present[:-1]
    pairs = zip(saved, present, strict=False)
    return len(saved) == len(present) and all(a.startswith(b.removesuffix("?")) for a, b in pairs)
