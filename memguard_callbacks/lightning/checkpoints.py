"""Guards the saves of a Lightning run."""

from typing import Any

from memguard_callbacks.run import Run


def attach(run: Run, trainer: Any) -> None:
    pass
