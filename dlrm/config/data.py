"""Settings for reading and encoding a log."""

from dlrm.config.section import Section


class DataConfig(Section):
    train: list[str] = []
    """Files, folders or globs to train on, or one prepared store."""
    valid: list[str] = []
    """Files, folders or globs to validate on. Without them, training rows are held out."""
    label: str | None = None
    """The column to predict."""
    categorical: list[str] = []
    """Columns that hold one id each."""
    numeric: list[str] = []
    """Columns that hold numbers."""
    lists: list[str] = []
    """Columns that hold any number of ids each."""
    ignore: list[str] = []
    """Columns to leave out."""
