"""The guard beside Lightning's callbacks, loggers, Tuner and command line."""

import contextlib
import importlib
import io
import sys
from pathlib import Path

import pytest

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.habits.test_keras import assert_same_columns, rows_of
from tests.keras.test_logging import HOST_USED, board_tags
from tests.support.children import on_stacks
from tests.support.limits import MIB, limited
from tests.support.outcomes import kinds, largest_difference, new_guard

on_lightning = on_stacks("lightning")


REAL = {"ballast": False, "per_row": 2 * MIB}


def real_limit(stack):
    tighten_heap()
    return limited(stack, headroom=48 * MIB)


def costly_at_first(module):
    """Have only the first two steps of a fit, and the validation after them, need much memory."""

    def choose(*_):
        module.fails_in = "forward" if module.global_step < 2 else None

    module.on_train_batch_start = choose
    return module


def weights(module):
    return [value.numpy().copy() for value in module.state_dict().values()]


@pytest.mark.parametrize(
    "bar", ["TQDMProgressBar", pytest.param("RichProgressBar", marks=pytest.mark.exhaustive)]
)
@on_lightning
def test_the_usual_callbacks_do_the_same_beside_whole_and_split_steps(stack, bar):
    import pytorch_lightning as pl
    import torch

    from tests.support.lightning_jobs import Classifier, loader, new_trainer

    class Module(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.9)
            schedule = {"scheduler": plateau, "monitor": "val_loss"}
            return {"optimizer": optimizer, "lr_scheduler": schedule}

    def train(name, *guard):
        pl.seed_everything(0, verbose=False)
        # No epoch improves by this much, so the rate falls and the run stops early.
        stopper = pl.callbacks.EarlyStopping("val_loss", min_delta=9, patience=3)
        usual = [stopper, pl.callbacks.LearningRateMonitor(), getattr(pl.callbacks, bar)()]
        loggers = [pl.loggers.CSVLogger(name, ""), pl.loggers.TensorBoardLogger(name, "", 1)]
        options = {"logger": loggers, "enable_progress_bar": True, "num_sanity_val_steps": 1}
        module = costly_at_first(Module(**REAL))
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            new_trainer([*guard, *usual], max_epochs=9, **options).fit(module, loader(), loader())
        assert "2/2" in shown.getvalue()
        assert "memguard/" not in shown.getvalue()
        rows, tags = rows_of(f"{loggers[0].log_dir}/metrics.csv"), board_tags(name)
        assert sum(bool(row.get(HOST_USED)) for row in rows) == 4 * len(guard)
        assert tags.count(HOST_USED) == 4 * len(guard)
        own_tags = sorted(tag for tag in tags if "memguard" not in tag and tag != "epoch")
        return weights(module), [row for row in rows if not row.get(HOST_USED)], own_tags

    expected, expected_rows, expected_tags = train("plain")
    assert [float(r["lr-SGD"]) for r in expected_rows if r["lr-SGD"]] == [0.1, 0.1, 0.05, 0.025]
    for name, limit in (("whole", contextlib.nullcontext()), ("split", real_limit(stack))):
        guard = new_guard(sample_seconds=3600)  # Or a slow run would log within an epoch too.
        with limit:
            found, rows, tags = train(name, guard)
        assert bool(kinds(guard)) == (name == "split")
        assert largest_difference(expected, found) <= (1e-5 if name == "split" else 0)
        assert_same_columns(expected_rows, rows)
        assert tags == expected_tags


def tunable(batch_size, **options):
    import pytorch_lightning as pl
    import torch

    from tests.support.lightning_jobs import Classifier, loader, table

    class Tunable(Classifier):
        def val_dataloader(self):
            return loader(*table(2))

        def train_dataloader(self):
            return loader(*table(128), batch_size=self.batch_size)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.lr)

    pl.seed_everything(0, verbose=False)
    module = Tunable(**options)
    module.batch_size, module.lr = batch_size, 0.1
    return module


@on_lightning
def test_the_batch_size_finder_sees_the_error_and_the_fit_after_it_is_guarded(stack):
    from pytorch_lightning.callbacks import BatchSizeFinder
    from pytorch_lightning.tuner import Tuner

    from tests.support.lightning_jobs import new_trainer

    guard = new_guard(split_step="last")
    with limited(stack):
        assert Tuner(new_trainer([])).scale_batch_size(tunable(2)) == 8
        trainer, module = new_trainer([guard], max_epochs=1), tunable(2)
        assert Tuner(trainer).scale_batch_size(module) == 8
        new_trainer([guard, BatchSizeFinder()], max_epochs=1).fit(in_one_go := tunable(2))
        assert in_one_go.batch_size == 8
        assert guard.events == []
        module.batch_size = 32
        new_trainer([guard], max_epochs=1).fit(module)
    assert "split" in kinds(guard)
    assert {run.status for run in guard.report().runs} == {"finished"}


@on_lightning
def test_the_batch_size_finder_stays_under_host_limit(stack):
    import psutil
    from pytorch_lightning.tuner import Tuner

    from tests.support.lightning_jobs import new_trainer
    from tests.support.limits import HEADROOM

    guard = new_guard(host_limit=psutil.Process().memory_info().rss + HEADROOM)
    assert Tuner(new_trainer([guard])).scale_batch_size(tunable(2)) == 8


@on_lightning
def test_the_learning_rate_finder_draws_the_same_curve(stack):
    from pytorch_lightning.tuner import Tuner

    from tests.support.lightning_jobs import new_trainer

    def find_and_fit(*guard):
        trainer, module = new_trainer(guard, max_epochs=4), costly_at_first(tunable(32, **REAL))
        curve = Tuner(trainer).lr_find(module, num_training=16, early_stop_threshold=None)
        trainer.fit(module)
        assert module.lr == pytest.approx(curve.suggestion())
        return curve.results["loss"], module

    expected, plain = find_and_fit()
    for splits in (False, True):
        with real_limit(stack) if splits else contextlib.nullcontext():
            found, module = find_and_fit(guard := new_guard())
        assert found == pytest.approx(expected, abs=1e-5 * splits)
        assert module.lr == plain.lr
        assert largest_difference(weights(plain), weights(module)) <= 1e-5 * splits
        assert bool(kinds(guard)) == splits


@on_lightning
def test_a_run_resumes_the_same_with_the_guard_on_either_side(stack):
    import warnings

    import pytorch_lightning as pl
    import torch

    from tests.support.lightning_jobs import Classifier, job, loader, new_trainer

    def half(folder, epochs, *guard, resume=None):
        pl.seed_everything(0, verbose=False)
        saver, module = pl.callbacks.ModelCheckpoint(folder, save_last=True), Classifier(**REAL)
        trainer = new_trainer([*guard, saver], max_epochs=epochs, enable_checkpointing=True)
        trainer.fit(module, loader(), ckpt_path=resume)
        return weights(module)

    warnings.filterwarnings("error", ".*MemGuard")  # Lightning names callbacks that are missing.
    expected, before, after = job(lambda: Classifier(**REAL))([]).weights, new_guard(), new_guard()
    half("plain", 1)
    with real_limit(stack):
        half("guarded", 1, before)
        resumed = [half("plain", 2, after, resume="plain/last.ckpt")]
    assert "MemGuard" not in torch.load("guarded/last.ckpt", weights_only=True)["callbacks"]
    resumed.append(half("guarded", 2, resume="guarded/last.ckpt"))
    assert max(largest_difference(expected, found) for found in resumed) <= 1e-5
    assert kinds(before)
    assert kinds(after)


CONFIG = """
trainer:
  accelerator: cpu
  max_epochs: 1
  callbacks:
    - class_path: memguard_callbacks.MemGuard
      init_args:
        min_batch_size: 2
        host_limit: 64GiB
        on_disk_full: raise
        spill_dir: spill
        log_dir: null
        loss_weight: builtins.len
"""


@pytest.mark.parametrize(
    "package",
    ["pytorch_lightning", pytest.param("lightning.pytorch", marks=pytest.mark.exhaustive)],
)
@on_lightning
def test_the_command_line_builds_a_guard_from_yaml_and_from_its_own_saved_config(stack, package):
    from memguard_callbacks import MemGuard  # Older than `lightning`, newer than its twin.
    from tests.support.torch_ballast import ballast

    pl, torch = pytest.importorskip(package), sys.modules["torch"]

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return ballast(self.layer(batch)).mean()

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(32, 2), 32)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Cli(importlib.import_module(f"{package}.cli").LightningCLI):
        def before_fit(self):
            (self.guard,) = (c for c in self.trainer.callbacks if isinstance(c, MemGuard))

    Path("config.yaml").write_text(CONFIG)
    sys.argv = ["train.py"]
    for config in ("config.yaml", "lightning_logs/version_0/config.yaml"):
        with limited(stack):
            guard = Cli(Module, args=["fit", "--config", config]).guard
        settings = guard.settings
        assert (settings.min_batch_size, settings.host_limit) == (2, 64 << 30)
        assert (settings.spill_dir, settings.log_dir, settings.loss_weight) == ("spill", None, len)
        assert settings.split_step == "first"
        assert "split" in kinds(guard)
