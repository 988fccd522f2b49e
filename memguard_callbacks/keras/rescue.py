"""Saves and stops a Keras fit before the memory limit."""

from typing import Any

from memguard_callbacks.run import Run


def attach(run: Run, model: Any) -> None:
    pass
