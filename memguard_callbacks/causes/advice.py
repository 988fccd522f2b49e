"""What to do about a lack of memory, given where the memory goes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from memguard_callbacks.causes import breakdown as parts
from memguard_callbacks.causes.activities import NOT_THE_BATCH, Cause
from memguard_callbacks.causes.breakdown import Breakdown, Part
from memguard_callbacks.causes.holders import Holder
from memguard_callbacks.diagnosis.explanation import ADVICE
from memguard_callbacks.sizes import format_size

RESET = (
    "To free it, write a fold loop as `for fold in guard.folds(...)`; in a search's objective,"
    " such as Optuna's, call `guard.new_fold()` before building the model."
)
_SPLIT_STEP = (
    'Or pass MemGuard(split_step="last") to go on. That runs your step again, once for each'
    " microbatch, which changes whatever it counts, keeps or scores over the whole batch, such as"
    " BatchNorm or a contrastive loss."
)
_REMEDIES = {
    parts.WEIGHTS: ("Use a smaller model, or weights of 16 bits or fewer, or shard the model.",),
    parts.GRADIENTS: ("Train fewer weights: freeze layers, or use adapters such as LoRA.",),
    parts.OPTIMIZER: ("Use an optimizer with less state, such as SGD, Adafactor or 8-bit Adam.",),
    parts.WORKERS: ("Use fewer loader workers, and hold their data in arrays, not in lists.",),
    parts.FRAGMENTS: ADVICE["fragmentation"].remedies[:2],
}
# Beside the largest part, a part as large as this gets advice too.
_LEAST_SHARE = 0.25


class Step(NamedTuple):
    """What is known of a step that has failed.

    Attributes:
        rows: Those of its batch, or None if they are unknown.
        relative_size: Its batch's size beside the largest that has fitted; 0 if unknown.
        could_split: Nothing that the guard knows of would keep `split_step` from serving it.
        is_update: It failed in the optimizer's update.
    """

    trains: bool
    rows: int | None = None
    relative_size: float = 0
    could_split: bool = False
    is_update: bool = False

    @property
    def is_larger(self) -> bool:
        """Return whether the batch is clearly larger than any that has fitted."""
        return self.relative_size >= 1.2


class LeftBehind(NamedTuple):
    """What earlier fits of this process had left in memory when the latest began."""

    resource: str
    size: int
    model_number: int

    def __str__(self) -> str:
        return (
            f"{self.resource.replace('_', ' ').capitalize()} has grown by {format_size(self.size)}"
            f" from the second model's fit to that of model {self.model_number}."
        )

    def cause(self) -> Cause:
        keep_less = "Keep scores or saved weights of earlier fits, and not their models."
        return Cause("earlier_fits", str(self), (RESET, keep_less))


def cause_of_growth(amount: int, holders: Sequence[Holder]) -> Cause:
    """Return the cause that blames growth since the first step, naming its `holders`."""
    sentences = [f"The memory in use has grown by {format_size(amount)} since the first step."]
    sentences += [holder.sentence for holder in holders] or ["The guard saw nothing grow with it."]
    remedies = [holder.remedy for holder in holders]
    look = "Look for a list, a cache or a metric that grows with every step, and clear it."
    return Cause("kept", " ".join(sentences), tuple(remedies or [look]))


def cause_of_outputs(size: int, remedies: Sequence[str]) -> Cause:
    """Return the cause that blames the predictions which the framework has gathered."""
    sentence = f"The predictions gathered so far take {format_size(size)}. {NOT_THE_BATCH}"
    return Cause(parts.OUTPUTS, sentence, remedies)


def causes_in(
    breakdown: Breakdown, step: Step | None, outputs: Sequence[str], told: Sequence[str]
) -> Iterator[Cause]:
    """Yield a cause for the largest part that the user can shrink, and for others near its size.

    Args:
        step: None if memory ran out outside a step, where only what is held between steps counts.
        outputs: How to do without the gathered predictions.
        told: Parts to leave out.
    """
    fixed = [parts.REST, parts.GROWTH, *told]
    if breakdown.device is None:
        fixed.append(parts.FRAGMENTS)
    large = [part for part in breakdown.large_parts if part.kind not in fixed]
    for part in large:
        is_held = part.kind in (parts.VARIABLES, parts.OUTPUTS, parts.OTHERS, parts.WORKERS)
        is_due = part.size >= _LEAST_SHARE * large[0].size and (step or is_held)
        if is_due or (step and step.is_update and part.kind == parts.OPTIMIZER):
            is_first = part is large[0] and not told
            sentence = f"The largest part that you can change is {part.label}." if is_first else ""
            remedies = outputs if part.kind == parts.OUTPUTS else _remedies(part, breakdown, step)
            yield Cause(part.kind, sentence, tuple(remedies))
    if step and step.is_larger:
        times = f"{step.relative_size:,.{int(step.relative_size < 10)}f}"
        yield Cause("large_batch", f"This batch is {times} times as large as any that fitted.", ())


def _remedies(part: Part, breakdown: Breakdown, step: Step | None) -> Iterator[str]:
    is_host = breakdown.device is None
    if part.kind == parts.ACTIVATIONS and step:
        if step.is_larger:
            yield "Crop or skip the rows that are larger than the others."
        if step.rows != 1:
            same_update = ", with gradient accumulation to keep the same update" * step.trains
            yield f"Use a smaller batch{same_update}."
            if step.could_split:
                yield _SPLIT_STEP
        yield "Use shorter or smaller inputs, or mixed precision."
    elif part.kind == parts.VARIABLES:
        names = ", ".join(name for name, _ in part.largest) or "your variables"
        yield f"Delete what you no longer need of {names}."
        if is_host:
            yield "Read a data set from disk as it is needed, or hold it in a smaller type."
        else:
            yield "Keep data sets and results on the host, and move one batch at a time."
    elif part.kind == parts.OTHERS:
        programs = ["Stop other programs, or raise the container's memory limit."]
        yield from programs if is_host else ADVICE["other_process"].remedies
    else:
        yield from _REMEDIES.get(part.kind, ())
