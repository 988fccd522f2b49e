"""Naming the parts of a step that are not Keras's own, which may not bear being run again."""

import inspect
import re
from collections.abc import Iterator

import keras

from memguard_callbacks import nests
from memguard_callbacks.adapters.keras.engine import StepKind

# Keras's own that score the batch as a whole count as the user's.
_OVER_THE_BATCH = re.compile("dice|tversky|circle|pearson|concordance", re.IGNORECASE)


def users_own(model: keras.Model, kind: StepKind) -> list[str]:
    """Name the user's code around the network, as in "the metric f1"."""
    methods = [f"{kind}_step", *(() if kind == "predict" else ("compute_loss", "compute_metrics"))]
    found = [name for name in methods if not _is_keras_own(getattr(model, name))]
    if kind != "predict":
        losses = (leaf for _, leaf in nests.leaves(model.loss))
        for what, things in (("loss", losses), ("metric", _metrics(model.metrics))):
            found += (f"the {what} {_name(thing)}" for thing in things if not _is_keras_own(thing))
        found += (f"add_loss in {x.name}" for x in model._flatten_layers() if _adds_loss(x))
    found += (
        f"the state of {x.name}" for x in model._flatten_layers() if getattr(x, "stateful", 0)
    )
    return list(dict.fromkeys(found))


def users_layers(model: keras.Model) -> list[str]:
    """Name the layers whose `call` or function the user has written."""
    layers = model._flatten_layers()
    return [
        f"the layer {x.name}"
        for x in layers
        if not (_is_keras_own(x.call) and _is_keras_own(vars(x).get("function")))
    ]


def _adds_loss(layer: keras.Layer) -> bool:
    code = getattr(inspect.unwrap(type(layer).call), "__code__", None)
    return code is not None and "add_loss" in code.co_names


def _metrics(metrics: list[keras.Metric]) -> Iterator[keras.Metric]:
    for metric in metrics:
        yield metric
        yield from _metrics(getattr(metric, "metrics", []))


def _is_keras_own(thing: object) -> bool:
    if thing is None or isinstance(thing, str):
        return not _OVER_THE_BATCH.search(thing or "")
    if _OVER_THE_BATCH.search(getattr(thing, "__name__", type(thing).__name__)):
        return False
    wrapped = getattr(thing, "fn", None) or getattr(thing, "_fn", None)
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return package in ("keras", "tf_keras") and _is_keras_own(wrapped)


def _name(thing: object) -> str:
    if isinstance(thing, str):
        return thing
    return str(getattr(thing, "name", None) or getattr(thing, "__name__", type(thing).__name__))
