"""The remedies below a Lightning step, on real architectures with real activations."""

import io
import statistics
from dataclasses import dataclass, replace

import pytorch_lightning as pl
import torch
import transformers
from memguard_callbacks.torch_engine.below.risk import Risk
from torch.utils.checkpoint import checkpoint

from benchmarks.harness import devices
from benchmarks.harness.figures import MIB, Figure, seconds
from benchmarks.harness.turns import ArmFailed, alternate, in_rounds
from memguard_callbacks import MemGuard, explain
from tests.support.lightning_jobs import new_trainer
from tests.support.limits import limited
from tests.support.outcomes import kinds

_MULTIPLES = (1.5, 2, 3, 4, 6, 8, 16)


class ResNet18(pl.LightningModule):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )

    def __init__(self, by_hand):
        super().__init__()
        self.net = transformers.ResNetForImageClassification(self.config)
        stages = self.net.resnet.encoder.stages
        blocks = [self.net.resnet.embedder, *(block for s in stages for block in s.layers)]
        for block in blocks if by_hand else ():
            block.forward = lambda x, call=block.forward: checkpoint(call, x, use_reentrant=False)

    @staticmethod
    def batch(rows, size):
        return {"pixel_values": torch.randn(rows, 3, size, size), "labels": torch.arange(rows) % 2}

    def training_step(self, batch):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


class DistilGpt2(ResNet18):
    config = transformers.GPT2Config(use_cache=False)
    dropout = 0.1

    def __init__(self, by_hand):
        pl.LightningModule.__init__(self)
        self.net = self.load().train()
        if by_hand:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})

    def load(self):
        rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), self.dropout)
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load("distilbert/distilgpt2", use_cache=False, **rates)

    @classmethod
    def batch(cls, rows, size):
        tokens = torch.randint(cls.config.vocab_size, (rows, size))
        return {"input_ids": tokens, "labels": tokens}


class DistilGpt2WithoutDropout(DistilGpt2):
    dropout = 0.0


@dataclass(frozen=True)
class Fit:
    """One arm, whose turns are its steps."""

    model: type
    rows: int
    size: int
    headroom: int | None
    way: str = "guard"
    steps: int = 1
    split_step: str = "never"

    def __call__(self, turns):
        torch.manual_seed(0)
        module = self.model(self.way == "by hand")
        guard = MemGuard(log_dir=None, split_step=self.split_step)
        batches = [self.model.batch(self.rows, self.size)] * self.steps
        if self.way == "at risk":
            Risk.threatens = lambda *_: True
        if self.way == "unrepeatable":  # The guard runs no module twice that uses a file.
            file = io.StringIO()
            for inner in module.net.modules():
                inner.register_forward_pre_hook(lambda *_: file.flush())
        callbacks = [] if self.way in ("plain", "by hand") else [guard]
        callbacks.append(pl.callbacks.LambdaCallback(on_train_batch_end=lambda *_: turns.end()))
        trainer = new_trainer(callbacks, max_epochs=1, logger=False)
        data = torch.utils.data.DataLoader(batches, None)
        if self.headroom is None:
            return trainer.fit(module, data)
        devices.map_blocks_above(64 << 10)  # As the guard does after a failure.
        with limited("lightning", turns.setting.device, self.headroom):
            trainer.fit(module, data)
        return ", ".join(dict.fromkeys(kinds(guard)))


def recovered_resnet(setting):
    return [_recovered(setting, "ResNet-18", Fit(ResNet18, 48, 128, 330 * MIB))]


def recovered_gpt2(setting):
    return [_recovered(setting, "distilgpt2", Fit(DistilGpt2, 6, 128, 1100 * MIB))]


def recovered_gpt2_without_dropout(setting):
    fit = Fit(DistilGpt2WithoutDropout, 6, 128, 980 * MIB)
    return [_recovered(setting, "distilgpt2, no dropout", fit)]


def _recovered(setting, name, fit):
    if _fits(setting, replace(fit, way="plain", steps=2)):
        raise ArmFailed(f"{name} fits without the guard")
    fit = replace(fit, steps=setting.size(6, 3))
    rounds = in_rounds(setting, {"guard": fit, "by hand": replace(fit, way="by hand")}, 2)
    return {
        "Model": name,
        "Remedies": rounds[0]["guard"].result,
        "Step by hand": seconds([statistics.median(_later(r["by hand"])) for r in rounds]),
        "Time": _ratio(rounds, "guard", "by hand"),
    }


def steps_at_risk(setting):
    rows = []
    for name, fit in {
        "ResNet-18": Fit(ResNet18, 8, 64, None, "at risk", setting.size(30, 3)),
        "distilgpt2": Fit(DistilGpt2, 1, 32, None, "at risk", setting.size(12, 3)),
    }.items():
        rounds = in_rounds(setting, {"at risk": fit, "plain": replace(fit, way="plain")}, 2)
        step = seconds([statistics.median(_later(r["plain"])) for r in rounds])
        rows.append({"Model": name, "Step": step, "Time": _ratio(rounds, "at risk", "plain")})
    return rows


def largest_batches(setting):
    rows = []
    for name, (fit, most) in {
        "ResNet-18": (Fit(ResNet18, 1, 128, 250 * MIB, "plain"), 32),
        "distilgpt2": (Fit(DistilGpt2, 1, 64, 900 * MIB, "plain"), 16),
    }.items():
        low, high = 0, most
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (
                (middle, high) if _fits(setting, replace(fit, rows=middle)) else (low, middle)
            )
        largest, remedies = low, ""
        for multiple in _MULTIPLES[: setting.size(None, 1)]:
            guarded = replace(fit, rows=round(low * multiple), way="guard")
            if not (record := _fits(setting, guarded)):
                break
            largest, remedies = guarded.rows, record.result
        times = f"{largest / low:.1f}"
        rows.append(
            {
                "Model": name,
                "Unguarded": low,
                "Guarded": largest,
                "Times": times,
                "Remedies": remedies,
            }
        )
    return rows


def _later(record):
    """The first step fails, and the last turn is the fit's end."""
    return record.seconds[1:-1]


def _ratio(rounds, ours, theirs):
    pairs = (zip(_later(r[ours]), _later(r[theirs]), strict=True) for r in rounds)
    return Figure([statistics.median(a / b for a, b in pair) for pair in pairs])


def _fits(setting, fit):
    try:
        return alternate(setting, {"fit": fit})["fit"]
    except ArmFailed as failure:
        if explain(str(failure)).resource not in ("host_memory", "device_memory"):
            raise
    return None
