"""One name serves every framework, whatever the order of imports."""

import copy
import importlib.util
import pickle
import subprocess
import sys

import pytest

import memguard_callbacks
from memguard_callbacks import MemGuard
from tests.support.children import on_stacks, stack_environment


def run(code):
    done = subprocess.run(
        [sys.executable, "-c", code], env=stack_environment("torch"), timeout=300, check=False,
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr


def test_importing_and_making_a_guard_loads_no_framework():
    run("""
import sys
from memguard_callbacks import MemGuard
MemGuard()
heavy = {"keras", "tensorflow", "jax", "torch", "lightning", "pytorch_lightning", "numpy", "pynvml"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
""")


@on_stacks("loop")
def test_a_guard_made_before_any_trainer_serves_them_all(stack):
    import torch

    assert not {"keras", "lightning", "pytorch_lightning"} & sys.modules.keys()
    guard = MemGuard(log_dir=None)

    class Mine(MemGuard):
        pass

    def fit(pl):
        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)

            def training_step(self, batch):
                return self.layer(batch).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        assert issubclass(Mine, pl.Callback)
        trainer = pl.Trainer(max_epochs=1, callbacks=guard, logger=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 2)))
        assert trainer.callback_metrics["memguard/host_used_gib"] > 0

    fit(importlib.import_module("pytorch_lightning"))
    import keras

    assert issubclass(Mine, keras.callbacks.Callback)
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile("sgd", "mse")
    x = torch.ones(4, 2).numpy()
    assert model.fit(x, x, callbacks=[guard]).history["memguard/host_used_gib"][0] > 0
    if importlib.util.find_spec("lightning"):
        fit(importlib.import_module("lightning.pytorch"))
    assert type(guard) is MemGuard


def test_each_public_name_loads_only_with_its_first_use():
    run("""
import sys
import memguard_callbacks
assert set(memguard_callbacks.__all__) <= set(dir(memguard_callbacks))
assert not [name for name in sys.modules if name.startswith("memguard_callbacks.")]
from memguard_callbacks import MemGuard
assert not {"memguard_callbacks.storage", "memguard_callbacks.tpu"} & sys.modules.keys()
from memguard_callbacks import *
assert all(globals()[name].__name__ == name for name in memguard_callbacks.__all__)
""")
    with pytest.raises(AttributeError, match="has no attribute 'Memguard'"):
        memguard_callbacks.Memguard  # noqa: B018


class Counting(MemGuard):
    def __init__(self, start):
        super().__init__(log_dir=None, min_batch_size=2)
        self.count = start


@on_stacks("jax", "lightning")
def test_a_subclass_is_the_frameworks_callback_and_can_be_copied(stack):
    framework = sys.modules["pytorch_lightning" if stack == "lightning" else "keras"]
    assert issubclass(Counting, framework.callbacks.Callback)
    both = type("Both", (Counting, framework.callbacks.Callback), {})
    assert both(1).state_key == "MemGuard"
    for twin in (copy.deepcopy(Counting(7)), pickle.loads(pickle.dumps(Counting(7)))):
        assert (type(twin), twin.count, twin.settings.min_batch_size) == (Counting, 7, 2)
