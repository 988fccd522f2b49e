"""How large a Keras checkpoint will be, even before the optimizer has made its state."""

import math
from typing import Any

import keras

# Copies of each trainable variable that an optimizer keeps, before its options.
_SLOTS = {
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
_OPTIONS_WITH_A_SLOT = ("momentum", "centered", "amsgrad", "use_ema", "gradient_accumulation_steps")

# What the formats add, in bytes: for the file, for each layer, and for each variable.
_OVERHEADS = {
    ".weights.h5": (8700, 2100, 340),
    ".keras": (10_000, 2900, 340),
    ".h5": (7000, 2900, 480),
}


def checkpoint_size(model: Any, form: str, with_optimizer: bool = True) -> int:
    """Bytes in a save of the model as it stands. `form` is the file's ending."""
    optimizers = _optimizers(model, form) if with_optimizer else []
    return _file_size(model, form, [v for optimizer in optimizers for v in optimizer.variables])


def trained_checkpoint_size(model: Any, form: str) -> int | None:
    """Bytes in a save once training has begun, or None if only the first step can tell."""
    if not model.built:
        return None
    state = []
    main = getattr(model, "optimizer", None)
    for optimizer in _optimizers(model, form):
        state += optimizer.variables
        if not optimizer.built:
            is_main = optimizer in (main, getattr(main, "inner_optimizer", None))
            if not is_main or (slots := _slots_of(optimizer)) is None:
                return None
            state += slots * list(model.trainable_weights)
    return _file_size(model, form, state)


def _slots_of(optimizer: Any) -> int | None:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _slots_of(optimizer.inner_optimizer)
    name = type(optimizer).__name__
    if name not in _SLOTS or not type(optimizer).__module__.startswith("keras."):
        return None
    return _SLOTS[name] + sum(bool(getattr(optimizer, o, None)) for o in _OPTIONS_WITH_A_SLOT)


def _optimizers(model: Any, form: str) -> list[Any]:
    held = [getattr(model, "optimizer", None)]
    if form != ".h5":
        held += vars(model).values()
        # A loss-scaling wrapper's file holds the inner optimizer's state a second time.
        held += [
            o.inner_optimizer for o in held if isinstance(o, keras.optimizers.LossScaleOptimizer)
        ]
    return list({id(o): o for o in held if isinstance(o, keras.optimizers.Optimizer)}.values())


def _file_size(model: Any, form: str, optimizer_state: list[Any]) -> int:
    variables = [*model.weights, *optimizer_state]
    per_file, per_layer, per_variable = _OVERHEADS[form]
    data = sum(math.prod(v.shape) * _bytes_each(v.dtype) for v in variables)
    return data + per_file + per_layer * _count_layers(model) + per_variable * len(variables)


def _bytes_each(dtype: str) -> int:
    bits = "".join(filter(str.isdigit, dtype.split("_")[0]))
    return max(int(bits or 8) // 8, 1)


def _count_layers(model: Any) -> int:
    """Sublayers are not public, but the paths of their weights show them."""
    with_weights = len({weight.path.rpartition("/")[0] for weight in model.weights})
    return with_weights + _count_weightless(model)


def _count_weightless(layer: Any) -> int:
    inner = getattr(layer, "layers", ())
    return sum(_count_weightless(each) + (not each.weights) for each in inner)
