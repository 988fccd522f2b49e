"""Runs under DDP that must recover exactly. Each takes the rank and returns a job."""

import mmap

import torch
import torchmetrics
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.lightning_jobs import Classifier, job, loader, table
from tests.support.limits import BALLAST_PER_ROW, MIB
from tests.support.ranks import cluster

# A bucket for each parameter, so that some are on their way when backward fails.
SMALL_BUCKETS = {"bucket_cap_mb": 1e-6}


def ddp_job(build, evaluates=False, ddp=None, data=None, **trainer_options):
    def run(callbacks):
        options = {**cluster(**SMALL_BUCKETS, **(ddp or {})), **trainer_options}
        return job(build, data or (lambda: loader(*table(224))), evaluates, **options)(callbacks)

    return run


def only_on(rank, failing=1):
    return BALLAST_PER_ROW * (rank == failing)


class Unwatched:
    """Gives back some memory just before the batch `from_batch`, so that it is not watched.

    A step with less room than the earlier ones is watched, and a rank's heap grows by chance.
    """

    def on_train_start(self):
        self.batches_done, self.slack = 0, mmap.mmap(-1, 32 * MIB, mmap.MAP_PRIVATE)

    def on_train_batch_end(self, *_):
        self.batches_done += 1
        if self.batches_done == self.from_batch:
            self.slack.close()


class Late(Unwatched, Classifier):
    """Needs its ballast from a later batch on, when DDP has made its buckets anew."""

    def __init__(self, *middle, from_batch=3, **options):
        super().__init__(*middle, **options)
        self.from_batch, self.later_per_row = from_batch, self.per_row

    def on_train_batch_start(self, batch, batch_idx):
        is_due = 4 * self.current_epoch + batch_idx >= self.from_batch
        self.per_row = self.later_per_row * is_due


class Synced(Late):
    """Has a large buffer, which DDP sends before each step, and logs to all ranks."""

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("large", torch.zeros(1 << 17))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        self.log("mean", batch[0].mean(), sync_dist=True)
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_step=True, on_epoch=True)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), on_step=True, on_epoch=True, sync_dist=True)


class Branching(Late):
    """One head is never used, and one only by rank 1 on odd batches."""

    def __init__(self, **options):
        super().__init__(**options)
        self.never, self.sometimes = nn.Linear(3, 3), nn.Linear(3, 3)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        if batch_idx % 2 and self.global_rank:
            logits = self.sometimes(logits)
        return F.cross_entropy(logits, batch[1])

    def configure_optimizers(self):  # The decay tells a zero gradient from none.
        return torch.optim.SGD(self.parameters(), 0.1, 0.9, weight_decay=0.1)


def with_comm_hook(module, hook):
    """Lightning registers one only on a GPU."""
    module.on_fit_start = lambda: module.trainer.model.register_comm_hook(None, hook)
    return module


def forward(rank):
    return ddp_job(lambda: Classifier(per_row=only_on(rank)), evaluates=True)


def first_backward_on_rank_zero(rank):
    return ddp_job(lambda: Classifier(fails_in="backward", per_row=only_on(rank, 0)))


def later_backward_with_synced_logs(rank):
    return ddp_job(lambda: Synced(fails_in="backward", per_row=only_on(rank)))


def forward_between_synced_logs(rank):
    return ddp_job(lambda: Synced(per_row=only_on(rank)), evaluates=True)


def validation(rank):
    def build():
        return Synced(fails_in="evaluation", per_row=only_on(rank), from_batch=0)

    return ddp_job(build, evaluates=True, num_sanity_val_steps=1)


def all_at_different_sizes(rank):
    def build():
        per_row = BALLAST_PER_ROW * 2**rank // 2
        return Late(fails_in=("forward", "backward")[rank % 2], per_row=per_row, from_batch=2)

    return ddp_job(build)


def accumulation_failing_before_the_update(rank):
    def build():
        return Late(fails_in="backward", per_row=only_on(rank), from_batch=4)

    return ddp_job(build, accumulate_grad_batches=2)


def accumulation_failing_at_the_update(rank):
    def build():
        return Late(fails_in="backward", per_row=only_on(rank), from_batch=5)

    return ddp_job(build, accumulate_grad_batches=2, ddp={"gradient_as_bucket_view": True})


def _unused(rank, fails_in, from_batch, accumulated):
    def build():
        return Branching(fails_in=fails_in, per_row=only_on(rank), from_batch=from_batch)

    options = {"find_unused_parameters": True}
    return ddp_job(build, ddp=options, evaluates=True, accumulate_grad_batches=accumulated)


def unused_parameters_in_forward(rank):
    return _unused(rank, "forward", 1, accumulated=3)


def unused_parameters_in_backward(rank):
    return _unused(rank, "backward", 1, accumulated=1)


def unused_parameters_while_accumulating(rank):
    return _unused(rank, "backward", 1, accumulated=3)


def hooks_clipping_and_ignored_targets(rank):
    def build():
        module = with_comm_hook(Late(fails_in="backward", per_row=only_on(rank)), allreduce_hook)
        for parameter in (module.first.weight, module.last[2].weight):
            parameter.register_hook(lambda gradient: 0.5 * gradient)
        return module

    def data():
        x, y = table(224)
        y[torch.rand(224, generator=torch.Generator().manual_seed(1)) < 0.3] = -100
        return loader(x, y)

    return ddp_job(build, data=data, gradient_clip_val=0.1)


def copy_to_the_device(rank):
    class Module(Synced):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            torch.empty(len(batch[0]) * only_on(rank), dtype=torch.uint8)
            return batch

    return ddp_job(lambda: Module(fails_in=None), evaluates=True)


class Checkpointed(Late):
    reentrant = True

    def forward(self, x):
        return checkpoint(self.last, self.features(x), use_reentrant=self.reentrant)


def reentrant_checkpoints_in_forward(rank):
    return ddp_job(lambda: Checkpointed(per_row=only_on(rank)))


def checkpoints_in_backward(rank):
    modern = type("Modern", (Checkpointed,), {"reentrant": False})
    return ddp_job(lambda: modern(fails_in="backward", per_row=only_on(rank)))


def static_graph(rank):
    return ddp_job(
        lambda: Late(fails_in="backward", per_row=only_on(rank)), ddp={"static_graph": True}
    )


EXACT = [
    first_backward_on_rank_zero,
    later_backward_with_synced_logs,
    forward_between_synced_logs,
    validation,
    all_at_different_sizes,
    accumulation_failing_before_the_update,
    unused_parameters_while_accumulating,
    hooks_clipping_and_ignored_targets,
    copy_to_the_device,
    checkpoints_in_backward,
]
VARIATIONS = [
    forward,
    unused_parameters_in_forward,
    unused_parameters_in_backward,
    accumulation_failing_at_the_update,
    reentrant_checkpoints_in_forward,
]
WITH_ACTIVATIONS = [
    later_backward_with_synced_logs,
    accumulation_failing_at_the_update,
    static_graph,
    forward_between_synced_logs,
    unused_parameters_while_accumulating,
    hooks_clipping_and_ignored_targets,
    reentrant_checkpoints_in_forward,
]
