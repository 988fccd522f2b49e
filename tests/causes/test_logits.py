"""An evaluation of transformers whose gathered logits don't fit."""

import numpy as np
import pytest

from memguard_callbacks import nests
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.causes.support import MIB, dies, survives
from tests.support.children import on_stacks
from tests.support.outcomes import assert_dies_unguarded, full_text, limited, new_guard

OPTIONS = {
    "joined": {},
    "moved": {"eval_accumulation_steps": 3},
    "listed": {"eval_do_concat_batches": False},
}


def ragged_texts(rows):
    """Each batch of two has its own length, so the trainer pads as it joins them."""
    from tests.transformers.models import texts

    return [
        {k: v[: 64 - at // 2 % 3] for k, v in row.items()} for at, row in enumerate(texts(rows))
    ]


def assert_equal(expected, found):
    pairs = zip(nests.leaves(expected), nests.leaves(found), strict=True)
    for (path, array), (other_path, other) in pairs:
        assert (path, type(array), array.dtype) == (other_path, type(other), other.dtype)
        assert np.array_equal(array, other), path


def offloads(guard):
    return [event for event in guard.events if "logits" in event.message]


@pytest.mark.parametrize("options", OPTIONS)
@on_stacks("transformers")
def test_logits_that_host_memory_cannot_hold_go_to_a_file(stack, options):
    import torch

    from tests.transformers.models import llama, new_trainer

    def predict(callbacks):
        torch.manual_seed(0)
        trainer = new_trainer(llama(), None, callbacks, 2, **OPTIONS[options])
        return trainer.predict(ragged_texts(64))[:2]  # 128 MiB

    tighten_heap()
    healthy, guard = new_guard(), new_guard()
    expected = predict([healthy])
    assert not healthy.events
    with limited(stack, headroom=90 * MIB):
        found = predict([guard])
    assert_equal(expected, found)
    (event,) = offloads(guard)
    assert (event.kind, event.details["resource"]) == ("offload", "host_memory")
    assert "a file in" in event.message
    assert_dies_unguarded(predict, stack, headroom=90 * MIB)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.exhaustive)]
)
@on_stacks("sim")
def test_logits_that_a_card_cannot_hold_go_to_the_host(stack, dtype):
    import torch

    from tests.sim.trainers import transformers_trainer
    from tests.transformers.models import llama

    def evaluate(callbacks):
        torch.manual_seed(0)
        model, seen = llama().to(getattr(torch, dtype)), []
        trainer = transformers_trainer(model, None, callbacks, per_device_eval_batch_size=2)
        trainer.compute_metrics = lambda gathered: seen.extend(gathered) or {}
        return trainer.evaluate(ragged_texts(32))["eval_loss"], seen

    (loss, expected), guard = evaluate([]), new_guard()
    with torch.sim.limited(40 * MIB):
        found_loss, found = evaluate([guard])
        with pytest.raises(torch.OutOfMemoryError):
            evaluate([])
    assert found_loss == loss
    assert_equal(expected, found)
    (event,) = offloads(guard)
    assert (event.details["resource"], event.details["place"]) == ("device_memory", "host memory")


@on_stacks("transformers")
def test_without_the_retry_each_advised_argument_lets_it_finish(stack):
    from tests.transformers.models import llama, new_trainer, texts

    def job(given=None, **arguments):
        def run(guard, squeeze):
            own = {"compute_metrics": lambda _: {}, **(given or {})}
            trainer = new_trainer(llama(), texts(64), [guard], 2, given=own, **arguments)
            squeeze(90)
            trainer.evaluate()

        return run

    tighten_heap()
    words = dies(job(), "outputs", retry_oom=False)
    assert "preprocess_logits_for_metrics=" in words
    assert "prediction_loss_only=True" in words
    keep_less = {"preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}
    for followed in (job(keep_less), job({"compute_metrics": None}, prediction_loss_only=True)):
        survives(followed, new_guard(retry_oom=False))


@on_stacks("transformers")
def test_a_metric_that_copies_all_the_logits_is_named(stack):
    from tests.transformers.models import llama, new_trainer, texts

    given = {"compute_metrics": lambda gathered: {"mean": np.exp(gathered.predictions).mean()}}
    trainer = new_trainer(llama(), texts(64), [new_guard()], 2, given=given)
    with limited(stack, headroom=90 * MIB), pytest.raises(MemoryError) as caught:
        trainer.evaluate()
    assert "It ran out in compute_metrics" in full_text(caught.value)
    assert "smaller batch" not in full_text(caught.value)
