"""`MemGuard.loop`: the guard in a torch loop that the user writes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, TypeAlias, TypeVar

import torch

from memguard_callbacks.adapters.loop.trainer import (
    Accelerator,
    LoopRun,
    LoopTrainer,
    LoopView,
    Scaler,
)
from memguard_callbacks.adapters.loop.updates import guarding_updates
from memguard_callbacks.adapters.torch_shared import alarm
from memguard_callbacks.adapters.torch_shared.obstacles import ddp_in
from memguard_callbacks.adapters.torch_shared.runner import StepRunner
from memguard_callbacks.aliases import Batch, Output, Phase
from memguard_callbacks.events import log_errors
from memguard_callbacks.run import NewRun
from memguard_callbacks.torch_engine.arrays import detached
from memguard_callbacks.xla_engine.protection import LazyProtection

T = TypeVar("T")
_Given: TypeAlias = tuple[torch.nn.Module, Scaler | None, Accelerator | None]
_REST = "the rest of its tuple"
_AMONG_RANKS = "of a plain loop under DDP, whose calls of the model the other ranks wait for"


class Loop:
    """A context manager for one run. Afterwards it holds no model, so that a fold's can go."""

    def __init__(
        self,
        new_run: NewRun,
        model: torch.nn.Module | Sequence[torch.nn.Module],
        scaler: Scaler | Accelerator | None,
        accelerator: Accelerator | None,
    ) -> None:
        self._new_run = new_run
        self._given: _Given | None = _one_module(model), *_checked_helpers(scaler, accelerator)
        self._open: LoopRun | None = None

    def __enter__(self) -> "Loop":
        if self._given is None:
            raise RuntimeError("This loop has been used. Call guard.loop for each `with` block.")
        (model, scaler, accelerator), self._given = self._given, None
        ddp = ddp_in(model)  # Its own forward communicates, so the remedies start within it.
        trainer = LoopTrainer(ddp.module if ddp else model, ddp is not None, scaler, accelerator)
        view = LoopView(model)
        self._open = loop = LoopRun(self._new_run(view, "fit"), view, trainer)

        def runner_for(optimizer: torch.optim.Optimizer) -> StepRunner | None:
            return loop.runner if trainer.adopt(optimizer) else None

        if trainer.has_peers:
            with log_errors("listening to the other ranks"):
                alarm.attach(loop.run)
        if loop.retries:
            with loop.run.feature("the retry of updates"):
                loop.run.cleanup.enter_context(guarding_updates(runner_for))
        loop.run.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        loop, self._open = self._opened(), None
        run, runner = loop.run, loop.runner
        try:
            if error is None and isinstance(runner.protection, LazyProtection):
                runner.protection.syncs.check()  # The last steps may have failed unheard.
        except BaseException as late:
            run.close(late)
            raise
        run.close(error)

    def backward(self, step: Callable[[Batch], T], batch: Batch) -> T:
        """Run `step(batch)` and its backward pass, which adds to `.grad`.

        Args:
            step: A function of the batch that returns the loss, a tuple that begins with it, or a
                mapping with the key "loss".
            batch: What the loader has yielded.

        Returns:
            What `step` returned, detached.
        """
        output = self._step("training", functools.partial(_with_loss, _checked(step)), batch)
        if isinstance(output, dict) and _REST in output:
            output = output["loss"], *output[_REST]
        return output

    def forward(self, step: Callable[[Batch], T], batch: Batch) -> T:
        """Return `step(batch)`, run without gradients. Call `model.eval()` yourself.

        Args:
            step: A function of the batch, such as `lambda b: model(**b).logits`.
            batch: What the loader has yielded.
        """
        with torch.no_grad():
            return self._step("prediction", _checked(step), batch)

    def end_epoch(self) -> dict[str, float]:
        """Mark an epoch's end in the journal, and return its memory figures. This is optional."""
        return self._opened().end_epoch()

    def _step(self, phase: Phase, step: Callable[[Batch], Output], batch: Batch) -> Output:
        loop, training = self._opened(), phase == "training"
        trainer, runner = loop.trainer, loop.runner
        loop.begin_step(training)

        def whole() -> Output:
            output = step(batch)
            if training:
                trainer.backward(output["loss"] if isinstance(output, Mapping) else output)
            return detached(output) if training else output

        if not loop.retries:
            return runner.run_unguarded(whole, loop.obstacle)
        unrepeatable = _AMONG_RANKS if trainer.has_peers else None
        if training:
            return runner.train(batch, step, unrepeatable)
        return runner.forward(phase, batch, step, unrepeatable)

    def _opened(self) -> LoopRun:
        if self._open is None:
            raise RuntimeError("Use the loop within `with guard.loop(model) as loop:`.")
        return self._open


def _with_loss(step: Callable[[Batch], Output], batch: Batch) -> Output:
    output = given = step(batch)
    if isinstance(output, (tuple, list)) and output:
        output = {"loss": output[0], _REST: tuple(output[1:])}  # As the engine finds a loss.
    loss: Output = output.get("loss") if isinstance(output, Mapping) else output
    if not torch.is_tensor(loss) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else None
        raise TypeError(
            "The function given to loop.backward must return a loss of one number, a tuple that"
            f' begins with one, or a mapping with one as "loss". Received: '
            f"{found or type(given).__name__}"
        )
    return output


def _checked(step: Callable[[Batch], Output]) -> Callable[[Batch], Output]:
    if not callable(step):
        raise TypeError(
            "The first argument must be a function of the batch, such as"
            f" `lambda b: model(**b).loss`. Received: {type(step).__name__}"
        )
    return step


def _one_module(model: torch.nn.Module | Sequence[torch.nn.Module]) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return model
    is_list = isinstance(model, (list, tuple))
    if is_list and model and all(isinstance(part, torch.nn.Module) for part in model):
        return torch.nn.ModuleList(model)
    raise TypeError(
        f"model must be a torch.nn.Module, or a list of them. Received: {type(model).__name__}"
    )


def _checked_helpers(scaler: Any, accelerator: Any) -> tuple[Scaler | None, Accelerator | None]:
    if accelerator is None and hasattr(scaler, "backward") and hasattr(scaler, "prepare"):
        scaler, accelerator = None, scaler
    if scaler is not None and not hasattr(scaler, "scale"):
        raise TypeError(f"scaler must be a torch.amp.GradScaler. Received: {type(scaler).__name__}")
    if accelerator is not None and not hasattr(accelerator, "mixed_precision"):
        received = type(accelerator).__name__
        raise TypeError(f"accelerator must be an accelerate.Accelerator. Received: {received}")
    if scaler is not None and accelerator is not None:
        raise ValueError("Give a scaler or an accelerator, not both: an Accelerator has its own.")
    return scaler, accelerator
