"""Large models that hand their save function to `measure` within a fit."""

import logging

WIDTH = 1024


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
