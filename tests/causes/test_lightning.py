"""Memory runs out outside a Lightning step, or fills up. Each advised fix is then run."""

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.causes.accounts import Accounts
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.causes.support import MIB, dies, survives
from tests.folds.training import trainer
from tests.support.children import on_stacks


def module(**methods):
    import pytorch_lightning as pl
    import torch

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(4, 1 << 14)  # 64 KiB a row
            self.outputs = []

        def forward(self, x):
            return self.head(x).sigmoid()

        def training_step(self, x):
            return self(x).mean()

        def configure_optimizers(self):
            return torch.optim.Adam(p for p in self.parameters() if p.requires_grad)

    return type("Net", (Net,), methods)()


def batches(count, rows=4):
    import torch

    return torch.utils.data.DataLoader(torch.randn(count * rows, 4), rows)


@pytest.mark.parametrize(
    "fix",
    [{"every": 16}, pytest.param({"thresholds": 200}, marks=pytest.mark.exhaustive)],
    ids="".join,
)
@on_stacks("lightning")
def test_a_metric_is_named_with_what_it_kept(stack, fix):
    import torch
    import torchmetrics

    def job(thresholds=None, every=1):
        def run(guard, squeeze):
            def validation_step(self, x):
                squeeze(120)
                p = self(x)[:, ::every]
                self.val_auc.update(p, (torch.rand_like(p) < p).long())
                self.log("auc", self.val_auc)

            net = module(validation_step=validation_step)
            net.val_auc = torchmetrics.AUROC("binary", thresholds=thresholds)
            trainer([guard]).validate(net, batches(16, 16), verbose=False)

        return run

    words = dies(job(), "metric")
    assert "`val_auc` (BinaryAUROC), which has kept 48.0 MiB" in words
    assert "1. Give it thresholds=200" in words
    assert "a random sample" in words
    survives(job(**fix))


@on_stacks("lightning")
def test_a_save_is_named(stack):
    import torch

    def job(weights_only):
        def run(guard, squeeze):
            import pytorch_lightning as pl

            def on_save_checkpoint(self, checkpoint):
                squeeze(100)
                # As a GPU's tensors are copied to the host.
                states = checkpoint.get("optimizer_states", [{"state": {}}])[0]["state"]
                self.copies = [v.clone() for state in states.values() for v in state.values()]

            def training_step(self, x):
                return self(x).mean() + self.large[0]

            net = module(on_save_checkpoint=on_save_checkpoint, training_step=training_step)
            net.large = torch.nn.Parameter(torch.zeros(16 * MIB))
            keep = pl.callbacks.ModelCheckpoint(".", save_weights_only=weights_only)
            quiet = {"logger": False, "enable_progress_bar": False}
            pl.Trainer(max_epochs=1, callbacks=[keep, guard], **quiet).fit(net, batches(1))

        return run

    words = dies(job(False), "save")
    assert "while saving a checkpoint. No batch size" in words
    assert "save_weights_only=True" in words
    survives(job(True))


@on_stacks("lightning")
def test_a_load_is_named(stack):
    import torch

    def build(**methods):
        net = module(training_step=lambda s, x: s.large[0], test_step=lambda s, x: None, **methods)
        net.large = torch.nn.Parameter(torch.zeros(10 * MIB))
        return net

    (first := trainer()).fit(build(), batches(1))
    first.save_checkpoint("whole.ckpt")
    first.save_checkpoint("weights.ckpt", weights_only=True)

    def job(path):
        def run(guard, squeeze):
            net = build(setup=lambda self, stage: squeeze(70))  # Well short of a second tensor.
            trainer([guard]).test(net, batches(1), path, verbose=False)

        return run

    words = dies(job("whole.ckpt"), "load")
    assert "while loading a checkpoint" in words
    assert "save_weights_only=True" in words
    survives(job("weights.ckpt"))
    Accounts.measure = lambda *_: bytes(1 << 60)  # As if no memory were left to measure with.
    dies(job("whole.ckpt"), "load")


@on_stacks("lightning")
def test_a_callback_that_runs_the_model_is_named(stack):
    import pytorch_lightning as pl
    import torch

    def job(rows):
        def run(guard, squeeze):
            class Score(pl.Callback):
                def on_train_epoch_end(self, trainer, net):
                    squeeze(100)
                    with torch.no_grad():
                        # Kept tensors, however small, would pin the freed heap between them.
                        return [net(x).mean().item() for x in torch.ones(4096, 4).split(rows)]

            trainer([Score(), guard]).fit(module(), batches(2))

        return run

    assert "`Score.on_train_epoch_end` runs the model itself" in dies(job(4096), "model_call")
    survives(job(64))


@on_stacks("lightning")
def test_a_hook_within_the_optimizers_step_is_not_taken_for_the_update(stack):
    def job(guard, squeeze):
        def on_after_backward(self):
            squeeze(100)
            np.empty(200 * MIB, "uint8")

        trainer([guard]).fit(module(on_after_backward=on_after_backward), batches(2))

    assert "in `Net.on_after_backward`, which is not part of a step" in dies(job, "hook")


@on_stacks("lightning")
def test_the_loader_is_named(stack):
    import torch

    def job(rows):
        def run(guard, squeeze):
            class Rows(torch.utils.data.Dataset):
                def __len__(self):
                    return 16

                def __getitem__(self, index):
                    squeeze(200)
                    return torch.empty(4 * MIB)

            net = module(test_step=lambda self, x: None)
            trainer([guard]).test(net, torch.utils.data.DataLoader(Rows(), rows), verbose=False)

        return run

    assert "while reading the data" in dies(job(16), "data")
    survives(job(2))


@on_stacks("lightning")
def test_gathered_predictions_are_named(stack):
    from pytorch_lightning.callbacks import BasePredictionWriter

    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, net, prediction, *_):
            np.save("latest", prediction.numpy())

    def job(*writers):
        def run(guard, squeeze):
            net = module(on_predict_start=lambda self: squeeze(100))
            trainer([guard, *writers]).predict(net, batches(56, 64), return_predictions=not writers)

        return run

    words = dies(job(), "outputs", retry_oom=False)
    assert "gathered so far take" in words
    assert "return_predictions=False" in words
    survives(job(Writer()), MemGuard(retry_oom=False))
    survives(job(), guard := MemGuard())
    assert "gathered so far take" in first_recovery(guard)
    assert "would fit whole" not in first_recovery(guard)


def first_recovery(guard):
    return next(event.message for event in guard.events if "fitting_rows" in event.details)


KEPT = []


@on_stacks("lightning")
def test_what_holds_the_steps_outputs_is_named_and_not_a_list_of_the_same_size(stack):
    import torch

    _rows = [torch.ones(MIB) for _ in range(20)]

    def job(keep):
        def run(guard, squeeze):
            def training_step(self, x):
                squeeze(100)
                keep(self, p := self(x))
                return p.mean()

            KEPT.clear()
            tighten_heap()  # Or what an earlier run has freed would be room.
            np.hidden = []
            trainer([guard]).fit(module(training_step=training_step), batches(32, 64))

        return run

    def told(keep):
        words = dies(job(keep), "kept", retry_oom=False)
        assert "_rows" not in words
        return words

    assert "`Net.outputs`, a list, has" in told(lambda net, p: net.outputs.append(p.detach()))
    assert "KEPT`, a list, has" in told(lambda net, p: KEPT.append(p.detach()))
    survives(job(lambda net, p: net.outputs.append(p.detach())), guard := MemGuard())
    assert "`Net.outputs`, a list, has" in first_recovery(guard)
    survives(job(lambda net, p: net.outputs.append(p.square().mean())), guard := MemGuard())
    assert "and the graph of each. Keep `.item()`" in first_recovery(guard)
    survives(job(lambda net, p: net.outputs.append(p.square().mean().item())), guard := MemGuard())
    assert not guard.events
    # A library's own list is out of sight.
    assert "saw nothing grow with it" in told(lambda net, p: np.hidden.append(p.detach().numpy()))


@pytest.mark.parametrize(("place", "causes"), [("update", ["kept"]), ("hook", ["hook", "kept"])])
@on_stacks("lightning")
def test_growth_without_a_known_holder_is_not_blamed_on_the_code_that_fails(stack, place, causes):
    import torch

    def take_room(where):
        if where == place:
            np.empty(24 * MIB, "uint8")

    class Hungry(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            take_room("update")

    def on_train_batch_end(self, *_):
        take_room("hook")

    def job(guard, squeeze):
        def training_step(self, x):
            squeeze(140)
            np.hidden.append(np.ones(4 * MIB, "uint8"))
            return self(x).mean()

        np.hidden = []
        net = module(
            training_step=training_step,
            on_train_batch_end=on_train_batch_end,
            configure_optimizers=lambda self: Hungry(self.parameters()),
        )
        tighten_heap()
        trainer([guard]).fit(net, batches(60))

    words = dies(job, *causes)
    assert "saw nothing grow with it" in words
    assert "an optimizer with less state" not in words


@pytest.mark.parametrize("split_step", ["never", "first"])
@on_stacks("lightning")
def test_a_validation_metric_that_is_never_reset_is_named_in_time_and_at_the_end(stack, split_step):
    import torch
    import torchmetrics

    from tests.support.lightning_jobs import new_trainer

    class Ranks(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.scores = []

        def update(self, scores):
            # It is this that is refused, while there is room left. At the very last bytes, any
            # library's small allocation may be the one, and some abort the process.
            np.empty(16 * MIB, "uint8")
            self.scores.append(scores.numpy().copy())

        def compute(self):
            return 0

    def job(resets):
        def run(guard, squeeze):
            def validation_step(self, x):
                squeeze(200)
                self.ranks.update(self(self.norm(x)))

            def on_validation_epoch_start(self):
                if resets:
                    self.ranks.scores.clear()

            net = module(
                validation_step=validation_step, on_validation_epoch_start=on_validation_epoch_start
            )
            net.ranks, net.norm = Ranks(), torch.nn.BatchNorm1d(4)
            guards.append(guard)
            new_trainer([guard], max_epochs=20).fit(net, batches(4), batches(8, 24))

        return run

    guards = []
    words = dies(job(resets=False), "kept", split_step=split_step, log_dir=None)
    assert "`Ranks` keeps every prediction (`Net.ranks`" in words
    assert "1. Call its `reset()` after each epoch." in words
    assert "do not fit" not in words
    (leak,) = (event for event in guards[0].events if event.kind == "leak")
    assert leak.details["holders"][0]["name"] == "Net.ranks"
    assert leak.details["step"] <= 0.8 * guards[0].report().to_dict()["runs"][0]["step"]
    survives(job(resets=True))


@on_stacks("lightning")
def test_a_hook_that_joins_kept_outputs_is_named_with_them(stack):
    import torch

    def job(guard, squeeze):
        def on_test_epoch_end(self):
            torch.cat(self.outputs)

        def test_step(self, x):
            squeeze(130)
            self.outputs.append(self(x))

        net = module(test_step=test_step, on_test_epoch_end=on_test_epoch_end)
        trainer([guard]).test(net, batches(20, 64))

    words = dies(job, "hook", "kept")
    assert "`Net.on_test_epoch_end`" in words
    assert "`Net.outputs`, a list, has 20 entries holding 80.0 MiB" in words


@pytest.mark.parametrize("retry_oom", [True, False])
@on_stacks("lightning")
def test_a_long_row_is_blamed_only_where_it_was_measured(stack, retry_oom):
    import torch

    def job(guard, squeeze):
        def training_step(self, x):
            squeeze(200)
            return torch.linalg.qr(self(x).flatten(0, 1).T)[0].mean()

        rows = [torch.ones(2, length, 4) for length in (4, 4, 4, 1200)]
        loader = torch.utils.data.DataLoader(rows, None)
        trainer([guard]).fit(module(training_step=training_step), loader)

    words = dies(job, "activations", retry_oom=retry_oom)
    assert ("This batch is 300 times as large as any that fitted" in words) == retry_oom
    assert ("1. Crop or skip" in words) == retry_oom


@on_stacks("lightning")
def test_a_sanity_check_or_an_optimizers_state_is_not_taken_for_growth(stack):
    import torch

    def job(failing_batch, **options):
        def run(guard, squeeze):
            def training_step(self, x, batch_idx):
                if batch_idx == failing_batch:
                    squeeze(50)
                    torch.empty(200 * MIB, dtype=torch.uint8)
                return self(x).mean() + self.large[0]

            net = module(training_step=training_step, validation_step=lambda self, x: None)
            net.large = torch.nn.Parameter(torch.zeros(10 * MIB))
            trainer([guard], **options).fit(net, batches(8), batches(4))

        return run

    dies(job(0, num_sanity_val_steps=4), "activations")
    assert "larger than the others" not in dies(job(6, accumulate_grad_batches=4), "activations")


@on_stacks("lightning")
def test_growth_that_took_little_of_the_room_is_not_blamed(stack):
    import torch

    def job(guard, squeeze):
        def training_step(self, x, batch_idx):
            squeeze(300)
            if batch_idx < 6:
                self.outputs.append(torch.ones(2 * MIB))
            else:
                _ = [torch.ones(MIB // 64) for _ in range(8000)]
            return self(x).mean()

        trainer([guard]).fit(module(training_step=training_step), batches(8))

    assert "larger than the others" not in dies(job, "activations")


@pytest.mark.parametrize("least", [1, 2])
@on_stacks("lightning")
def test_an_error_with_other_causes_is_not_said_to_be_a_lack_of_room(stack, least):
    def training_step(self, x):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    guard = MemGuard(min_batch_size=least)
    with pytest.raises(RuntimeError, match="memory may not be the cause") as caught:
        trainer([guard]).fit(module(training_step=training_step), batches(2))
    assert "has grown" not in str(caught.value)
