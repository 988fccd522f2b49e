"""Runs without a framework, and small real fits."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np

from memguard_callbacks.trainer_view import FitLength, TrainerView
from memguard_callbacks.watch.leaks import LeakWatch
from tests.support.children import stack_environment

MIB = 1 << 20


class PlainLoop(TrainerView):
    """A trainer that the package has no adapter for."""

    name, framework, backend = "My loop", "loop", "numpy"
    first_epoch_number = 1

    def __init__(self, length=None):
        self.model = np.ones(4)
        self._length = length or FitLength()

    def platform(self):
        return None

    def planned_length(self, steps_done):
        return self._length


def leak_watch(log, trainer):
    """For made-up samples, whose growth no relief could give back."""
    run = SimpleNamespace(task="fit", status="running", log=log, step=0, trainer=trainer)
    return LeakWatch(run, SimpleNamespace(is_resting=True))


def begin_run(guard, task="fit", trainer=None):
    run = guard._new_run(trainer or PlainLoop(), task)
    run.start()
    return run


def start_script(body, *launcher):
    """A new process, with no framework, that runs `body`."""
    script = (
        "import os, sys, time\n"
        "from memguard_callbacks import MemGuard\n"
        "from tests.journal.support import MIB, begin_run\n" + body
    )
    return subprocess.Popen(
        [*launcher, sys.executable, "-c", script],
        env=stack_environment("jax"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def fit(stack, guard, each_step=lambda: None, epochs=2, steps=10, resume=None, **trainer_arguments):
    """Returns the Keras model or the Lightning trainer."""
    x = np.ones((4 * steps, 4), "float32")
    if stack != "lightning":
        import keras

        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        model.compile("adam", "mse")
        hook = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: each_step())
        model.fit(x, x, batch_size=4, epochs=epochs, verbose=0, callbacks=[guard, hook])
        return model

    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def on_train_batch_start(self, *_):
            each_step()

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[guard], **quiet, **trainer_arguments)
    loader = torch.utils.data.DataLoader(x, batch_size=4)
    trainer.fit(Module(), loader, ckpt_path=resume)
    return trainer


def leak(mebibytes):
    kept = []
    return lambda: kept.append(b"x" * (mebibytes * MIB))


def events(guard, kind):
    return [event for event in guard.events if event.kind == kind]
