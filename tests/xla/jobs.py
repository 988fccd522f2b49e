"""Runs on the real torch_xla's CPU device, which passes for one chip."""

import os

import pytorch_lightning as pl
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from tests.support import lightning_jobs
from tests.support.limits import MIB
from tests.support.outcomes import Outcome
from tests.support.ranks import enter_private_network

# The compiler and the CPU's kernels take from this too, and abort the process if they are refused.
# So each program here either needs more than this, or leaves a quarter of it.
HEADROOM = 832 * MIB
WIDTH = 8
_QUICK = "--xla_backend_optimization_level=0"


def start_xla():
    enter_private_network()
    os.environ.update(PJRT_DEVICE="CPU", TPU_ACCELERATOR_TYPE="v5litepod-1", XLA_FLAGS=_QUICK)
    import torch_xla
    from torch_xla._internal import tpu

    tpu.num_available_devices = lambda: 1
    # The runtime's threads take address space when they first work.
    square = torch.ones(512, 512, device=torch_xla.device())
    (square @ square).sum().item()
    return torch_xla


def compilations():
    from torch_xla.debug import metrics

    return metrics.counter_value("UncachedCompile")


def executions():
    from torch_xla.debug import metrics

    return sum(metrics.counter_value(f"{kind}Compile") or 0 for kind in ("Cached", "Uncached"))


class Deep(nn.Module):
    """Real activations, of 24 MiB each for 32 rows, behind BatchNorm and dropout."""

    def __init__(self, depth=20, length=3 << 13):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(6, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(depth))
        self.last, self.length = nn.Linear(WIDTH, 3), length

    def forward(self, x):
        places = torch.arange(self.length, device=x.device).mul(0.01).sin()
        hidden = (self.first(x)[:, None] + places[:, None]).flatten(0, 1)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh() / 4
        return self.last(hidden.view(len(x), -1, WIDTH).mean(1))


class Wide(nn.Module):
    """A single operation needs too much for the whole batch, so only fewer rows help."""

    def __init__(self, fails_in="forward", *middle):
        super().__init__()
        self.first, self.fails_in = nn.Linear(6, WIDTH), fails_in
        self.last = nn.Sequential(*middle, nn.Tanh(), nn.Linear(WIDTH, 3))

    def forward(self, x):
        from tests.xla.ballast import ballast

        return self.last(ballast(self.first(x), self.fails_in))


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.9)


class Module(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.calls = net, 0
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3, validate_args=False)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "accuracy": self.accuracy})

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def configure_optimizers(self):
        return new_optimizer(self)


def _seed():
    import torch_xla

    torch.manual_seed(0)
    torch_xla.manual_seed(0)


def lightning_job(build=Wide, accumulates=1, rows=(32,) * 4, module=Module, **options):
    """`rows` has the size of each batch."""

    def seeded():
        _seed()
        return module(build())

    def batches():
        return torch.utils.data.DataLoader(_batches(rows), None)

    options = {"accumulate_grad_batches": accumulates, "max_epochs": 1, **options}
    return lightning_jobs.job(seeded, batches, accelerator="tpu", **options)


def loop_job(build=Wide, accumulates=1, rows=(32,) * 4, optimizer=new_optimizer):
    """The same for a plain loop: a function of a list that holds a guard, or nothing."""

    def train(model, backward):
        import torch_xla

        def loss(batch):
            return F.cross_entropy(model(batch[0]), batch[1]) / accumulates

        updater, losses = optimizer(model), []
        for step, batch in enumerate(_batches(rows), 1):
            losses.append(backward(loss, [part.to(torch_xla.device()) for part in batch]))
            if step % accumulates == 0:
                updater.step()
                updater.zero_grad()
                torch_xla.sync()
        return losses

    def plainly(step, batch):
        (value := step(batch)).backward()
        return value.detach()

    def run(guards):
        _seed()
        model = build().to("xla")
        if guards:
            with guards[0].loop(model) as loop:
                losses = train(model, loop.backward)
        else:
            losses = train(model, plainly)
        weights = [value.cpu().double().numpy() for value in model.state_dict().values()]
        logs = {"loss": [value.item() for value in losses]}
        return Outcome(weights, logs, len(rows), subject=model)

    return run


def _batches(rows):
    return list(zip(*(part.split(list(rows)) for part in lightning_jobs.table(sum(rows)))))  # noqa: B905


JOBS = {"lightning": lightning_job, "loop": loop_job}
