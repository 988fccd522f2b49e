"""Calling code that may run out of memory, and giving up on it with a reason."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from memguard_callbacks.events import log_errors
from memguard_callbacks.interrupts import interrupts_deferred
from memguard_callbacks.reasons import add_reason, has_reason
from memguard_callbacks.recovery.errors import (
    UPDATE_DOES_NOT_FIT,
    Refusal,
    collector,
    empty_device_cache,
    oom_resource_of,
    quoted,
    release,
)
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.run import Run

T = TypeVar("T")
OomClassifier = Callable[[BaseException], str | None]
"""Which memory an error is about, if it is a refused allocation."""


class Attempts:
    """Calls code that may run out of memory, for one run.

    Args:
        run: Its settings give the `host_limit`, and its log hears of refusals.
        oom_resource: Names the memory that an error is about, if it is an OOM.
    """

    def __init__(self, run: Run, oom_resource: OomClassifier = oom_resource_of) -> None:
        self.run = run
        self._oom_resource = run.causes.oom_resource = oom_resource
        self.limit = HostLimit(run.settings.host_limit)
        if ignored := self.limit.ignored:
            run.log.record("no_retry", ignored, quiet=run.log.has_said(ignored))
        collector.make_next_full()
        run.cleanup.callback(self.limit.close)

    def oom_resource(self, error: BaseException) -> str | None:
        """Name the memory, if the error is a refused allocation that calls for a remedy."""
        resource = self._oom_resource(error)
        if resource == "host_memory":
            self.limit.note_refusal()
        return resource

    def attempt(
        self, call: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> tuple[T | None, Exception | None]:
        """Return the call's result, or else its error if memory ran out.

        Acting on the error inside an `except` block would chain every later one to it.
        """
        try:
            return call(*args, **kwargs), None
        except Exception as error:
            if isinstance(error, Refusal) or not self.oom_resource(error):
                raise
            return None, error

    def limited(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call under `host_limit`, if there is one."""
        with self.limit:
            return call(*args, **kwargs)

    @interrupts_deferred()
    def undo(self, error: BaseException, undo: Callable[[], None]) -> None:
        """Restore the state from before a failed attempt, or raise its error."""
        release(error)
        try:
            undo()
        except Refusal as refusal:
            reason = str(refusal)
        except Exception as second:
            reason = f"the state before the step can't be restored ({quoted(second)}). "
            reason += "Reload your last checkpoint."
        else:
            return empty_device_cache()
        self.refuse(error, reason)

    def refuse(self, error: BaseException, reason: str, could_split: bool = False) -> NoReturn:
        """Raise the error of a step that can't be helped, with the reason, figures and advice.

        Args:
            error: The framework's own OOM.
            reason: Why nothing has helped.
            could_split: Nothing known would keep `split_step` from serving the step.
        """
        causes = self.run.causes
        if causes.has_other_causes(error):
            reason += " Other faults give this error too, so memory may not be the cause."
        add_reason(error, reason)
        with log_errors("explaining a refusal"):
            verdict = causes.tell(error, could_split, in_update=UPDATE_DOES_NOT_FIT in reason)
            reason = " ".join([reason, *verdict.remedies[:2]])
        self.run.log.record("refused", reason, quiet=True)
        raise error

    def refusing(self, reason: str, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call something that can't be retried; if it runs out of memory, its error says why."""
        try:
            return call(*args, **kwargs)
        except Exception as error:
            self.refuse_if_oom(error, reason)
            raise

    def refuse_if_oom(self, error: BaseException, reason: str) -> None:
        """Raise an OOM that has no reason yet with this one. Leave other errors alone."""
        if self.oom_resource(error) and not has_reason(error):
            self.refuse(error, reason)
