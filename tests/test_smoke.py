import numpy as np

from memguard_callbacks import MemGuard
from tests.support.children import on_stacks


@on_stacks()
def test_host_memory_is_logged(stack):
    x = np.ones((8, 4), "float32")
    if stack == "lightning":
        import pytorch_lightning as pl
        import torch

        class Module(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(4, 1)

            def training_step(self, batch):
                return self.layer(batch).mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        trainer = pl.Trainer(max_epochs=1, callbacks=[MemGuard()], logger=False)
        trainer.fit(Module(), torch.utils.data.DataLoader(x, batch_size=4))
        logs = trainer.callback_metrics
    else:
        import keras

        model = keras.Sequential([keras.layers.Dense(4)])
        model.compile("sgd", "mse")
        logs = model.fit(x, x, callbacks=[MemGuard()]).history
    assert "memguard/host_used_gib" in logs
