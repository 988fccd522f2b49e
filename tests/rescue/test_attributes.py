"""What a resumed fit gets back of its objects' attributes, and what it must not get back."""

import time

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from tests.rescue.programs import X, assert_same, train
from tests.rescue.test_resume import RESUME, sigterm_in, stopped_in
from tests.support.children import on_stacks
from tests.support.machine import run_program


@on_stacks("torch")
def test_what_a_callback_leaks_is_not_saved_with_its_state(stack):
    import keras

    class Hoard(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.images, self.count = [], 0

        def on_train_batch_begin(self, batch, logs=None):
            self.images.append(np.empty(8 << 20, "uint8"))
            self.count += 1

    run_program(lambda: train(stack, RESUME, sigterm_in(8), more=lambda: [Hoard()]))
    hoards = [Hoard()]
    train(stack, RESUME, more=lambda: hoards)
    assert (len(hoards[0].images), hoards[0].count) == (9, 18)


@pytest.mark.parametrize("clock", ["time", "perf_counter"])
@on_stacks("lightning")
def test_a_callbacks_own_timer_starts_anew(stack, clock):
    import pytorch_lightning as pl

    class Timer(pl.Callback):
        def on_train_start(self, *_):
            self.start = getattr(time, clock)()

    stopped_in(stack, 8, more=lambda: [Timer()])
    timer, later = Timer(), getattr(time, clock)()
    assert train(stack, RESUME, more=lambda: [timer]).steps == 9
    assert timer.start > later


@on_stacks("lightning")
def test_a_flag_for_a_data_sets_cache_is_not_restored_without_the_cache(stack):
    import torch

    class Cached(torch.utils.data.Dataset):
        def __init__(self, rows):
            self.rows, self.cache, self.is_full = rows, {}, False

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            if not self.is_full:
                self.cache[index] = self.rows[index]
                self.is_full = len(self.cache) == len(self)
            return self.cache[index]

    def data(rows):
        return torch.utils.data.DataLoader(Cached(rows), 4)

    stopped_in(stack, 8, data=data)
    assert_same(resumed := train(stack, RESUME, data=data), train(stack, None, data=data))
    assert resumed.steps == 9


def fit_in_two_parts(make, step, **options):
    """Return the state of `make(tick)`'s module after one whole fit, and after a stopped one."""
    import pytorch_lightning as pl
    import torch

    def fit(guards, tick=lambda step: None):
        torch.manual_seed(0)
        module, data, callbacks = make(tick)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pl.Trainer(max_epochs=3, callbacks=[*guards, *callbacks], **quiet, **options)
        trainer.fit(module, data)
        return {name: value.tolist() for name, value in module.state_dict().items()}

    with pytest.raises(SystemExit):
        fit([MemGuard(resume=True)], sigterm_in(step))
    resumed = fit([guard := MemGuard(resume=True)])
    assert "resume" in [event.kind for event in guard.events]
    return fit([]), resumed


@on_stacks("lightning")
def test_a_growing_cache_and_a_data_modules_size_go_on(stack):
    import pytorch_lightning as pl
    import torch

    class Data(pl.LightningDataModule):
        length = property(lambda self: self.size[0])

        def __init__(self):
            super().__init__()
            self.size = (2, 4)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(X[:16, : self.length], 4)

    class Rotary(pl.LightningModule):
        def __init__(self, tick):
            super().__init__()
            self.tick, self.weight, self.cached = tick, torch.nn.Parameter(torch.ones(())), 0

        def training_step(self, batch):
            self.tick(self.global_step)
            if batch.shape[1] > self.cached:
                self.cached = batch.shape[1]
                self.register_buffer("cos", torch.rand(self.cached, 9000), persistent=False)
            return (batch @ self.cos * self.weight).square().mean()

        def on_train_epoch_end(self):
            self.trainer.datamodule.size = self.trainer.datamodule.length + 1, 4

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    whole, resumed = fit_in_two_parts(
        lambda tick: (Rotary(tick), Data(), []), 5, reload_dataloaders_every_n_epochs=1
    )
    assert whole == resumed


@on_stacks("lightning")
def test_statistics_that_are_swapped_for_averaged_ones_are_not_saved(stack):
    import pytorch_lightning as pl
    import torch

    class Data(pl.LightningDataModule):
        train_dataloader = val_dataloader = lambda self: torch.utils.data.DataLoader(X[:24], 4)

    class Net(pl.LightningModule):
        def __init__(self, tick):
            super().__init__()
            self.tick, self.net = tick, torch.nn.BatchNorm1d(4)

        def training_step(self, batch):
            return self.net(batch).sin().mean()

        def validation_step(self, batch):
            self.tick(self.global_step)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    # After one update and one more batch, the averaged weights are the trained ones.
    whole, resumed = fit_in_two_parts(
        lambda tick: (Net(tick), Data(), [pl.callbacks.WeightAveraging()]),
        1,
        accumulate_grad_batches=2,
        val_check_interval=3,
    )
    assert whole == resumed


@on_stacks("lightning")
def test_lazy_layers_are_built_before_their_statistics_are_restored(stack):
    import pytorch_lightning as pl
    import torch

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(X[:16], 4)

    class Net(pl.LightningModule):
        def __init__(self, tick):
            super().__init__()
            self.tick = tick
            self.net = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d())

        def training_step(self, batch):
            self.tick(self.global_step)
            return self.net(batch).sin().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    whole, resumed = fit_in_two_parts(lambda tick: (Net(tick), Data(), []), 5)
    assert whole == resumed


@on_stacks("torch", "tensorflow")
def test_a_keras_callback_fills_the_scripts_array(stack):
    import keras

    class Fills(keras.callbacks.Callback):
        def __init__(self, scores):
            self.scores = scores
            if stack == "tensorflow":
                tf = pytest.importorskip("tensorflow")
                self.any_shape = tf.Variable(0.0, shape=tf.TensorShape(None))

        def on_epoch_end(self, epoch, logs):
            self.scores[epoch] = logs["loss"]

    whole, resumed = np.zeros(3), np.zeros(3)
    train(stack, None, more=lambda: [Fills(whole)])
    stopped_in(stack, 8, more=lambda: [Fills(np.zeros(3))])
    assert train(stack, RESUME, more=lambda: [Fills(resumed)]).steps == 9
    assert resumed.tolist() == whole.tolist()
