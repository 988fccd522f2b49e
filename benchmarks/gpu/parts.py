"""A part is a group of processes with a time budget. An overrun loses nothing that they wrote."""

import os
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil

from tests.support.children import ROOT

OVER_BUDGET = "over budget"


def run_part(commands, budget, environment=None):
    """Run the commands at once, and return "finished", "failed" or `OVER_BUDGET`.

    Args:
        commands: The arguments of each process.
        budget: The seconds after which they are killed, with all that they have started.
        environment: Their variables, if not this process's.
    """
    deadline, processes = time.monotonic() + budget, []
    with ExitStack() as stack:
        for command in commands:
            process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
            processes.append(stack.enter_context(process))
            stack.callback(_kill_session, process.pid)
        try:
            statuses = [process.wait(deadline - time.monotonic()) for process in processes]
        except subprocess.TimeoutExpired:
            return OVER_BUDGET
    return "failed" if any(statuses) else "finished"


def _kill_session(leader):
    """Kill the children too, which have process groups of their own and would hold the GPU."""
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, PermissionError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == leader:
                process.kill()
