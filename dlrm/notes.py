"""Sends the `dlrm` logger's notes to standard error, above any progress bar."""

import logging
import sys

from tqdm import tqdm

log = logging.getLogger("dlrm")


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_notes(enabled: bool = True) -> None:
    """Leaves logging alone where the program has set it up. One rank is `enabled`."""
    if not log.hasHandlers():
        log.addHandler(_AboveProgressBar())
        log.setLevel(log.level or logging.INFO)
    log.disabled = not enabled


def log_note(note: str) -> None:
    """Logs a note that was kept as text, where a warning begins with that word."""
    message = note.removeprefix("warning: ")
    log.log(logging.INFO if message == note else logging.WARNING, "%s", message)
