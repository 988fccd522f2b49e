"""Warnings, given at the start, about arguments that are allowed but won't have their effect."""

import os
import re

from memguard_callbacks.events import EventLog, tell
from memguard_callbacks.paths import why_unwritable
from memguard_callbacks.settings import Settings
from memguard_callbacks.sizes import MIB


def question_host_limit(settings: Settings, log: EventLog) -> None:
    if (limit := settings.host_limit) is not None and limit < MIB:
        meant = f"{limit}GiB" if limit < 1000 else f"{limit}MiB"
        message = f'host_limit is only {limit} bytes. Did you mean "{meant}"?'
        log.record("bad_argument", message, argument="host_limit")


def question_time_limit(settings: Settings) -> None:
    if settings.time_limit and settings.log_dir is None and settings.rescue_path is None:
        tell("time_limit will stop the fit without saving it: give log_dir or rescue_path a place.")


def check_folders(settings: Settings, log: EventLog) -> None:
    if settings.check_disk and settings.spill_dir:
        check_folder(log, "spill_dir", settings.spill_dir)
    if path := settings.rescue_path:
        check_folder(log, "rescue_path", path if os.path.isdir(path) else os.path.dirname(path))
    if settings.resume:
        _check_persistence(log, os.path.realpath(settings.rescue_path or settings.log_dir or ""))


def _check_persistence(log: EventLog, place: str) -> None:
    """Warn if the checkpoints to resume from will be lost with a Kaggle or Colab machine."""
    advice = None
    if run_type := os.environ.get("KAGGLE_KERNEL_RUN_TYPE"):  # Kaggle sets Colab's variable too.
        if not place.startswith("/kaggle/working") or run_type == "Interactive":
            advice = 'keep log_dir in /kaggle/working, and set Persistence to "Files only" in the'
            advice += " notebook's session options"
    elif "COLAB_RELEASE_TAG" in os.environ and not re.search(
        r"/(My ?Drive|Shareddrives)/", place + "/"
    ):
        advice = 'mount Google Drive, and set log_dir="/content/drive/MyDrive/memguard_logs"'
    message = f"{advice}. Otherwise the checkpoints in {place} won't outlive this machine."
    if advice and not log.has_said(message):
        log.record("ephemeral_folder", message, path=place)


def check_folder(log: EventLog, argument: str, folder: str) -> None:
    if reason := why_unwritable(folder):
        message = (
            f"give {argument} another place: nothing can be saved in {os.path.abspath(folder)}"
            f" ({reason})."
        )
        if not log.has_said(message):
            log.record("bad_argument", message, argument=argument)
