"""Lets a worker ask the process that launched it a question, through their temporary folder."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dlrm.durable import write_text

_QUESTION, _ANSWER = "question.json", "answer.json"
_POLL_SECONDS = 0.005


def ask(folder: Path, question: Any) -> Any:
    write_text(folder / _QUESTION, json.dumps(question))
    while not (folder / _ANSWER).exists():
        time.sleep(_POLL_SECONDS)
    return _take(folder / _ANSWER)


def answer(folder: Path, reply: Callable[[Any], Any]) -> None:
    """Answers the question that is waiting, if there is one."""
    if (folder / _QUESTION).exists():
        write_text(folder / _ANSWER, json.dumps(reply(_take(folder / _QUESTION))))


def _take(path: Path) -> Any:
    message = json.loads(path.read_text())
    path.unlink()
    return message
