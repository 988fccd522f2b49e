"""All that the torch engine asks of a trainer."""

import abc
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from memguard_callbacks import nests
from memguard_callbacks.aliases import Output, Phase
from memguard_callbacks.torch_engine.distributed import Replica
from memguard_callbacks.torch_engine.gradients import Gradients
from memguard_callbacks.torch_engine.undo import (
    MODULE_INTERNALS,
    Inventory,
    LoggedValues,
    StepState,
)


class TorchTrainer(abc.ABC):
    """A trainer as the torch engine sees it. Each torch adapter makes one for each run.

    Attributes:
        module: It holds the user's state.
        internals: The attributes of `module` that its frameworks own, and no step changes.
        log_method: The method of `module` through which a step logs, if there is one.
    """

    internals = MODULE_INTERNALS
    log_method: str | None = None

    def __init__(self, module: torch.nn.Module, has_peers: bool = False) -> None:
        self.module = module
        self.has_peers = has_peers
        if type(module).__module__.startswith(("transformers.", "peft.")):
            # Their configurations and private tables would take long to note before each step.
            tables = (name for name in vars(module) if name[0] == "_" or name.endswith("config"))
            self.internals = self.internals.union(tables)

    @property
    @abc.abstractmethod
    def device(self) -> torch.device:
        """Return the device that the model is on, or the first of several."""

    @property
    @abc.abstractmethod
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        """Return the torch optimizers that update the model."""

    @abc.abstractmethod
    def backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass in the trainer's own way.

        Args:
            loss: As the user computed it, not yet scaled for accumulation or float16.
        """

    def autocast_dtype(self) -> str | None:
        return None

    def batch_sizes(self) -> Sequence[int]:
        """Return the sizes of the loader's full and last batches, if known, as a hint."""
        return ()

    def updates_after(self, steps: int) -> int | None:
        """Return how many updates some steps make, or None to count torch's optimizer steps.

        Args:
            steps: The number of training steps.
        """
        return None

    def optimizer_state(self) -> Iterator[torch.Tensor]:
        """Yield the tensors that the optimizers keep between steps."""
        for optimizer in self.optimizers:
            leaves = nests.leaves(list(optimizer.state.values()))
            yield from (leaf for _, leaf in leaves if torch.is_tensor(leaf))

    def name_of(self, module: torch.nn.Module, path: str) -> str:
        """Return the user's name for one of the model's modules.

        Args:
            module: The submodule.
            path: Its dotted name in `named_modules`.
        """
        return path

    def update_that_raised(self, error: BaseException) -> object | None:
        """Return the optimizer if a step that makes its own update may have failed in it.

        Args:
            error: What the step raised.
        """
        return None

    # For steps that run again

    def repeating(self, phase: Phase) -> AbstractContextManager[None]:
        """Return the context in which a step's code runs again, perhaps from within backward.

        Args:
            phase: The step's phase.
        """
        return nullcontext()

    def drop_stale_gradients(self) -> None:  # noqa: B027
        """Free the last update's gradients, if the trainer does so only after the forward pass."""

    def note_logs(self) -> LoggedValues:
        """Snapshot what the trainer has been given to log."""
        return LoggedValues()

    def note_state(self) -> StepState:
        return StepState(self.inventory, self.note_logs(), self.device)

    @functools.cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.module, self.internals)

    @functools.cached_property
    def gradients(self) -> Gradients:
        return Gradients(self.module, self.optimizers)

    @functools.cached_property
    def replica(self) -> Replica:
        return Replica()

    def forget_model(self) -> None:
        """Drop what is cached of the model, since callbacks may add layers or metrics."""
        for name in ("inventory", "gradients", "replica"):
            vars(self).pop(name, None)


def loss_in(output: Output) -> torch.Tensor:
    return output["loss"] if isinstance(output, Mapping) else output
