"""Puts every worker that the tests launch under NCCL's rules, though it runs over gloo.

Gloo forgives much that would hang or corrupt a job on GPUs. Here all ranks must start the same
collectives in one order and from one thread, and a result is poison until it has been waited for.
"""

import sys
import threading
import zlib
from types import SimpleNamespace

POISON = 0xFF  # NaN in any float, and -1 in any integer.


def install():
    import torch
    import torch.distributed as dist

    from dlrm.parallel import world

    if torch.cuda.device_count():  # The real thing is at hand.
        return

    def as_bytes(tensor):
        return tensor.view(-1).view(torch.uint8)

    def check_ranks_agree(what, tensors, sends, expects):
        assert threading.current_thread() is threading.main_thread(), f"{what} from another thread"
        for tensor in tensors:
            assert not tensor.is_meta, f"{what} of a tensor that was not made on the device"
            assert tensor.is_contiguous() and tensor.dtype != torch.int16, f"NCCL refuses {what}"
        kind = zlib.crc32(f"{what} {tensors[0].dtype} {tensors[0].shape[1:]}".encode())
        mine = torch.tensor([[kind, rows] for rows in sends], device="cpu")
        theirs = torch.empty_like(mine)
        dist.all_to_all_single(theirs, mine)
        assert theirs.tolist() == [[kind, rows] for rows in expects], f"ranks disagree at {what}"

    def deferred(work, out, result, inputs=()):
        as_bytes(out).fill_(POISON)

        def wait():
            work.wait()
            assert (as_bytes(out) == POISON).all(), "a result was written before its wait"
            for tensor, copy in inputs:
                assert as_bytes(tensor).equal(as_bytes(copy)), "an input changed before its wait"
            out.copy_(result)

        return SimpleNamespace(wait=wait)

    def all_reduce(tensor, op, async_op):
        sizes = [tensor.numel()] * dist.get_world_size()
        check_ranks_agree(f"all_reduce {op}", [tensor], sizes, sizes)
        result = tensor.clone()
        return deferred(dist.all_reduce(result, op, async_op=True), tensor, result)

    def all_to_all_single(out, sent, counts=None, sizes=None, group=None, async_op=False):
        if group is not None:  # The hosts' own group is gloo on GPUs too.
            return dist.all_to_all_single(out, sent, counts, sizes, group)
        ones = [1] * dist.get_world_size()
        check_ranks_agree("all_to_all", [out, sent], sizes or ones, counts or ones)
        result, copy = torch.empty_like(out), sent.clone()
        work = dist.all_to_all_single(result, copy, counts, sizes, async_op=True)
        return deferred(work, out, result, [(sent, copy)])

    world.World._all_reduce_on_cpus = world.World._all_reduce
    world.dist = SimpleNamespace(all_reduce=all_reduce, all_to_all_single=all_to_all_single)


if "dlrm.parallel.worker" in sys.orig_argv:
    install()
