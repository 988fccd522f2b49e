import csv
import multiprocessing

from tests.support.children import on_stacks
from tests.support.clock import Clock, guard_with
from tests.support.jobs import contract_job
from tests.support.outcomes import new_guard

HOST_USED = "memguard/host_used_gib"


@on_stacks("lightning", gpu_too=True)
def test_callback_metrics_have_memory_without_a_logger(stack, device):
    from tests.support.lightning_jobs import Classifier, loader, new_trainer

    trainer, module = new_trainer([new_guard()], logger=False), Classifier(fails_in=None)
    for run in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        run(module, loader())
        assert trainer.callback_metrics[HOST_USED] > 0
    for key in ("gpu0_used", "gpu0_total", "device0_used", "device0_peak"):
        assert (trainer.callback_metrics.get(f"memguard/{key}_gib", 0) > 0) == (device == "gpu")
    assert trainer.test(module, loader(), verbose=False)[0].keys() == {"test_loss"}


@on_stacks("lightning")
def test_loggers_get_each_epoch_and_samples_within_long_ones(stack):
    clock = Clock()
    job = contract_job(stack, fails_in=None, rows=96, hook=lambda: clock.pass_time(11))
    assert len(job([guard_with(clock, sample_seconds=999)]).logs[HOST_USED]) == 2
    assert len(job([guard_with(clock)]).logs[HOST_USED]) > 4


@on_stacks("lightning")
def test_workers_are_counted_and_reach_a_csv_file(stack):
    import pytorch_lightning as pl

    from tests.support.lightning_jobs import Classifier, loader, new_trainer

    held, have_filled = [], multiprocessing.Barrier(3)

    def fill(worker):
        held.append(b"x" * (100 << 20))
        have_filled.wait()

    data = loader(num_workers=2, persistent_workers=True, worker_init_fn=fill)
    # The figure may be a second old, so the workers must be full before the run begins.
    iter(data)
    have_filled.wait()
    logger = pl.loggers.CSVLogger("logs", version=0)
    new_trainer([new_guard()], logger=logger, max_epochs=1).fit(Classifier(fails_in=None), data)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        (row,) = [row for row in csv.DictReader(file) if row[HOST_USED]]
    # What they share with the main process is not counted again.
    assert 200 / 1024 <= float(row["memguard/host_workers_gib"]) < 400 / 1024
    assert float(row[HOST_USED]) > float(row["memguard/host_workers_gib"])
