"""Lightning's and transformers' trainers on the stand-in accelerator."""

import pytorch_lightning as pl
import transformers

from tests.sim import device
from tests.support.lightning_jobs import new_trainer


class _Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, root_device):
        device.set_device(root_device)


def lightning_trainer(callbacks, **options):
    strategy = pl.strategies.SingleDeviceStrategy("sim:0")
    return new_trainer(callbacks, accelerator=_Accelerator(), strategy=strategy, **options)


def transformers_trainer(model, data, callbacks, cards=1, kind=transformers.Trainer, **options):
    """With two cards it uses `DataParallel`, as it does on two GPUs."""
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        "out", dataloader_pin_memory=False, **quiet, **options
    )
    assert arguments.device.type == "sim"
    arguments._n_gpu = cards
    trainer = kind(model, arguments, train_dataset=data, callbacks=list(callbacks))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer
