"""The time to resume near the end of an epoch of 100,000 shuffled batches.

    python -m benchmarks.resume [CASE ...] [--batches N]

One process trains until ten batches are left, and is sent SIGTERM. A second resumes, and is timed
from its call of `fit` to the end of its first step, beside a fit that starts afresh. The model has
one weight, so this is the cost of finding the place in the data.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.harness.figures import markdown
from memguard_callbacks import MemGuard
from tests.support.children import stack_environment

BATCH = 8
CASES = {
    "lightning": "Lightning, `DataLoader`",
    "lightning-workers": "Lightning, two workers that augment",
    "transformers": "transformers",
    "torch": "Keras on torch, arrays",
    "jax": "Keras on JAX, arrays",
    "jax-dataset": "Keras on JAX, `PyDataset`",
    "tensorflow": "Keras on TensorFlow, arrays",
}


class Rows:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"labels": np.float32([index + np.random.random()])}


def in_lightning(case, batches, guard, after_step):
    import pytorch_lightning as pl
    import torch

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            return self.weight.sum()

        def on_train_batch_end(self, *_):
            after_step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    workers = 2 * case.endswith("workers")
    data = torch.utils.data.DataLoader(Rows(batches * BATCH), BATCH, True, num_workers=workers)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return lambda: pl.Trainer(max_epochs=1, callbacks=[guard], **quiet).fit(Net(), data)


def in_transformers(case, batches, guard, after_step):
    import torch
    import transformers

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, labels):
            after_step()
            return {"loss": self.weight.sum()}

    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(num_train_epochs=1, optim="sgd", **quiet)
    data = Rows(batches * arguments.train_batch_size)
    return transformers.Trainer(Net(), arguments, train_dataset=data, callbacks=[guard]).train


def in_keras(case, batches, guard, after_step):
    import keras

    class Net(keras.Sequential):
        def train_step(self, *args):
            return ({}, args[0]) if case.startswith("jax") else {}

    class Batches(keras.utils.PyDataset):
        num_batches = batches

        def __getitem__(self, index):
            return x[index * BATCH :][:BATCH], x[:BATCH]

    keras.utils.set_random_seed(0)
    x = np.arange(batches * BATCH, dtype="float32")[:, None]
    model = Net([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    data = (Batches(),) if case.endswith("dataset") else (x, x, BATCH)
    hook = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_step())
    return lambda: model.fit(*data, verbose=0, callbacks=[guard, hook])


def run(case, batches, last_step):
    """Train until SIGTERM in `last_step`, and print how long the first step took to end."""
    steps = 0

    def after_step():
        nonlocal steps
        steps += 1
        if steps == 1:
            print(f"first step: {time.perf_counter() - began}", flush=True)
        if steps == last_step:
            os.kill(os.getpid(), signal.SIGTERM)

    build = {"lightning": in_lightning, "transformers": in_transformers}.get(case.split("-")[0])
    fit = (build or in_keras)(case, batches, MemGuard(resume=True), after_step)
    began = time.perf_counter()
    fit()
    print(f"steps: {steps}")


def measure(case, batches):
    with tempfile.TemporaryDirectory() as folder:
        figures = []
        for last_step in (batches - 10, 0):
            command = [sys.executable, "-m", __spec__.name, "--run", case, batches, last_step]
            environment = stack_environment(case.split("-")[0])
            done = subprocess.run(
                list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True
            )
            figures.append(
                dict(line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)
            )
    fresh, resumed = figures
    if resumed.get("steps") != "10":
        sys.exit(f"{case} did not resume:\n{done.stderr}")
    seconds = (f"{float(each['first step']):.2f} s" for each in (fresh, resumed))
    return dict(zip(("Fit", "Starting afresh", "Resuming"), (CASES[case], *seconds), strict=True))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--run"]:
        run(sys.argv[2], *map(int, sys.argv[3:]))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
        parser.add_argument("--batches", type=int, default=100_000)
        options = parser.parse_args()
        print(markdown([measure(case, options.batches) for case in options.cases or CASES]))
