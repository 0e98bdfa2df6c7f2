"""From raw logs to batches: reading, encoding, storing, shuffling and generating."""

from dlrm.data.encoder import Encoder
from dlrm.data.frames import to_table
from dlrm.data.preparation import is_current, prepare
from dlrm.data.samples import Samples
from dlrm.data.scan import Scan
from dlrm.data.settings import READING_KEYS
from dlrm.data.store import Store, is_store
from dlrm.data.synthetic import generate

__all__ = [
    "READING_KEYS",
    "Encoder",
    "Samples",
    "Scan",
    "Store",
    "generate",
    "is_current",
    "is_store",
    "prepare",
    "to_table",
]
