"""One class that Keras, Lightning and transformers all accept as a callback, importing none."""

import sys
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

from memguard_callbacks.events import log_errors
from memguard_callbacks.frameworks.keras import library_of

_CLASSES = (
    ("keras.callbacks", "Callback"),
    ("tf_keras.callbacks", "Callback"),
    ("lightning.pytorch.callbacks", "Callback"),
    ("pytorch_lightning.callbacks", "Callback"),
    ("transformers.trainer_callback", "TrainerCallback"),
)
_PACKAGES = tuple(module.rpartition(".")[0] for module, _ in _CLASSES)
KNOWN_TRAINERS = (
    "MemGuard works as a callback of Keras's fit, Lightning's Trainer and transformers.Trainer."
    " For another torch trainer, or a loop of your own, use `with MemGuard().loop(model) as loop`."
)


class _Root:
    """A base for `_Callbacks`: a direct subclass of `object` can't be given new bases."""


if TYPE_CHECKING:  # A framework that isn't installed is `Any` to a checker.
    import keras  # type: ignore[import-not-found,import-untyped,unused-ignore]
    import lightning.pytorch  # type: ignore[import-not-found,unused-ignore]
    import pytorch_lightning  # type: ignore[import-not-found,unused-ignore]
    import transformers  # type: ignore[import-not-found,unused-ignore]

    class _Callbacks(  # type: ignore[misc,unused-ignore]
        lightning.pytorch.Callback,
        pytorch_lightning.Callback,
        keras.callbacks.Callback,
        transformers.TrainerCallback,
    ): ...

else:

    class _Callbacks(_Root):
        """A class whose bases are the `Callback` classes of the frameworks imported so far."""


class _KerasModel:
    """`self.model`, for a subclass's hooks. Keras's own would keep a fold's model alive.

    This is no property, so that a subclass may still set a `model` of its own.
    """

    def __get__(self, callback: "DualCallback | None", owner: type) -> Any:
        model = callback._keras_model() if callback is not None and callback._keras_model else None
        if model is None:
            return None
        # In the middle of an epoch on JAX, reading it brings the weights up to date.
        plain = library_of(model).callbacks.Callback()
        plain.set_model(model)
        return plain.model


class DualCallback(_Callbacks):
    """A subclass of each framework's `Callback`, from the moment that framework is imported."""

    # Keras dispatches batch-end hooks in the background only if every callback allows it.
    async_safe = True
    model: Any = _KerasModel()
    _keras_model: "weakref.ref[Any] | None" = None

    @staticmethod
    def _join_frameworks() -> None:
        with log_errors("joining the frameworks' Callback classes"):
            found = (getattr(sys.modules.get(module), name, None) for module, name in _CLASSES)
            bases = (_Root, *dict.fromkeys(base for base in found if isinstance(base, type)))
            if bases != _Callbacks.__bases__:
                _Callbacks.__bases__ = bases

    def _ignore(self, *args: object, **kwargs: object) -> None:
        pass

    # The frameworks share these names and disagree on their arguments.
    on_train_batch_end = on_test_batch_end = on_predict_batch_end = _ignore
    on_train_end = on_test_end = on_predict_end = _ignore
    on_epoch_begin = on_epoch_end = _ignore

    # What a trainer that the guard doesn't know does with it.

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"A trainer has called the guard as a function. {KNOWN_TRAINERS}")

    if not TYPE_CHECKING:  # A checker that saw this would accept any name.

        def __getattr__(self, name):
            message = f"{type(self).__name__!r} object has no attribute {name!r}"
            raise AttributeError(
                message if name.startswith("_") else f"{message}. {KNOWN_TRAINERS}"
            )


class _ImportWatcher:
    """Finds no module, but sees a framework being imported after this package.

    `issubclass`, which `LightningCLI` uses, calls nothing on the class, so it must be ready by
    then. Each framework goes on to import more of its own modules once its `Callback` exists.
    """

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name.startswith(_PACKAGES):
            DualCallback._join_frameworks()


DualCallback._join_frameworks()
sys.meta_path.insert(0, _ImportWatcher())
