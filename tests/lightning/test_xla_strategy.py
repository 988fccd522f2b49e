"""Lightning's XLA strategy on the real torch_xla's CPU device, which passes for one chip."""

import importlib.util
import os

import pytest

from memguard_callbacks import MemGuard, explain
from tests.support.children import on_stacks
from tests.support.outcomes import full_text, message

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla"), reason="torch_xla is not installed"
)


@on_stacks("lightning")
def test_it_logs_says_that_it_cannot_retry_and_gives_the_reason(stack):
    from tests.support.ranks import enter_private_network, limited_rank

    enter_private_network()
    os.environ.update(PJRT_DEVICE="CPU", TPU_ACCELERATOR_TYPE="v5litepod-1", XLA_FLAGS="")
    import torch
    from torch_xla._internal import tpu

    from tests.support.lightning_jobs import Classifier, loader, new_trainer

    tpu.num_available_devices = lambda: 1

    class Module(Classifier):
        def loss(self, batch):
            torch.empty(self.current_epoch << 31, dtype=torch.uint8, device="cpu")
            return super().loss(batch)

    guard = MemGuard()
    trainer = new_trainer([guard], accelerator="tpu", enable_checkpointing=True)
    with limited_rank(3 << 29), pytest.raises(RuntimeError) as caught:
        trainer.fit(Module(fails_in=None), loader())
    assert "under SingleDeviceXLAStrategy" in message(guard, "no_retry")
    assert "under SingleDeviceXLAStrategy" in full_text(caught.value)
    assert explain(caught.value).resource == "host_memory"
    assert trainer.logger.values["memguard/host_used_gib"][0] > 0
    assert torch.load(trainer.checkpoint_callback.best_model_path)["global_step"] == 2
    assert [run.status for run in guard.report().runs] == ["failed"]
