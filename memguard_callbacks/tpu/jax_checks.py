"""Checks, on JAX's own devices, that a Keras batch which is too large for them is recovered.

Such a batch has no unlimited run to compare with. So it is made by repeating each row of a small
one, which changes neither the mean loss nor BatchNorm's statistics.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from memguard_callbacks.aliases import Array
from memguard_callbacks.events import Event
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.tpu.connect import Connection

if TYPE_CHECKING:
    import jax
    import keras
    import torch

    from memguard_callbacks.adapters.loop.loop import Loop

_FEATURES, _POSITIONS, _WIDTH = 8, 512, 512
_ROWS_A_DEVICE = 3
_BATCHES, _STEPS_PER_EXECUTION = 3, 2  # The last execution is short.
_TOLERANCE = 1e-4  # On a TPU, a gradient is a sum of some hundred million terms.


class Guard(Protocol):
    """What the checks read of a `MemGuard`, which stands in a higher layer."""

    @property
    def events(self) -> Sequence[Event]: ...

    def loop(self, model: "torch.nn.Module", /) -> AbstractContextManager["Loop"]: ...


@dataclass
class _Outcome:
    """`training` has the weights, the optimizer's state and the loss."""

    training: list[Array]
    inference: list[Array]
    layout: list["jax.sharding.Sharding"]


def checks(new_guard: Callable[[], Guard], room: int | None = None) -> Iterator[tuple[str, bool]]:
    """Yield each claim and whether it holds. `room` is all devices' bytes, if they don't say."""
    import jax

    room = room or sum(device.limit or 0 for device in device_memory("jax"))
    if not room:
        yield "the devices say how much memory they have", False
        return
    rows = _ROWS_A_DEVICE * jax.device_count()
    # One activation is larger than the room, and each replica's number of rows is odd.
    repeats = math.ceil(room / (rows * _POSITIONS * _WIDTH * 4)) | 1
    for name, replicas, distribution in _distributions():
        try:
            with distribution.scope(), jax.default_matmul_precision("highest"):
                results = _checks_of_one(new_guard, replicas, rows, repeats)
        except Exception as error:
            print(error)
            results = [("a batch that is too large is recovered", False)]
        yield from ((f"{name}: {claim}", holds) for claim, holds in results)


def _distributions() -> Iterator[tuple[str, int, Connection]]:
    """List the distributions to try, each with its name and its number of replicas."""
    from keras import distribution

    count = len(devices := distribution.list_devices())
    yield f"DataParallel over {count}", count, distribution.DataParallel(devices=devices)
    if count % 2 == 0:
        mesh = distribution.DeviceMesh((count // 2, 2), ["batch", "model"], devices)
        layouts = distribution.LayoutMap(mesh)
        layouts[".*widen/kernel"], layouts[".*narrow/kernel"] = (None, "model"), ("model", None)
        sharded = distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
        yield f"ModelParallel over {count // 2}x2", count // 2, sharded


def _checks_of_one(
    new_guard: Callable[[], Guard], replicas: int, rows: int, repeats: int
) -> list[tuple[str, bool]]:
    idle, guard = new_guard(), new_guard()
    expected = _run([], rows, 1)
    healthy = _run([idle], rows, 1, infers=False)
    found = _run([guard], rows, repeats)
    events = [e for e in guard.events if e.kind in ("split", "recompute", "approximate")]
    is_exact = not any(event.kind == "approximate" for event in events)
    phases = {event.details["phase"] for event in events}
    splits = [event.details for event in events if event.kind == "split"]
    sharded = sum(not place.is_fully_replicated for place in found.layout)
    # A compiler may fuse the large activation away where no backward pass needs it.
    how = "recovered" if phases >= {"test", "prediction"} else "not both short of memory"
    return [
        ("a batch that fits trains bit for bit", _agree(expected.training, healthy.training, 0)),
        (f"a batch of {rows * repeats:,} rows runs out, and is recovered", "training" in phases),
        (
            f"its chunks divide among {replicas} replicas",
            {(s["replicas"], s["piece_rows"] % replicas) for s in splits} == {(replicas, 0)},
        ),
        (
            f"with steps_per_execution, each batch counts once, to within {_TOLERANCE:g}",
            is_exact and _agree(expected.training, found.training, _TOLERANCE),
        ),
        (
            f"the variables stay as they were, with {sharded} of them sharded",
            found.layout == expected.layout,
        ),
        (
            f"evaluate and predict ({how}) are right",
            _agree(expected.inference, found.inference, _TOLERANCE),
        ),
    ]


def _run(callbacks: list[Guard], rows: int, repeats: int, infers: bool = True) -> _Outcome:
    import numpy as np

    distinct = np.random.default_rng(0).normal(size=(_BATCHES * rows, _FEATURES))
    x = np.repeat(distinct.astype("float32"), repeats, 0)
    y, size = x[:, :1] * x[:, 1:2], rows * repeats
    model, common = _model(), {"batch_size": size, "callbacks": callbacks, "verbose": 0}
    losses = model.fit(x, y, shuffle=False, **common).history["loss"]
    variables = [*model.weights, *model.optimizer.variables]
    training = [*(variable.numpy() for variable in variables), losses]
    outcome = _Outcome(training, [], [variable.value.sharding for variable in variables])
    if infers:
        outcome.inference.append(model.evaluate(x[:size], y[:size], **common))
        outcome.inference.append(model.predict(x[:size], **common).reshape(rows, repeats))
    return outcome


def _model() -> "keras.Model":
    import keras
    from keras import layers

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((_FEATURES,)),
            layers.RepeatVector(_POSITIONS),
            layers.Dense(_WIDTH, "tanh", name="widen"),
            layers.Dense(_FEATURES, "tanh", name="narrow"),
            layers.GlobalAveragePooling1D(),
            layers.BatchNormalization(),
            layers.Dropout(0.25, noise_shape=(1, _FEATURES)),  # One mask, however many rows.
            layers.Dense(1),
        ]
    )
    optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
    model.compile(optimizer, "mse", steps_per_execution=_STEPS_PER_EXECUTION)
    return model


def _agree(expected: list[Array], found: list[Array], tolerance: float) -> bool:
    import numpy as np

    pairs = zip(expected, found, strict=True)
    return all(np.allclose(b, a, rtol=tolerance, atol=tolerance) for a, b in pairs)
