"""`TPUStrategy` with one stand-in core, whose programs XLA compiles for the CPU."""

import types

import pytest

from tests.keras.test_distributed import recovers, uneven_job
from tests.support.children import on_stacks


def one_core_strategy():
    import tensorflow as tf
    from tensorflow.python.tpu import tpu

    from tests.tpu.stand_in import StandInTpu

    class Resolver(StandInTpu().Resolver):
        def get_tpu_system_metadata(self):
            core = types.SimpleNamespace(name="/job:localhost/replica:0/task:0/device:TPU:0")
            return tf.tpu.experimental.TPUSystemMetadata(1, 1, 1, None, [core])

    def replicate(computation, inputs, **_):
        ((_, args, kwargs),) = inputs

        @tf.function(jit_compile=True, autograph=False)
        def program(args):
            with tf.device("CPU:0"):
                return computation(0, args, kwargs)

        return [program(args)]

    tpu.replicate = replicate
    strategy = tf.distribute.TPUStrategy(Resolver("local"))
    strategy._enable_packed_variable_in_eager_mode = False  # Only a TPU's graph unpacks them.
    return strategy


@pytest.mark.exhaustive
@on_stacks("tensorflow", timeout=400)
def test_tpu_strategy_recovers_from_its_rollback_copy(stack):
    from tests.keras import cases
    from tests.keras.devices import under

    cases.PER_ROW *= 2
    recovers(under(one_core_strategy(), uneven_job(stack), fits_in_scope=False), stack)
