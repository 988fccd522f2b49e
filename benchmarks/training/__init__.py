"""The same training run on any of the four stacks."""

import importlib
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Job:
    """A residual MLP that is applied to each token of a sequence, or to plain rows.

    Attributes:
        lengths: For each group of `group_rows` rows, the tokens in a row. A batch is padded to its
            longest row. Without lengths, the data is an array of `steps` batches.
        ballast: Bytes for each token that a step allocates after its layers and never touches.
            They set what fits, at no cost in time.
        has_forward: In Lightning, the layers and the ballast are in a `forward` that the step
            calls, and not in the step's own code.
    """

    width: int
    hidden: int
    blocks: int = 1
    rows: int = 32
    steps: int = 0
    lengths: tuple[int, ...] = ()
    group_rows: int = 32
    epochs: int = 1
    ballast: int = 0
    has_forward: bool = False
    accumulate: int = 1
    steps_per_execution: int = 1
    jit: bool = False
    adam: bool = True

    def but(self, **changes):
        return replace(self, **changes)

    def shapes(self):
        """The rows and the length of each batch."""
        lengths = np.repeat(self.lengths, self.group_rows)
        batches = (
            lengths[start : start + self.rows] for start in range(0, len(lengths), self.rows)
        )
        return [(len(batch), int(batch.max())) for batch in batches]

    def arrays(self, *shape):
        random = np.random.default_rng(0)
        return random.random((*shape, self.width), "float32"), random.random((*shape, 1), "float32")

    def batches(self):
        x, y = self.arrays(self.rows, max(self.lengths))
        return [(x[:rows, :length], y[:rows, :length]) for rows, length in self.shapes()]


def stack_module(stack):
    name = {"lightning": "lightning", "loop": "a_loop"}.get(stack, "keras")
    return importlib.import_module(f"{__name__}.in_{name}")


def new_training(setting, job):
    """An object with `fit(callbacks, before_step)`, `state_bytes()` and `gradient_bytes()`."""
    return stack_module(setting.stack).Training(job, setting.device)
