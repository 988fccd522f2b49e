"""The time of a large save during `fit`, with and without the disk guard.

python benchmarks/checkpoint_saves.py model.keras|model.weights.h5|model.ckpt [--rounds 3]
"""

import argparse
import logging
import os
import statistics
import tempfile
import time

from memguard_callbacks import MemGuard

WIDTH = 1024


def time_saves(save, path, count, overwrite):
    seconds = []
    for _ in range(count + 1):
        if not overwrite and os.path.exists(path):
            os.remove(path)
        os.sync()
        start = time.perf_counter()
        save(path)
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def keras_runner(layers):
    import keras
    import numpy as np

    dense = [keras.layers.Dense(WIDTH) for _ in range(layers)]
    model = keras.Sequential([keras.Input((WIDTH,)), *dense])
    model.compile("sgd", "mse")
    x = np.zeros((1, WIDTH), "float32")

    def run(name, guard, measure):
        method = "save_weights" if name.endswith(".weights.h5") else "save"
        hook = keras.callbacks.LambdaCallback(
            on_train_end=lambda logs: measure(getattr(model, method))
        )
        model.fit(x, x, verbose=0, callbacks=[hook, guard] if guard else [hook])

    return run


def lightning_runner(layers):
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))

        def training_step(self, batch):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module = Module()
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

    def run(name, guard, measure):
        hook = pl.callbacks.LambdaCallback(on_train_end=lambda t, _: measure(t.save_checkpoint))
        callbacks = [hook, guard] if guard else [hook]
        trainer = pl.Trainer(max_epochs=1, devices=1, callbacks=callbacks, barebones=True)
        trainer.fit(module, torch.utils.data.DataLoader(torch.zeros(1, WIDTH)))

    return run


def compare(run, path, overwrite, rounds):
    seconds = {False: [], True: []}
    for index in range(rounds):
        for guarded in (False, True) if index % 2 else (True, False):
            guard = MemGuard(check_disk=guarded, retry_oom=False, log_dir=None)
            times = seconds[guarded]
            run(path, guard, lambda save, t=times: t.extend(time_saves(save, path, 2, overwrite)))
    return statistics.median(seconds[False]), statistics.median(seconds[True])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["model.keras", "model.weights.h5", "model.ckpt"])
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder")
    options = parser.parse_args()
    layers = max(options.megabytes * 10**6 // (4 * WIDTH * WIDTH), 1)
    name = options.name
    run = (lightning_runner if name.endswith(".ckpt") else keras_runner)(layers)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for overwrite in (False, True):
            plain, guarded = compare(run, os.path.join(folder, name), overwrite, options.rounds)
            print(
                f"{name} {'overwrite' if overwrite else 'new file':9}"
                f"  unguarded {plain:.3f} s  guarded {guarded:.3f} s  {guarded / plain:.2f}x"
            )


if __name__ == "__main__":
    main()
