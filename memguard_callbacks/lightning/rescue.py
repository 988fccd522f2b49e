"""Saves and stops a Lightning fit before the memory limit."""

from typing import Any

from memguard_callbacks.run import Run


def attach(run: Run, trainer: Any) -> None:
    pass
