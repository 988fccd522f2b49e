"""A user's script for each of Lightning's DDP launchers: `launched.py STRATEGY LOG_DIR`."""

import json
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch

from memguard_callbacks import MemGuard
from tests.lightning.ddp_cases import Late, only_on
from tests.support.lightning_jobs import loader, new_trainer, table
from tests.support.ranks import limited_rank


class Hungry(Late):
    """Rank 1 holds more memory, and runs out."""

    def on_fit_start(self):
        self.later_per_row = only_on(self.global_rank)
        self.held = bytearray(b"x") * (200 << 20) * self.global_rank
        self.limit = limited_rank()
        self.limit.__enter__()

    def on_fit_end(self):
        self.limit.__exit__(None, None, None)
        torch.save(self.state_dict(), f"weights{self.global_rank}.pt")


def fit(strategy, guard):
    pl.seed_everything(0, verbose=False)
    trainer = new_trainer([guard], strategy=strategy, devices=2, logger=False)
    trainer.fit(Hungry(), loader(*table(224)))
    return trainer


def main(strategy, log_dir):
    guard = MemGuard(log_dir=log_dir or None, split_step="last")
    for _ in guard.folds([1]):
        trainer = fit(strategy, guard)
    if trainer.is_global_zero:
        report = guard.report()
        seen = {
            "events": [[event.kind, event.details.get("rank")] for event in guard.events],
            "fold": float(trainer.callback_metrics["memguard/fold_number"]),
            "report": report.to_dict(),
            "text": str(report),
            "html": report.to_html(),
        }
        Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
