"""Times Composer's automatic microbatching in half the memory, as `less-memory` does the guard."""

import argparse
import gc
import itertools
import statistics
import time
from contextlib import nullcontext

import composer
import torch

from benchmarks.harness import devices
from benchmarks.harness.figures import MIB, markdown
from benchmarks.harness.setting import Setting
from benchmarks.training.architectures import ARCHITECTURES
from tests.support.limits import limited

_STEPS = 4


class _Model(composer.ComposerModel):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, batch):
        return self.net(**batch)["loss"]

    def loss(self, outputs, batch):
        return outputs


class _Stopwatch(composer.Callback):
    def __init__(self, setting):
        self._setting, self.ends = setting, []

    def batch_end(self, state, logger):
        devices.wait_for_steps(self._setting)
        self.ends.append(time.perf_counter())


def train(setting, architecture, rows, room=None):
    """Return the median seconds of the steps after the first, the peak, and a microbatch's rows."""
    gc.collect()
    model, batch = _Model(architecture.build()), architecture.batch(rows)
    # It reads the loader's batch size.
    data = torch.utils.data.DataLoader(range(rows * _STEPS), rows, collate_fn=lambda _: dict(batch))
    on_a_cpu = rows // 4 if room else rows  # It refuses "auto" there.
    trainer = composer.Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), 0),
        train_dataloader=data,
        max_duration="1ep",
        device=setting.device,
        precision="fp32",  # Its default on a GPU is float16.
        device_train_microbatch_size="auto" if setting.device == "gpu" else on_a_cpu,
        callbacks=[stopwatch := _Stopwatch(setting)],
        progress_bar=False,
    )
    peak = devices.Peak(setting)
    with limited("loop", setting.device, room) if room else nullcontext():
        trainer.fit()
    trainer.close()
    step = statistics.median(end - start for start, end in itertools.pairwise(stopwatch.ends))
    return step, peak.rise(), trainer.state.device_train_microbatch_size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=ARCHITECTURES)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    setting = Setting("loop", options.device, quick=options.quick)
    devices.start(setting)
    devices.map_blocks_above(64 << 10)  # Or the heap keeps what the unlimited fit took.
    architecture = ARCHITECTURES[options.model]
    rows = setting.size(512, 192) if setting.device == "gpu" else 48
    plain, need, _ = train(setting, architecture, rows)
    capped, _, microbatch = train(setting, architecture, rows, need // 2)
    row = {"Model": options.model, "torch": torch.__version__, "Rows": rows}
    row |= {"Peak": f"{need / MIB:.0f} MiB", "Step": f"{plain:.2f} s"}
    print(markdown([{**row, "In 1/2": f"{capped / plain:.2f}", "Microbatch": microbatch}]))


if __name__ == "__main__":
    main()
