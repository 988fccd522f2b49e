"""Networks whose saved activations, about 200 MiB a batch, really exceed `HEADROOM`."""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F

from tests.support.lightning_jobs import job, loader
from tests.support.limits import MIB
from tests.support.outcomes import assert_same, kinds, run_both
from tests.support.torch_ballast import wide

HEADROOM = 120 * MIB
ROWS, WIDTH, LENGTH = 16, 8, 8192  # A layer's output takes 4 MiB.


class Spread(nn.Module):
    """Makes a long sequence of each short row, so that the data can stay small."""

    def __init__(self, length=LENGTH):
        super().__init__()
        self.linear = nn.Linear(6, WIDTH)
        self.register_buffer("wave", torch.linspace(-1, 1, length)[:, None])

    def forward(self, x):
        return self.linear(x)[:, None] * self.wave + 0.1


class Norm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


class Block(nn.Module):
    def __init__(self, *middle):
        super().__init__()
        self.linear, self.middle = nn.Linear(WIDTH, WIDTH), nn.Sequential(*middle)

    def forward(self, x):
        return x + 0.1 * (self.middle(self.linear(x)).tanh() * 2).sigmoid().exp().square().sqrt()


class Network(nn.Module):
    def __init__(self, middle=tuple, blocks=10, length=LENGTH, outputs=3):
        super().__init__()
        self.spread = Spread(length)
        self.blocks = nn.Sequential(*(Block(*middle()) for _ in range(blocks)))
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, x):
        return self.head(self.blocks(self.spread(x)).mean(1))


def normalised():
    return Network(lambda: [Norm(WIDTH)])


class Wide(nn.Module):
    """Needs one large tensor, in the forward or the backward pass, so that only a split helps."""

    def __init__(self, fails_in="forward", per_row=8 * MIB):
        super().__init__()
        self.fails_in, self.per_row = fails_in, per_row

    def forward(self, x):
        return wide(x, self.fails_in, self.per_row)


def light(fails_in="forward", *middle, inputs=6, outputs=3, per_row=8 * MIB):
    last = nn.Linear(WIDTH, outputs)
    return nn.Sequential(
        nn.Linear(inputs, WIDTH), nn.Tanh(), Wide(fails_in, per_row), *middle, last
    )


def classify(module, x, y):
    return F.cross_entropy(module.network(x), y)


class Module(pl.LightningModule):
    """`notes` has all that a test's step keeps, and how often its code has started."""

    def __init__(self, network, loss=None):
        super().__init__()
        self.network, self.notes = network, Notes()
        self.loss = loss or classify

    def training_step(self, batch, batch_idx):
        self.notes.add(batch_idx)
        loss = self.loss(self, *batch)
        self.log("loss", loss, batch_size=ROWS)
        return loss

    def validation_step(self, batch, batch_idx):
        self.notes.add(batch_idx)
        self.log("val_loss", self.loss(self, *batch), batch_size=ROWS)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.network(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, 0.9)


class Notes:
    """Out of the reach of any undo."""

    __slots__ = ("values",)

    def __init__(self):
        self.values = []

    def add(self, value):
        self.values.append(torch.as_tensor(value).detach().double().cpu().flatten())


def rows(count=2 * ROWS, batch_size=ROWS):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(count, 6, generator=generator), torch.arange(count) % 3
    return loader(x, y, batch_size=batch_size)


def training(build, data=rows, **options):
    """A job whose outcome includes the module's notes, and where the random generator ends."""
    inner = job(build, data, **{"max_epochs": 1, **options})

    def run(callbacks):
        outcome = inner(callbacks)
        outcome.predictions += [x.numpy() for x in outcome.subject.notes.values]
        outcome.predictions.append(torch.rand(3).numpy())
        return outcome

    return run


def assert_exact(job, device="cpu", tolerance=1e-5, headroom=HEADROOM, **settings):
    """Returns the kinds of remedy that it took."""
    expected, found, guard = run_both(job, "lightning", device, headroom, **settings)
    assert not [event.message for event in guard.events if event.kind == "approximate"]
    assert all(e.details["scope"] == "network" for e in guard.events if e.kind == "split")
    assert_same(expected, found, tolerance)
    return set(kinds(guard))
