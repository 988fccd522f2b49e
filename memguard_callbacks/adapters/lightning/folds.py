"""Lightning's part in the reset between folds. Imports neither of its two packages."""

from __future__ import annotations

from collections.abc import Container
from typing import TYPE_CHECKING

from memguard_callbacks import nests

if TYPE_CHECKING:
    import pytorch_lightning as pl


def stop_leftover_workers(trainer: pl.Trainer, held_by_user: Container[int]) -> None:
    """Stop the data workers of a trainer whose run is over. `held_by_user` has objects' ids."""
    if not trainer.state.stopped:
        return
    if trainer.interrupted:
        # After an error in validation, Lightning leaves the training workers running.
        trainer.fit_loop.teardown()
    sources = (
        trainer.train_dataloader,
        trainer.val_dataloaders,
        trainer.test_dataloaders,
        trainer.predict_dataloaders,
    )
    for _, loader in nests.leaves(sources):
        # Persistent workers, started again by the user's own pass over the loader. Those of a
        # loader that the user holds stay: new ones would draw other seeds.
        iterator = getattr(loader, "_iterator", None)
        is_held = id(loader) in held_by_user or id(iterator) in held_by_user
        if hasattr(iterator, "_shutdown_workers") and not is_held:
            loader._iterator._shutdown_workers()
            loader._iterator = None
