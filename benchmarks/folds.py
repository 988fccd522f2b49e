"""Growth of resident memory per fold, from fold 3 to fold 8, with and without `guard.folds`.

    python benchmarks/folds.py [tensorflow jax torch lightning]

Each loop runs in a new process on the CPU, and trains an MLP of 2.9M parameters with Adam.
"""

import json
import logging
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

from memguard_callbacks import MemGuard

STACKS = ("tensorflow", "jax", "torch", "lightning")
FOLDS, FIRST_COUNTED = 8, 3
ROWS, BATCH, WIDTHS = 512, 128, (784, 1024, 1024, 1024, 10)


def fit_keras(x, y, callbacks):
    import keras

    hidden = [keras.layers.Dense(width, "relu") for width in WIDTHS[1:-1]]
    model = keras.Sequential([keras.Input(WIDTHS[:1]), *hidden, keras.layers.Dense(WIDTHS[-1])])
    model.compile("adam", "mse")
    model.fit(x, y, batch_size=BATCH, callbacks=callbacks, verbose=0)
    return model


def fit_lightning(x, y, callbacks):
    import pytorch_lightning as pl
    import torch

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(map(torch.nn.Linear, WIDTHS, WIDTHS[1:]))

        def training_step(self, batch):
            x, y = batch
            for layer in self.layers[:-1]:
                x = layer(x).relu()
            return torch.nn.functional.mse_loss(self.layers[-1](x), y)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model()
    pl.Trainer(
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    ).fit(model, torch.utils.data.DataLoader(list(zip(x, y, strict=True)), batch_size=BATCH))
    return model


def measure(stack, guarded):
    logging.disable(logging.WARNING)
    random = np.random.default_rng(0)
    x, y = (random.random((ROWS, width), "float32") for width in (WIDTHS[0], WIDTHS[-1]))
    guard = MemGuard(log_dir=None)
    fit = fit_lightning if stack == "lightning" else fit_keras
    figures = {"start": [], "end": [], "between": [], "seconds": []}
    ended = time.perf_counter()
    for _ in guard.folds(range(FOLDS)) if guarded else range(FOLDS):
        began = time.perf_counter()
        figures["between"].append(began - ended)
        figures["start"].append(psutil.Process().memory_info().rss / 2**20)
        # As in a user's loop, the last model is alive until the next replaces it.
        _model = fit(x, y, [guard] if guarded else [])
        figures["end"].append(psutil.Process().memory_info().rss / 2**20)
        ended = time.perf_counter()
        figures["seconds"].append(ended - began)
    return figures


def growth(sizes):
    return (sizes[-1] - sizes[FIRST_COUNTED - 1]) / (FOLDS - FIRST_COUNTED)


def main(stacks):
    print("stack       loop     MiB a fold: at its start  at its end   fold s  reset s")
    for stack in stacks:
        environment = {
            **os.environ,
            "KERAS_BACKEND": "torch" if stack == "lightning" else stack,
            "CUDA_VISIBLE_DEVICES": "",
            "JAX_PLATFORMS": "cpu",
        }
        for loop in ("plain", "guarded"):
            command = [sys.executable, __file__, "--measure", stack, loop]
            child = subprocess.run(command, env=environment, capture_output=True, text=True)
            if child.returncode:
                sys.exit(child.stderr)
            figures = json.loads(child.stdout.splitlines()[-1])
            fold, reset = (statistics.median(figures[key][1:]) for key in ("seconds", "between"))
            print(
                f"{stack:12}{loop:9}{growth(figures['start']):24.1f}{growth(figures['end']):12.1f}"
                f"{fold:9.1f}{reset:9.1f}",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(sys.argv[2], sys.argv[3] == "guarded")))
    else:
        main(sys.argv[1:] or STACKS)
