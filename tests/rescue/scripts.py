"""A competition's script on each stack: folds, shuffling, augmentation, schedules and a best model.

Each takes callbacks, a fold's rows, `reach` and a variation, and returns all that its user would
see. It calls `reach` with "step", "validation" or "epoch_end" in each of those.
"""

import os
import random
import re
from pathlib import Path

import numpy as np

ROWS, BATCH, EPOCHS = 20, 4, 3
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROWS + 8, 4)).astype("float32")
Y = (X[:, :1] * X[:, 1:2] + _rng.normal(size=(len(X), 1))).astype("float32")

VARIATIONS = {
    "keras": "arrays py_dataset generator steps_per_epoch stride averaged loader",
    "tensorflow": "arrays py_dataset generator steps_per_epoch stride tf_data tf_repeat"
    " tf_unsized tf_augmented",
    "lightning": "plain accumulated workers persistent sampler iterable two_loaders"
    " often_validated max_steps finetuned averaged batches",
    "transformers": "plain accumulated workers persistent by_steps iterable iterable_accumulated",
}


def variations(stack):
    seed = os.environ.get("SWEEP_SEED", "0")
    drawn = [f"drawn_{seed}_{number}" for number in range(4)]
    return VARIATIONS.get(stack, VARIATIONS["keras"]).split() + drawn


def drawn(variation, **options):
    """Set the options that a variation names to their first values, or some for "drawn_<seed>"."""
    if not variation.startswith("drawn"):
        return {name: values[0] for name, values in options.items() if name in variation.split()}
    rng = random.Random(f"{variation} {list(options)}")
    chosen = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.35}
    print("Options:", chosen)
    return chosen


def fold_rows(fold):
    order = np.roll(np.arange(len(X)), 8 * fold)
    return order[:ROWS], order[ROWS:]


def script_of(stack):
    return {"lightning": in_lightning, "transformers": in_transformers}.get(stack, in_keras)


def noise():
    return np.float32(np.random.normal() + random.random()) / 10


def in_keras(guards, rows, held_out, reach, variation):
    import keras

    x, y, calls = X[rows], Y[rows], keras.callbacks

    class Batches(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order = np.arange(ROWS)

        def __len__(self):
            return ROWS // BATCH

        def __getitem__(self, index):
            taken = self.order[index * BATCH :][:BATCH]
            return x[taken] + noise(), y[taken]

        def on_epoch_end(self):
            np.random.shuffle(self.order)

    class Warmup(calls.Callback):
        def __init__(self):
            self.weight = keras.Variable(1.0, trainable=False)

        def on_train_begin(self, logs=None):
            self.steps = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.steps += 1
            reach("step")

        def on_train_batch_end(self, batch, logs=None):
            reach("step_end")

        def on_test_batch_begin(self, batch, logs=None):
            reach("validation")

        def on_epoch_end(self, epoch, logs=None):
            logs["steps"] = self.steps
            self.weight.assign(self.weight * 0.9)
            scale.assign(scale * 0.9)
            reach("epoch_end")

    def endless(rng):
        while True:
            taken = rng.permutation(ROWS)[:BATCH]
            yield x[taken], y[taken]

    def augmented(x, y):
        import tensorflow as tf

        return x + tf.random.normal(()), y

    def pipeline():
        import tensorflow as tf

        shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(ROWS)
        return shuffled.map(lambda x, y: (2 * x, y), 2).batch(BATCH).prefetch(2)

    data = {
        "py_dataset": lambda: {"x": Batches()},
        "generator": lambda: {"x": endless(np.random.default_rng(1)), "steps_per_epoch": 5},
        "steps_per_epoch": lambda: {"x": x, "y": y, "batch_size": 2, "steps_per_epoch": 5},
        "loader": lambda: {"x": torch_loader(rows, "plain")},
        "tf_data": lambda: {"x": pipeline()},
        "tf_augmented": lambda: {"x": pipeline().map(augmented)},
        "tf_repeat": lambda: {"x": pipeline().repeat(), "steps_per_epoch": 4},
        "tf_unsized": lambda: {"x": pipeline().filter(lambda *_: True)},
    }.get(variation, lambda: {"x": x, "y": y, "batch_size": BATCH})()
    data["validation_data"] = X[held_out], Y[held_out]
    data |= drawn(
        variation,
        batch_size=[3, 20],
        shuffle=[False],
        sample_weight=[np.arange(ROWS) / 9],
        initial_epoch=[1],
        validation_freq=[2],
        validation_steps=[1],
        steps_per_epoch=[1, 3],
    )
    if drawn(variation, split=[True]):
        data.update(validation_data=None, validation_split=0.2)
    layers = keras.layers
    model = keras.Sequential(
        [
            *drawn(variation, first=[layers.GaussianNoise(0.1)]).values(),
            layers.Dense(8),
            layers.BatchNormalization(),
            layers.Dropout(0.2),
            layers.Dense(1),
        ]
    )
    model.scale = scale = keras.Variable(1.0, trainable=False)
    settings = drawn(variation, gradient_accumulation_steps=[2, 3], use_ema=[True], clipnorm=[0.1])
    optimizer = keras.optimizers.Adam(0.1, **{"use_ema": variation == "averaged", **settings})
    stride = drawn(variation, stride=[2, 3]).get("stride", 1 + (variation == "stride"))
    warmup = Warmup()

    def loss(expected, found):
        weight = 1 if keras.config.backend() == "jax" else warmup.weight  # JAX would fix its value.
        return keras.losses.mean_squared_error(expected, found * scale) * weight

    model.compile(optimizer, loss, metrics=["mae"], steps_per_execution=stride)
    patience = drawn(variation, patience=[1]).get("patience", 9)
    callbacks = [
        calls.ReduceLROnPlateau(patience=1, min_delta=9),
        calls.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        calls.EarlyStopping(patience=patience, restore_best_weights=True, mode="max"),
        calls.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
        calls.CSVLogger("log.csv"),
        *[calls.SwapEMAWeights()] * (variation == "averaged"),
        warmup,
    ]
    history = model.fit(
        **data,
        epochs=EPOCHS,
        validation_batch_size=BATCH,
        verbose=0,
        callbacks=[*guards, *callbacks],
    )
    if any(guard.stopped for guard in guards):
        return None
    seen = {
        "weights": model.get_weights(),
        "optimizer": [variable.numpy() for variable in optimizer.variables],
        "history": {key: v for key, v in history.history.items() if "memguard/" not in key},
        "table": [line.split(",")[:6] for line in Path("log.csv").read_text().splitlines()],
    }
    model.load_weights("best.weights.h5")
    return {**seen, "predictions": keras.ops.convert_to_numpy(model(X[held_out]))}


class Shift:
    def __init__(self):
        self.by = 0.1

    def __call__(self, x):
        return x + self.by


def follow_curriculum(epoch, network, data):
    """Change what earlier epochs' hooks are not run again to change."""
    network[1].eps *= 9
    network[2].p += 0.1
    if hasattr(data, "transforms"):
        data.transforms[0].by += 0.1
        data.is_augmented = epoch != 1


def tune_unheard(data, variation):
    """Change a data set after a step, which its workers' copies don't hear of."""
    if variation in ("workers", "persistent"):
        data.transforms[0].by += 0.01


def torch_loader(rows, variation, as_dict=False):
    import torch

    class Rows(torch.utils.data.Dataset):
        def __init__(self):
            self.rows, self.rng = rows, np.random.default_rng(2)
            self.transforms, self.is_augmented = [Shift()], True

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, index):
            x = X[self.rows[index]] + noise() + torch.rand(()).item() / 9 + self.rng.random() / 9
            x = self.transforms[0](x) if self.is_augmented else x
            y = Y[self.rows[index]]
            return {"x": np.float32(x), "labels": y} if as_dict else (np.float32(x), y)

    class Streamed(torch.utils.data.IterableDataset):
        def __init__(self):
            self.data, self.epoch = Rows(), 0

        def set_epoch(self, epoch):  # transformers calls it, as for the streams of `datasets`.
            self.epoch = epoch

        def __iter__(self):
            order = np.roll(np.random.permutation(len(rows)), self.epoch)
            return (self.data[index] for index in order)

    class Buckets:
        def __init__(self):
            self.order = list(range(len(rows)))

        def __len__(self):
            return len(rows) // BATCH

        def __iter__(self):
            random.shuffle(self.order)
            return (self.order[at : at + BATCH] for at in range(0, len(rows), BATCH))

    loader = torch.utils.data.DataLoader
    if as_dict:
        return Streamed() if "iterable" in variation else Rows()
    if variation == "iterable":
        return loader(Streamed(), BATCH)
    if variation == "sampler":
        return loader(Rows(), batch_sampler=Buckets())
    workers = {"num_workers": 2, "persistent_workers": variation == "persistent"}
    return loader(Rows(), BATCH, True, **workers if variation in ("workers", "persistent") else {})


def torch_network():
    import torch
    from torch import nn

    class Centred(nn.Module):
        """Keeps a mean that no checkpoint has, counts its evaluations, and builds a part late."""

        def __init__(self):
            super().__init__()
            self.is_built = False
            self.register_buffer("mean", torch.zeros(()), persistent=False)
            self.register_buffer("evaluations", torch.zeros(()))

        def forward(self, x):
            if not self.is_built:
                self.squash, self.is_built = nn.Softsign(), True
            if self.training:
                self.mean.lerp_(x.detach().float().mean(), 0.5)
            self.evaluations += not self.training
            return x + self.squash(self.mean + self.evaluations) / 9

    first = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)
    return nn.Sequential(*first, Centred(), nn.Linear(8, 1))


def in_lightning(guards, rows, held_out, reach, variation):
    import pytorch_lightning as pl
    import torch
    import torchmetrics

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.error = torch_network(), torchmetrics.MeanAbsoluteError()
            self.register_buffer("average", self.net[0].weight.detach().clone())

            self.losses, self.scores, self.penalty = [], {}, 0.0

        def on_train_start(self):
            self.first = [self.net[0].weight.detach()]  # It shares the weight's memory.

        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.penalty = 0.01
            self.scale = 1 + torch.rand(())
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

        def training_step(self, batch, index):
            x, y = map(torch.cat, zip(*batch, strict=True)) if variation == "two_loaders" else batch
            loss = (self.net(x) - y).square().mean() * self.scale
            self.log("loss", loss, prog_bar=True, on_epoch=True)
            reach("step")
            self.error(self.net(x), y)
            self.log("error", self.error, on_step=False, on_epoch=True)
            return loss + self.penalty * (self.first[0] * self.net[0].weight).sum()

        def on_train_batch_start(self, *_):
            self.average.lerp_(self.net[0].weight.detach(), 0.1)

        def on_train_batch_end(self, outputs, *_):
            self.losses.append(outputs["loss"])
            tune_unheard(getattr(data, "dataset", None), variation)
            reach("step_end")

        def on_train_epoch_end(self):
            self.scores[self.current_epoch] = torch.stack(self.losses).mean()
            self.losses.clear()
            follow_curriculum(self.current_epoch, self.net, getattr(data, "dataset", None))

        def on_validation_start(self):
            weight = self.net[0].weight
            self.trained = weight.data
            weight.data = self.average.clone() if variation == "averaged" else weight.data

        def validation_step(self, batch, index):
            if not self.trainer.sanity_checking:
                reach("validation")
            self.log("score", (self.net(batch[0]) - batch[1]).square().mean())

        def on_validation_end(self):
            self.net[0].weight.data = self.trained

        def configure_optimizers(self):
            made = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.1)
            schedules = torch.optim.lr_scheduler
            plateau = schedules.ReduceLROnPlateau(made, patience=0, threshold=0.9)
            stepwise = {"scheduler": schedules.StepLR(made, 1, 0.99), "interval": "step"}
            by_score = {"scheduler": plateau, "monitor": "score", "strict": False}
            if isinstance(others.get("average"), calls.StochasticWeightAveraging):
                return [made], [stepwise]  # It takes only one.
            return [made], [by_score] if variation == "finetuned" else [stepwise, by_score]

    class History(pl.Callback):
        def __init__(self):
            self.rows = []

        def on_train_epoch_end(self, trainer, module):
            metrics = trainer.callback_metrics
            self.rows.append({k: v.item() for k, v in metrics.items() if "memguard/" not in k})
            reach("epoch_end")

    class Unfreeze(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer)
                module.lr_schedulers().min_lrs.append(0)

    def weights_in(path):
        return path and torch.load(path, weights_only=False)["state_dict"]

    history = History()
    best = pl.callbacks.ModelCheckpoint(f"saved{rows[0]}", "best", "score", save_last=True)
    options = {
        "accumulated": {"accumulate_grad_batches": 3},
        "often_validated": {"val_check_interval": 2, "accumulate_grad_batches": 3},
        "max_steps": {"max_steps": 12},
    }.get(variation, {})
    options |= drawn(
        variation,
        accumulate_grad_batches=[2, 3, 8],
        val_check_interval=[2, 0.5],
        limit_train_batches=[3, 4],
        limit_val_batches=[1],
        max_steps=[4, 10],
        check_val_every_n_epoch=[2],
        min_epochs=[2],
        reload_dataloaders_every_n_epochs=[2, 1],
        num_sanity_val_steps=[0],
        gradient_clip_val=[0.1],
        precision=["bf16-mixed"],
    )
    calls = pl.callbacks
    others = drawn(
        variation,
        stop=[calls.EarlyStopping("score", 9, patience, strict=False) for patience in (1, 2)],
        average=[calls.StochasticWeightAveraging(0.01, 2, 1), calls.WeightAveraging()],
        save=[calls.ModelCheckpoint(f"saved{rows[0]}", every_n_train_steps=3, save_top_k=-1)],
    )
    if "accumulate_grad_batches" not in options:
        others |= drawn(variation, accumulate=[calls.GradientAccumulationScheduler({1: 2})])
    if variation == "finetuned":
        others["unfreeze"] = Unfreeze()
    trainer = pl.Trainer(
        max_epochs=EPOCHS,
        callbacks=[*guards, history, best, *others.values()],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    net, data = Net(), torch_loader(rows, variation)
    if variation == "two_loaders":
        data = [data, torch_loader(rows[:8], "plain")]
    if variation == "batches":
        data = pl.utilities.CombinedLoader(_Shuffled(list(data)))
    trainer.fit(net, data, torch_loader(held_out, "persistent" * (variation == "persistent")))
    if any(guard.stopped for guard in guards):
        return None
    optimizer = trainer.optimizers[0].state_dict()
    if isinstance(others.get("average"), calls.StochasticWeightAveraging):
        del optimizer["param_groups"]  # Its last epoch makes no update, and has another scheduler.
    return {
        "weights": net.state_dict(),
        "optimizer": optimizer,
        "history": history.rows,
        "scores": net.scores,
        "logged": {k: v for k, v in trainer.logged_metrics.items() if "memguard/" not in k},
        "shown": {k: v for k, v in trainer.progress_bar_metrics.items() if "memguard/" not in k},
        "steps": trainer.global_step,
        "files": sorted(os.listdir(best.dirpath)),
        "best": weights_in(best.best_model_path),
        "last": weights_in(best.last_model_path),
        "predictions": net.net.eval()(torch.from_numpy(X[held_out])),
    }


class _Shuffled:
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(random.sample(self.batches, len(self)))


def in_transformers(guards, rows, held_out, reach, variation):
    import torch
    import transformers

    class Net(torch.nn.Module):
        main_input_name = "x"

        def __init__(self):
            super().__init__()
            self.net, self.scale, self.calls = torch_network(), 1.0, 0

        def forward(self, x, labels):
            self.calls += self.training
            output = self.net(x) * self.scale + self.calls / 100
            reach("step" if self.training else "validation")
            return {"loss": (output - labels).square().mean(), "logits": output}

        def num_parameters(self, **_):  # The trainer counts its operations by this.
            return 100

    class Epochs(transformers.TrainerCallback):
        def __init__(self):
            self.scores = []

        def on_train_begin(self, *args, model, **kwargs):
            self.model, self.average = model, torch.optim.swa_utils.AveragedModel(model.net)

        def on_optimizer_step(self, *args, **kwargs):
            self.average.update_parameters(self.model.net)

        def on_evaluate(self, *args, model, metrics, **kwargs):
            self.scores.append(metrics["eval_loss"])
            model.scale *= 0.9

        def on_step_end(self, *args, **kwargs):
            tune_unheard(trainer.train_dataset, variation)
            reach("step_end")

        def on_epoch_end(self, arguments, state, *args, model, **kwargs):
            follow_curriculum(round(state.epoch) - 1, model.net, trainer.train_dataset)
            reach("epoch_end")

    often = "steps" if variation == "by_steps" or "iterable" in variation else "epoch"
    arguments = {
        "num_train_epochs": EPOCHS,
        "max_steps": 13 if "iterable" in variation else -1,
        "learning_rate": 0.1,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "gradient_accumulation_steps": 2 if "accumulated" in variation else 1,
        "dataloader_num_workers": 2 * (variation in ("workers", "persistent")),
        "dataloader_persistent_workers": variation == "persistent",
        "eval_strategy": often,
        "save_strategy": often,
        "eval_steps": 4,
        "save_steps": 4,
        "logging_steps": 3,
        "include_num_input_tokens_seen": True,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "seed": int(rows[0]),
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments |= drawn(
        variation,
        num_train_epochs=[1, 2.5],
        max_steps=[7, 10],
        gradient_accumulation_steps=[2, 3, 8],
        per_device_train_batch_size=[3, 6],
        dataloader_drop_last=[True],
        lr_scheduler_type=["reduce_lr_on_plateau", "cosine"],
        warmup_steps=[2],
        optim=["adafactor", "sgd"],
        eval_on_start=[True],
        eval_delay=[2],
        logging_strategy=["epoch"],
        logging_first_step=[True],
        save_only_model=[True],
        save_total_limit=[2, None],
        bf16=[True],
    )
    for often in drawn(variation, often=["steps"]).values():
        arguments.update(eval_strategy=often, save_strategy=often)
    patience = drawn(variation, patience=[1, 5]).get("patience", 2)
    trainer = transformers.Trainer(
        Net(),
        transformers.TrainingArguments("out", **arguments),
        train_dataset=torch_loader(rows, variation, as_dict=True),
        eval_dataset=torch_loader(held_out, "plain", as_dict=True),
        callbacks=[*guards, epochs := Epochs(), transformers.EarlyStoppingCallback(patience, 9)],
    )
    result = trainer.train()
    if any(guard.stopped for guard in guards):
        return None

    def untimed(row):
        return {key: row[key] for key in row if not re.search("runtime|per_second|memguard", key)}

    return {
        "weights": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "history": list(map(untimed, trainer.state.log_history)),
        "result": [*result[:2], untimed(result.metrics)],
        "scores": epochs.scores,
        "average": epochs.average.state_dict(),
        "best": os.path.relpath(trainer.state.best_model_checkpoint or "none"),
        "files": sorted(os.listdir("out")) if rows[0] else [],  # The first fold's are overwritten.
        "predictions": trainer.model.net.eval()(torch.from_numpy(X[held_out])),
    }
