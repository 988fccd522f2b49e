"""Saves that every rank writes a part of, as under FSDP, and that bypass `checkpoint_io`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from memguard_callbacks.frameworks import lineage
from memguard_callbacks.paths import is_remote
from memguard_callbacks.storage.files import destination
from memguard_callbacks.storage.methods import stage_beside
from memguard_callbacks.storage.space import disk_full, is_disk_full
from memguard_callbacks.storage.workspace import CannotStage

if TYPE_CHECKING:
    import pytorch_lightning as pl

_SHARDING = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"}


def splits_the_model(strategy: pl.strategies.Strategy) -> bool:
    return not _SHARDING.isdisjoint(lineage(type(strategy)))


def saves_shards(strategy: pl.strategies.Strategy) -> bool:
    classes = lineage(type(strategy))
    if "FSDPStrategy" in classes:
        return strategy._state_dict_type == "sharded"
    if "ModelParallelStrategy" in classes:
        return strategy._save_distributed_checkpoint
    return "DeepSpeedStrategy" in classes


def why_unguarded(strategy: pl.strategies.Strategy) -> str | None:
    if "DeepSpeedStrategy" in lineage(type(strategy)):
        return "DeepSpeed's ranks would wait for ever for one that skipped a save"
    return "they are sharded over several machines" if strategy.num_nodes > 1 else None


def write_shards(write: Callable[[str], None], path: str, is_rank_zero: bool) -> None:
    """Write beside `path` and rename, or raise DiskFull after this rank's last collective.

    All ranks write where rank 0 says, so it alone needs a workspace.
    """

    def write_or_give_up(to: str) -> None:
        try:
            write(to)
        except BaseException as error:
            # torch raises any rank's failure on all. Then rank 0 writes one more file alone.
            failures = [failure for failure, _ in getattr(error, "failures", {}).values()]
            if is_rank_zero and os.path.exists(os.path.join(to, ".metadata")) and to != path:
                failures.append(error)
            if any(map(is_disk_full, failures)):
                raise disk_full(path) from error
            raise

    staged, target = None, destination(path)
    if is_rank_zero and not is_remote(path) and not os.path.isfile(path):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with suppress(CannotStage):
            staged = stage_beside(target)
    if staged is None:
        return write_or_give_up(path)
    with staged.discarded_on_error():
        staged.write(write_or_give_up, target, os.path.basename(target), mirror=False)
        try:
            staged.flush()
            staged.seal()
        except OSError as error:
            if is_disk_full(error):
                raise disk_full(path) from error
            raise
    staged.commit()
