"""Two real workers that train together, until the second runs out of memory in epoch 2.

Run under `unshare -rn`, since their servers listen on every interface. Each writes RANK.json.
"""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from tests.support.limits import limited
from tests.support.network import bring_up_loopback
from tests.support.outcomes import full_text, new_guard

SECONDS = 240


def joined(stack, rank):
    """The scope in which this worker builds and trains its model."""
    import keras

    if stack == "tensorflow":
        import tensorflow as tf

        cluster = {"worker": ["127.0.0.1:23450", "127.0.0.1:23451"]}
        task = {"type": "worker", "index": rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        return tf.distribute.MultiWorkerMirroredStrategy().scope()
    if stack == "jax":
        import jax

        jax.distributed.initialize(
            "127.0.0.1:23450", 2, rank, cluster_detection_method="deactivate"
        )
        return keras.distribution.DataParallel(auto_shard_dataset=False).scope()
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:23450", rank=rank, world_size=2)
    return contextlib.nullcontext()


def model_class(stack):
    import keras

    from tests.support.keras_jobs import table

    class ForSeveralWorkers(keras.Model):
        """Keras 3's own `fit` fails there: it reduces a whole batch, and logs along axis 0."""

        def _maybe_symbolic_build(self, **_):
            self._symbolic_build(data_batch=table(2))

        def train_step(self, data):
            return {key: value[None] for key, value in super().train_step(data).items()}

    return ForSeveralWorkers if stack == "tensorflow" else keras.Model


def work(stack, rank):
    import keras

    from tests.support.keras_jobs import job, mlp

    run = job(lambda: mlp(cls=model_class(stack)))
    guard, epochs, report = new_guard(), [], {}
    with joined(stack, rank), contextlib.ExitStack() as limits:

        def end_epoch(epoch, logs):
            epochs.append(sorted(logs))
            if rank == 1 and epoch == 0:
                limits.enter_context(limited(stack))

        try:
            run([guard, keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)])
        except Exception as error:
            report["error"] = full_text(error)
            raise
        finally:
            report.update(epochs=epochs, events=[(e.kind, e.message) for e in guard.events])
            Path(f"{rank}.json").write_text(json.dumps(report))


def main(stack):
    bring_up_loopback()
    if stack != "tensorflow":
        sys.modules["tensorflow"] = None
    import keras  # noqa: F401

    workers = []
    for rank in range(2):
        if (worker := os.fork()) == 0:
            os.setpgrp()
            signal.alarm(SECONDS)
            return work(stack, rank)
        workers.append(worker)
    codes = [os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) for worker in workers]
    Path("codes.json").write_text(json.dumps(codes))


if __name__ == "__main__":
    main(sys.argv[1])
