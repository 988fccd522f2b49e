import logging

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.events import EventLog
from memguard_callbacks.reasons import add_reason, has_reason
from tests.journal.support import PlainLoop, begin_run


def test_users_text_cannot_forge_a_log_line(caplog):
    EventLog(verbose=True).record("split", "layer %s\nERROR \x1b[31m")
    assert caplog.messages == ["MemGuard: layer %s\\nERROR \\x1b[31m"]


def test_a_quiet_guard_keeps_events_and_warns_of_none(caplog):
    log = EventLog(verbose=False)
    log.record("split", "in halves")
    assert [event.message for event in log.events] == ["in halves"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_broken_listener_does_not_lose_the_event():
    log = EventLog(verbose=False)
    log.listeners.append(lambda event: 1 / 0)
    assert log.record("fold", "second") is log.events[0]


@pytest.mark.parametrize("error", [RuntimeError("no memory"), MemoryError()])
def test_a_reason_joins_the_message(error):
    before = str(error)
    assert not has_reason(error)
    add_reason(error, "one row is too large")
    assert str(error).startswith(before)
    assert str(error).endswith("MemGuard: one row is too large")


def test_an_error_that_writes_its_own_message_gets_a_note():
    with pytest.raises(MemoryError) as caught:
        np.empty(1 << 60, "uint8")
    add_reason(caught.value, "one row is too large")
    assert caught.value.__notes__ == ["MemGuard: one row is too large"]
    assert has_reason(caught.value)


def test_features_that_fail_at_the_start_share_one_event():
    guard = MemGuard(log_dir=None)
    run = guard._new_run(PlainLoop(), "evaluate")
    with run.feature("the disk guard"):
        raise AttributeError("no `_save`")
    run.turn_off("time_limit", "the model is sharded")
    run.start()
    run.close()
    (event,) = guard.events
    assert (event.kind, event.details["features"]) == (
        "unguarded",
        ["the disk guard", "time_limit"],
    )
    assert "AttributeError: no `_save`" in event.message
    assert "time_limit is off: the model is sharded." in event.message


def test_a_listener_that_keeps_failing_is_told_of_once():
    class Forecast:
        feature = "the forecast"

        def before_step(self):
            raise KeyError("steps")

    guard = MemGuard(log_dir=None)
    run = begin_run(guard, "evaluate")
    run.on_step.append(Forecast().before_step)
    for _ in range(3):
        run.begin_step()
    run.close()
    assert [event.details["features"] for event in guard.events] == [["the forecast"]]
