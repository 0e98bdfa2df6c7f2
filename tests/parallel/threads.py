"""Many ranks as threads of one process, where starting a process for each would take too long."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from dlrm.parallel.world import World


def on_threads(size, target, *arguments):
    """Each rank's `target(world, *arguments)`."""
    barrier, posted = threading.Barrier(size, timeout=120), [None] * size

    class ThreadWorld(World):
        def gathered(self, value):
            posted[self.rank] = value
            barrier.wait()
            values = list(posted)
            barrier.wait()
            return values

        def _all_to_all(self, sent, sizes, received, counts):
            parts = self.gathered(sent.clone().split(sizes or 1))
            received.copy_(torch.cat([each[self.rank] for each in parts]))
            return lambda: None

    def run(rank):
        return target(ThreadWorld(torch.device("cpu"), rank, size, object()), *arguments)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
