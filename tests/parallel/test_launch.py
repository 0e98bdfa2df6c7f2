import time

import pytest

from dlrm import DlrmError
from dlrm.parallel.launch import launch


def fail_on_rank_one(world, _):
    if world.rank == 1:
        raise ZeroDivisionError("the cause")
    world.all_reduce_max()


def outlast_the_stall_limit(world, seconds):
    with world.heartbeat():
        time.sleep(seconds * world.is_leader)
    return world.all_gather(world.rank)


def hang_on_rank_one(world, _):
    time.sleep(600 * world.rank)
    world.all_reduce_max()


def test_only_the_failing_ranks_error_is_shown():
    with pytest.raises(RuntimeError, match=r"(?s)^rank 1 failed.*ZeroDivisionError: the cause\n$"):
        launch(fail_on_rank_one, None, 2, "cpu")


def test_long_work_is_not_a_stall_but_a_hang_is():
    assert launch(outlast_the_stall_limit, 5, 2, "cpu", stall_seconds=3) == [0, 1]
    with pytest.raises(DlrmError, match="rank 1 stalled"):
        launch(hang_on_rank_one, None, 2, "cpu", stall_seconds=3)
