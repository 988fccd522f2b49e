"""What a Keras 3 backend must provide for a step to be split."""

import abc
import functools
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import keras
import numpy as np

from memguard_callbacks.adapters.keras.engine import Engine
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts
from memguard_callbacks.adapters.keras.microbatching.terms import Readings, Terms
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.recovery.arrays import sketch_stride
from memguard_callbacks.recovery.microbatching.batches import CuttableBatch

Saved = TypeVar("Saved")


@dataclass(frozen=True)
class Mode:
    """How a microbatch runs.

    Attributes:
        probe: Only to tell sums from means, so without dropout or BatchNorm's statistics.
        gradients: Its gradients are wanted.
    """

    probe: bool
    gradients: bool


@dataclass
class MicrobatchRun:
    """`outputs` and `readings` have an item for each shard of the microbatch."""

    outputs: list[Output]
    gradients: list[Nest] | None
    """The weighted sum over the microbatches so far."""
    readings: list[Readings]
    facts: Facts


class MicrobatchEngine(Engine, Generic[Saved]):
    """A backend's engine that can also run a step on one microbatch at a time."""

    can_split = True

    @functools.cached_property
    def terms(self) -> Terms:
        return Terms()

    def cuttable(self, batch: Batch) -> CuttableBatch:
        return CuttableBatch(batch, self.arrays, self.attempts.run.settings)

    @abc.abstractmethod
    def save(self) -> Saved:
        """Save all that running microbatches can change."""

    @abc.abstractmethod
    def restore(self, saved: Saved) -> None: ...

    @abc.abstractmethod
    def run_microbatch(
        self, shards: list[Batch], term_weights: Array, mode: Mode, total: list[Nest] | None
    ) -> MicrobatchRun:
        """Run the step under a `LossTracer`, and add its gradients to `total`.

        Only TensorFlow's replicas have a shard each. `term_weights` has a row for each.
        """

    @abc.abstractmethod
    def update(self, gradients: list[Nest], facts: Facts) -> None:
        """Apply the gradients. If memory runs out, raise `Refusal`."""

    def merged(self, outputs: list[Output]) -> Output:
        """Combine the shards' outputs as Keras does."""
        return outputs[0]

    def has_stock_step(self) -> bool:
        names = f"{self.kind}_step", "compute_loss"
        own = (getattr(getattr(self.model, name), "__func__", None) for name in names)
        return all(a is getattr(keras.Model, name) for a, name in zip(own, names, strict=True))

    def skips_backward(self, mode: Mode) -> bool:
        """Tell whether backward can be left out. The user's own step may need its gradients."""
        return not mode.gradients and self.kind == "train" and self.has_stock_step()

    def to_numpy(self, tensor: Array) -> np.ndarray:
        return keras.ops.convert_to_numpy(tensor)

    def sketch(self, tensors: Nest) -> np.ndarray:
        """Sample a few hundred elements of each tensor, as one vector."""
        picked = [np.zeros(0)]
        for tensor in keras.tree.flatten(tensors):
            if tensor is not None and (flat := np.ravel(self.to_numpy(tensor))).dtype != object:
                picked.append(flat[:: sketch_stride(flat.size)].real.astype(np.float64))
        return np.concatenate(picked)


AnyMicrobatchEngine: TypeAlias = MicrobatchEngine[Any]
"""Of whichever backend."""
