"""Lightning runs whose split steps must be exact, or be called approximate. Each returns a job."""

import collections
import dataclasses

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.support.lightning_jobs import Classifier, job, loader, module_with, table
from tests.support.torch_ballast import ballast


def partly_ignored():
    """A third of the targets are ignored, and all those of rows 16 to 31."""
    x, y = table()
    y[torch.rand(64, generator=torch.Generator().manual_seed(1)) < 0.3] = -100
    y[16:32] = -100
    return loader(x, y)


def per_row(module, batch):
    return F.cross_entropy(module(batch[0]), batch[1], reduction="none")


def sum_loss():
    return job(module_with(lambda m, b: 0.05 * per_row(m, b).sum()), evaluates=True)


def sum_divided_by_length():
    return job(module_with(lambda m, b: per_row(m, b).sum() / len(b[1])), evaluates=True)


def ignore_index():
    return job(data=partly_ignored, evaluates=True)


def ignored_targets_only_in_a_later_batch():
    x, y = table()
    y[40:55] = -100
    return job(data=lambda: loader(x, y))


def class_weights_and_label_smoothing():
    def loss(module, batch):
        weight = torch.tensor([0.2, 1.0, 5.0], device=module.device)
        return nn.CrossEntropyLoss(weight, label_smoothing=0.1)(module(batch[0]), batch[1])

    return job(module_with(loss, fails_in="backward"), partly_ignored, evaluates=True)


def masked_mean_by_hand():
    def loss(module, batch):
        mask = (batch[1] >= 0).float()
        return (per_row(module, batch) * mask).sum() / mask.sum()

    return job(module_with(loss), partly_ignored, evaluates=True)


def clamped_count_and_selected_rows():
    def loss(module, batch):
        logits, valid = module(batch[0]), batch[1] >= 0
        total = F.cross_entropy(logits, batch[1], reduction="sum") / valid.sum().clamp(min=1)
        total += 0.1 * logits[valid].square().mean()
        return total

    return job(module_with(loss), partly_ignored)


def piece_without_targets_takes_another_path():
    def loss(module, batch):
        logits = module(batch[0])
        return F.cross_entropy(logits, batch[1]) if (batch[1] >= 0).any() else logits.sum() * 0

    return job(module_with(loss), partly_ignored)


def several_losses_and_a_regulariser():
    def loss(module, batch):
        logits = module(batch[0])
        terms = [
            F.cross_entropy(logits, batch[1]),
            0.01 * F.mse_loss(logits, batch[0][:, :3], reduction="sum"),
        ]
        decay = sum(p.square().sum() for p in module.parameters())
        module.log("first_loss", terms[0].item())
        return torch.stack(terms).sum() + 0.01 * decay

    return job(module_with(loss), partly_ignored, evaluates=True)


def rarely_ignored():
    """None of the rows that the probe samples is ignored."""
    x, y = table()
    y[1:7] = y[33:38] = -100
    return loader(x, y)


def weights_beside_the_losses():
    class Module(Classifier):
        def __init__(self):
            super().__init__()
            self.spread = nn.Parameter(torch.zeros(1))

        def loss(self, batch):
            logits = self(batch[0])
            entropy = F.cross_entropy(logits, batch[1])
            terms = torch.stack([entropy, logits.square().mean()])
            total = torch.zeros(1, device=self.device)
            total += (terms * terms.new_tensor([1.0, 0.1])).sum()
            return total * torch.exp(-self.spread) + self.spread

    return job(Module, rarely_ignored)


def rows_divided_by_a_count():
    return job(module_with(lambda m, b: (per_row(m, b) / (b[1] >= 0).sum()).sum()), rarely_ignored)


def count_floored_in_python():
    def loss(module, batch):
        return per_row(module, batch).sum() / max(int((batch[1] >= 0).sum()), 1)

    return job(module_with(loss), partly_ignored)


def loss_that_changes_after_a_warm_up():
    def loss(module, batch):
        entropy = Classifier.loss(module, batch)
        return entropy + 0.01 * module(batch[0]).square().sum() if module.global_step else entropy

    return job(module_with(loss))


def lazy_layer_and_labels_masked_in_place():
    def loss(module, batch):
        batch[1][batch[1] == 0] = -100
        return Classifier.loss(module, batch)

    return job(lambda: module_with(loss, nn.LazyLinear(8))())


def accumulators_on_the_module():
    class Meter:
        rows = 0

        def update(self, rows):
            self.rows += rows

    class Module(Classifier):
        def __init__(self):
            super().__init__(fails_in="backward")
            self.meter, self.counts, self.seen, self.sums = Meter(), [0, 0, 0], [], np.zeros(1)

        def training_step(self, batch, batch_idx):
            self.meter.update(len(batch[1]))
            self.seen = self.seen + batch[1].tolist()
            self.sums += len(batch[1])
            for label in batch[1].tolist():
                self.counts[label] += 1
            return self.loss(batch)

        def on_train_epoch_end(self):
            totals = self.meter.rows, sum(self.counts), len(self.seen), self.sums[0]
            self.log_dict({f"rows_{index}": float(n) for index, n in enumerate(totals)})

    return job(Module)


def hardest_rows_only():
    return job(module_with(lambda m, b: per_row(m, b).topk(min(6, len(b[1]))).values.mean()))


def root_of_a_mean():
    return job(module_with(lambda m, b: F.mse_loss(m(b[0]), b[0][:, :3]).sqrt()), evaluates=True)


def loop_over_rows():
    return job(module_with(lambda m, b: sum(value for value in per_row(m, b)) / len(b[1])))


def sparse_embedding_frozen_and_shared_weights():
    class Module(Classifier):
        def __init__(self):
            super().__init__(fails_in="backward")
            self.words = nn.Embedding(3, 6, sparse=True)
            self.last[2].requires_grad_(False)
            self.middle.append(self.last[0])

        def loss(self, batch):
            return F.cross_entropy(
                self(batch[0] + self.words((batch[0][:, 0] > 0).long())), batch[1]
            )

        def configure_optimizers(self):
            return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1)

    return job(Module, accumulate_grad_batches=2)


def _accumulating(fails_in):
    """Only the second batch of each update is too large."""

    def data():
        x, y = table(3 * 36)
        sizes = [4, 32] * 3
        return DataLoader(list(zip(x.split(sizes), y.split(sizes), strict=True)), batch_size=None)

    return lambda build=Classifier: job(
        lambda: build(fails_in=fails_in), data, accumulate_grad_batches=2
    )


def accumulation_failing_in_forward():
    return _accumulating("forward")()


def accumulation_failing_in_backward():
    return _accumulating("backward")()


def clipping_scheduler_and_ema():
    from pytorch_lightning.callbacks import WeightAveraging

    class Module(Classifier):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    inner = job(Module, gradient_clip_val=0.1)
    average = torch.optim.swa_utils.get_ema_avg_fn(0.5)
    return lambda callbacks: inner([*callbacks, WeightAveraging(avg_fn=average)])


def checkpointed(reentrant, shared=False):
    class Module(Classifier):
        def forward(self, x):
            x = self.first(x).tanh()
            if shared:
                x = checkpoint(self.last[0], x, use_reentrant=reentrant)
            return checkpoint(self.last, ballast(x, self.fails_in), use_reentrant=reentrant)

    return _accumulating("backward")(Module)


def activation_checkpointing():
    return checkpointed(reentrant=False, shared=True)


def reentrant_activation_checkpointing():
    return checkpointed(reentrant=True)


def closure_called_several_times():
    class Module(Classifier):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), 0.05, max_iter=2)

    return job(Module, max_epochs=1, precision="64-true")


def torchmetrics_of_every_kind():
    class Module(Classifier):
        def __init__(self):
            super().__init__(fails_in="backward")
            options = {"task": "multiclass", "num_classes": 3, "average": "macro"}
            self.scores = torchmetrics.MetricCollection(
                [torchmetrics.F1Score(**options), torchmetrics.Recall(**options)]
            )
            self.auroc = torchmetrics.AUROC(**options)
            self.mean_loss = torchmetrics.MeanMetric()
            self.labels = []

        def training_step(self, batch, batch_idx):
            logits = self(batch[0])
            loss = F.cross_entropy(logits, batch[1])
            self.log_dict(self.scores(logits, batch[1]))
            self.auroc.update(logits.softmax(1), batch[1])
            self.mean_loss(loss)
            self.log("mean_loss", self.mean_loss, on_step=True, on_epoch=True)
            self.log(
                "right",
                (logits.argmax(1) == batch[1]).sum().float(),
                reduce_fx="sum",
                on_epoch=True,
            )
            self.log(
                "accuracy",
                (logits.argmax(1) == batch[1]).float().mean(),
                on_epoch=True,
                batch_size=len(logits),
            )
            self.labels.append(batch[1])
            return {"loss": loss, "logits": logits}

        def on_train_epoch_end(self):
            self.log_dict({f"epoch_{name}": value for name, value in self.scores.compute().items()})
            self.log("auroc", self.auroc.compute())
            self.log("rows_in_metric", float(sum(map(len, self.auroc.target))))
            self.log("rows_in_list", float(len(torch.cat(self.labels))))

    return job(Module, lambda: loader(*table(70)))


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Inputs:
    pair: Pair
    names: list
    scale: float = 2.0
    nothing: None = None


class Encoding(collections.UserDict):
    """Shaped like Hugging Face's BatchEncoding."""

    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.data.items()}
        return self


def nested_batch():
    def collate(rows):
        x, y = (torch.stack(column) for column in zip(*rows, strict=True))
        return {
            "inputs": Inputs(Pair(x, y), [f"class {label}" for label in y.tolist()]),
            "encoding": Encoding(x=x),
            "targets": [{"boxes": torch.ones(int(label) + 1, 4)} for label in y],
            "sparse": x.relu().to_sparse(),
            "ragged": torch.nested.nested_tensor(
                [row[: int(n) + 1] for row, n in rows], layout=torch.jagged
            ),
            "temperature": torch.tensor(1.5),
        }

    def loss(module, batch):
        inputs = batch.pop("inputs")
        labels = [int(name[-1]) for name in inputs.names]
        assert labels == inputs.pair.y.tolist() == [len(t["boxes"]) - 1 for t in batch["targets"]]
        sums = torch.stack([row.sum() for row in batch["ragged"].unbind()])[:, None]
        x = (
            inputs.pair.x * inputs.scale
            + batch["encoding"]["x"]
            + batch["sparse"].to_dense()
            + sums
        )
        return F.cross_entropy(module(x) / batch["temperature"], inputs.pair.y)

    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            return loss(self, batch)

    return job(Module, lambda: loader(collate_fn=collate))


def failure_in_the_copy_to_the_device():
    class Module(Classifier):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            ballast(batch[0].to(device))
            return super().transfer_batch_to_device(batch, device, dataloader_idx)

    return job(lambda: Module(fails_in=None), evaluates=True)


def bfloat16():
    return job(data=partly_ignored, precision="bf16-mixed")


def float16_with_loss_scaling():
    from pytorch_lightning.plugins import MixedPrecision

    def run(callbacks):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        plugin = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, 1024.0))
        return job(data=partly_ignored, plugins=[plugin], accumulate_grad_batches=2)(callbacks)

    return run


def batch_norm():
    return job(lambda: Classifier(nn.BatchNorm1d(8)))


def _dice(axis):
    def loss(module, batch):
        found, wanted = module(batch[0]).sigmoid(), F.one_hot(batch[1], 3)
        return 1 - (2 * (found * wanted).sum(axis) / (found.sum(axis) + wanted.sum(axis))).mean()

    return job(module_with(loss))


def batch_level_dice():
    return _dice((0, 1))


def dice_for_each_class():
    return _dice(0)


def contrastive_loss():
    def loss(module, batch):
        z = module(batch[0])
        return F.cross_entropy(z @ z.T, torch.arange(len(z), device=z.device))

    return job(module_with(loss))


def mixup_in_the_step():
    def loss(module, batch):
        (x, y), share = batch, np.random.beta(2, 2)
        order = torch.randperm(len(x))
        logits = module(share * x + (1 - share) * x[order])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])

    return job(module_with(loss, nn.Dropout(0.5)))


def dropout_and_noise():
    class Module(Classifier):
        def __init__(self):
            super().__init__(nn.Dropout(0.5))
            self.attention = nn.TransformerEncoderLayer(2, 1, 4, dropout=0.3, batch_first=True)

        def loss(self, batch):
            x = self.attention((batch[0] + torch.randn_like(batch[0])).view(-1, 3, 2))
            logits = self(x.flatten(1))
            self.log("largest", logits.max())
            return F.cross_entropy(logits, batch[1])

    return job(Module, partly_ignored)
