"""What a Lightning trainer does besides steps, as a traceback shows it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torchmetrics

from memguard_callbacks.causes import Cause, Scene
from memguard_callbacks.causes.activities import NOT_THE_BATCH, in_data_or_checkpoint, in_hook
from memguard_callbacks.causes.stack import Call
from memguard_callbacks.probes.holdings import bytes_in
from memguard_callbacks.sizes import MIB, format_size

if TYPE_CHECKING:
    import pytorch_lightning as pl

_WRITE_PREDICTIONS = (
    "Write each batch to disk with a BasePredictionWriter, and call"
    " trainer.predict(..., return_predictions=False).",
    "Or return less from predict_step, such as the argmax and not every score.",
)
_SMALLER_FILE = (
    "Leave out the optimizer's state with ModelCheckpoint(save_weights_only=True), or frozen"
    " weights by deleting them from checkpoint['state_dict'] in on_save_checkpoint."
)
_WEIGHTS_ONLY = (
    "If the optimizer's state isn't needed, load a checkpoint that was saved with"
    " save_weights_only=True."
)
_SETUP_HOOKS = ("setup", "teardown", "configure_model", "configure_optimizers")
# They take a batch to the device, as part of its step.
_STEP_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
_LARGE_STATE = 8 * MIB


def scene_of(trainer: pl.Trainer) -> Scene:
    """Describe a run of this trainer."""

    def cause_in(calls: list[Call], on_device: bool) -> Cause | None:
        return (
            _metric(trainer, calls, on_device)
            or in_data_or_checkpoint(calls, on_device, [_SMALLER_FILE], [_WEIGHTS_ONLY])
            or _hook(trainer, calls)
        )

    def outputs() -> object:
        return trainer.predict_loop.predictions if trainer.predicting else None

    return Scene(cause_in, outputs, _WRITE_PREDICTIONS)


def _metric(trainer: pl.Trainer, calls: list[Call], on_device: bool) -> Cause | None:
    of_metrics = [
        call
        for call in calls
        if call.name in ("compute", "forward") and isinstance(call.owner, torchmetrics.Metric)
    ]
    # `forward` computes the metric of one batch.
    if not of_metrics or any(call.name == "forward" for call in of_metrics):
        return None
    metric = of_metrics[-1].owner  # The outer ones wrap it.
    kind = type(metric).__name__
    name = _name_of(trainer, metric)
    sentence = f"It ran out in `compute` of the metric {f'`{name}` ({kind})' if name else kind}"
    states = list(metric.metric_state.values())
    size = bytes_in(states)
    is_large = size >= _LARGE_STATE
    sentence += f", which has kept {format_size(size)}." if is_large else "."
    remedies = []
    if getattr(metric, "thresholds", False) is None:
        remedies.append(
            "Give it thresholds=200, so that it keeps counts and not every prediction; its value"
            " is then a close estimate."
        )
    if any(isinstance(state, list) for state in states):
        if on_device:
            # Logging a metric object moves its state back to the device.
            remedies.append("Give it compute_on_cpu=True, and log its `compute()`, not itself.")
        remedies.append("Update it with fewer values, such as a random sample of each batch.")
    remedies.append("Use a metric with a small state of fixed size, such as sums or counts.")
    return Cause("metric", f"{sentence} {NOT_THE_BATCH}", tuple(remedies), is_large)


def _name_of(trainer: pl.Trainer, metric: torchmetrics.Metric) -> str | None:
    for name, module in trainer.lightning_module.named_modules():
        if module is metric:
            return name
    for callback in trainer.callbacks:
        for name, value in vars(callback).items():
            if value is metric:
                return f"{type(callback).__name__}.{name}"
    return None


def _hook(trainer: pl.Trainer, calls: list[Call]) -> Cause | None:
    owners = set(map(id, (trainer.lightning_module, trainer.datamodule, *trainer.callbacks)))
    for at, call in enumerate(calls):
        is_hook = call.name.startswith("on_") and call.name not in _STEP_HOOKS
        is_setup = call.name in _SETUP_HOOKS or call.name.endswith("_dataloader")
        if call.is_ours or not (is_hook or is_setup):
            continue
        if call.owner is not None and id(call.owner) in owners:
            return _running_model(str(call), calls[at + 1 :]) or in_hook(str(call))
    return None


def _running_model(hook: str, calls: list[Call]) -> Cause | None:
    for call in calls:
        if call.name == "forward" and isinstance(call.owner, torchmetrics.Metric):
            break
        if call.name in ("forward", "predict_step") and isinstance(call.owner, torch.nn.Module):
            sentence = (
                f"It ran out where `{hook}` runs the model itself. That is not a step of this"
                " trainer, so the guard can't split it."
            )
            remedy = "Run it there on a slice of the rows at a time, under torch.no_grad()."
            return Cause("model_call", sentence, (remedy,))
    return None
