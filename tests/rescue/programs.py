"""One small, seeded fit on any stack, with Adam, dropout, a schedule and a validation."""

import importlib
import sys
from typing import NamedTuple

import numpy as np

from memguard_callbacks import MemGuard

X = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")


def warm_up(stack):
    """Import once what each of a test's forked programs would otherwise import for itself."""
    adapter = {"lightning": "lightning.session", "transformers": "transformers.session"}
    adapter = {**adapter, "loop": "loop.epochs"}.get(stack, "keras.session")
    importlib.import_module(f"memguard_callbacks.adapters.{adapter}")
    sys.modules.setdefault("gcsfs", None)  # Lightning imports it to ask if a folder is in a cloud.


class Trained(NamedTuple):
    weights: list
    updates: int
    steps: int
    """Those that this process ran."""


def train(stack, guard, each_step=None, epochs=3, steps=6, width=8, in_validation=None, **options):
    """`each_step` and `in_validation` are called before each such step, with its number."""
    guards = [MemGuard(**guard)] if isinstance(guard, dict) else [guard] * (guard is not None)
    counts = {each_step: 0, in_validation: 0, "steps": 0}

    def before(hook, is_training):
        counts["steps"] += is_training
        if hook:
            counts[hook] += 1
            hook(counts[hook] - 1)

    hooks = (lambda *_: before(each_step, True)), (lambda *_: before(in_validation, False))
    fit = {"lightning": _lightning_fit, "transformers": _transformers_fit}.get(stack, _keras_fit)
    x = X[options.pop("first_row", 0) :][: 4 * steps]
    weights, updates = fit(guards, hooks, x, epochs, width, **options)
    return Trained([np.array(weight) for weight in weights], updates, counts["steps"])


def assert_same(one, other):
    assert one.updates == other.updates
    for mine, theirs in zip(one.weights, other.weights, strict=True):
        np.testing.assert_array_equal(mine, theirs)


def _keras_fit(guards, hooks, x, epochs, width, optimizer="adam", data=None, more=list, **options):
    import keras

    class Hooks(keras.callbacks.Callback):
        on_train_batch_begin = staticmethod(lambda *_, **__: hooks[0]())
        on_test_batch_begin = staticmethod(lambda *_, **__: hooks[1]())

    if (seed := options.pop("seed", 0)) is not None:
        keras.utils.set_random_seed(seed)
    rate, held_out = options.pop("dropout", 0.2), X[: 4 * options.pop("validated", 2)]
    layers = keras.layers
    model = keras.Sequential([layers.Dense(width, "relu"), layers.Dropout(rate), layers.Dense(4)])
    model.compile(optimizer, "mse", steps_per_execution=options.pop("stride", 1))
    decay = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    model.fit(
        **({"x": data(x)} if data else {"x": x, "y": x, "batch_size": 4}),
        epochs=epochs,
        shuffle=options.pop("shuffle", False),
        validation_data=(held_out, held_out),
        validation_batch_size=4,
        verbose=0,
        callbacks=[*guards, Hooks(), decay, *more()],
        **options,
    )
    return model.get_weights(), int(model.optimizer.iterations)


def _lightning_fit(
    guards, hooks, x, epochs, width, optimizer="adam", data=None, more=list, **options
):
    import pytorch_lightning as pl
    import torch

    rate, held_out = options.pop("dropout", 0.2), X[: 4 * options.pop("validated", 2)]

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            nn = torch.nn
            self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(rate), nn.Linear(width, 4))

        def on_train_epoch_start(self):
            self.scale = 1 + self.current_epoch

        def training_step(self, batch, batch_idx):
            return self.step(batch) + batch_idx

        def step(self, batch):  # Named as an optimizer's update is.
            hooks[0]()
            return (self.net(batch) - batch).square().mean() * self.scale

        def validation_step(self, batch):
            hooks[1]()
            self.log("score", (self.net(batch) - batch).square().mean())

        def configure_optimizers(self):
            kind = torch.optim.Adam if optimizer == "adam" else torch.optim.SGD
            made = kind(self.parameters(), 0.01)
            each_step = {"scheduler": torch.optim.lr_scheduler.StepLR(made, 1, 0.99)}
            each_epoch = torch.optim.lr_scheduler.StepLR(made, 1, 0.5)
            return [made], [{**each_step, "interval": "step"}, each_epoch]

    torch.seed() if (seed := options.pop("seed", 0)) is None else torch.manual_seed(seed)
    given = options.pop("ckpt_path", None)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet.update(enable_model_summary=False, num_sanity_val_steps=0)
    trainer = pl.Trainer(max_epochs=epochs, callbacks=[*guards, *more()], **{**quiet, **options})
    net, loader = Net(), torch.utils.data.DataLoader
    trainer.fit(net, data(x) if data else loader(x, 4), loader(held_out, 4), ckpt_path=given)
    return net.state_dict().values(), trainer.global_step


def _transformers_fit(guards, hooks, x, epochs, width, optimizer="adam", more=list, **options):
    import torch
    import transformers

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            nn = torch.nn
            self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Linear(width, 4))

        def forward(self, labels):
            hooks[not self.training]()
            return {"loss": (self.net(labels) - labels).square().mean()}

    torch.seed() if (seed := options.pop("seed", 0)) is None else torch.manual_seed(seed)
    options = {"eval_strategy": "epoch", "save_strategy": "no", "seed": seed or 0, **options}
    arguments = transformers.TrainingArguments(
        "out",
        num_train_epochs=epochs,
        optim="adamw_torch" if optimizer == "adam" else optimizer,
        learning_rate=0.01,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        **options,
    )
    rows, held_out = ([{"labels": row} for row in each] for each in (x, X[:8]))
    trainer = transformers.Trainer(
        Net(), arguments, train_dataset=rows, eval_dataset=held_out, callbacks=[*guards, *more()]
    )
    trainer.train()
    return trainer.model.state_dict().values(), trainer.state.global_step
