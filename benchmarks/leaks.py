"""False alarms and lead time of the leak warning, on real fits that are healthy or leak.

    python benchmarks/leaks.py [--keep FOLDER] [SCENARIO ...]

Each scenario runs in a process of its own, under a `host_limit` 1.5 GiB above what it holds at
the start, with `rescue_path` set. Lead time runs from the warning to the rescue, or to the end.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

from memguard_callbacks import MemGuard

MIB = 1 << 20
ROOM = 1536 * MIB
kept = []


def block(mebibytes):
    return np.ones(int(mebibytes * MIB), "uint8")


def new_guard():
    limit = psutil.Process().memory_info().rss + ROOM
    return MemGuard(host_limit=limit, rescue_path="rescue", verbose=False)


def keras_fit(each_step=None, epochs=10, steps=100, lengths=(32,)):
    import keras

    class Batches(keras.utils.PyDataset):
        calls = 0

        def __len__(self):
            return steps

        def __getitem__(self, index):
            self.calls += 1
            if each_step:
                each_step(self.calls)
            length = lengths[index % len(lengths)]
            return np.ones((32, length, 64), "float32"), np.ones((32, 1), "float32")

    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((None, 64)), layers.Dense(256, "relu"), layers.GlobalMaxPooling1D()]
    )
    model.add(layers.Dense(1))
    model.compile("adam", "mse")
    guard = new_guard()
    model.fit(Batches(), epochs=epochs, shuffle=False, verbose=0, callbacks=[guard])
    return guard


def lightning_fit(each_step=None, rows=None, epochs=10, workers=0, batch=32):
    sys.modules["tensorflow"] = None  # TensorBoard would import it.
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            hidden = [m for _ in range(6) for m in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
            self.net = torch.nn.Sequential(*hidden)

        def training_step(self, x):
            loss = self.net(x[:64]).square().mean()
            if each_step:
                each_step(self, x, loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    rows = np.ones((100 * batch, 256), "float32") if rows is None else rows
    loader = torch.utils.data.DataLoader(rows, batch, num_workers=workers, shuffle=True)
    guard = new_guard()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=epochs, callbacks=[guard], **quiet).fit(Module(), loader)
    return guard


class Rows:
    """Looks up a label for each row, in a Python list or in an array."""

    def __init__(self, as_list):
        self._labels = np.full((48_000, 32), b"x" * 400)
        if as_list:
            self._labels = self._labels.tolist()

    def __len__(self):
        return len(self._labels)

    def __getitem__(self, index):
        return np.full(256, len(self._labels[index][0]) + len(max(self._labels[index])), "float32")


def mapped_rows():
    np.save("rows.npy", np.ones((600_000, 256), "float32"))
    return np.load("rows.npy", mmap_mode="c")


def cache(until, mebibytes):
    return lambda step: kept.append(block(mebibytes)) if step <= until else None


def sawtooth(period, mebibytes):
    return lambda step: kept.append(block(mebibytes)) if step % period else kept.clear()


def random_cache(step, generator=np.random.default_rng(0), items={}):  # noqa: B006, B008
    """Fills ever more slowly, as items are drawn that it already has."""
    if (key := generator.integers(200)) not in items:
        items[key] = block(2)


def keep_second_loss(module, x, loss):
    kept.append(module.net(x).abs().mean())  # Never back-propagated, so it keeps its activations.


def late_leak(step):
    if step > 600:
        kept.append(block(5))


HEALTHY = {
    "plain-tensorflow": ("tensorflow", keras_fit),
    "plain-jax": ("jax", keras_fit),
    "plain-torch": ("torch", keras_fit),
    "plain-lightning": ("torch", lightning_fit),
    "new-shapes-jax": ("jax", lambda: keras_fit(lengths=range(8, 33), epochs=4)),
    "new-shapes-tensorflow": ("tensorflow", lambda: keras_fit(lengths=range(8, 33), epochs=4)),
    "cache-first-epoch": ("jax", lambda: keras_fit(cache(100, 6))),
    "cache-four-epochs": ("jax", lambda: keras_fit(cache(400, 1))),
    "cache-random": ("jax", lambda: keras_fit(random_cache)),
    "sawtooth-short": ("jax", lambda: keras_fit(sawtooth(37, 8))),
    "sawtooth-long": ("jax", lambda: keras_fit(sawtooth(230, 1))),
    "mapped-file": ("torch", lambda: lightning_fit(rows=mapped_rows(), epochs=1, batch=1024)),
    "workers-array": ("torch", lambda: lightning_fit(rows=Rows(False), epochs=1, workers=2)),
}
LEAKING = {
    "loss-after-backward": (
        "torch",
        lambda: lightning_fit(lambda module, x, loss: kept.append(loss), epochs=60),
    ),
    "loss-with-activations": ("torch", lambda: lightning_fit(keep_second_loss, batch=256)),
    "workers-list": ("torch", lambda: lightning_fit(rows=Rows(True), epochs=1, workers=2)),
    "arrays-fast": ("jax", lambda: keras_fit(cache(10**9, 20))),
    "arrays-steady": ("tensorflow", lambda: keras_fit(cache(10**9, 2))),
    "arrays-slow": ("jax", lambda: keras_fit(cache(10**9, 0.2))),
    "arrays-late": ("jax", lambda: keras_fit(late_leak)),
}
SCENARIOS = {**HEALTHY, **LEAKING}


def run_here(name):
    guard = SCENARIOS[name][1]()
    events = {event.kind: event for event in reversed(guard.events)}
    run = guard.report().to_dict()["runs"][0]
    result = {"steps": run["step"], "rescued": "rescue" in events, "growing": run["memory_growing"]}
    if leak := events.get("leak"):
        end = events["rescue"].time if "rescue" in events else time.time()
        result.update(leak.details, lead_seconds=end - leak.time)
    print(json.dumps(result))


def run_in_child(name, folder):
    os.makedirs(folder, exist_ok=True)
    environment = {**os.environ, "KERAS_BACKEND": SCENARIOS[name][0], "OMP_NUM_THREADS": "1"}
    environment.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    command = [sys.executable, os.path.abspath(__file__), "--here", name]
    child = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280
    )
    if child.returncode:
        sys.exit(f"{name} failed:\n{child.stderr[-3000:]}")
    return json.loads(child.stdout.splitlines()[-1])


def describe(result):
    ending = f"{'rescued' if result['rescued'] else 'ended'} at step {result['steps']}"
    ending += f", report says growing: {result['growing']}"
    if "step" not in result:
        return f"no warning; {ending}"
    rate = (result["growth_per_step"] or 0) / MIB
    return (
        f"warned at step {result['step']} ({result['source']}, {rate:.2f} MiB a step),"
        f" {result['lead_seconds']:.1f} s ahead; {ending}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument("--keep", metavar="FOLDER", help="leave the journals here")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.here:
        return run_here(arguments.here)
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenarios: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.scenarios or SCENARIOS:
            result = run_in_child(name, os.path.join(arguments.keep or scratch, name))
            kind = "healthy" if name in HEALTHY else "leaking"
            print(f"{kind}  {name:22} {describe(result)}", flush=True)


if __name__ == "__main__":
    main()
