"""`python -m memguard_callbacks.tpu STACK`: tries this package's TPU features on a real one."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator

from memguard_callbacks import MemGuard, explain
from memguard_callbacks.aliases import Array
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.tpu import TpuError, jax_checks, torch_xla_checks
from memguard_callbacks.tpu.connect import Connection, connect_tpu
from memguard_callbacks.tpu.diagnose import STACKS, diagnose_tpu

_BACKENDS = {"tensorflow": "tensorflow", "jax": "jax", "torch_xla": "torch"}
_RECOVERY_CHECKS = {"jax": jax_checks.checks, "torch_xla": torch_xla_checks.checks}
_ROWS, _WIDTH = 1024, 128


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m memguard_callbacks.tpu")
    parser.add_argument("stack", choices=STACKS)
    parser.add_argument("--name", help="for TensorFlow, a TPU on other machines")
    options = parser.parse_args(arguments)
    os.environ["KERAS_BACKEND"] = _BACKENDS[options.stack]
    print(diagnose_tpu())
    try:
        connection = connect_tpu(options.stack, name=options.name)
    except (TpuError, ValueError) as error:
        print(error)
        return 1
    failed = False
    for claim, holds in checks(options.stack, connection):
        print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
        failed |= not holds
    return int(failed)


def checks(stack: str, connection: Connection) -> Iterator[tuple[str, bool]]:
    import numpy as np

    guard = _new_guard(stack)
    train = _train_with_torch if stack == "torch_xla" else _train_with_keras
    kept = []
    for _ in guard.folds(range(3)):
        read_weights = train(connection, guard)
        kept.append((read_weights, read_weights()))
    resets = [event.details for event in guard.events if event.kind == "fold"]
    failures = sorted({failure for reset in resets for failure in reset["failures"]})
    yield "; ".join(["three folds train, with clean resets", *failures]), not failures
    if stack == "tensorflow":
        yield "the TPU is restarted between folds", all(r["tpu_restarted"] for r in resets)
    yield "earlier folds' weights are intact", all(np.array_equal(r(), w) for r, w in kept)
    yield "the TPU's memory can be read", _memory_can_be_read(_BACKENDS[stack])
    if stack in _RECOVERY_CHECKS:
        yield from _RECOVERY_CHECKS[stack](lambda: _new_guard(stack))
    yield "running out of it is recognised", _overflow(stack, connection) == "device_memory"


def _new_guard(stack: str) -> MemGuard:
    # On torch_xla, only microbatches serve a forward pass that is too large.
    splits = stack == "torch_xla"
    return MemGuard(log_dir=None, verbose=False, split_step="last" if splits else "never")


def _train_with_keras(connection: Connection, guard: MemGuard) -> Callable[[], Array]:
    import keras
    import numpy as np

    with connection.scope():
        model = keras.Sequential([keras.Input((_WIDTH,)), keras.layers.Dense(_WIDTH)])
        model.compile("adam", "mse")
    rows = np.ones((_ROWS, _WIDTH), "float32")
    model.fit(rows, rows, batch_size=_ROWS // 4, callbacks=[guard], verbose=0)
    return lambda: model.get_weights()[0]


def _train_with_torch(device: Connection, guard: MemGuard) -> Callable[[], Array]:
    import torch

    model = torch.nn.Linear(_WIDTH, _WIDTH).to(device)
    model(torch.ones(_ROWS, _WIDTH, device=device)).square().mean().backward()
    torch.optim.Adam(model.parameters()).step()
    return lambda: model.weight.detach().cpu().numpy()


def _memory_can_be_read(backend: str) -> bool:
    try:
        return any(device.used for device in device_memory(backend))
    except Exception as error:
        print(error)
        return False


def _overflow(stack: str, connection: Connection) -> str | None:
    """Allocate 256 GiB, more than any chip has, and return the resource that the error names."""
    shape = (1 << 18, 1 << 18)
    try:
        if stack == "tensorflow":
            import tensorflow as tf

            with tf.device(connection.extended.worker_devices[0]):
                tf.function(lambda: tf.random.uniform(shape), jit_compile=True)()[0, 0].numpy()
        elif stack == "jax":
            import jax

            jax.numpy.ones(shape).block_until_ready()
        else:
            import torch
            import torch_xla

            _pending = torch.rand(shape, device=connection)
            torch_xla.sync()
            torch_xla.core.xla_model.wait_device_ops()
    except Exception as error:
        print(str(error).strip().partition("\n")[0])
        return explain(error).resource
    return None


if __name__ == "__main__":
    sys.exit(main())
