"""A logger that meets a really full disk doesn't end the run."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from memguard_callbacks import MemGuard, explain
from tests.storage.disks import MIB, exhaustive, fill, mount, of_kind, unfill
from tests.support.children import on_stacks

EPOCHS = 6
WIDE = {f"metric_{number}": 0.123456789 for number in range(400)}  # A row takes over a block.


def fit_lightning(logger, *callbacks, at=None, widens_at=None):
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            (at or {}).get(self.current_epoch, lambda: None)()
            self.log("epoch_number", float(self.current_epoch))
            if hasattr(self.logger.experiment, "add_text"):
                self.logger.experiment.add_text("note", "x" * 5000)
                self.logger.experiment.flush()
            else:
                late = {"late": 1.0} if self.current_epoch == widens_at else {}
                self.logger.log_metrics({**WIDE, **late}, self.global_step)
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(
        max_epochs=EPOCHS,
        logger=logger,
        callbacks=list(callbacks),
        log_every_n_steps=1,
        enable_checkpointing=False,
        **quiet,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2, 2), batch_size=2))
    return trainer


def new_guard(**settings):
    return MemGuard(log_dir=None, **settings)


def assert_dies_of_the_disk(fit):
    with pytest.raises(Exception) as caught:  # noqa: PT011
        fit()
    assert explain(caught.value).resource == "disk"


@pytest.mark.parametrize("name", ["CSVLogger", "TensorBoardLogger"])
@on_stacks("lightning")
def test_lightning_goes_on_to_the_end(stack, name):
    import pytorch_lightning as pl

    kind, disk = getattr(pl.loggers, name), mount("disk", MIB)
    at, before, guard = {2: lambda: fill(disk)}, dict(vars(kind)), new_guard()
    assert fit_lightning(kind(disk), guard, at=at).global_step == EPOCHS
    assert [event.kind for event in guard.events] == ["log_skipped"]
    assert all(vars(kind)[name] is value for name, value in before.items())
    unfill(disk)
    assert_dies_of_the_disk(
        lambda: fit_lightning(kind(disk), new_guard(on_disk_full="raise"), at=at)
    )


@pytest.mark.parametrize("widens_at", [None, 2])
@on_stacks("lightning")
def test_lightnings_csv_file_has_every_row_once_when_room_returns(stack, widens_at):
    from pytorch_lightning.loggers import CSVLogger

    disk, guard = mount("disk", MIB), new_guard()
    at = {2: lambda: fill(disk), 4: lambda: unfill(disk)}
    fit_lightning(logger := CSVLogger(disk), guard, at=at, widens_at=widens_at)
    with open(Path(logger.log_dir, "metrics.csv"), newline="") as file:
        rows = [row for row in csv.DictReader(file, strict=True) if row["metric_0"]]
    assert [int(row["step"]) for row in rows] == list(range(EPOCHS))
    assert {row["metric_399"] for row in rows} == {rows[0]["metric_0"]}
    assert len(of_kind(guard, "log_skipped")) == 1


@pytest.mark.parametrize(
    ("library", "name", "options"),
    [
        ("keras", "CSVLogger", {}),
        exhaustive("keras", "TensorBoard", {}),
        ("keras", "TensorBoard", {"update_freq": "batch", "histogram_freq": 1}),
        exhaustive("tf_keras", "CSVLogger", {}),
        exhaustive("tf_keras", "TensorBoard", {}),
    ],
)
@on_stacks("tensorflow")
def test_keras_goes_on_to_the_end(stack, library, name, options):
    keras, disk, x = pytest.importorskip(library), mount("disk", MIB), np.ones((4, 2), "float32")

    def fit(*guards):
        for leftover in disk.iterdir():
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        hooks = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: fill(disk),
            on_epoch_end=lambda _, logs: logs.update(WIDE if name == "CSVLogger" else {}),
        )
        logger = getattr(keras.callbacks, name)(str(disk / "log"), **options)
        callbacks = [hooks, logger, *guards]
        return model.fit(x, x[:, 0], 2, 3, 0, callbacks, validation_data=(x, x[:, 0]))

    guard = new_guard()
    assert fit(guard).epoch == [0, 1, 2]
    assert [event.details for event in of_kind(guard, "log_skipped")] == [{"logger": name}]
    assert_dies_of_the_disk(fit)
