"""Handing a `Trainer`'s steps and updates to the torch engine."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext

import torch
from transformers import Trainer

from memguard_callbacks.adapters.torch_shared.obstacles import ddp_in
from memguard_callbacks.adapters.torch_shared.runner import StepRunner
from memguard_callbacks.adapters.transformers.obstacles import Obstacles, obstacles_of
from memguard_callbacks.aliases import Batch, Nest, Output, Phase
from memguard_callbacks.events import log_errors
from memguard_callbacks.patching import Function, replaced
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.run import Run
from memguard_callbacks.torch_engine.arrays import rows_of
from memguard_callbacks.torch_engine.distributed import Replica
from memguard_callbacks.torch_engine.trainer import TorchTrainer

_UNSURVEYED = Obstacles("whose model it could not look into")


class TransformersRunner:
    """Stands in for a `Trainer`'s steps and updates, for one run."""

    def __init__(self, run: Run, trainer: Trainer) -> None:
        self._trainer, self._settings = trainer, run.settings
        self._torch = TransformersTrainer(trainer)
        self._runner = StepRunner(Attempts(run), self._torch)
        self._obstacles: dict[Phase, Obstacles] = {}

    def forget_model(self) -> None:
        self._obstacles.clear()
        self._runner.forget_model()

    def train(
        self, original: Function, model: torch.nn.Module, inputs: Batch, *args: Nest, **kwargs: Nest
    ) -> torch.Tensor:
        """Stand in for `training_step`."""
        if not self._may_repeat("training", model):
            return self._run_once(
                "training", inputs, functools.partial(original, model, inputs, *args, **kwargs)
            )
        count = args[0] if args else kwargs.get("num_items_in_batch")
        model.train()  # Only once, since the probe of its reductions freezes BatchNorm.

        def step(rows: Batch) -> torch.Tensor:
            given = [self._count_for(rows, inputs, count)] if args or kwargs else []
            return self._loss_of(model, functools.partial(original, model, rows, *given))

        return self._runner.train(inputs, step)

    def evaluate(
        self,
        phase: Phase,
        original: Function,
        model: torch.nn.Module,
        inputs: Batch,
        *args: Nest,
        **kwargs: Nest,
    ) -> Output:
        """Stand in for `prediction_step`."""

        def step(rows: Batch) -> Output:
            return original(model, rows, *args, **kwargs)

        if self._may_repeat(phase, model):
            return self._runner.forward(phase, inputs, step)
        return self._run_once(phase, inputs, functools.partial(step, inputs))

    def update(self, step: Callable[[], object]) -> object:
        """Run the optimizer's step."""
        obstacle = self._obstacles.get("training", _UNSURVEYED).to_any_remedy
        if obstacle or not self._settings.retry_oom:
            return self._runner.attempts.limited(step)
        return self._runner.update(self._trainer.optimizer.optimizer, step)

    def load_optimizer(self, original: Function, checkpoint: str | None) -> None:
        """Stand in for `_load_optimizer_and_scheduler`."""
        is_guarded = checkpoint and self._settings.retry_oom
        with self._runner.loading_state(self._trainer.optimizer) if is_guarded else nullcontext():
            original(checkpoint)

    def _may_repeat(self, phase: Phase, model: torch.nn.Module) -> bool:
        self._torch.note_called(model)
        if phase not in self._obstacles:
            self._obstacles[phase] = _UNSURVEYED
            with log_errors("looking into the model"):
                self._obstacles[phase] = obstacles_of(self._trainer, phase == "training")
        is_allowed = self._settings.split_step != "never" and self._settings.retry_oom
        return is_allowed and not any(self._obstacles[phase])

    def _run_once(self, phase: Phase, inputs: Batch, step: Callable[[], Output]) -> Output:
        to_any_remedy, to_repeating = self._obstacles[phase]
        if to_any_remedy or not self._settings.retry_oom:
            return self._runner.run_unguarded(step, to_any_remedy)
        return self._runner.run(phase, inputs, step, to_repeating)

    def _count_for(self, rows: Batch, inputs: Batch, count: Nest) -> Nest:
        """Return a `num_items_in_batch` that makes the loss of some rows a mean over those rows.

        The guard can't see how a loss is reduced on `DataParallel`'s threads, and then takes it
        for such a mean. The trainer also averages over the cards that got rows.
        """
        cards = self._trainer.args.n_gpu
        if count is None or cards < 2 or rows is inputs:
            return count
        part, whole = rows_of(rows), rows_of(inputs)
        used_by_part, used_by_whole = (len(torch.arange(n).chunk(cards)) for n in (part, whole))
        return count * (part / whole * used_by_whole / used_by_part)

    def _loss_of(self, model: torch.nn.Module, training_step: Callable[[], object]) -> torch.Tensor:
        """Run the library's step without its first act, `model.train()`, and its last, backward."""
        trainer, compute_loss = self._trainer, self._trainer.compute_loss
        losses: list[torch.Tensor] = []

        def then_hold(*args: Nest, **kwargs: Nest) -> Output:
            stack.close()  # The user's own may call either.
            loss = compute_loss(*args, **kwargs)
            stack.enter_context(replaced(trainer.accelerator, "backward", losses.append))
            return loss

        with ExitStack() as stack:
            stack.enter_context(replaced(model, "train", lambda: model))
            stack.enter_context(replaced(trainer, "compute_loss", then_hold))
            training_step()
        return losses.pop()


class TransformersTrainer(TorchTrainer):
    """A `Trainer`, as the torch engine sees it."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer.model, has_peers=trainer.args.world_size > 1)
        self._trainer = trainer
        self._device = trainer.args.device
        self._backward = trainer.accelerator.backward
        self._called = trainer.model

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def optimizers(self) -> Sequence[torch.optim.Optimizer]:
        return [] if self._trainer.optimizer is None else [self._trainer.optimizer]

    def backward(self, loss: torch.Tensor) -> None:
        """Run backward for a loss that the step has already scaled for accumulation."""
        self._backward(loss)

    def autocast_dtype(self) -> str | None:
        precision = self._trainer.accelerator.mixed_precision
        return {"fp16": "float16", "bf16": "bfloat16"}.get(precision)

    def batch_sizes(self) -> Sequence[int]:
        return self._trainer.args.train_batch_size, self._trainer.args.eval_batch_size

    def note_called(self, model: torch.nn.Module) -> None:
        """Note which model a step calls: DDP's wrapper in training, and else the bare one."""
        if model is not self._called:
            self._called = model
            vars(self).pop("replica", None)

    @functools.cached_property
    def replica(self) -> Replica:
        if (ddp := ddp_in(self._called)) is None:
            return Replica()
        return Replica(ddp, functools.partial(replaced, ddp, "forward", ddp.module))
