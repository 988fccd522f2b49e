"""The commands `doctor`, `explain` and `report`."""

import argparse
import io
import json
import os
import sys
from collections.abc import Callable, Sequence

from memguard_callbacks import __version__
from memguard_callbacks.diagnosis.text import read_file
from memguard_callbacks.escaping import printable
from memguard_callbacks.report.report import Report


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 once it has answered, and 2 for input that it can't use."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        text, figures = arguments.command(arguments)
        print(json.dumps(figures, indent=2) if arguments.json else text, flush=True)
    except BrokenPipeError:  # As after `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return 130
    except (OSError, ValueError) as error:
        is_about_a_file = isinstance(error, OSError) and error.filename
        reason = f"{error.filename}: {error.strerror}" if is_about_a_file else error  # type: ignore[union-attr]
        print(f"{parser.prog}: {printable(reason)}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="memguard-callbacks", description="Find out what a training run ran out of."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="{doctor,explain,report}")

    def add(
        name: str, command: Callable[[argparse.Namespace], tuple[object, object]], purpose: str
    ) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=purpose, description=purpose)
        subparser.add_argument("--json", action="store_true", help="print JSON")
        subparser.set_defaults(command=command)
        return subparser

    add("doctor", _doctor, "show this machine's limits, devices, disks and versions")
    add("explain", _explain, "name the resource behind an error, a log or a notebook").add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="default: standard input"
    )
    report = add("report", _report, "report on the journals in a folder, killed runs too")
    report.add_argument(
        "folder", nargs="?", default="memguard_logs", metavar="DIR", help="default: %(default)s"
    )
    report.add_argument("--html", metavar="FILE", help="also write the report, with its timeline")
    return parser


def _doctor(arguments: argparse.Namespace) -> tuple[object, object]:
    from memguard_callbacks.doctor import Checkup

    checkup = Checkup()
    return checkup, checkup.figures


def _explain(arguments: argparse.Namespace) -> tuple[object, object]:
    if arguments.file != "-":
        with open(arguments.file, "rb") as file:
            found = read_file(file)
    elif sys.stdin is None or sys.stdin.closed:
        raise ValueError("standard input is closed, so there is nothing to explain. Name a file.")
    else:
        if sys.stdin.isatty():
            print("Paste the error, then press Ctrl-D.", file=sys.stderr)
        found = read_file(sys.stdin.buffer)
    return found, found.to_dict()


def _report(arguments: argparse.Namespace) -> tuple[object, object]:
    report = Report.of_folder(arguments.folder)
    if arguments.html:
        with open(arguments.html, "w", encoding="utf-8") as file:
            file.write(report.to_html())
    return report, report.to_dict()
