"""One tiny fit on any stack."""

import logging

import numpy as np

X = np.linspace(-1, 1, 64, dtype="float32").reshape(16, 4)
WIDE = 1 << 16


def fit(stack, callbacks=(), dropout=False, large=False):
    """Build a model, train it for two steps and return it. A large one has 2 MiB of weights."""
    if stack == "lightning":
        import torch

        model = lightning_module(dropout, large)
        trainer(callbacks).fit(model, torch.utils.data.DataLoader(X, batch_size=8, shuffle=True))
        return model
    import keras

    # JAX compiles each random initialiser anew after a reset, which is slow.
    initializer = "ones" if stack == "jax" else "glorot_uniform"
    layers = [keras.layers.Dense(n, kernel_initializer=initializer) for n in [WIDE] * large + [4]]
    model = keras.Sequential([keras.Input((4,)), *layers, *[keras.layers.Dropout(0.5)] * dropout])
    model.compile("sgd", "mse")
    model.fit(X, X, batch_size=8, callbacks=list(callbacks), verbose=0)
    return model


def lightning_module(dropout=False, large=False):
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(dropout / 2))
            if large:
                self.net.extend([torch.nn.Linear(4, WIDE), torch.nn.Linear(WIDE, 4)])

        def training_step(self, batch):
            return (self.net(batch) - batch).square().mean()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    return Module()


def trainer(callbacks=(), **options):
    import pytorch_lightning as pl

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    return pl.Trainer(
        max_epochs=1,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
        **options,
    )


def weights_of(model):
    if hasattr(model, "get_weights"):
        return [weight.tobytes() for weight in model.get_weights()]
    return [p.detach().cpu().numpy().tobytes() for p in model.parameters()]


def large_tensor(stack, mib=16):
    """On the stack's default device."""
    if stack == "lightning":
        import torch

        return torch.ones(mib << 18, device="cuda" if torch.cuda.is_available() else "cpu")
    import keras

    return keras.ops.ones((mib << 18,))


def events_of(guard, kind):
    return [event for event in guard.events if event.kind == kind]


def holders_of(event):
    return {holder["variable"]: holder for holder in event.details["holders"]}
