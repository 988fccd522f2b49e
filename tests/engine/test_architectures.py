"""Public architectures train exactly in an eighth of their activations' memory."""

import pytest
import torch

from tests.engine.on_a_card import Unlimited, in_a_loop
from tests.support.children import on_stacks
from tests.support.outcomes import kinds, message

QUICK = ("U-Net", "GPT-2")
SLOW = ("EfficientNet-B0", "ResNet-18", "ResNet-50", "ConvNeXt-T", "Swin-T", "DeBERTa")


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in SLOW)]
)
@on_stacks("sim", timeout=400)
def test_an_eighth_is_enough(stack, name):
    from benchmarks.training.architectures import ARCHITECTURES

    build, new_batch, _ = ARCHITECTURES[name]

    def batches():
        batch = new_batch(2 if name in ("GPT-2", "DeBERTa") else 16)
        return [
            {
                k: x.to("sim", torch.double if x.is_floating_point() else None)
                for k, x in batch.items()
            }
        ]

    run = Unlimited(in_a_loop(build, lambda model, batch: model(**batch)["loss"], batches))
    gradients = sum(tensor.nbytes for tensor in run.outcome[1])
    room = gradients + (run.needs[0] - gradients) / 8
    guard = run.assert_same(lambda: run.leave(room / run.needs[0]))
    assert "recompute" in kinds(guard)
    assert "another draw" not in message(guard, "split")
