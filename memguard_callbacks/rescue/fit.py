"""What the rescue asks of an adapter, and what it gives back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from memguard_callbacks.rescue.identity import Identity
from memguard_callbacks.rescue.state import State

T = TypeVar("T")
Point: TypeAlias = Literal["step", "pause", "end"]
"""Before a step fetches its batch; before a validation or an epoch's end; or at the fit's end."""


class SaveCost(NamedTuple):
    """Bytes on disk, and bytes of host memory while it is written."""

    file: int
    memory: int


class Backup(Protocol):
    """A copy of what a forward pass changes, such as BatchNorm's statistics."""

    def take(self) -> None: ...

    def put_back(self) -> None: ...


class CannotResume(ValueError):
    """A fit's own checkpoint is damaged. Without a `reason`, `path` is the whole message."""

    def __init__(self, path: str, reason: str = "") -> None:
        sequel = "The file is untouched. To start afresh, delete it, or choose another log_dir."
        super().__init__(
            f"MemGuard can't resume from {path}: {reason}. {sequel}" if reason else path
        )


class ResumableFit(Protocol):
    """What an adapter does for the rescue.

    Attributes:
        suffixes: Those that `save` accepts, the most complete first.
        weights_suffix: That of a format for the weights alone, if there is one. It serves where
            the user has named no path, or the model can't be saved whole.
        counts_steps: False where the user is to hear of epochs alone.
        holds_signals: False where a signal would have to wait too long for a point.
    """

    suffixes: Sequence[str]
    weights_suffix: str | None = None
    counts_steps: bool = True
    holds_signals: bool = True

    def identity(self) -> Identity:
        """Return what tells this fit from others, and is the same in each run of the script."""

    def layout(self) -> State:
        """Return the "model" and "optimizer" as 0.3.0 described them in its checkpoints."""
        return {}

    def weights_digest(self) -> str:
        """Return a digest of the trained weights, or "" if reading them would cost too much."""

    def backups(self) -> list[Backup]:
        """Return backups for this epoch, with which a step that has failed can be run again."""
        return []

    def snapshot(self, point: Point) -> State:
        """Return the fit's position, with its "epoch", and copies of all state that `save` omits.

        Args:
            point: Where the fit stands.
        """

    def snapshot_after(self, error: BaseException) -> State | None:
        """Return the state after an error in a step, or None if the weights may be torn.

        If the step is to be run again, call `Rescue.rewind` before taking the snapshot.

        Args:
            error: What the step raised.
        """
        return None

    def save(self, path: str, notes: State, state: State, alone: bool) -> None:
        """Write the weights and the optimizer's state, with `notes`, through the disk guard.

        Args:
            path: Where to write. It ends in one of `suffixes`.
            notes: Values that JSON can hold, for `read_notes` to return.
            state: The snapshot that this save is of.
            alone: Whether rank 0 is saving without the others.
        """

    def save_cost(self, path: str) -> SaveCost:
        """Estimate the disk space and host memory that `save` takes.

        Args:
            path: Where it would write. The suffix gives the format.
        """

    def read_notes(self, path: str) -> State | None:
        """Return the notes that `save` stored in a checkpoint, or None if it has none.

        Args:
            path: The checkpoint.
        """

    def own_checkpoints(self, state: State) -> Iterable[str]:
        """Return the files that the script may load after the fit, such as the best weights.

        Args:
            state: The snapshot that is being saved.
        """
        return ()

    def has_later_checkpoint(self, path: str, notes: State) -> bool:
        """Return whether the trainer has been given a checkpoint of its own that is further on.

        Args:
            path: The rescue checkpoint.
            notes: Its notes, with its "epoch" and "steps".
        """
        return False

    def any_rank(self, flag: bool) -> bool:
        """Return whether any rank's flag is set. All ranks call it at the same point.

        Args:
            flag: This rank's.
        """
        return flag

    def from_rank_zero(self, value: T) -> T:
        """Broadcast rank 0's value, and return it. All ranks call this at the same point.

        Args:
            value: Anything that can be pickled. Only rank 0's is used.
        """
        return value


@dataclass
class Resumption:
    """A checkpoint to go on from. One that 0.3.0 wrote has `notes`, and no `state`."""

    path: str
    notes: State
    state: State | None
