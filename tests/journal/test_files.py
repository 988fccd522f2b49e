"""Journals of real processes that end, hang, are killed, or can't write."""

import json
import os
import signal
import subprocess
import time
import weakref
from pathlib import Path

import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.journal import history
from memguard_callbacks.report.report import Report
from memguard_callbacks.run import _open_runs
from memguard_callbacks.watch import predecessors
from tests.journal.support import begin_run, events, start_script

STEPS = """
guard, kept = MemGuard({arguments}), []
run = begin_run(guard)
for step in range(40):
    run.epoch = step // 10
    run.begin_step()
    kept.append(b"x" * ({mebibytes} * MIB))
print("ready", flush=True)
sys.stdin.read()
"""
TIGHT = "host_limit=__import__('psutil').Process().memory_info().rss + 160 * MIB"


def runs():
    return Report.of_folder("memguard_logs").to_dict()["runs"]


def kill_after_its_steps(mebibytes=0, arguments=""):
    with start_script(STEPS.format(mebibytes=mebibytes, arguments=arguments)) as child:
        child.stdout.readline()
        child.kill()


@pytest.mark.parametrize(
    ("mebibytes", "arguments", "cause"),
    [(0, "", "other"), (4, "", "other"), (4, TIGHT, "memory_limit")],
)
def test_a_killed_run_says_where_and_why(mebibytes, arguments, cause):
    kill_after_its_steps(mebibytes, arguments)
    (run,) = runs()
    assert (run["status"], run["epoch"], run["kill_cause"]) == ("killed", 3, cause)
    assert run["step"] >= 37
    assert run["memory_growing"] == bool(mebibytes)


def test_a_run_is_alive_while_stopped_and_killed_as_a_zombie():
    with start_script(STEPS.format(mebibytes=0, arguments="")) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        status = runs()[0]["status"]
        guard = MemGuard()
        begin_run(guard).close()
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert (status, guard.events, runs()[0]["status"]) == ("running", [], "killed")


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({}, "running"),
        ({"process_start": 1}, "killed"),
        ({"process_table": "elsewhere", "pid": 1 << 30}, "running"),
        ({"process_table": "elsewhere", "time": 1e9}, "killed"),
    ],
    ids=["this process", "its id reused", "another machine", "another machine, silent"],
)
def test_whose_process_it_is(change, status):
    begin_run(MemGuard()).close()
    (path,) = Path("memguard_logs").iterdir()
    path.write_text(json.dumps({**json.loads(path.read_text().splitlines()[0]), **change}))
    assert runs()[0]["status"] == status


def test_the_next_run_mentions_a_kill_and_later_ones_do_not():
    kill_after_its_steps(4)
    told = []
    for _ in range(2):
        predecessors._folders.clear()  # As in a new process.
        guard = MemGuard()
        begin_run(guard).close()
        told.append([event.message for event in events(guard, "killed_predecessor")])
    (message,), later = told
    assert "was killed" in message
    assert "growing by 4.0 MiB a step" in message
    assert later == []


def test_growth_within_one_long_step_is_on_disk():
    body = (
        "from tests.support.clock import Clock, guard_with\n"
        "run, kept = begin_run(guard_with(clock := Clock())), []\nrun.begin_step()\n"
        "for n in range(60):\n"
        "    clock.pass_time(1)\n"
        "    kept.append(b'x' * 2 * MIB)\n"
        "os.kill(os.getpid(), 9)"
    )
    start_script(body).communicate(timeout=60)
    (run,) = runs()
    assert (run["status"], run["step"], run["memory_growing"]) == ("killed", 1, True)


@pytest.mark.parametrize(
    ("error", "status"), [(None, "finished"), (KeyError(), "failed"), (SystemExit(), "interrupted")]
)
def test_an_ended_run_lets_go_of_everything(error, status):
    before = os.listdir("/dev/fd")
    run = begin_run(MemGuard())
    trainer = weakref.ref(run.trainer)
    run.close(error)
    assert runs()[0]["status"] == status
    assert run not in _open_runs
    assert trainer() is None
    assert len(os.listdir("/dev/fd")) <= len(before)


def test_a_week_of_samples_and_events_stays_small_and_keeps_its_totals():
    guard = MemGuard(verbose=False)
    run = begin_run(guard)
    (monitor,), began = guard._recorder._open, time.time()
    for step in range(10_000):
        sample = {"type": "sample", "time": began + 60 * step, "step": step, "epoch": 0}
        monitor._add({**sample, "host_used": 1 << 50 if step == 77 else step << 20})
        if step % 10 == 0:
            run.log.record("save_skipped" if step != 5000 else "rare", "no room")
    (path,) = Path("memguard_logs").iterdir()
    assert len(path.read_bytes().splitlines()) <= history.MOST_SAMPLES + history.MOST_EVENTS + 2
    (summary,) = runs()
    run.close()
    assert summary["peaks"]["host"]["used"] == 1 << 50
    assert summary["event_counts"]["save_skipped"] == 999
    assert "rare" in [event["kind"] for event in summary["events"]]


def test_a_run_left_open_at_exit_is_not_called_killed():
    start_script("begin_run(MemGuard())").communicate(timeout=60)
    assert runs()[0]["status"] == "interrupted"


def test_an_unwritable_folder_is_one_warning():
    Path("taken").touch()
    guard = MemGuard(log_dir="taken/logs")
    for _ in range(2):
        begin_run(guard).close()
    assert [event.kind for event in guard.events] == ["journal_unwritable"]
    assert [run.status for run in guard.report().runs] == ["finished"] * 2


def test_no_folder_means_no_files():
    guard = MemGuard(log_dir=None)
    begin_run(guard).close()
    assert (os.listdir(), len(guard.report().runs)) == ([], 1)


def test_a_run_that_ends_on_a_full_disk_is_not_called_killed():
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    body = """
os.mkdir("small")
assert os.system("mount -t tmpfs -o size=16k tmpfs small") == 0
guard = MemGuard(log_dir="small", sample_seconds=1e-6, verbose=False)  # A sample on each step.
run = begin_run(guard)
for _ in range(300):
    run.begin_step()
run.close(KeyError("x" * 900))
assert os.system("cp -r small memguard_logs") == 0
print(*(event.kind for event in guard.events))
"""
    printed, _ = start_script(body, "unshare", "-rm").communicate(timeout=60)
    assert printed.split() == ["journal_unwritable"]
    report = Report.of_folder("memguard_logs")
    assert (report.runs[0].status, report.runs[0].last["step"], report.notes) == ("failed", 300, [])
