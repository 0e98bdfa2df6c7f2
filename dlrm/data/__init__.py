"""From raw logs to batches, in four stages: `read`, `schema`, `encode` and `store`."""

from dlrm.data.encode.encoder import Encoder
from dlrm.data.encode.scan import Scan
from dlrm.data.read.files import natural_order
from dlrm.data.read.frames import to_table
from dlrm.data.schema.column_parsers import as_written
from dlrm.data.schema.settings import READING_KEYS, RETRAINING_KEYS
from dlrm.data.store.prepare import is_current, prepare
from dlrm.data.store.samples import Samples
from dlrm.data.store.sharing import helping_to_prepare
from dlrm.data.store.store import Store, is_store
from dlrm.data.store.unseen import UnseenRows
from dlrm.data.synthetic import generate

__all__ = [
    "READING_KEYS",
    "RETRAINING_KEYS",
    "Encoder",
    "Samples",
    "Scan",
    "Store",
    "UnseenRows",
    "as_written",
    "generate",
    "helping_to_prepare",
    "is_current",
    "is_store",
    "natural_order",
    "prepare",
    "to_table",
]
