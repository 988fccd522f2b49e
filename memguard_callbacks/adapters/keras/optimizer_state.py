"""What an optimizer of Keras 3 or tf-keras keeps, even before it has made its state."""

from __future__ import annotations

from typing import TYPE_CHECKING

from memguard_callbacks.frameworks.keras import loaded_keras, loaded_tf_keras

if TYPE_CHECKING:
    import keras

# Copies of each trainable variable that an optimizer keeps, before its options.
SLOTS = {
    "SGD": 0,
    "Adagrad": 1,
    "Lion": 1,
    "RMSprop": 1,
    "Adadelta": 2,
    "Adam": 2,
    "AdamW": 2,
    "Adamax": 2,
    "Ftrl": 2,
    "Lamb": 2,
    "Nadam": 2,
}
_TF_KERAS_SLOTS = {**SLOTS, "Adafactor": 1}  # Its factors are small beside that copy.
_OPTIONS_WITH_A_SLOT = ("momentum", "centered", "amsgrad", "use_ema", "gradient_accumulation_steps")


def is_optimizer(thing: object) -> bool:
    kinds = [keras.optimizers.Optimizer] if (keras := loaded_keras()) else []
    if tf_keras := loaded_tf_keras():
        kinds += [tf_keras.optimizers.Optimizer, tf_keras.mixed_precision.LossScaleOptimizer]
    return isinstance(thing, tuple(kinds)) or is_legacy(thing)


def is_legacy(optimizer: keras.Optimizer) -> bool:
    tf_keras = loaded_tf_keras()
    return tf_keras is not None and isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer)


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer inside a loss-scaling wrapper, or else this one."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def variables_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    variables = optimizer.variables
    return list(variables() if callable(variables) else variables)


def is_built(optimizer: keras.Optimizer) -> bool:
    if hasattr(optimizer, "built"):
        return optimizer.built
    inner = unwrapped(optimizer)
    return bool(inner.get_slot_names() if is_legacy(inner) else getattr(inner, "_built", False))


def slots_of(optimizer: keras.Optimizer) -> int | None:
    """Return how many copies of each variable an optimizer keeps once built; None if unknown."""
    optimizer = unwrapped(optimizer)
    maker = "_create_slots" if is_legacy(optimizer) else "build"
    kinds = type(optimizer).__mro__
    # A subclass that leaves the making of state to its parent keeps what the parent does.
    kind = next((k for k in kinds if maker in vars(k) or _package(k) == "keras"), object)
    table = {"keras": SLOTS, "tf_keras": _TF_KERAS_SLOTS}.get(_package(kind), {})
    if kind.__name__ not in table:
        return None
    # Not by `getattr`, on which a legacy optimizer makes variables.
    options = dict(vars(optimizer))
    if is_legacy(optimizer):
        options["momentum"] = options.get("_momentum")
    elif table is _TF_KERAS_SLOTS and kind.__name__ == "SGD":
        options["momentum"] = True  # It makes that slot even for a momentum of 0.
    return table[kind.__name__] + sum(bool(options.get(name)) for name in _OPTIONS_WITH_A_SLOT)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
