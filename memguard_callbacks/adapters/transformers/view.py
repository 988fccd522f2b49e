"""A `Trainer`, as the guard sees it between steps."""

import math
from collections.abc import Iterator

import torch
from transformers import Trainer

from memguard_callbacks.frameworks import torch_xla
from memguard_callbacks.trainer_view import FitLength, Place, TrainerView

_PLAIN_JOBS = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU")
_MOMENTS = 2  # Adam's, before they exist.


class TransformersView(TrainerView):
    """A `Trainer`. `trains` says whether the coming step is an update."""

    name = "transformers"
    framework = "transformers"
    backend = "torch"
    first_epoch_number = 1

    def __init__(self, trainer: Trainer) -> None:
        self.model = trainer.model
        if trainer.args.world_size > 1:
            self.place = Place(trainer.args.process_index, trainer.args.world_size)
        self.trains = True
        self._trainer = trainer

    def platform(self) -> str:
        device = self._trainer.args.device.type
        return torch_xla.platform() if device == "xla" else device

    def parts(self) -> Iterator[object]:
        trainer = self._trainer
        yield from trainer.callback_handler.callbacks
        yield from (trainer.data_collator, trainer.train_dataset, trainer.eval_dataset)

    def planned_length(self, steps_done: int) -> FitLength:
        state = self._trainer.state
        if not state.max_steps:  # `train` has not begun.
            args = self._trainer.args
            is_by_steps = args.max_steps > 0
            return (
                FitLength(steps=args.max_steps)
                if is_by_steps
                else FitLength(epochs=args.num_train_epochs)
            )
        steps = steps_done + state.max_steps - state.global_step
        epoch_steps = self.epoch_steps()
        return FitLength(epoch_steps, math.ceil(state.max_steps / epoch_steps) or math.inf, steps)

    def epoch_steps(self) -> float:
        batches = _length(self._trainer.callback_handler.train_dataloader)
        accumulated = self._trainer.args.gradient_accumulation_steps
        return math.ceil(batches / accumulated) if batches else math.inf

    def steps_done_in_epoch(self) -> float:
        done, steps = self._trainer.state.global_step, self.epoch_steps()
        is_at_end = done and done >= self._trainer.state.max_steps
        return steps if is_at_end else done % steps

    def validation_steps(self) -> float:
        args = self._trainer.args
        rows = 0 if args.eval_strategy == "no" else _length(self._trainer.eval_dataset)
        return math.ceil(rows / (args.eval_batch_size * args.world_size))

    def obstacle_to_stopping(self) -> str | None:
        return None if is_plain_job(self._trainer) else "the model is sharded, or on XLA"

    def is_training(self) -> bool:
        return self.trains

    def any_rank(self, flag: bool) -> bool:
        if self.place is None:
            return flag
        votes = torch.tensor(int(flag), device=self._trainer.args.device)
        torch.distributed.all_reduce(votes)
        return bool(votes)

    def checkpoint_size(self, with_optimizer: bool) -> int:
        trained = sum(p.nbytes for p in self._trainer.model.parameters() if p.requires_grad)
        states = getattr(self._trainer.optimizer, "state", {}).values()
        kept = sum(getattr(value, "nbytes", 0) for state in states for value in state.values())
        if not self._trainer.state.global_step:
            kept = _MOMENTS * trained
        return sum(weight.nbytes for weight in self.saved_weights()) + kept * with_optimizer

    def saved_weights(self) -> list[torch.Tensor]:
        model = self._trainer.model
        has_adapters = hasattr(model, "peft_config")
        return [p for p in model.parameters() if p.requires_grad or not has_adapters]


def is_plain_job(trainer: Trainer) -> bool:
    """Return whether the job is one process, or several that each hold the whole model."""
    accelerator = trainer.accelerator
    config = getattr(accelerator, "parallelism_config", None)
    is_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False) or (
        config is not None and config.total_size > config.dp_replicate_size
    )
    return accelerator.distributed_type.value in _PLAIN_JOBS and not is_sharded


def _length(data: object) -> int:
    """Return the length, or 0 where it is unknown."""
    try:
        return len(data)  # type: ignore[arg-type]
    except TypeError:
        return 0
