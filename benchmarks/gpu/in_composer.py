"""A `Fit` in Composer's trainer, with its automatic microbatching."""

from contextlib import nullcontext

import composer
import torch

from tests.support.limits import limited


class _Model(composer.ComposerModel):
    def __init__(self, module):
        super().__init__()
        self.net = module.net

    def forward(self, batch):
        return self.net(**batch).loss

    def loss(self, outputs, batch):
        return outputs


class _Paced(composer.Callback):
    def __init__(self, turns):
        self._turns = turns

    def batch_end(self, state, logger):
        self._turns.end()


def train(fit, turns):
    device, module = turns.setting.device, fit.model(by_hand=False)
    batch = fit.model.batch(fit.rows, fit.size)
    # It reads the loader's batch size.
    data = torch.utils.data.DataLoader(
        range(fit.rows * fit.steps), fit.rows, collate_fn=lambda _: dict(batch)
    )
    stand_in = fit.rows // 4 if fit.headroom else fit.rows  # It refuses "auto" on a CPU.
    with limited("lightning", device, fit.headroom) if fit.headroom else nullcontext():
        trainer = composer.Trainer(
            model=_Model(module),
            optimizers=module.configure_optimizers(),
            train_dataloader=data,
            max_duration="1ep",
            device=device,
            precision="fp32",  # Its default on a GPU is float16.
            device_train_microbatch_size="auto" if device == "gpu" else stand_in,
            callbacks=[_Paced(turns)],
            progress_bar=False,
        )
        trainer.fit()
    return f"microbatches of {trainer.state.device_train_microbatch_size}"
