"""Runs the arms of a comparison in a process each, taking short turns.

A machine's speed drifts by more than the differences of interest. In turns of some tens of
milliseconds every arm meets the same drift, and yet each has its own heap, limits and threads.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from benchmarks.harness import devices
from benchmarks.harness.setting import CLOCKS

_LONGEST_TURN_SECONDS = 900
_LOG = "output.txt"


class ArmFailed(Exception):
    pass


@dataclass
class Record:
    """What one arm did. The first turn holds its set-up, and the last its end."""

    seconds: list[float] = field(default_factory=list)
    result: Any = None


class Turns:
    """An arm's side. Its clock runs only during its own turns."""

    def __init__(self, setting, connection):
        self.setting = setting
        self._connection = connection
        self._clock = CLOCKS[setting.clock]
        self._began = None
        self._spent = time.monotonic()

    def monotonic(self):
        """Stands still between turns. By the real clock, a sample would be due in every turn."""
        return self._spent + self._elapsed()

    def end(self, off_the_clock=None):
        """Let the other arms take their turns."""
        devices.wait_for_steps(self.setting)
        seconds = self._elapsed()
        self._began, self._spent = None, self._spent + seconds
        if off_the_clock:
            off_the_clock()
        self._connection.send(("turn", seconds, None))
        self.wait()

    def wait(self):
        self._connection.recv()
        self.restart_clock()

    def restart_clock(self):
        self._began = self._clock()

    def finish(self, result):
        self._connection.send(("finished", self._elapsed(), result))

    def _elapsed(self):
        began = self._began
        return 0.0 if began is None else self._clock() - began


def in_rounds(setting, arms, usual_rounds):
    """`alternate`, several times in new processes, with another arm going first each time."""
    names, rounds = list(arms), []
    for _ in range(setting.round_count(usual_rounds)):
        rounds.append(alternate(setting, {name: arms[name] for name in names}))
        names = [*names[1:], names[0]]
    return rounds


def alternate(setting, arms):
    """Run each `arm(turns)` to its end, in an empty folder, and return a `Record` for each."""
    # Forking saves importing the framework again, but CUDA doesn't survive it.
    context = multiprocessing.get_context("fork" if setting.device == "cpu" else "spawn")
    records, waiting = {name: Record() for name in arms}, {}
    with ExitStack() as stack:
        for name, arm in arms.items():
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="memguard-bench-"))
            ours, theirs = context.Pipe()
            process = context.Process(target=_be_arm, args=(setting, arm, ours, theirs, folder))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            waiting[name] = ours, folder
            _receive(name, ours, folder)
        while waiting:
            for name, (connection, folder) in list(waiting.items()):
                connection.send("go")
                state, seconds, records[name].result = _receive(name, connection, folder)
                records[name].seconds.append(seconds)
                if state == "finished":
                    del waiting[name]
    return records


def _receive(name, connection, folder):
    if not connection.poll(_LONGEST_TURN_SECONDS):
        raise ArmFailed(f"{name} took over {_LONGEST_TURN_SECONDS} s for one turn")
    try:
        return connection.recv()
    except (EOFError, ConnectionError):
        with open(os.path.join(folder, _LOG), errors="replace") as log:
            raise ArmFailed(f"{name} died:\n{log.read()[-4000:]}") from None


def _be_arm(setting, arm, parents_end, connection, folder):
    try:
        parents_end.close()  # So that this process notices if its parent is gone.
        os.setpgrp()
        os.chdir(folder)
        log = os.open(_LOG, os.O_WRONLY | os.O_CREAT)
        os.dup2(log, 1)
        os.dup2(log, 2)
        devices.start(setting)
        gc.collect()  # The first collection after a fork copies the parent's pages.
        turns = Turns(setting, connection)
        time.monotonic = turns.monotonic
        connection.send("ready")
        turns.wait()
        turns.finish(arm(turns))
        connection.recv()  # Exiting takes time from the arms that are still running.
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(0)
