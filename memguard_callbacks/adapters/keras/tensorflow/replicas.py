"""Running code on the replicas of a `tf.distribute` strategy. Without one, there is one replica."""

from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from memguard_callbacks.aliases import Array, Nest
from memguard_callbacks.patching import Function

if TYPE_CHECKING:
    import keras

_TPU = (tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy)
_SYNCHRONOUS = (
    tf.distribute.MirroredStrategy,
    tf.distribute.OneDeviceStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    *_TPU,
)


class Replicas:
    """The replicas of the strategy under which a model was built."""

    def __init__(self, model: "keras.Model") -> None:
        self.strategy = strategy = model.distribute_strategy
        self.count: int = strategy.num_replicas_in_sync
        self.on_tpu = isinstance(strategy, _TPU)
        self.is_distributed = (
            tf.distribute.has_strategy() or strategy is not tf.distribute.get_strategy()
        )

    def obstacle(self) -> str | None:
        """Return why no step can be retried under this strategy, or None."""
        if not self.is_distributed:
            return None
        name = type(self.strategy).__name__
        if not isinstance(self.strategy, _SYNCHRONOUS):
            return f"under {name}"
        if len(self.strategy.extended.worker_devices) != self.count:
            # TensorFlow names the class by an older name.
            name = name.replace("CollectiveAllReduce", "MultiWorkerMirrored")
            return f"under {name}, whose other workers wait inside the step"
        return None

    def run(self, step: Function, *args: Any) -> Nest:
        """Call `step(patches, *args)` on each replica. `patches` is an `ExitStack`.

        Replicas have a thread each and take turns, so their patches can only be undone together.
        """
        with ExitStack() as patches:
            return _run_as_keras_does(self.strategy, lambda *own: step(patches, *own), args)

    def wait_for_all(self) -> None:
        """Wait, on one replica, until the others have come as far."""
        if self.count > 1:
            tf.distribute.get_replica_context().merge_call(lambda _: None)

    def split(self, values: Nest) -> list[Nest]:
        """Split a distributed structure into one plain structure for each replica."""
        if not self.is_distributed:
            return [values]

        def own(leaf: Array, replica: int) -> Nest:
            if isinstance(leaf, tf.distribute.DistributedValues):
                return self.strategy.experimental_local_results(leaf)[replica]
            return leaf

        return [tf.nest.map_structure(lambda x, i=i: own(x, i), values) for i in range(self.count)]

    def joined(self, structures: list[Nest]) -> Nest:
        """Join the replicas' own structures into one distributed structure."""
        if self.count == 1:
            return structures[0]

        def per_replica(*leaves: Nest) -> Nest:
            if leaves[0] is None:
                return None
            return self.strategy.experimental_distribute_values_from_function(
                lambda context: leaves[context.replica_id_in_sync_group]
            )

        return tf.nest.map_structure(per_replica, *structures)

    def device(self, replica: int) -> AbstractContextManager[None]:
        """Return a context that puts eager operations on the replica's device."""
        return tf.device(self.strategy.extended.worker_devices[replica] if self.count > 1 else None)


def copies_of(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """Return the plain variable on each device. A metric's hold different values."""
    if not isinstance(variable, tf.Variable):  # It is Keras 3's.
        variable = variable.value
    if isinstance(variable, tf.distribute.DistributedValues):
        return tuple(variable.distribute_strategy.experimental_local_results(variable))
    return (variable,)


@tf.autograph.experimental.do_not_convert
def _run_as_keras_does(
    strategy: tf.distribute.Strategy, step: Function, args: tuple[Nest, ...]
) -> Nest:
    return strategy.run(step, args=args)
