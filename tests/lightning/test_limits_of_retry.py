"""What can't be recovered in Lightning is refused with the reason, and the rest recovers."""

import pickle

import pytest

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.children import on_stacks
from tests.support.jobs import headroom_for
from tests.support.limits import MIB, limited
from tests.support.outcomes import (
    assert_pieces_add_up,
    assert_refuses,
    kinds,
    largest_difference,
    message,
    new_guard,
    piece_rows,
    run_both,
)

FIRST, LAST = {"split_step": "first"}, {"split_step": "last"}


@on_stacks("lightning", gpu_too=True)
def test_real_activations_of_a_failed_backward_are_freed(stack, device):
    from torch.nn import functional as F

    from tests.support.lightning_jobs import Classifier, job

    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            wide = self.first(batch[0])[:, None].expand(-1, 1 << 17, -1).tanh()  # 4 MiB a row
            self.logits = self.last(wide.amax(1))
            return {"loss": F.cross_entropy(self.logits, batch[1]), "logits": self.logits}

        def on_before_backward(self, loss):
            failed_in_backward.append(
                loss.grad_fn.next_functions[0][0].name() == "NllLossBackward0"
            )

    failed_in_backward = []
    _, _, guard = run_both(job(Module, max_steps=1), stack, device, headroom=210 * MIB, **FIRST)
    assert failed_in_backward[1]
    assert piece_rows(guard) >= 8


@on_stacks("lightning")
def test_other_callbacks_see_one_batch_with_one_output(stack):
    import pytorch_lightning as pl
    import torch

    from tests.support.lightning_jobs import Classifier, loader, new_trainer

    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "labels": batch[1], "index": batch_idx}

        def predict_step(self, batch, batch_idx):
            return {"logits": self(batch[0]), "names": [str(y) for y in batch[1].tolist()]}

    def run(*callbacks):
        seen = []
        spy = pl.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, __, out, batch, i: seen.append((out, len(batch[0]))),
            on_before_backward=lambda _, __, loss: seen.append(loss.item()),
            on_after_backward=lambda _, module: seen.append(module.first.weight.grad.clone()),
        )
        pl.seed_everything(0)
        trainer, module = new_trainer([*callbacks, spy]), Module()
        trainer.fit(module, loader())
        predictions = trainer.predict(module, loader())
        return seen, [p.pop("names") for p in predictions], predictions, module, trainer

    expected = run()
    with limited(stack):
        found = run(new_guard(**LAST))
    torch.testing.assert_close((found[0], found[2]), (expected[0], expected[2]))
    assert found[1] == expected[1]
    for part in ("strategy", "precision_plugin"):
        assert vars(getattr(found[4], part)).keys() == vars(getattr(expected[4], part)).keys()
    assert "log" not in vars(found[3])


@on_stacks("lightning")
def test_it_learns_which_batches_to_split_and_tries_larger_ones_again(stack):
    import torch
    from torch.utils.data import DataLoader

    from tests.support.lightning_jobs import Classifier, new_trainer, table

    tried = []

    class Module(Classifier):
        def training_step(self, batch, batch_idx):
            tried.append((batch_idx, len(batch[0])))
            self.per_row = 32 * MIB if batch_idx < 30 else 0  # A neighbour leaves.
            return super().training_step(batch, batch_idx)

    batches = [table(20 if index == 3 else 32) for index in range(70)]
    with limited(stack):
        trainer = new_trainer([new_guard(**FIRST)], max_epochs=1)
        trainer.fit(Module(), DataLoader(batches, batch_size=None))
    whole = [index for index, rows in tried if rows == 32]
    assert [rows for index, rows in tried if index == 3] == [20]
    assert whole[:4] == [0, 10, 27, 60]
    assert whole[3:] == list(range(60, 70))
    assert all(torch.isfinite(p).all() for p in trainer.lightning_module.parameters())


@on_stacks("lightning")
def test_a_resumed_run_tries_the_whole_batch_first(stack):
    from tests.support.lightning_jobs import Classifier, loader, new_trainer

    guard = new_guard(**LAST)
    with limited(stack):
        trainer = new_trainer([guard], max_epochs=1)
        trainer.fit(Classifier(), loader())
    trainer.save_checkpoint("last.ckpt")
    pickle.dumps(trainer.lightning_module)
    runs = [new_trainer(callbacks) for callbacks in ([guard], [])]
    for resumed in runs:
        resumed.fit(Classifier(), loader(), ckpt_path="last.ckpt")
    assert runs[0].lightning_module.first.weight.equal(runs[1].lightning_module.first.weight)
    assert kinds(guard) == ["split", "approximate"]


@on_stacks("lightning")
def test_a_failed_attempt_leaves_nothing_in_batch_norm(stack):
    import torch

    from tests.support.lightning_jobs import Classifier, job, loader, table

    def run(callbacks):
        build = lambda: Classifier(torch.nn.BatchNorm1d(8), fails_in="backward")  # noqa: E731
        return job(build, lambda: loader(*table(32)), max_epochs=1)(callbacks)

    _, found, guard = run_both(run, stack, **FIRST)
    rows = piece_rows(guard)
    torch.manual_seed(0)
    by_hand = Classifier(torch.nn.BatchNorm1d(8), fails_in=None)
    for piece in table(32)[0].split(rows):
        by_hand(piece)
    for name, buffer in by_hand.named_buffers():
        torch.testing.assert_close(found.subject.get_buffer(name), buffer)


@on_stacks("lightning")
def test_a_manual_step_is_never_run_again_while_evaluation_may_be(stack):
    from tests.support.lightning_jobs import Classifier, job, loader, new_trainer
    from tests.support.torch_ballast import ballast

    class Manual(Classifier):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(self.loss([ballast(batch[0], self.fails_in), batch[1]]))
            self.optimizers().step()

    assert_refuses(job(Manual), stack, "manual optimisation", **LAST)
    guard = new_guard(**LAST)
    with limited(stack):
        new_trainer([guard]).fit(Manual(fails_in="evaluation"), loader(), loader())
    assert "validation" in message(guard, "split")


@on_stacks("lightning")
def test_a_step_that_changes_its_batch_in_place_is_not_run_again(stack):
    from tests.support.lightning_jobs import Classifier, job, module_with

    def loss(module, batch):
        batch[0].mul_(2)
        return Classifier.loss(module, batch)

    assert_refuses(job(module_with(loss)), stack, "changes its batch in place", **FIRST)


@on_stacks("lightning")
def test_predictions_that_a_split_step_cannot_join_get_the_exact_remedies(stack):
    import torch

    from tests.support.lightning_jobs import Classifier, loader, new_trainer

    headroom = headroom_for(stack)
    tighten_heap()

    def predicting(step):
        module = type("Module", (Classifier,), {"predict_step": step})(
            per_row=headroom // 29, ballast=False
        )
        return lambda callbacks: new_trainer(callbacks).predict(module, loader())

    opaque = predicting(lambda m, batch: torch.distributions.Categorical(logits=m(batch[0])))
    guard = new_guard(**FIRST)
    with limited(stack, headroom=headroom):
        assert [d.logits.shape for d in opaque([guard])] == [(32, 3)] * 2
    assert [event.details["scope"] for event in guard.events if event.kind == "split"] == [
        "network"
    ]
    assert_refuses(
        predicting(lambda m, batch: m(batch[0].div_(2))),
        stack,
        "in place",
        headroom=headroom,
        **FIRST,
    )


@on_stacks("lightning")
def test_shared_weights_in_reentrant_checkpoints_are_refused_when_accumulating(stack):
    from tests.lightning.cases import checkpointed

    assert_refuses(checkpointed(reentrant=True, shared=True), stack, "use_reentrant=False", **FIRST)


@pytest.mark.parametrize("has_batch_size", [True, False])
@on_stacks("lightning")
def test_a_time_major_step_is_split_only_once_the_user_says_how(stack, has_batch_size):
    import torch
    from torch.utils.data import DataLoader

    from tests.support.lightning_jobs import Classifier, job
    from tests.support.torch_ballast import ballast

    class Recurrent(Classifier):
        def __init__(self):
            super().__init__(torch.nn.GRU(2, 2))

        def forward(self, x):
            return self.middle[0](x)[0]

        def costly(self, x):
            ballast(x.flatten(0, 1), per_row=3 * MIB)
            return self(x)

        def loss(self, batch):
            return (self.costly(batch) - batch).square().mean()

        def predict_step(self, batch, batch_idx):
            return self.costly(batch)

    def data():
        rows = torch.randn(64, 12, 2, generator=torch.Generator().manual_seed(0))
        if has_batch_size:
            return DataLoader(rows, 32, collate_fn=lambda rows: torch.stack(rows, 1))
        return DataLoader(rows.transpose(0, 1).split(32, 1), batch_size=None)

    run = job(Recurrent, data, evaluates=True)
    assert_refuses(run, stack, "take_rows", **LAST)
    split = {"count_rows": lambda x: x.shape[1], "take_rows": lambda x, rows: x[:, rows]}
    assert_refuses(run, stack, "join_outputs", **split)
    assert_pieces_add_up(
        run, stack, **FIRST, join_outputs=lambda parts: torch.cat(parts, 1), **split
    )


@on_stacks("lightning")
def test_the_step_of_a_graph_batch_is_not_split(stack):
    import torch
    from torch.utils.data import DataLoader

    from tests.support.lightning_jobs import job, module_with, table
    from tests.support.torch_ballast import ballast

    graph = {"x": table(32)[0], "edges": torch.zeros(2, 50).long(), "y": table(4)[1]}
    run = job(module_with(lambda m, b: m(ballast(b["x"])).sum()), lambda: DataLoader([graph], None))
    assert_refuses(run, stack, "unclear what the rows", **LAST)


@on_stacks("lightning")
def test_loss_weight_overrides_what_the_guard_cannot_see(stack):
    from tests.lightning.cases import per_row, rarely_ignored
    from tests.support.lightning_jobs import job, module_with

    def hidden_mean(module, batch):
        return (per_row(module, batch)[:, None].sum(0) / (batch[1][:, None] >= 0).sum(0)).mean()

    run = job(module_with(hidden_mean), rarely_ignored, evaluates=True)
    expected, found, guard = run_both(run, stack, **FIRST)
    assert largest_difference(expected.weights, found.weights) > 1e-5
    assert "approximate" in [event.kind for event in guard.events]
    assert_pieces_add_up(run, stack, **FIRST, loss_weight=lambda piece: (piece[1] >= 0).sum())


@on_stacks("lightning")
def test_a_users_error_in_a_piece_passes_untouched(stack):
    from tests.support.lightning_jobs import Classifier, job, module_with

    error = ValueError("bad label")

    def loss(module, batch):
        if module.global_step == 1:
            raise error
        return Classifier.loss(module, batch)

    with limited(stack), pytest.raises(ValueError, match=r"^bad label$") as caught:
        job(module_with(loss))([new_guard(**LAST)])
    assert caught.value is error
