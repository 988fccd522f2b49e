"""Advice that names an argument works: each test is given it, follows it, and finishes."""

import ast
import re
import tempfile

import numpy as np
import pytest

from memguard_callbacks import explain, guarded_save
from memguard_callbacks.storage import staging
from tests.causes.support import MIB, dies, survives
from tests.storage.disks import disk_and_tmpdir, mount
from tests.support.children import ROOT, on_stacks
from tests.support.limits import HEADROOM, host_headroom, limited
from tests.support.outcomes import full_text, kinds, new_guard

# Each argument that a message names, and a file with a test that follows the advice.
FOLLOWED_IN = {
    "causes/test_advice.py": "compute_on_cpu double_checkpoint jit_compile map_location"
    " min_batch_size mmap_mode save_best_only save_last save_only_model save_top_k spill_dir"
    " split_step use_reentrant",
    "causes/test_keras.py": "batch_size save_weights_only",
    "causes/test_lightning.py": "return_predictions thresholds",
    "causes/test_logits.py": "prediction_loss_only preprocess_logits_for_metrics",
    "causes/test_workers.py": "num_workers",
    "journal/test_fits.py": "rescue_path",
    "lightning/test_limits_of_retry.py": "count_rows join_outputs take_rows",
    "rescue/test_resume.py": "log_dir resume",
    "transformers/models.py": "callbacks",
    "tpu/test_connect.py": "name",
}
# Only a GPU's driver pins memory, and only a GPU runs out within DDP's own buckets.
NEEDS_A_GPU = {"pin_memory", "gradient_as_bucket_view"}
# These say what was found, and advise nothing.
DESCRIBED = {"batch_first", "optim", "stack"}


def test_no_message_names_an_argument_that_no_test_follows():
    named = set()
    for path in (ROOT / "memguard_callbacks").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = (n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings)
        if path.name not in ("html.py", "timeline.py", "rules.py"):
            sentences = (text for text in texts if isinstance(text, str) and "\\" not in text)
            named.update(
                re.findall(r"[ (]([a-z_]{4,})=(?!=)", " ".join(f"|{s}" for s in sentences))
            )
    followed = {name for names in FOLLOWED_IN.values() for name in names.split()}
    assert named - NEEDS_A_GPU - DESCRIBED == followed


# A full disk


@on_stacks("loop")
def test_a_save_of_ones_own_is_sent_to_guarded_save_and_not_to_the_guard(stack):
    import torch

    disk, spill = mount("disk", 6 * MIB), mount("spill", 64 * MIB)
    model = torch.nn.Linear(1024, 1024)

    def train(**followed):
        with new_guard(spill_dir=spill).loop(model) as loop:
            for epoch in range(2):
                loop.backward(lambda batch: model(batch).sum(), torch.ones(1, 1024))
                guarded_save(disk / f"{epoch}.pt", lambda p: torch.save(model, p), **followed)

    with pytest.raises(OSError, match="No space left") as caught:
        train()
    assert "guarded_save(..., spill_dir=...)" in full_text(caught.value)
    assert "MemGuard(spill_dir" not in full_text(caught.value)
    train(spill_dir=spill)
    assert (disk / "1.pt").stat().st_size > 4 * MIB


def saving_fit(stack, folder, guard, **options):
    """Train four epochs of a model of 1 MiB, which is 3 MiB with Adam's state."""
    if stack == "torch":
        import keras

        model = keras.Sequential([keras.Input((512,)), keras.layers.Dense(512)])
        model.compile("adam", "mse")
        if "double_checkpoint" in options:
            saver = keras.callbacks.BackupAndRestore(f"{folder}/backup", **options)
        else:
            name = "best.keras" if options else "{epoch}.keras"
            saver = keras.callbacks.ModelCheckpoint(f"{folder}/{name}", "loss", **options)
        x = np.ones((2, 512), "float32")
        return model.fit(x, x, epochs=4, verbose=0, callbacks=[guard, saver])
    import torch

    if stack == "lightning":
        import pytorch_lightning as pl

        from tests.causes.test_lightning import batches, module

        net = module()
        net.head = torch.nn.Linear(4, 52_000)
        saver = pl.callbacks.ModelCheckpoint(folder, **options)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return pl.Trainer(max_epochs=4, callbacks=[guard, saver], **quiet).fit(net, batches(1))
    from tests.transformers.models import llama, new_trainer, texts

    model, data = llama(hidden_size=16), texts(2, length=4)
    arguments = {"optim": "adamw_torch", "save_strategy": "epoch", "num_train_epochs": 4}
    return new_trainer(model, data, [guard], output_dir=folder, **arguments, **options).train()


BEST = {"filename": "best", "monitor": "step"}
WEIGHTS = {**BEST, "save_weights_only": True}
DISK_ADVICE = {
    "save_best_only=True": ("torch", 8, {}, {"save_best_only": True}),
    "double_checkpoint=False": (
        "torch",
        5,
        {"double_checkpoint": True},
        {"double_checkpoint": False},
    ),
    "save_top_k": ("lightning", 8, {"save_top_k": -1}, {"save_top_k": 1}),
    'save_last="link"': (
        "lightning",
        1.6,
        {**WEIGHTS, "save_last": True},
        {**WEIGHTS, "save_last": "link"},
    ),
    "save_weights_only=True": ("lightning", 2, BEST, WEIGHTS),
    "MemGuard(spill_dir=": ("lightning", 8, {"save_top_k": -1}, {"save_top_k": -1}),
    "save_total_limit": ("transformers", 8, {}, {"save_total_limit": 1}),
    "save_only_model=True": ("transformers", 8, {}, {"save_only_model": True}),
}


def follow_disk_advice(stack, advice):
    _, mebibytes, before, after = DISK_ADVICE[advice]
    (small, _), again = disk_and_tmpdir(mebibytes * MIB), mount("again", mebibytes * MIB)
    spill = {"spill_dir": mount("spill", 64 * MIB)} if "spill_dir" in advice else {}
    guard = new_guard(disk_reserve=None)
    saving_fit(stack, str(small), guard, **before)
    assert advice in " ".join(event.message for event in guard.events)
    guard = new_guard(disk_reserve=None, on_disk_full="raise", **spill)
    saving_fit(stack, str(again), guard, **after)
    assert any(again.iterdir()) or "double_checkpoint" in advice  # A backup goes at the end.
    assert "save_skipped" not in {event.kind for event in guard.events}


@pytest.mark.parametrize("advice", DISK_ADVICE)
def test_the_disk_guards_advice(advice, tmp_path):
    from tests.support.children import run_in_child

    stack = DISK_ADVICE[advice][0]
    run_in_child(stack, follow_disk_advice, {"stack": stack, "advice": advice}, tmp_path)


# Memory


@on_stacks("lightning", "transformers", "torch")
def test_split_step_and_then_a_lower_min_batch_size(stack):
    from tests.support.jobs import contract_job

    job = contract_job(stack, ballast=True, epochs=1)

    def refusal(**settings):
        with limited(stack), pytest.raises(Exception, match="allocate") as caught:
            job([new_guard(**settings)])
        return full_text(caught.value)

    assert 'MemGuard(split_step="last")' in refusal()
    told = refusal(split_step="last", min_batch_size=32)
    assert "min_batch_size=32 allows no fewer. Lower it." in told
    assert "MemGuard(split_step" not in told
    with limited(stack, headroom=HEADROOM):
        assert job([new_guard(split_step="last", min_batch_size=2)]).steps == 2


@on_stacks("jax")
def test_compiling_an_eager_step(stack):
    from tests.support.jobs import contract_job, headroom_for

    with limited(stack, headroom=headroom_for(stack)):
        with pytest.raises(Exception, match="jit_compile=True"):
            contract_job(stack, jit=False, epochs=1)([new_guard()])
        assert contract_job(stack, jit=True, epochs=1)([new_guard()]).steps == 2


@on_stacks("loop")
def test_a_spill_dir_for_tensors_that_no_other_place_has_room_for(stack):
    import os

    import torch

    on_disk, staging.SYSTEM_FOLDERS = os.getcwd(), ()
    tempfile.tempdir = str(mount("in_memory", MIB))
    os.chdir(tempfile.tempdir)

    class Opaque(torch.autograd.Function):
        """Its results can't be recomputed."""

        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, gradient: gradient)

    def job(guard, squeeze):
        model = torch.nn.Linear(1, 1 << 16)

        def step(x):
            x = model(x)
            for _ in range(48):
                x = Opaque.apply(x).sin()
            return x.mean()

        with guard.loop(model) as loop:
            squeeze(100)
            loop.backward(step, torch.ones(16, 1))

    assert "as spill_dir" in dies(job, "activations")
    survives(job, guard := new_guard(spill_dir=on_disk))
    assert "offload" in kinds(guard)


@on_stacks("lightning")
def test_checkpoints_that_are_not_reentrant(stack):
    import torch
    from torch.utils.checkpoint import checkpoint

    from tests.causes.test_lightning import batches, module
    from tests.folds.training import trainer
    from tests.support.torch_ballast import ballast

    def fit(use_reentrant):
        def training_step(self, x, batch_idx):
            x = x * self.scale
            x = checkpoint(self.head, x, use_reentrant=use_reentrant)
            x = ballast(x, "backward" if batch_idx else None, 64 * MIB)
            return checkpoint(self.head, x, use_reentrant=use_reentrant).square().mean()

        net = module(training_step=training_step)
        net.head, net.scale = torch.nn.Linear(4, 4), torch.nn.Parameter(torch.ones(()))
        with limited(stack):
            trainer([new_guard(split_step="last")], accumulate_grad_batches=2).fit(
                net, batches(2, 32)
            )

    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        fit(use_reentrant=True)
    fit(use_reentrant=False)


@on_stacks("sim")
def test_loading_a_checkpoint_into_host_memory(stack):
    import torch

    model = torch.nn.Linear(1024, 1024).to("sim:0")
    torch.save(model.state_dict(), "weights.pt")

    def load(**followed):
        with torch.sim.limited(6 * MIB), new_guard().loop(model):
            model.load_state_dict(torch.load("weights.pt", **followed))

    with pytest.raises(torch.OutOfMemoryError, match='map_location="cpu"'):
        load()
    load(map_location="cpu")


@on_stacks("sim")
def test_computing_a_metric_on_the_host(stack):
    import torch
    import torchmetrics

    from tests.causes.test_lightning import batches, module
    from tests.sim.trainers import lightning_trainer

    def validate(**followed):
        def validation_step(self, x):
            self.scores.update(self(x).flatten())

        def on_validation_epoch_end(self):
            self.log("scores", self.scores.compute())

        class Median(torchmetrics.CatMetric):
            def compute(self):
                return super().compute().median()

        net = module(
            validation_step=validation_step, on_validation_epoch_end=on_validation_epoch_end
        )
        net.scores = Median(**followed)
        with torch.sim.limited(24 * MIB):
            lightning_trainer([new_guard()]).validate(net, batches(16, 16), verbose=False)

    with pytest.raises(torch.OutOfMemoryError, match="compute_on_cpu=True"):
        validate()
    validate(compute_on_cpu=True)


@on_stacks("loop")
def test_mapping_an_array(stack):
    np.lib.format.open_memmap("rows.npy", "w+", "uint8", (200, MIB))
    with host_headroom(100 * MIB):
        with pytest.raises(MemoryError) as caught:
            np.load("rows.npy")
        assert "mmap_mode='r'" in explain(caught.value).remedies[0]
        assert np.load("rows.npy", mmap_mode="r")[199].sum() == 0
