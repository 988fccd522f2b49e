"""Steps that keep state, use `batch_idx` or score the whole batch are exact by default."""

import collections

import numpy as np

from tests.support.children import on_stacks
from tests.support.jobs import headroom_for
from tests.support.outcomes import assert_recovers_exactly, largest_difference

ROWS, BATCH = 40, 32


def notebook_module(per_row):
    import torch
    import torchmetrics

    from tests.support.lightning_jobs import Classifier

    class Module(Classifier):
        def __init__(self):
            super().__init__(per_row=per_row, ballast=False)
            self.auroc = torchmetrics.AUROC("binary")
            self.average, self.calls = torch.zeros(8, 6), 0
            self.out_of_fold, self.joined = np.zeros(ROWS), torch.empty(0)
            self.by_label = collections.defaultdict(list)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return optimizer

        def training_step(self, batch, batch_idx):
            self.calls += 1
            self.average.lerp_(self.first.weight.detach(), 0.1)
            self.schedule.step()
            return self.loss(batch) * self.calls

        def validation_step(self, batch, batch_idx):
            scores, is_rare = self(batch[0])[:, 0], batch[0][:, 0] > 1
            self.out_of_fold[batch_idx * BATCH :][: len(scores)] = scores.numpy()
            self.joined = torch.cat([self.joined, scores])
            for label, score in zip(batch[1].tolist(), scores.tolist(), strict=True):
                self.by_label[label].append(score)
            self.log("auroc", self.auroc(scores, is_rare.long()))  # Of this batch alone.

        def predict_step(self, batch, batch_idx):
            scores = self(batch[0])[:, 0]
            np.save(f"scores{batch_idx}.npy", scores.numpy())
            ids = batch_idx * BATCH + torch.arange(len(scores))
            return torch.stack([ids, scores.argsort().argsort(), scores - scores.mean()])

        def kept(self):
            files = [np.load(f"scores{index}.npy") for index in range(2)]
            counts = [self.calls, self.schedule.last_epoch, self.auroc.compute().item()]
            tensors = self.average.numpy(), self.joined.numpy()
            return [counts, self.out_of_fold, *tensors, *self.by_label.values(), *files]

    return Module()


@on_stacks("lightning")
def test_all_that_the_steps_keep_log_and_return_is_the_unlimited_runs(stack):
    from tests.support.lightning_jobs import job, loader, table

    headroom, kept = headroom_for(stack), []
    train = job(lambda: notebook_module(headroom // 29), lambda: loader(*table(ROWS)), True)

    def run(callbacks):
        outcome = train(callbacks)
        kept.append(outcome.subject.kept())
        return outcome

    guard = assert_recovers_exactly(run, stack, headroom=headroom)
    phases = {event.details["phase"] for event in guard.events if event.kind == "split"}
    assert phases == {"training", "validation", "test", "prediction"}
    assert largest_difference(*kept) <= 1e-5
