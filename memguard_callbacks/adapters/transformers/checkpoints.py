"""The disk guard for a `Trainer`'s `checkpoint-N` folders.

The trainer writes each into a workspace, and it is renamed once whole. Only then may the trainer
delete older ones or upload it.
"""

import functools
import glob
import math
import operator
import os
from collections.abc import Callable
from contextlib import ExitStack

import torch
import transformers.trainer
from transformers import Trainer, TrainerControl
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from memguard_callbacks.adapters.transformers.private_names import PRIVATE_NAMES
from memguard_callbacks.adapters.transformers.view import TransformersView, is_plain_job
from memguard_callbacks.aliases import Nest
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.run import Run
from memguard_callbacks.storage.forecast import SavePlan, estimated
from memguard_callbacks.storage.methods import Save
from memguard_callbacks.storage.run_saves import Monitor, RunSaves
from memguard_callbacks.storage.space import DiskFull, disk_full, suppress_disk_full

_SERIES = "checkpoints"


def attach(run: Run, trainer: Trainer, view: TransformersView) -> None:
    if not run.settings.check_disk:
        return
    PRIVATE_NAMES.check("checkpoints")
    if is_plain_job(trainer):
        _Checkpoints(run, trainer, view)
    elif trainer.args.save_strategy != "no":
        run.turn_off("the disk guard", "the model is sharded, or on XLA")


class _Checkpoints:
    def __init__(self, run: Run, trainer: Trainer, view: TransformersView) -> None:
        self._trainer, self._view = trainer, view
        self._saves = RunSaves(run)
        self._was_skipped = False
        self._best_saved: float | None = None
        run.cleanup.enter_context(patch(trainer, "_save_checkpoint", self._save))
        run.cleanup.enter_context(patch(trainer.callback_handler, "on_save", self._on_save))
        run.cleanup.callback(self._saves.finish)
        if trainer.args.should_save:
            self._saves.planner.follow(self._plans)

    def _save(self, original: Function, model: object, trial: object, *args: Nest) -> None:
        trainer, state = self._trainer, self._trainer.state
        folder = trainer._get_output_dir(trial=trial)
        path = os.path.join(folder, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
        save = functools.partial(original, model, trial, *args)
        with ExitStack() as stack:
            if trainer.args.world_size > 1:  # A write may be tried again, so it waits for no one.
                trainer.store_flos()
                stack.enter_context(patch(trainer, "store_flos", _nothing))
                stack.enter_context(patch(torch.distributed, "barrier", _nothing, this_thread=True))
            full = self._write(save, path) if trainer.args.should_save else None
            self._was_skipped = self._view.any_rank(full is not None)
            if not self._was_skipped and not trainer.args.should_save:
                with suppress_disk_full():
                    save()  # Only its RNG state, without which a run still resumes.
        if state.best_global_step == state.global_step:
            if full:
                is_better = operator.gt if trainer.args.greater_is_better else operator.lt
                name = trainer.args.metric_for_best_model
                monitor = Monitor(name, is_better, lambda: self._best_saved)
                self._saves.note_skipped_score(_SERIES, state.best_metric, monitor)
            else:
                self._best_saved = state.best_metric
        if full or (self._was_skipped and not self._saves.skips):
            self._saves.skip_or_raise(full or disk_full(path), _SERIES)

    def _write(self, save: Callable[[], None], path: str) -> DiskFull | None:
        """Have `save` write in a workspace, and hold back its rotation and upload until then."""
        trainer, state = self._trainer, self._trainer.state
        best, afterwards = state.best_model_checkpoint, list[Callable[[], object]]()

        def write(staged: str) -> None:
            afterwards.clear()
            state.best_model_checkpoint = best
            finals = {os.path.dirname(staged): os.path.dirname(path), staged: path}

            def final(value: Nest) -> Nest:
                return finals.get(value, value) if isinstance(value, str) else value

            def later(call: Function, *args: Nest, **kwargs: Nest) -> None:
                named = {name: final(value) for name, value in kwargs.items()}
                afterwards.append(functools.partial(call, *map(final, args), **named))

            def with_final_best(call: Function, *args: Nest, **kwargs: Nest) -> None:
                state.best_model_checkpoint = final(state.best_model_checkpoint)
                call(*args, **kwargs)

            rotation = (
                (trainer, "_rotate_checkpoints")
                if hasattr(trainer, "_rotate_checkpoints")
                else (transformers.trainer, "rotate_checkpoints")
            )
            with (
                patch(trainer, "_get_output_dir", lambda *_, **__: os.path.dirname(staged)),
                patch(state, "save_to_json", with_final_best),
                patch(trainer, "_push_from_checkpoint", later),
                patch(*rotation, later, this_thread=True),
            ):
                save()

        try:
            self._saves.write(Save(path, write, self._size()), _SERIES)
        except DiskFull as full:
            state.best_model_checkpoint = best
            return full
        for call in afterwards:
            call()
        return None

    def _on_save(self, original: Function, *args: Nest) -> TrainerControl:
        """Hide a skipped save from the callbacks, which might write into its folder."""
        was_skipped, self._was_skipped = self._was_skipped, False
        if not was_skipped:
            return original(*args)
        self._trainer.control.should_save = False
        return self._trainer.control

    def _size(self) -> int | None:
        return estimated(lambda: self._view.checkpoint_size(not self._trainer.args.save_only_model))

    def _plans(self, epoch_steps: float) -> list[SavePlan]:
        args, state = self._trainer.args, self._trainer.state
        if args.save_strategy == "no":
            return []
        is_best = args.save_strategy == "best"
        every = state.save_steps if args.save_strategy == "steps" else 0
        if is_best and args.eval_strategy == "steps":
            every = state.eval_steps
        kept = glob.glob(os.path.join(glob.escape(args.output_dir), PREFIX_CHECKPOINT_DIR + "*"))
        plan = SavePlan(
            _SERIES,
            os.path.abspath(args.output_dir),
            self._size(),
            keeps=args.save_total_limit or math.inf,
            has=min(len(kept), args.save_total_limit or 0),
            rotates=True,
            per_epoch=epoch_steps / every if every else 1,
            advice="set save_total_limit, or save_only_model=True",
            if_improving=is_best,
        )
        return [plan]


def _nothing(*args: object, **kwargs: object) -> None:
    pass
