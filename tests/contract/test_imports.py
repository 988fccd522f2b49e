"""One name serves every framework, whatever the order of imports."""

import subprocess
import sys

from tests.support.children import stack_environment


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


def test_a_guard_made_before_any_framework_serves_them_all():
    run("""
import sys
sys.modules["tensorflow"] = None
from memguard_callbacks import MemGuard
guard = MemGuard(log_dir=None)
import torch

def fit(pl):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)
        def training_step(self, batch):
            return self.layer(batch).mean()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    trainer = pl.Trainer(max_epochs=1, callbacks=guard, logger=False, enable_checkpointing=False)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 2)))
    assert trainer.callback_metrics["memguard/host_used_gib"] > 0

import pytorch_lightning
fit(pytorch_lightning)
import keras
model = keras.Sequential([keras.layers.Dense(2)])
model.compile("sgd", "mse")
x = torch.ones(4, 2).numpy()
assert model.fit(x, x, callbacks=[guard]).history["memguard/host_used_gib"][0] > 0
import importlib.util
if importlib.util.find_spec("lightning"):
    import lightning.pytorch
    fit(lightning.pytorch)
assert isinstance(guard, (MemGuard, keras.callbacks.Callback))
""")
