"""The errors that people are meant to read."""


class DlrmError(Exception):
    """A problem with a file, a setting or a run. Its message names the cause and the fix."""


class StoppedError(DlrmError):
    """A signal ended the job before it had finished."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
