import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from memguard_callbacks.cli import main
from memguard_callbacks.diagnosis import text
from tests.journal.test_report import VERSION_1
from tests.support.children import stack_environment


def command(*arguments, python_options=(), **options):
    line = [sys.executable, *python_options, "-m", "memguard_callbacks", *arguments]
    environment = stack_environment("jax")
    return subprocess.run(line, env=environment, capture_output=True, check=True, **options)


def test_doctor_shows_the_real_limits_and_imports_no_framework():
    def lower_limits():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    done = command("doctor", "--json", python_options=["-Ximporttime"], preexec_fn=lower_limits)
    figures = json.loads(done.stdout)
    assert (figures["open_files_limit"], figures["host_memory"]["limit"]) == (200, 1 << 30)
    assert any("ulimit -n" in warning for warning in figures["warnings"])
    assert figures["disks"][0]["path"] == os.getcwd()
    assert "keras" in figures["versions"]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "psutil" in imported
    assert not imported & {"keras", "tensorflow", "jax", "torch", "numpy"}


def test_doctor_for_people(capsys):
    assert main(["doctor"]) == 0
    labels = {line[:13].strip() for line in capsys.readouterr().out.splitlines()}
    assert {"Host memory", "Disk", "/dev/shm", "Versions", "TPU"} <= labels


def test_explain_reads_standard_input_or_a_file(capsys):
    log = b"\xff junk\r\nRuntimeError: CUDA out of memory. Tried to allocate 2.00 MiB\r\n"
    found = json.loads(command("explain", "--json", input=log).stdout)
    assert (found["resource"], found["requested_bytes"]) == ("device_memory", 2 << 20)
    Path("log").write_bytes(log)
    assert main(["explain", "log"]) == 0
    assert found["remedies"][0] in capsys.readouterr().out


def little_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (120 << 20, 120 << 20))


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32-be"])
def test_a_large_log_is_read_from_its_end_in_little_memory(piped, encoding):
    with open("log", "w", encoding=encoding) as log:
        log.write("Too many open files\n")
        log.flush()
        log.buffer.seek(300 << 20)  # A hole, which takes no room on the disk.
        log.write("\nOSError: [Errno 28] No space left on device\n")
    if piped:
        with subprocess.Popen(["cat", "log"], stdout=subprocess.PIPE) as cat:
            done = command("explain", stdin=cat.stdout, preexec_fn=little_memory)
    else:
        done = command("explain", "log", preexec_fn=little_memory)
    assert done.stdout.startswith(b"Disk space ran out")


def test_a_log_that_was_not_all_searched_says_so(capsys, monkeypatch):
    monkeypatch.setattr(text, "MOST_BYTES", 1 << 20)
    Path("log").write_text("Too many open files\n" + "step 1\n" * 200_000)
    assert main(["explain", "log"]) == 0
    assert "Only the last 1.0 MiB" in capsys.readouterr().out


def test_empty_and_closed_input_get_a_plain_message():
    assert b"input is empty" in command("explain", input=b" \r\n").stdout
    with pytest.raises(subprocess.CalledProcessError) as failure:
        command("explain", preexec_fn=lambda: os.close(0))
    (line,) = failure.value.stderr.splitlines()
    assert b"standard input is closed" in line


def test_report_as_json_and_html(capsys):
    assert main(["report", str(VERSION_1), "--json", "--html", "report.html"]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [run["memory_growing"] for run in runs] == [False, False, True]
    assert "<svg" in Path("report.html").read_text()


def test_an_empty_folder_is_an_answer(capsys):
    assert main(["report", ".", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["runs"] == []
    assert "no journals" in report["notes"][1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["report", "absent"], "absent: No such file"),
        (["explain", "."], "Is a directory"),
        (["explain", "log.gz"], "Unpack it"),
        (["explain", "/dev/zero"], "at most 256 MiB"),
    ],
)
def test_unusable_input_gets_one_line(arguments, words, capsys):
    Path("log.gz").write_bytes(b"\x1f\x8b\x08")
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
