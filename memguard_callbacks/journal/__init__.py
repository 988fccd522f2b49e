"""A guard's memory of its runs: the journal, trends and the report."""

from typing import Any

from memguard_callbacks.events import EventLog
from memguard_callbacks.run import Run
from memguard_callbacks.settings import Settings


class Recorder:
    """One for each guard."""

    def __init__(self, settings: Settings, log: EventLog) -> None:
        self._settings = settings
        self._log = log

    def attach(self, run: Run) -> None:
        pass

    def report(self) -> Any:
        raise NotImplementedError
