"""Guards the saves of a Keras run."""

from typing import Any

from memguard_callbacks.run import Run


def attach(run: Run, model: Any, callbacks: list[Any]) -> None:
    pass
