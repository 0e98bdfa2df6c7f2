"""Will it fit? What a job needs on each device, worked out without allocating it."""

from dlrm.memory.estimate import report
from dlrm.memory.memory_report import MemoryReport
from dlrm.memory.placement import choose_placement

__all__ = ["MemoryReport", "choose_placement", "report"]
