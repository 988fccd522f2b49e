"""A real cluster inside a forked child, in a network namespace with only loopback."""

import os

import pytest

from tests.storage.disks import MIB, loopback_only, mount


class Cluster:
    def __init__(self, servers):
        """Call it before the child starts a thread."""
        self.disk = mount("disk", 16 * MIB)
        loopback_only()  # A server listens on every interface, whatever address it is given.
        os.environ.update(no_grpc_proxy="127.0.0.1")
        pytest.importorskip("tf_keras")
        import tensorflow as tf

        ports = [f"127.0.0.1:{3000 + task}" for task in range(servers + 1)]
        self.spec = tf.train.ClusterSpec({"worker": ports[:1], "ps": ports[1:]})
        self.servers = servers
        self._running = [
            tf.distribute.Server(self.spec, job, task, "grpc")
            for job in self.spec.jobs
            for task in range(self.spec.num_tasks(job))
        ]

    def strategy(self, partitioner=None):
        """`partitioner` is code, as the report gives it."""
        import tensorflow as tf

        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(self.spec, rpc_layer="grpc")
        return tf.distribute.ParameterServerStrategy(resolver, partitioner and eval(partitioner))

    def measure(self, *variables):
        """Bytes on each server, by the values that it holds."""
        held = [0] * self.servers
        for part in (part for v in variables for part in getattr(v, "variables", [v])):
            for task in range(self.servers):
                if part.device.startswith(f"/job:ps/replica:0/task:{task}/"):
                    held[task] += part.numpy().nbytes
        return tuple(held)


def stock(call):
    return f"tf.distribute.experimental.partitioners.{call}"
