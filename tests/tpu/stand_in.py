"""TensorFlow's TPU calls without a TPU. Its resolver and initialiser never run.

Each stand-in checks its arguments against the real signature. The strategy is TensorFlow's own
`TPUStrategy`, whose variables fall to the CPU; it can't run a step, so `trainable_strategy`
is there for tests that fit.
"""

import inspect
import types

import tensorflow as tf

RealResolver = tf.distribute.cluster_resolver.TPUClusterResolver


class StandInTpu:
    def __init__(self):
        self.calls = []
        self.effects = {}
        """By call: a function to run in its place."""
        tpu = self

        class Resolver(RealResolver):
            def __init__(self, *args, **kwargs):
                self.name = inspect.signature(RealResolver).bind(*args, **kwargs).arguments["tpu"]
                self._tpu_topology = None
                tpu._note("resolve", self.name)

            def cluster_spec(self):
                return tf.train.ClusterSpec({})

            def get_tpu_system_metadata(self):
                names = [f"/job:localhost/replica:0/task:0/device:TPU:{i}" for i in range(2)]
                devices = [types.SimpleNamespace(name=name) for name in names]
                return tf.tpu.experimental.TPUSystemMetadata(2, 1, 2, None, devices)

        tf.config.set_soft_device_placement(True)
        tf.distribute.cluster_resolver.TPUClusterResolver = self.Resolver = Resolver
        self._replace(tf.config, "experimental_connect_to_cluster", "connect")
        self._replace(tf.tpu.experimental, "initialize_tpu_system", "initialize")
        self._replace(tf.tpu.experimental, "shutdown_tpu_system", "shutdown")

    def trainable_strategy(self, name="local"):
        resolver = self.Resolver(name)

        class Strategy(tf.distribute.MirroredStrategy):
            cluster_resolver = resolver

        self.calls.clear()
        return Strategy(["CPU:0"])

    def _replace(self, module, name, call):
        signature = inspect.signature(getattr(module, name))

        def stand_in(*args, **kwargs):
            (resolver,) = signature.bind(*args, **kwargs).arguments.values()
            assert isinstance(resolver, RealResolver)
            assert tf.executing_eagerly()
            self._note(call, resolver.name)

        setattr(module, name, stand_in)

    def _note(self, call, name):
        self.calls.append((call, name))
        self.effects.get(call, lambda: None)()


def raising(error):
    def effect(*args):
        raise error

    return effect
