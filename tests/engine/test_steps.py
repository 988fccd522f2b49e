"""Steps as people write them run once, and leave all as the unlimited run does."""

import functools

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F

from tests.engine.models import WIDTH, Module, Network, Norm, light, rows
from tests.engine.on_a_card import Unlimited, assert_exact_in, in_a_loop, in_lightning, refusal_in
from tests.engine.steps import STEPS, siamese
from tests.support.children import on_stacks
from tests.support.lightning_jobs import loader
from tests.support.outcomes import approximations, full_text, kinds, message, new_guard

PER_ROW = 64 << 10
NETWORKS = {
    "wide": functools.partial(light, "forward", per_row=PER_ROW),
    "wide in backward": functools.partial(light, "backward", per_row=PER_ROW),
    "deep": lambda *middle: nn.Sequential(
        Network(lambda: [Norm(WIDTH)], blocks=4, length=64, outputs=WIDTH),
        *(nn.Tanh(), nn.Identity(), *middle, nn.Linear(WIDTH, 3)),
    ),
}


@pytest.mark.parametrize(
    "network", ["wide", "deep", pytest.param("wide in backward", marks=pytest.mark.exhaustive)]
)
@on_stacks("sim")
def test_steps_of_many_kinds(stack, network):
    for name, build in STEPS.items():
        if (name, network) not in (
            ("functional transforms", "deep"),
            ("hooks on weights", "deep"),
            ("saves itself", "deep"),
        ):
            print(name)
            assert_exact_in(0.4, in_lightning(functools.partial(build, NETWORKS[network])))


@pytest.mark.parametrize("network", ["wide", "deep"])
@on_stacks("sim")
def test_accumulation_clipping_validation_and_prediction(stack, network):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05, "evaluates": True}
    guard = assert_exact_in(
        0.2, in_lightning(lambda: Module(NETWORKS[network](), siamese), **options)
    )
    phases = {event.details["phase"] for event in guard.events}
    assert phases == {"training"} if network == "deep" else "validation" in phases


@on_stacks("sim")
def test_float16_with_a_scaler_that_skips_updates_is_recomputed_bit_for_bit(stack):
    def precision():
        scaler = torch.amp.GradScaler("sim", init_scale=2.0**22)
        return [pl.plugins.MixedPrecision("16-mixed", "sim", scaler)]

    job = in_lightning(
        lambda: Module(NETWORKS["deep"]()), dtype=torch.float32, plugins=precision, max_epochs=6
    )
    assert "split" not in kinds(assert_exact_in(0.6, job, tolerance=0))


@on_stacks("sim")
def test_a_batch_that_is_larger_than_the_card(stack):
    def data():
        return loader(torch.randn(32, 4096, 6), torch.arange(32) % 3, batch_size=16)

    def loss(module, x, y):
        return F.cross_entropy(module.network(x.tanh().mean(1)), y)

    guard = assert_exact_in(0.1, in_lightning(lambda: Module(nn.Linear(6, 3), loss), data))
    assert "split" in kinds(guard)


@on_stacks("sim")
def test_a_result_that_is_larger_than_the_card_can_be_used_after_its_step(stack):
    def step(model, x):
        logits = model(x)
        return logits.logsumexp(-1).mean(), logits

    job = in_a_loop(
        lambda: nn.Linear(4, 512), step, lambda: torch.randn(2, 256, 4).double().to("sim")
    )
    assert_exact_in(0.1, job)


def gpt2_in_trainer(cards, rate=0.0, **options):
    import transformers as hf

    from tests.sim.trainers import transformers_trainer

    def job(guards, on_start):
        torch.manual_seed(0)
        rates = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), rate)
        sizes = {"vocab_size": 200, "n_embd": 16, "n_layer": 3, "n_head": 2, "n_positions": 32}
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(200, (32, 32))]
        settings = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 2}
        trainer = transformers_trainer(
            model,
            data,
            guards,
            cards,
            per_device_train_batch_size=16 // cards,
            **settings,
            **options,
        )
        on_start()
        return trainer.train().training_loss, [x.cpu() for x in model.state_dict().values()]

    return job


@on_stacks("sim")
def test_data_parallel_keeps_each_cards_dropout(stack):
    assert "recompute" in kinds(assert_exact_in(0.5, gpt2_in_trainer(2, rate=0.1), tolerance=1e-6))


@pytest.mark.parametrize("share", [0.6, 0.22])
@pytest.mark.parametrize("cards", [1, 2])
@on_stacks("sim")
def test_a_split_step_of_transformers_keeps_the_size_of_its_update(stack, cards, share):
    run, guard = Unlimited(gpt2_in_trainer(cards)), new_guard(split_step="first")
    outcome = run.run([guard], lambda: run.leave(share))
    torch.testing.assert_close(outcome, run.outcome, rtol=1e-5, atol=1e-6)
    assert [event.details["scope"] for event in guard.events if event.kind == "split"][:1] == [
        "step"
    ]
    assert "once_per_piece" in approximations(guard)


@on_stacks("sim")
def test_an_operator_without_a_rule_is_named_with_the_argument_that_would_go_on(stack):
    def loss(module, x, y):
        spectrum = torch.fft.rfft(x.repeat(1, 512)).abs().mean()
        return F.cross_entropy(module.network(x), y) + spectrum

    job = in_lightning(lambda: Module(nn.Linear(6, 3), loss))
    reason = refusal_in(0.4, job)
    assert "the operator repeat needs its tensors whole" in reason or "_fft_r2c needs" in reason
    assert 'split_step="last"' in reason
    run, guard = Unlimited(job), new_guard(split_step="last")
    torch.testing.assert_close(
        run.run([guard], lambda: run.leave(0.4))["weights"], run.outcome["weights"]
    )
    assert "once_per_piece" in approximations(guard)


@pytest.mark.parametrize("settings", [{}, {"split_step": "last"}])
@on_stacks("sim")
def test_a_backward_pass_is_refused_although_its_graph_has_saved_a_python_number(stack, settings):
    def step(model, x):
        hidden = model(x) * 0.5
        hidden.register_hook(lambda gradient: gradient + gradient.new_empty(1 << 20)[:8].zero_())
        return hidden.tanh().mean()

    job = in_a_loop(lambda: nn.Linear(4, 8), step, lambda: torch.randn(1, 4, 4).double().to("sim"))
    with torch.sim.limited(1 << 20), pytest.raises(torch.OutOfMemoryError) as caught:
        job([new_guard(**settings)], lambda: None)
    assert "needs its tensors whole" in full_text(caught.value)


class Unforeseen(Module):
    """Its sixth step needs much more than the others, though its batch is no larger."""

    def on_train_batch_start(self, batch, batch_idx):
        self.network[2].fails_in = self.late if batch_idx >= 5 else None


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
@on_stacks("sim")
def test_a_failure_in_an_unwatched_step_is_refused_unless_the_step_may_run_again(stack, fails_in):
    Unforeseen.late = fails_in
    job = in_lightning(lambda: Unforeseen(NETWORKS["wide"]()), lambda: rows(7 * 16), max_epochs=1)
    assert "the guard was not watching it" in refusal_in(0.4, job)
    run, guard = Unlimited(job), new_guard(split_step="last")
    outcome = run.run([guard], lambda: run.leave(0.4))
    assert [int(x) for x in outcome["notes"]] == [0, 1, 2, 3, 4, 5, 5, 6]
    assert "its code was started again" in message(guard, "approximate")
    torch.testing.assert_close(outcome["weights"], run.outcome["weights"])


@on_stacks("sim")
def test_a_step_that_is_started_again_keeps_the_draws_of_each_card_and_of_numpy(stack):
    import numpy as np

    def step(model, x):
        hidden = F.dropout(model(x * np.random.rand()).to("sim:1"), 0.5).to("sim:0")
        width = 1 << 14 if x[0, 0] else 1
        return (hidden.sum(1, keepdim=True) * x.new_ones(width)).tanh().mean()

    def batches():
        np.random.seed(0)
        rows = torch.randn(5, 16, 4).double()
        rows[:-1, 0, 0] = 0  # Only the last step is wide.
        return rows.to("sim")

    def leave_little_on_the_first_card():
        run.leave(0.4)
        torch.sim.set_limit(None, 1)

    run = Unlimited(in_a_loop(lambda: nn.Linear(4, 8), step, batches))
    outcome = run.run([guard := new_guard(split_step="last")], leave_little_on_the_first_card)
    assert approximations(guard) == {"restarted"}
    torch.testing.assert_close(outcome, run.outcome, rtol=1e-10, atol=1e-10)


@on_stacks("sim")
def test_a_mask_is_the_unlimited_runs_while_it_fits_and_is_drawn_anew_only_beyond_that(stack):
    def step(model, x):
        return F.dropout(model(x), 0.5).square().mean()

    job = in_a_loop(
        lambda: nn.Linear(4, 2048), step, lambda: torch.randn(1, 256, 4).double().to("sim")
    )
    assert_exact_in(0.15, job)
    run, guard = Unlimited(job), new_guard()
    (loss,), _, _ = run.run([guard], lambda: run.leave(0.02))
    assert 0 < abs(loss / run.outcome[0][0] - 1) < 0.02
    assert "may be another draw" in message(guard, "split")
