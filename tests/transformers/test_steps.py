"""A `Trainer`'s steps that run out of memory end as the unlimited run's do."""

import functools

import pytest

from tests.support.children import on_stacks
from tests.support.limits import MIB, host_headroom
from tests.support.outcomes import (
    assert_pieces_add_up,
    assert_recovers_exactly,
    assert_refuses,
    assert_same,
    kinds,
    new_guard,
    run_both,
)

exhaustive = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def scopes(guard):
    return {e.details["phase"]: e.details["scope"] for e in guard.events if e.kind == "split"}


def recovered(stack, job, tolerance=1e-5, headroom=None):
    from tests.transformers.models import HEADROOM

    expected, found, guard = run_both(job, stack, headroom=headroom or HEADROOM)
    assert_same(expected, found, tolerance)
    assert "approximate" not in kinds(guard)
    return guard


def lora():
    import peft

    from tests.transformers.models import llama

    options = {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.2}
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(llama(), config)


def as_a_tokenizer_collates(rows):
    from transformers import BatchEncoding, default_data_collator

    return BatchEncoding(default_data_collator(rows))


def checkpointed(build, **options):
    model = build()
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)(options)
    return model


@pytest.mark.parametrize(
    "case",
    [
        "evaluation",
        "accumulation",
        "dropout_and_checkpoints",
        "lora",
        exhaustive("reentrant"),
        exhaustive("bfloat16"),
        exhaustive("adamw"),
    ],
)
@on_stacks("transformers")
def test_the_librarys_own_step_is_recovered_exactly(stack, case):
    from tests.transformers.models import gpt2, job, llama, texts

    options = {
        "evaluation": {"evaluates": True, "prediction_loss_only": True},
        "accumulation": {"gradient_accumulation_steps": 2, "data": lambda: texts(48)},
        "dropout_and_checkpoints": {"build": lambda: checkpointed(gpt2, use_reentrant=False)},
        "reentrant": {"build": lambda: checkpointed(llama, use_reentrant=True)},
        "lora": {"build": lora, "given": {"data_collator": as_a_tokenizer_collates}},
        "bfloat16": {"bf16": True},
        "adamw": {"optim": "adamw_torch_fused", "learning_rate": 5e-5},
    }[case]
    headroom = 56 * MIB if case == "evaluation" else None
    guard = recovered(stack, job(**options), 2e-3 if case == "bfloat16" else 1e-5, headroom)
    assert set(scopes(guard).values()) == {"network"}
    assert len(scopes(guard)) == (3 if case == "evaluation" else 1)


@pytest.mark.parametrize("split_step", [None, "first"])
@pytest.mark.parametrize("case", ["masked", "label_smoothing", exhaustive("seq2seq")])
@on_stacks("transformers")
def test_a_mean_over_the_labels(stack, case, split_step):
    from transformers import Seq2SeqTrainer

    from tests.transformers.models import HEADROOM, bert, job, t5, texts

    options = {
        "masked": {"build": bert, "data": lambda: texts(share_labelled=0.01)},  # Some have none.
        "label_smoothing": {"label_smoothing_factor": 0.1},
        "seq2seq": {"build": t5, "kind": Seq2SeqTrainer},
    }[case]
    check = assert_pieces_add_up if split_step else assert_recovers_exactly
    check(
        job(**options, gradient_accumulation_steps=2),
        stack,
        headroom=HEADROOM,
        split_step=split_step,
    )


@on_stacks("transformers")
def test_a_loss_with_a_term_over_the_whole_batch_is_kept(stack):
    from tests.transformers.models import job, mixtral, texts

    # Its activations are what doesn't fit, and its logits are small.
    build = functools.partial(mixtral, vocab_size=64, intermediate_size=2048)
    guard = recovered(stack, job(build, lambda: texts(16, words=64)))
    assert "step" not in scopes(guard).values()


def with_a_wide_block(**options):
    """A small model whose first block needs much memory for each row."""
    from tests.support.torch_ballast import wide
    from tests.transformers.models import llama

    model = llama(vocab_size=64)
    block = model.model.layers[0].mlp
    forward = block.forward
    block.forward = lambda x: forward(wide(x, per_row=8 * MIB, **options))
    return model


def small_texts(rows=32):
    from tests.transformers.models import texts

    return texts(rows, length=8, words=64)


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
@on_stacks("transformers")
def test_a_subclasss_own_code_runs_once_on_the_whole_batch(stack, method):
    import torch
    from transformers import Trainer

    from tests.transformers.models import job

    seen = []

    class Contrastive(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            seen.append(len(inputs.pop("labels")))
            means = model(**inputs).logits.mean(1)
            return torch.nn.functional.cross_entropy(means @ means.T, torch.arange(len(means)))

    class Adversarial(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            seen.append(len(inputs["labels"]))
            super().training_step(model, inputs, num_items_in_batch)
            model.lm_head.weight.data.mul_(1.01)
            return super().training_step(model, inputs, num_items_in_batch)

    kind = Contrastive if method == "compute_loss" else Adversarial
    build = functools.partial(with_a_wide_block, fails_in="backward")
    guard = recovered(stack, job(build, small_texts, kind=kind))
    assert seen == [16] * 4  # Two runs of two steps.
    assert scopes(guard) == {"training": "network"}


@pytest.mark.exhaustive
@on_stacks("transformers")
def test_a_model_that_the_trainer_compiles_is_recovered(stack):
    from tests.support.torch_jobs import Classifier, table
    from tests.transformers.models import job, torch

    data = functools.partial(torch.utils.data.StackDataset, **table())
    options = {"torch_compile": True, "torch_compile_backend": "aot_eager", "batch_size": 32}
    guard = recovered(
        stack, job(lambda: Classifier(per_row=4 * MIB, ballast=False), data, **options)
    )
    assert scopes(guard) == {"training": "network"}


@on_stacks("transformers")
def test_generation_gives_the_same_words(stack):
    import torch
    from transformers import Seq2SeqTrainer

    from tests.support.outcomes import Outcome
    from tests.transformers.models import new_trainer, t5, texts

    def predict(callbacks):
        torch.manual_seed(0)
        options = {"predict_with_generate": True, "generation_max_length": 4}
        trainer = new_trainer(t5(), None, callbacks, kind=Seq2SeqTrainer, **options)
        found = trainer.predict(texts(16))
        logs = {"loss": found.metrics["test_loss"]}
        return Outcome(logs=logs, predictions=[found.predictions, found.label_ids])

    recovered(stack, predict, headroom=56 * MIB)


@on_stacks("transformers")
def test_min_batch_size_limits_the_chunks(stack):
    from tests.transformers.models import job

    assert_refuses(job(), stack, "min_batch_size=8", headroom=24 * MIB, min_batch_size=8)


@pytest.mark.parametrize("case", ["librarys", "own_module", exhaustive("accumulation")])
@on_stacks("transformers", timeout=90)
def test_one_of_two_processes_recovers_alone(stack, case):
    import contextlib
    import os

    from tests.support.ranks import on_ranks
    from tests.transformers.models import job, llama, texts

    build = (
        functools.partial(with_a_wide_block, fails_in="backward") if case == "own_module" else llama
    )
    data = (lambda: small_texts(64)) if case == "own_module" else (lambda: texts(64))
    options = {"gradient_accumulation_steps": 2} if case == "accumulation" else {}
    train = job(build, data, True, ddp_backend="gloo", prediction_loss_only=True, **options)

    def rank(number):
        os.environ.update(RANK=str(number), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1")
        expected, guard = train([]), new_guard()
        assert type(expected.subject.model_wrapped).__name__ == "DistributedDataParallel"
        headroom = (84 if case == "own_module" else 56) * MIB
        with host_headroom(headroom) if number else contextlib.nullcontext():
            assert_same(expected, train([guard]))
        return "split" in kinds(guard), "approximate" in kinds(guard)

    assert on_ranks(rank) == [(False, False), (True, False)]
